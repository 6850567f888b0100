"""SQuAD v1.1 for BERT. A sample is a question with one window of its paragraph."""

import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainbench.core.errors import BadInput
from trainbench.core.importing import needing
from trainbench.inference.dataset import Dataset
from trainbench.inference.hub import loading_from
from trainbench.inference.samples import Sample

with needing("presets"):
    from torchmetrics.functional.text import squad
    from transformers import AutoTokenizer

VOCABULARY = "google-bert/bert-base-uncased"  # BERT-Large has the same one
WINDOW, STRIDE, MAX_QUESTION, MAX_ANSWER = 384, 128, 64, 30  # in tokens
CANDIDATES = 20  # how many of a window's likeliest starts and ends are paired


class Squad(Dataset):
    """A system gets token ids, and answers with a start and an end logit for each token."""

    def __init__(self, path: Path, tokenizer: str | None = None) -> None:
        self.path, self.tokenizer = path, tokenizer or VOCABULARY

    def articles(self) -> Any:
        file = self.path / "dev-v1.1.json" if self.path.is_dir() else self.path
        content = json.loads(file.read_bytes())
        if not isinstance(content, dict):
            raise BadInput(f"{file} is not a SQuAD file such as dev-v1.1.json.")
        return content["data"]

    def samples(self) -> list[Sample]:
        with loading_from(self.tokenizer, "dataset.tokenizer") as source:
            tokenizer = AutoTokenizer.from_pretrained(source)
        paragraphs = (one for article in self.articles() for one in article["paragraphs"])
        return [sample for one in paragraphs for sample in _windows(one, tokenizer)]

    def condensed(self, sample: Sample, output: Any) -> list[float]:
        """The best span's first and last character and its logit, or nothing if there is none."""
        offset, characters = sample.answer["offset"], sample.answer["characters"]
        logits = np.asarray(output)
        if logits.ndim != 2 or logits.shape[1] != 2 or len(logits) < offset + len(characters):
            raise BadInput(
                "The system must give a start and an end logit for each of the "
                f"{len(sample.input['input_ids'])} tokens, and gave the shape {logits.shape}."
            )
        starts, ends = np.argsort(-logits, axis=0, kind="stable")[:CANDIDATES].T - offset
        spans = [
            [*characters[start, :1], *characters[end, 1:], logit]
            for start in starts
            for end in ends
            if 0 <= start <= end < min(start + MAX_ANSWER, len(characters))
            and sample.answer["may_start"][start]
            and np.isfinite(logit := logits[offset + start, 0] + logits[offset + end, 1])
        ]
        return list(map(float, max(spans, key=lambda span: span[2], default=[])))

    def score_names(self) -> Sequence[str]:
        return ("f1", "exact_match")

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> dict[str, float]:
        """Each question is answered with the best span of all its windows."""
        labels = {sample.answer["id"]: sample.answer for sample in samples}
        texts = dict.fromkeys(labels, "empty")  # the reference's answer if there is no span
        best = dict.fromkeys(labels, -np.inf)
        for sample, span in zip(samples, outputs, strict=True):
            if span and span[2] > best[name := sample.answer["id"]]:
                best[name], texts[name] = span[2], labels[name]["text"][int(span[0]) : int(span[1])]
        scores = squad(
            [{"id": name, "prediction_text": text} for name, text in texts.items()],
            [{"id": name, "answers": {"text": one["answers"]}} for name, one in labels.items()],
        )
        return {name: float(scores[name]) for name in ("f1", "exact_match")}


def _windows(paragraph: Any, tokenizer: Any) -> Iterator[Sample]:
    text = paragraph["context"]
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens, characters = encoded.input_ids, np.array(encoded.offset_mapping)
    for question in paragraph["qas"]:
        if not (answers := [answer["text"] for answer in question["answers"]]):
            raise BadInput(f"The question {question['id']} has no answer. Use SQuAD v1.1, not v2.")
        asked = tokenizer(question["question"], add_special_tokens=False).input_ids[:MAX_QUESTION]
        head = [tokenizer.cls_token_id, *asked, tokenizer.sep_token_id]
        label = {"id": question["id"], "text": text, "answers": answers, "offset": len(head)}
        for span, may_start in _spans(len(tokens), WINDOW - len(head) - 1):
            ids = np.array([*head, *tokens[span], tokenizer.sep_token_id])
            inputs = {
                "input_ids": ids,
                "token_type_ids": (np.arange(len(ids)) >= len(head)).astype(int),
                "attention_mask": np.ones_like(ids),
            }
            yield Sample(inputs, label | {"characters": characters[span], "may_start": may_start})


def _spans(tokens: int, room: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Cover the tokens with overlapping spans, and mark where an answer may start in each.

    That is at the tokens which have more context on both sides than in any other span.
    """
    starts = np.arange(0, max(tokens - room, 0) + STRIDE, STRIDE)[:, None]
    stops, positions = np.minimum(starts + room, tokens), np.arange(tokens)
    context = np.minimum(positions - starts, stops - 1 - positions)
    best = np.where(context < 0, -1, context + 0.01 * (stops - starts)).argmax(0)
    for number, span in enumerate(map(slice, starts[:, 0], stops[:, 0])):
        yield span, best[span] == number


NAMES = "Ada Boris Carla Dmitri Elena Farid Greta Hugo Ines Jonas Keiko Liam Mira Noor Oscar Priya"
# Each fact's sentence, its question and its possible answers.
FACTS = [
    ("{} was born in {}.", "Where was {} born?", ["Lisbon", "Oslo", "Cape Town", "New Delhi"]),
    ("{} moved abroad in {}.", "When did {} move abroad?", ["1987", "May 1994", "2003", "2011"]),
    ("{} works as a {}.", "What is the job of {}?", ["baker", "civil engineer", "nurse", "pilot"]),
    ("On Sundays, {} plays the {}.", "What does {} play?", ["cello", "bass guitar", "flute"]),
]


class Biographies(Squad):
    """Generated questions about invented people. The longer paragraphs need several windows."""

    def __init__(self, tokenizer: str, paragraphs: int) -> None:
        self.tokenizer, self.paragraphs = tokenizer, paragraphs

    def articles(self) -> Any:
        rng, paragraphs = random.Random(0), []
        for number in range(self.paragraphs):
            people = rng.sample(NAMES.split(), 16 if number % 4 == 0 else 3)
            facts = [(name, *fact[:2], rng.choice(fact[2])) for name in people for fact in FACTS]
            questions = [
                {
                    "id": f"{number}: {question.format(name)}",
                    "question": question.format(name),
                    "answers": [{"text": answer}],
                }
                for name, _, question, answer in rng.sample(facts, 3)
            ]
            text = " ".join(sentence.format(name, answer) for name, sentence, _, answer in facts)
            paragraphs.append({"context": text, "qas": questions})
        return [{"paragraphs": paragraphs}]
