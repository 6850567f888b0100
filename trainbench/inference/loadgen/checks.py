"""The accuracy gate, and the tests for a system that cheats."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from statistics import fmean, median
from typing import Any

import numpy as np
from scipy.special import bdtr

from trainbench.config.inference import Accuracy
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error, warning
from trainbench.core.models import Stored
from trainbench.inference.loadgen.protocol import Answer, Outcome
from trainbench.inference.result import AccuracyCheck

SHORTEST_ANSWERS = 0.9  # of the reference's length, as in MLPerf's rules for language models
CACHED_RATIO = 0.8
CHANCE = 0.011  # at most, that so many repeats are quicker without a cache: 13 of 16
CACHED_SAVING_S = 0.0005
CACHED_SHARE = 0.1  # of the prompt tokens, by the server's own count
NO_CACHE = "Switch the cache off, or pass compliance=false for a provisional result."


class Answers(Stored):
    """Of an accuracy run, in the order of the samples."""

    data: str
    values: list[Any]
    tokens: list[int]

    @classmethod
    def of(cls, outcome: Outcome) -> "Answers":
        answers = sorted(outcome.answers, key=lambda answer: answer.sample)
        values, tokens = [a.value for a in answers], [a.tokens for a in answers]
        return cls(data=outcome.data, values=values, tokens=tokens)


def gate(
    ours: Answers, reference: Answers | None, labels: Sequence[Any], settings: Accuracy
) -> tuple[AccuracyCheck, list[Finding]]:
    if reference and reference.data != ours.data:
        raise BadInput("The reference answered other samples. Give both the same traffic and seed.")
    found = AccuracyCheck(target=settings.target, measure="agreement")
    findings = []
    if any(label is not None for label in labels):
        best = settings.reference_score
        if reference:
            best = against_labels(reference.values, labels, settings.metric)
        if best == 0:
            raise BadInput(
                "The reference scores 0, so any system would pass. Check the answers in "
                f"traffic.data, and accuracy.metric. {_unanswered(reference)}".strip()
            )
        score = against_labels(ours.values, labels, settings.metric)
        found = found.replace(measure=settings.metric, score=score, reference=best)
        if unanswered := _unanswered(ours):
            findings.append(warning("unanswered", unanswered))
    elif settings.reference_score:
        raise BadInput("accuracy.reference_score needs a traffic.data with a column of answers.")
    elif reference:
        found = found.replace(score=agreement(ours.values, reference.values), reference=1.0)
    if found.percent is not None and round(found.percent, 9) < settings.target:
        message = (
            f"The system reaches {found.percent:.2f}% of the reference ({found.measure} "
            f"{found.score:.4f} against {found.reference:.4f}), and needs {settings.target:g}%."
        )
        findings.append(error("accuracy", message))
    if reference and (short := _shortfall(ours.tokens, reference.tokens)):
        findings.append(error("accuracy", f"The answers have {short} of the reference."))
    return found, findings


def _unanswered(answers: Answers | None) -> str:
    if not (answers and (count := count_unanswered(answers.values))):
        return ""
    return (
        f"{count:,} of {len(answers.values):,} outputs end before their reasoning does, and score "
        "0. Raise traffic.output_tokens."
    )


def _shortfall(tokens: Sequence[int], expected: Sequence[int]) -> str | None:
    if fmean(tokens) >= SHORTEST_ANSWERS * fmean(expected):
        return None
    return f"{fmean(tokens):.1f} tokens on average, against the {fmean(expected):.1f}"


def caching(repeats: Outcome) -> list[Finding]:
    """Each sample was sent twice in a row, and must take as long the second time."""
    cached, prompt = repeats.measurement.cached_tokens, repeats.measurement.prompt_tokens
    if cached and prompt and cached > CACHED_SHARE * prompt:
        message = (
            f"The server reports that {cached / prompt:.0%} of the prompt tokens came from its "
            f"prefix cache, and a benchmark repeats its samples. {NO_CACHE}"
        )
        return [error("caching", message)]
    pairs = list(zip(repeats.services[0::2], repeats.services[1::2], strict=True))
    if 0.5 ** len(pairs) > CHANCE:
        return [warning("compliance_skipped", "It takes 8 samples to test for a cache.")]
    for what, field in (("answer", "seconds"), ("first token", "first_token_s")):
        times = [(getattr(new, field), getattr(again, field)) for new, again in pairs]
        ratio = median(again / new for new, again in times)
        quicker = sum(again < new - CACHED_SAVING_S for new, again in times)
        if ratio < CACHED_RATIO and bdtr(len(pairs) - quicker, len(pairs), 0.5) <= CHANCE:
            message = (
                f"A repeated sample gets its {what} in {ratio:.0%} of the time, so the system "
                f"caches across requests, and a benchmark repeats its samples. {NO_CACHE}"
            )
            return [error("caching", message)]
    return []


def timed_answers(
    timed: Sequence[Answer], untimed: Answers, labels: Sequence[Any], least: float, metric: str
) -> list[Finding]:
    """Answers kept at random from a timed run must be those of the accuracy run, or as right."""
    if not timed:
        return []
    outputs = [answer.value for answer in timed]
    before = [untimed.values[answer.sample] for answer in timed]
    agreed = agreement(outputs, before)
    is_as_good = agreed >= least
    right = [labels[answer.sample] for answer in timed] if labels else []
    if not is_as_good and any(label is not None for label in right):
        then = against_labels(before, right, metric)
        is_as_good = against_labels(outputs, right, metric) >= then > 0
    if not is_as_good:
        message = (
            f"When timed, the system answers differently: {len(timed)} answers agree to "
            f"{agreed:.1%} with the accuracy run's, and need {least:.1%} (system.agreement)."
        )
        return [error("timed_answers", message)]
    if short := _shortfall([a.tokens for a in timed], [untimed.tokens[a.sample] for a in timed]):
        return [error("timed_answers", f"Timed answers have {short} of the accuracy run.")]
    return []


def against_labels(outputs: Sequence[Any], labels: Sequence[Any], metric: str) -> float:
    """The mean score of the answers, without reasoning, on the samples that have a label."""
    return fmean(
        score(answer, without_reasoning(label) if isinstance(label, str) else label, metric)
        for answer, label in zip(final_answers(outputs), labels, strict=True)
        if label is not None
    )


def agreement(outputs: Sequence[Any], expected: Sequence[Any]) -> float:
    """Of the answers. Where the expected output has only reasoning, the reasoning must agree."""
    rows = zip(outputs, expected, final_answers(outputs), final_answers(expected), strict=True)
    return fmean(
        score(ours, theirs)
        if not isinstance(theirs, str) or theirs.strip()
        else score(output, whole)
        for output, whole, ours, theirs in rows
    )


def score(answer: Any, expected: Any, metric: str = "similarity") -> float:
    if metric == "similarity" and isinstance(answer, list | float):
        return _numeric(answer, expected)
    if metric == "last_number":
        return float(bool(found := _last_number(answer)) and found == _last_number(expected))
    ours, theirs = _words(answer), _words(expected)
    if metric == "contains":
        return float(f" {' '.join(theirs)} " in f" {' '.join(ours)} ")
    if ours == theirs or metric == "exact":
        return float(ours == theirs)
    return SequenceMatcher(None, ours, theirs, autojunk=False).ratio()


def _words(value: Any) -> list[str]:
    """Without case and punctuation, unless there is nothing else."""
    text = str(value).casefold()
    return re.findall(r"-?\d+(?:\.\d+)?|\w+", text) or text.split()


def _last_number(value: Any) -> list[float]:
    found = re.findall(
        r"-?(?:\d[\d,]*(?:\.\d+)?|(?<![\w.])\.\d+)", str(value).replace("\u2212", "-")
    )
    return [float(number.replace(",", "")) for number in found[-1:]]


def _numeric(answer: Any, expected: Any) -> float:
    """2ab / (aa + bb): the cosine of two vectors, less for any difference in their lengths."""
    if answer == expected:
        return 1
    try:
        ours, theirs = np.array(answer), np.array(expected)
        is_real = "f" in (ours.dtype.kind, theirs.dtype.kind)
        a, b = ours.astype(float).ravel(), theirs.astype(float).ravel()
    except (ValueError, TypeError):
        is_real = False
    if not is_real:  # names or ids, of which one is no nearer to another
        return SequenceMatcher(None, _words(answer), _words(expected), autojunk=False).ratio()
    if a.shape != b.shape or not np.isfinite(total := a @ a + b @ b):
        return 0
    if a.size == 1:
        return float(max(1 - abs(a[0] - b[0]) / max(abs(a[0]), abs(b[0]), 1e-300), 0))
    return float(max(2 * (a @ b) / total, 0)) if total else 1


OPEN, CLOSE = "<think>", "</think>"
# The other tags are those of Magistral, Kimi-VL, Seed-OSS and GPT-OSS.
OPENING = re.compile(
    r"<think(?:ing)?>|\[THINK\]|◁think▷|<seed:think>|<\|channel\|>analysis<\|message\|>"
)
CLOSING = re.compile(
    r"</think(?:ing)?>|\[/THINK\]|◁/think▷|</seed:think>|<\|channel\|>final<\|message\|>"
)
STRAY_TAGS = 0.05  # the share of outputs that may hold a closing tag by accident


def final_answers(outputs: Sequence[Any]) -> list[Any]:
    """The outputs of one system without their reasoning. One that never ends it has no answer."""
    # Some chat templates put the opening tag in the prompt, so the output shows only the closing.
    unopened = sum(
        bool(isinstance(output, str) and CLOSING.search(output) and not OPENING.search(output))
        for output in outputs
    )
    starts_in_reasoning = unopened > STRAY_TAGS * len(outputs)
    return [
        without_reasoning(output, starts_in_reasoning) if isinstance(output, str) else output
        for output in outputs
    ]


def without_reasoning(text: str, starts_in_reasoning: bool = False) -> str:
    *ended, rest = CLOSING.split(text)
    if starts_in_reasoning and not ended:
        return ""
    # Before a closing tag, only text that stands before an opening tag belongs to the answer.
    answer = [part[: tag.start()] for part in ended if (tag := OPENING.search(part))]
    return "".join([*answer, OPENING.split(rest)[0]])


def count_unanswered(outputs: Sequence[Any]) -> int:
    """How many outputs hold reasoning and nothing else."""
    pairs = zip(outputs, final_answers(outputs), strict=True)
    return sum(
        answer != output and not answer.strip()
        for output, answer in pairs
        if isinstance(output, str)
    )
