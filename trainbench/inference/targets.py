"""Judging a data set's scores against a preset's accuracy targets."""

import math
from collections.abc import Collection, Mapping

from trainbench.config.inference import Accuracy, Target
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error
from trainbench.inference.result import AccuracyCheck, Score

TOKENS = "tokens_per_sample"  # the harness counts this score, for any system that generates tokens


def needs_reference(settings: Accuracy) -> bool:
    """Whether a target is relative to a score that has to be measured."""
    return any(not (one.between or one.reference) for one in settings.targets.values())


def require_known_scores(targets: Collection[str], scores: Collection[str]) -> None:
    if unknown := set(targets) - set(scores):
        raise BadInput(
            f"accuracy.targets has {min(unknown)}, but the scores are {', '.join(scores)}."
        )


def check_targets(
    scores: Mapping[str, float], of_reference: Mapping[str, float], settings: Accuracy
) -> tuple[AccuracyCheck, list[Finding]]:
    """`of_reference` has the measured reference's scores. The first target is the headline."""
    targets = {n: one for n, one in settings.targets.items() if n in scores or not one.optional}
    if not targets:
        raise BadInput(f"accuracy.targets must name one of the scores {', '.join(scores)}.")
    require_known_scores(targets, scores)
    judged = [
        _judged(name, scores[name], target, of_reference.get(name), settings.target)
        for name, target in targets.items()
    ]
    others = [Score(name=name, value=scores[name]) for name in scores if name not in targets]
    first = judged[0]
    check = AccuracyCheck(
        target=settings.target,
        measure=first.name,
        score=first.value,
        reference=first.reference,
        scores=[*judged, *others],
    )
    misses = (score for score in judged if not score.is_met)
    return check, [error("accuracy", f"The system misses a target: {miss}.") for miss in misses]


def _judged(
    name: str, value: float, target: Target, measured: float | None, percent: float
) -> Score:
    if not math.isfinite(value):
        raise BadInput(f"The score {name} is {value}, so the system's outputs cannot be judged.")
    if target.between:
        return Score(name=name, value=value, low=target.between[0], high=target.between[1])
    reference = target.reference or measured
    if reference is None:
        return Score(name=name, value=value)
    if reference <= 0:
        raise BadInput(f"The reference's {name} is {reference:g}, so any system would pass.")
    at_least = target.at_least or (None if target.at_most else percent)
    return Score(
        name=name,
        value=value,
        reference=reference,
        low=at_least and reference * at_least / 100,
        high=target.at_most and reference * target.at_most / 100,
    )
