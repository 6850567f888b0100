"""The accuracy check: scoring a system's answers against labels or against a reference's."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from math import isnan
from statistics import fmean
from typing import Any, Self

import numpy as np

from trainbench.config.inference import Accuracy
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error, warning
from trainbench.core.models import Stored
from trainbench.inference.loadgen.protocol import Outcome
from trainbench.inference.result import MIN_LENGTH_RATIO, AccuracyCheck

MAX_LENGTH_RATIO = 1.1  # MLPerf's upper bound, since padded answers would raise tokens/s
# The tags around reasoning: the usual ones, then those of Magistral, Kimi-VL, Seed-OSS and GPT-OSS.
OPENING_TAG = re.compile(
    r"<think(?:ing)?>|\[THINK\]|◁think▷|<seed:think>|<\|channel\|>analysis<\|message\|>"
)
CLOSING_TAG = re.compile(
    r"</think(?:ing)?>|\[/THINK\]|◁/think▷|</seed:think>|<\|channel\|>final<\|message\|>"
)
MAX_STRAY_TAGS = 0.05  # the share of outputs that may contain a closing tag by accident
# The check proves nothing if CONSTANT_SHARE of the answers are equal, given MIN_ANSWERS or more.
CONSTANT_SHARE, MIN_ANSWERS = 0.9, 8
EMPTY = "empty or not a number, as when the system catches its own errors"


class Answers(Stored):
    """The outputs of an accuracy run in the order of the samples, as stored in answers.json."""

    data: str  # the digest of the samples
    values: list[Any]
    tokens: list[int]

    @classmethod
    def of(cls, outcome: Outcome) -> Self:
        answers = sorted(outcome.answers, key=lambda answer: answer.sample)
        values, tokens = [a.value for a in answers], [a.tokens for a in answers]
        return cls(data=outcome.samples_digest, values=values, tokens=tokens)


def check_accuracy(
    answers: Answers, reference: Answers | None, labels: Sequence[Any], settings: Accuracy
) -> tuple[AccuracyCheck, list[Finding]]:
    """Score against the labels if there are any, and otherwise against the reference's answers."""
    check = AccuracyCheck(target=settings.target, measure="agreement")
    findings = []
    if any(label is not None for label in labels):
        reference_score = settings.reference_score
        if reference:
            reference_score = against_labels(reference.values, labels, settings.metric)
        if reference_score == 0:
            raise BadInput(
                "The reference scores 0, so any system would pass. Check the answers in "
                f"traffic.data, and accuracy.metric. {_unfinished_reasoning(reference)}".strip()
            )
        our_score = against_labels(answers.values, labels, settings.metric)
        check = check.replace(measure=settings.metric, score=our_score, reference=reference_score)
        if message := _unfinished_reasoning(answers):
            findings.append(warning("unanswered", message))
    elif settings.reference_score:
        raise BadInput("accuracy.reference_score needs a traffic.data with a column of answers.")
    elif reference:
        check = check.replace(score=agreement(answers.values, reference.values), reference=1.0)
    if check.percent is not None and round(check.percent, 9) < settings.target:
        message = (
            f"The system reaches {check.percent:.2f}% of the reference ({check.measure} "
            f"{check.score:.4f} against {check.reference:.4f}), and needs {settings.target:g}%."
        )
        findings.append(error("accuracy", message))
    if reference and (lengths := wrong_length(fmean(answers.tokens), fmean(reference.tokens))):
        findings.append(error("accuracy", f"The answers have {lengths} of the reference."))
    if check.percent is not None and not findings:
        findings += _check_variety(answers.values, labels)
    return check, findings


def mostly_empty(outputs: Sequence[Any]) -> int:
    """Count the empty answers if they are the majority, and otherwise return 0."""
    empty = sum(map(_is_empty, outputs))
    return empty if 2 * empty > len(outputs) else 0


def _check_variety(outputs: Sequence[Any], labels: Sequence[Any]) -> list[Finding]:
    """Warn if nearly all answers are equal, since a reference with the same bug would agree."""
    if empty := mostly_empty(outputs):
        message = (
            f"{empty:,} of {len(outputs):,} answers are {EMPTY}. "
            "Agreeing with the reference then shows nothing."
        )
        return [error("accuracy", message)]
    known = [label for label in labels if label is not None]
    if len(outputs) < MIN_ANSWERS or not _is_constant(outputs) or (known and _is_constant(known)):
        return []
    message = (
        "Nearly all samples get the same answer, so the accuracy check cannot tell this system "
        "from one that ignores its input. Use samples whose answers differ (traffic.data)."
    )
    return [warning("constant_answers", message)]


def _is_empty(output: Any) -> bool:
    if isinstance(output, list | dict):
        return bool(output) and all(map(_is_empty, output))  # an empty list may be a true answer
    return output is None or _is_blank(output) or (isinstance(output, float) and isnan(output))


def _is_constant(values: Sequence[Any]) -> bool:
    return max(Counter(map(str, values)).values()) >= CONSTANT_SHARE * len(values)


