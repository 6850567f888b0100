"""The data sets of Llama, Mixtral and GPT-J, which are scored mainly by ROUGE."""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning
from trainbench.core.importing import needing
from trainbench.inference.dataset import Dataset
from trainbench.inference.datasets.data_frames import column_of, read_frame
from trainbench.inference.datasets.sandbox import Sandbox
from trainbench.inference.hub import loading_from
from trainbench.inference.samples import Sample, Tokenized, as_chat

with needing("presets"):
    import nltk
    from rouge_score.rouge_scorer import RougeScorer

Scores = dict[str, float]
ROUGE = ("rouge1", "rouge2", "rougeL")


def tokenized_samples(path: Path, *columns: str, output_tokens: int | None = None) -> list[Sample]:
    """Read prompts that the reference has tokenized. An answer is a row of these `columns`."""
    frame = read_frame(path)
    prompts = column_of(frame, path, "tok_input", "input_tokens")
    texts = {name: list(map(str, column_of(frame, path, name))) for name in columns}
    samples = []
    for row, prompt in enumerate(prompts):
        ids = np.asarray(prompt)
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not ids.size or ids.min() < 0:
            raise BadInput(f"The prompt in row {row + 1} of {path} is not a list of token ids.")
        answer = {name: column[row] for name, column in texts.items()}
        samples.append(Sample(Tokenized(ids.astype(np.int32)), answer, output_tokens=output_tokens))
    return samples


def require_known(found: Iterable[str], known: Collection[str], column: str) -> None:
    if unknown := set(found).difference(known):
        raise BadInput(
            f"The column {column} of dataset.path has {min(unknown)!r}, but this preset scores "
            f"only {', '.join(known)}."
        )


def means(rows: Iterable[Scores]) -> Scores:
    """The mean of each score, over the rows that have it."""
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: fmean(found) for name, found in values.items()}


@cache
def _scorer(kinds: tuple[str, ...]) -> Any:
    return RougeScorer(kinds, use_stemmer=True)


def rouge(output: str, expected: str, kinds: tuple[str, ...] = ROUGE) -> Scores:
    """The F-measures of the stemmed words, in percent."""
    scores = _scorer(kinds).score(expected, output)
    return {kind: 100 * score.fmeasure for kind, score in scores.items()}


@cache
def _has_punkt() -> bool:
    try:
        nltk.sent_tokenize("")
    except LookupError:
        return False
    return True


def _sentence_per_line(text: str) -> str:
    split = nltk.sent_tokenize if _has_punkt() else nltk.PunktSentenceTokenizer().tokenize
    return "\n".join(split(text.strip()))


class Summaries(Dataset):
    """Llama 3.1 8B's CNN/DailyMail. MLPerf bounds the length of its answers in characters."""

    kinds: tuple[str, ...] = (*ROUGE, "rougeLsum")

    def __init__(self, path: Path) -> None:
        self.path = path

    def samples(self) -> list[Sample]:
        return tokenized_samples(self.path, "output")

    def score_names(self) -> Sequence[str]:
        return (*self.kinds, "characters_per_sample")

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> Scores:
        expected = (_sentence_per_line(sample.answer["output"]) for sample in samples)
        return means(
            rouge(text, summary, self.kinds) | {"characters_per_sample": len(text)}
            for text, summary in zip(map(_sentence_per_line, outputs), expected, strict=True)
        )

    def caveats(self) -> list[Finding]:
        if "rougeLsum" not in self.kinds or _has_punkt():
            return []
        message = (
            "rougeLsum is not the reference's, because NLTK's model of English sentences is "
            "missing on the node. Run there: python -m nltk.downloader punkt_tab"
        )
        return [warning("other_metric", message)]


class OpenOrca(Summaries):
    """Llama 2 70B's questions, whose file and metric are of the same kind."""

    kinds = ROUGE


def _load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with loading_from(name, "dataset.tokenizer") as source:
        return AutoTokenizer.from_pretrained(source)


def _summary_samples(prompts: Iterable[list[int]], summaries: Iterable[Any]) -> list[Sample]:
    return [
        Sample(Tokenized(np.array(ids, np.int32)), {"output": str(summary)})
        for ids, summary in zip(prompts, summaries, strict=True)
    ]


class Instructions(Summaries):
    """GPT-J's CNN/DailyMail, whose file has no token ids."""

    kinds = ROUGE
    MODEL = "EleutherAI/gpt-j-6b"
    MAX_PROMPT_TOKENS = 1919  # a longer prompt loses its end, as in the reference
    TEMPLATE = (
        "Below is an instruction that describes a task, paired with an input that provides further "
        "context. Write a response that appropriately completes the request.\n\n"
        "### Instruction:\n{}\n\n### Input:\n{}\n\n### Response:"
    )

    def __init__(self, path: Path, tokenizer: str | None = None) -> None:
        self.path, self.tokenizer = path, tokenizer or self.MODEL

    def samples(self) -> list[Sample]:
        frame = read_frame(self.path)
        instructions, articles, summaries = (
            column_of(frame, self.path, name) for name in ("instruction", "input", "output")
        )
        if not all(isinstance(instruction, str) for instruction in instructions):
            raise BadInput(f"The instructions in {self.path} are not texts. Is it Llama's file?")
        prompts = list(map(self.TEMPLATE.format, instructions, articles))
        tokenize = _load_tokenizer(self.tokenizer)
        encoded = tokenize(prompts, truncation=True, max_length=self.MAX_PROMPT_TOKENS)
        return _summary_samples(encoded.input_ids, summaries)


