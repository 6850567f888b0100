"""The Transformers task image-text-to-text: from a chat with images to the model's whole reply."""

from functools import cached_property
from typing import Any

import torch

from trainbench.inference.samples import Sample, as_chat
from trainbench.inference.systems.pretrained import Pretrained


class ImageTextToText(Pretrained):
    """A chat has OpenAI's content parts. As at a server, decoding its images is timed."""

    loader = "AutoModelForImageTextToText"

    @cached_property
    def generation(self) -> dict[str, Any]:
        """These are all given, so that those of the model's generation_config do not apply."""
        sampling = self.sampling
        settings: dict[str, Any] = {
            "do_sample": bool(sampling.temperature),
            "num_beams": sampling.beams,
            "min_new_tokens": sampling.min_tokens,
        }
        if sampling.temperature:
            top = {"top_p": sampling.top_p or 1.0, "top_k": sampling.top_k or 0}
            settings |= top | {"temperature": float(sampling.temperature)}
        return settings | self.decoding

    def prepare(self, sample: Sample) -> tuple[list[dict[str, Any]], int | None]:
        self.processor.tokenizer.padding_side = "left"
        chat = [turn | {"content": _parts(turn["content"])} for turn in as_chat(sample.input)]
        return chat, sample.output_tokens

    @torch.inference_mode()
    def predict(self, inputs: list[tuple[list[dict[str, Any]], int]]) -> list[str]:
        chats, limits = zip(*inputs, strict=True)
        batch = self.processor.apply_chat_template(
            list(chats),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        ).to(self.device, dtype=self.dtype)
        tokens = self.model.generate(**batch, max_new_tokens=max(limits), **self.generation)
        replies = zip(tokens[:, batch["input_ids"].shape[1] :], limits, strict=True)
        skip = self.sampling.skip_special_tokens
        return [self.processor.decode(ids[:n], skip_special_tokens=skip) for ids, n in replies]


def _parts(content: Any) -> list[dict[str, Any]]:
    """Translate OpenAI's content into that of Transformers' chat templates."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "image", "url": part["image_url"]["url"]} if "image_url" in part else part
        for part in content
    ]
