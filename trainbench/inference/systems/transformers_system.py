"""The system for any Transformers model. `system.task` chooses its inputs and its answers."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from trainbench.config.inference import Sampling, System
from trainbench.core.errors import BadInput
from trainbench.core.importing import construct
from trainbench.inference import examples
from trainbench.inference.samples import Sample, as_text
from trainbench.inference.systems.inputs import read_image, read_sound
from trainbench.inference.systems.pretrained import Pretrained

# The tasks have the names that Hugging Face gives them.
TASKS = {
    "text-generation": "trainbench.inference.systems.language.Language",
    "image-text-to-text": "trainbench.inference.systems.vision_language.ImageTextToText",
    "feature-extraction": f"{__name__}.FeatureExtraction",
    "text-ranking": f"{__name__}.TextRanking",
    "question-answering": f"{__name__}.QuestionAnswering",
    "image-classification": f"{__name__}.ImageClassification",
    "object-detection": f"{__name__}.ObjectDetection",
    "automatic-speech-recognition": f"{__name__}.SpeechRecognition",
}
Tensors = dict[str, torch.Tensor]


def for_task(
    task: str, device: str = "auto", sampling: Sampling | None = None, **options: Any
) -> Any:
    """Load a model. The options are those of `Pretrained` and of the task's class."""
    if task not in TASKS:
        raise BadInput(f"system.task is {task}. Choose from {', '.join(TASKS)}.")
    offered = {"device": device, "sampling": sampling or Sampling()}
    return construct(TASKS[task], options, "system", offered, System.model_fields)


class Task(Pretrained):
    """A task that gives whole answers. Only batching, the model and `answers` are timed."""

    def encode(self, source: Any) -> Mapping[str, Any]:
        """The model's arguments for one input, as a batch of one."""
        raise NotImplementedError

    def answers(self, batch: Tensors) -> Any:
        raise NotImplementedError

    def prepare(self, sample: Sample) -> Tensors:
        rows = {name: torch.as_tensor(rows[0]) for name, rows in self.encode(sample.input).items()}
        return {
            n: row.to(self.dtype) if row.is_floating_point() else row for n, row in rows.items()
        }

    @torch.inference_mode()
    def predict(self, inputs: list[Tensors]) -> Any:
        def stacked(name: str) -> torch.Tensor:
            filler = (self.tokenizer.pad_token_id or 0) if name == "input_ids" else 0
            rows = [one[name] for one in inputs]
            return pad_sequence(rows, batch_first=True, padding_value=filler).to(self.device)

        return self.answers({name: stacked(name) for name in inputs[0]})


class FeatureExtraction(Task):
    """From a text to its embedding: the normalised mean of the last hidden states."""

    loader = "AutoModel"

    def encode(self, source: Any) -> Any:
        return self.tokenizer([as_text(source)], truncation=True, return_token_type_ids=False)

    def answers(self, batch: Tensors) -> torch.Tensor:
        states = self.model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1).float())


class TextRanking(Task):
    """From a pair of a query and a passage to a cross-encoder's score of their relevance."""

    loader = "AutoModelForSequenceClassification"

    def encode(self, source: Any) -> Any:
        pair = source.split("\n\n", 1) if isinstance(source, str) else source
        if len(pair) != 2:
            raise BadInput("text-ranking takes a query and a passage, with a blank line between")
        return self.tokenizer([pair[0]], [pair[1]], truncation=True)

    def answers(self, batch: Tensors) -> Any:
        return self.model(**batch).logits[:, -1].float()


class QuestionAnswering(Task):
    """From a window of token ids to each token's logits as the start and the end of the answer."""

    loader = "AutoModelForQuestionAnswering"

    def encode(self, source: Any) -> Any:
        if not isinstance(source, dict):
            raise BadInput("question-answering takes a data set's token ids. Use preset=bert")
        return {name: [source[name]] for name in self.tokenizer.model_input_names}

    def answers(self, batch: Tensors) -> list[torch.Tensor]:
        output = self.model(**batch)
        logits = torch.stack([output.start_logits, output.end_logits], -1).float().cpu()
        lengths = batch["attention_mask"].sum(1).tolist()
        return [row[:length] for row, length in zip(logits, lengths, strict=True)]


class ImageTask(Task):
    @cached_property
    def processor(self) -> Any:
        return self.load_part("AutoImageProcessor", backend="pil", **self.processing)

    def samples(self, count: int) -> list[Sample]:
        return examples.crops(count)

    def encode(self, source: Any) -> Any:
        return {"pixel_values": self.processor(read_image(source)).pixel_values}


class ImageClassification(ImageTask):
    """From an image to the name of its class, or with `decoding.ids` to its index."""

    loader = "AutoModelForImageClassification"

    def answers(self, batch: Tensors) -> list[Any]:
        best = self.model(**batch).logits.argmax(-1).tolist()
        return best if self.decoding.get("ids") else [self.model.config.id2label[i] for i in best]


class ObjectDetection(ImageTask):
    """From an image to rows of left, top, right, bottom (all from 0 to 1), score and class."""

    loader = "AutoModelForObjectDetection"

    def encode(self, source: Any) -> Any:
        # Images of one size can be batched without padding, which would change the answers.
        size = self.processing.get("size", {"height": 800, "width": 800})
        return {"pixel_values": self.processor(read_image(source), size=size).pixel_values}

    def answers(self, batch: Tensors) -> list[torch.Tensor]:
        found = self.processor.post_process_object_detection(self.model(**batch), **self.decoding)
        columns = ([one[name].float() for name in ("boxes", "scores", "labels")] for one in found)
        return [torch.column_stack(of_image).cpu() for of_image in columns]


class SpeechRecognition(Task):
    """From a WAV file to its transcript, with a model such as Whisper."""

    loader = "AutoModelForSpeechSeq2Seq"

    def samples(self, count: int) -> list[Sample]:
        return examples.spoken_sentences(count)

    def encode(self, source: Any) -> Any:
        rate = self.processor.feature_extractor.sampling_rate
        features = self.processor(read_sound(source, rate), sampling_rate=rate).input_features
        return {"input_features": features}

    def answers(self, batch: Tensors) -> list[str]:
        tokens = self.model.generate(**batch, **self.decoding)
        return list(self.processor.batch_decode(tokens, skip_special_tokens=True))