class TinyNews(Summaries):
    """Made-up news items with a summary of one sentence each, in a chat template."""

    kinds = ROUGE
    PLACES = ("Lisbon", "Oslo", "Denver", "Nairobi", "Osaka", "Quito", "Perth", "Leeds")
    ACTORS = ("The city council", "A local charity", "The university", "A group of farmers")
    EVENTS = ("opened a library", "built a bridge", "planted a forest", "closed an old factory")
    DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")

    def __init__(self, tokenizer: str, count: int = 16) -> None:
        self.tokenizer, self.count = tokenizer, count

    def samples(self) -> list[Sample]:
        rng, tokenizer = random.Random(0), _load_tokenizer(self.tokenizer)
        prompts, summaries = [], []
        for _ in range(self.count):
            actor, event, place, day = map(
                rng.choice, (self.ACTORS, self.EVENTS, self.PLACES, self.DAYS)
            )
            summaries.append(f"{actor} {event} in {place} on {day}.")
            chat = as_chat(
                f"Summarize in one sentence: There is news from {place}. {actor} {event} there on "
                f"{day}. About {rng.randrange(20, 900)} people came to watch."
            )
            prompts.append(
                tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            )
        return _summary_samples(prompts, summaries)


UUID = re.compile(r"\w{8}(?:-\w{4}){3}-\w{12}")


def _needles(output: str, expected: str) -> Scores:
    """As in the reference, a UUID gets credit for each expected character anywhere in it."""
    found = UUID.findall(output)
    credit = sum(
        fmean(character in ours.lower() for character in needle.lower())
        for ours, needle in zip(found, UUID.findall(expected), strict=False)
    )
    return {"exact_match": round(100 * credit / len(found), 2) if found else 0}


def _short_answer(output: str, expected: str) -> Scores:
    """`expected` has the accepted answers, with | between them."""
    answer = output.rpartition("Answer: ")[2]
    squeezed, accepted = ("".join(text.lower().split()) for text in (answer, expected))
    is_right = answer in expected or any(one in squeezed for one in accepted.split("|"))
    return {"exact_match": 100 * is_right}


LONG_CONTEXT_METRICS = {
    "rouge": lambda output, expected: rouge(output, expected, ("rougeL",)),
    "niah_em": _needles,
    "qa_em": _short_answer,
}


class LongContext(Dataset):
    """Llama 3.1 405B's long documents. Each row names its metric."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def samples(self) -> list[Sample]:
        samples = tokenized_samples(self.path, "gt_output", "metric")
        require_known((one.answer["metric"] for one in samples), LONG_CONTEXT_METRICS, "metric")
        return samples

    def score_names(self) -> Sequence[str]:
        return ("rougeL", "exact_match")

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> Scores:
        return means(
            LONG_CONTEXT_METRICS[one.answer["metric"]](
                text.strip(), one.answer["gt_output"].strip()
            )
            for one, text in zip(samples, outputs, strict=True)
        )


NUMBER = re.compile(r"-?[\d,]*\.?\d+")


def _solves_word_problem(output: str, expected: str) -> bool:
    """GSM8K's answer is the first number after "The answer is", or else the last number."""
    text = output.partition("\nQ:")[0]  # the model may go on to a question of its own
    _, phrase, rest = text.rpartition("The answer is")
    numbers = (NUMBER.findall(rest)[:1] if phrase else []) or NUMBER.findall(text)[-1:]
    try:
        return bool(numbers) and float(numbers[0].replace(",", "")) == float(expected)
    except ValueError:
        return False


class MixedTasks(Dataset):
    """Mixtral's three subsets: questions (OpenOrca), word problems (GSM8K) and code (MBXP)."""

    END_OF_CODE = "\n```\n"

    def __init__(self, path: Path, sandbox: str | list[str] | None = None) -> None:
        self.path, self.sandbox = path, Sandbox(sandbox) if sandbox else None

    def samples(self) -> list[Sample]:
        samples = tokenized_samples(self.path, "dataset", "id", "input", "gt_output")
        subsets = [sample.answer["dataset"] for sample in samples]
        require_known(subsets, ("OpenOrca", "GSM8K", "MBXP"), "dataset")
        return [
            Sample(one.input._replace(stop=self.END_OF_CODE), one.answer) if _is_code(one) else one
            for one in samples
        ]

    def score_names(self) -> Sequence[str]:
        return (*ROUGE, "gsm8k", "mbxp")

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> Scores:
        rows: list[Scores] = []
        for sample, text in zip(samples, outputs, strict=True):
            subset, expected = sample.answer["dataset"], sample.answer["gt_output"]
            if subset == "OpenOrca":
                rows.append(rouge(text, expected))
            elif subset == "GSM8K":
                rows.append({"gsm8k": 100 * _solves_word_problem(text, expected)})
        if self.sandbox:
            code = [index for index, sample in enumerate(samples) if _is_code(sample)]
            passed = self.sandbox.grade([samples[at] for at in code], [outputs[at] for at in code])
            rows += [{"mbxp": 100 * has_passed} for has_passed in passed]
        return means(rows)

    def check(self) -> None:
        if self.sandbox:
            self.sandbox.check(list(filter(_is_code, self.samples())))

    def caveats(self) -> list[Finding]:
        return [] if self.sandbox else [code_not_run("MBXP")]


def _is_code(sample: Sample) -> bool:
    return bool(sample.answer["dataset"] == "MBXP")


def code_not_run(subset: str) -> Finding:
    message = (
        f"The answers to {subset} are not scored, because that would run generated code. Name a "
        "command that runs it safely in dataset.sandbox."
    )
    return warning("other_metric", message)
