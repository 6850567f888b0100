"""The accuracy gate, and the tests for a system that cheats."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from scipy.special import bdtr

from trainbench.config.inference import Accuracy
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error, warning
from trainbench.core.models import Frozen, Stored
from trainbench.inference.reasoning import count_unanswered
from trainbench.inference.scoring import against_labels, agreement
from trainbench.inference.trial import Answer, Outcome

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


class Gate(Frozen):
    target: float
    measure: str  # the metric against the right answers, or "agreement" with the reference's
    score: float | None = None
    reference: float | None = None

    @property
    def percent(self) -> float | None:
        return (
            100 * self.score / self.reference if self.reference and self.score is not None else None
        )


def gate(
    ours: Answers, reference: Answers | None, labels: Sequence[Any], settings: Accuracy
) -> tuple[Gate, list[Finding]]:
    if reference and reference.data != ours.data:
        raise BadInput("The reference answered other samples. Give both the same traffic and seed.")
    found = Gate(target=settings.target, measure="agreement")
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