def wrong_length(tokens: float, expected: float, noise: float = 0) -> str | None:
    """If the mean length of the answers is out of bounds, give both as part of a message."""
    low, high = MIN_LENGTH_RATIO * expected - noise, MAX_LENGTH_RATIO * expected + noise
    if not expected or round(low, 9) <= tokens <= round(high, 9):
        return None
    return (
        f"{tokens:.1f} tokens on average, and need {MIN_LENGTH_RATIO:.0%} to "
        f"{MAX_LENGTH_RATIO:.0%} of the {expected:.1f}"
    )


def against_labels(outputs: Sequence[Any], labels: Sequence[Any], metric: str) -> float:
    """The mean score of the final answers, over the samples that have a label."""
    return fmean(
        score(answer, _without_reasoning(label), metric)
        for answer, label in zip(final_answers(outputs), labels, strict=True)
        if label is not None
    )


def agreement(outputs: Sequence[Any], expected: Sequence[Any]) -> float:
    """The mean similarity of the final answers, or of the reasoning where no answer is expected."""
    rows = zip(outputs, expected, final_answers(outputs), final_answers(expected), strict=True)
    return fmean(
        score(output, expected_output)
        if _is_blank(expected_answer)
        else score(answer, expected_answer)
        for output, expected_output, answer, expected_answer in rows
    )


def score(answer: Any, expected: Any, metric: str = "similarity") -> float:
    """Score one answer from 0 to 1, by one of the choices of accuracy.metric."""
    if metric == "last_number":
        number = _last_number(answer)
        return float(number is not None and number == _last_number(expected))
    if metric == "similarity" and isinstance(answer, list | float):
        similarity = 1.0 if answer == expected else _numeric_similarity(answer, expected)
        if similarity is not None:
            return float(similarity)
    words, expected_words = _words(answer), _words(expected)
    if metric == "exact":
        return float(words == expected_words)
    if metric == "contains":
        return float(f" {' '.join(expected_words)} " in f" {' '.join(words)} ")
    return (
        1.0
        if words == expected_words
        else SequenceMatcher(None, words, expected_words, autojunk=False).ratio()
    )


def _numeric_similarity(answer: Any, expected: Any) -> float | None:
    """Compute 2ab / (aa + bb), which is the cosine lowered by any difference in vector length.

    Return None for names and integer ids, for which being numerically close means nothing.
    """
    try:
        answer_array, expected_array = np.array(answer), np.array(expected)
        a, b = answer_array.astype(float).ravel(), expected_array.astype(float).ravel()
    except (ValueError, TypeError):
        return None
    if "f" not in (answer_array.dtype.kind, expected_array.dtype.kind):
        return None
    if a.shape != b.shape or not np.isfinite(total := a @ a + b @ b):
        return 0
    if a.size == 1:
        return float(max(1 - abs(a[0] - b[0]) / max(abs(a[0]), abs(b[0]), 1e-300), 0))
    return float(max(2 * (a @ b) / total, 0)) if total else 1


def _words(value: Any) -> list[str]:
    """Split into lower-case words. Punctuation is dropped, unless the text has nothing else."""
    text = str(value).casefold()
    return re.findall(r"-?\d+(?:\.\d+)?|\w+", text) or text.split()


def _last_number(value: Any) -> float | None:
    text = str(value).replace("\N{MINUS SIGN}", "-")
    numbers = re.findall(r"-?(?:\d[\d,]*(?:\.\d+)?|(?<![\w.])\.\d+)", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def final_answers(outputs: Sequence[Any]) -> list[Any]:
    """Strip the reasoning from one system's outputs. Unfinished reasoning leaves an empty text."""
    # Some chat templates put the opening tag in the prompt, so outputs have only the closing tag.
    texts = (output for output in outputs if isinstance(output, str))
    unopened = sum(1 for text in texts if CLOSING_TAG.search(text) and not OPENING_TAG.search(text))
    starts_in_reasoning = unopened > MAX_STRAY_TAGS * len(outputs)
    return [_without_reasoning(output, starts_in_reasoning) for output in outputs]


def _without_reasoning(output: Any, starts_in_reasoning: bool = False) -> Any:
    if not isinstance(output, str):
        return output
    *closed, rest = CLOSING_TAG.split(output)
    if starts_in_reasoning and not closed:
        return ""
    # In a part that ends with a closing tag, only the text before the opening tag is answer.
    answer = [part[: tag.start()] for part in closed if (tag := OPENING_TAG.search(part))]
    return "".join([*answer, OPENING_TAG.split(rest)[0]])


def _is_blank(answer: Any) -> bool:
    return isinstance(answer, str) and not answer.strip()


def _unfinished_reasoning(answers: Answers | None) -> str:
    """Return advice if some outputs consist only of reasoning, and otherwise an empty string."""
    outputs = answers.values if answers else []
    pairs = zip(outputs, final_answers(outputs), strict=True)
    count = sum(_is_blank(answer) and answer != output for output, answer in pairs)
    if not count:
        return ""
    return (
        f"{count:,} of {len(outputs):,} outputs end before their reasoning does, and score 0. "
        "Raise traffic.output_tokens."
    )
