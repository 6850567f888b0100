"""Finds runs whose own evaluations show that they did not begin with an untrained model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import pstdev

from trainbench.config.benchmark import Target
from trainbench.rules.run import Evaluation

# A lead is measured as a share of the first run's progress from there to its end.
MIN_LEAD = 0.25
# It must exceed both of these, unless the leader starts exactly where another run has been.
CLEAR_LEAD = 0.5
NOISE_DEVIATIONS = 8  # standard deviations among the runs that lead, or among those that do not


def measured(curve: Sequence[Evaluation], target: Target | None) -> list[Evaluation]:
    """The finite evaluations, without a placeholder at 0 samples, such as a loss of 0."""
    points = [point for point in curve if math.isfinite(point.quality)]
    trained = [point for point in points if point.samples]
    if target and trained and not target.is_met_by(trained[0].quality):
        return [point for point in points if point.samples or not target.is_met_by(point.quality)]
    return points


def head_starts(curves: Mapping[str, Sequence[Evaluation]], target: Target | None) -> Iterator[str]:
    """Say why runs seem to have begun partly trained. `curves` are in launch order, by log."""
    qualities = {
        name: {point.samples: point.quality for point in points}
        for name, curve in curves.items()
        if (points := measured(curve, target))
    }
    for name, run in qualities.items():
        if target and 0 in run and target.is_met_by(run[0]):
            yield f"{name} met the target with {run[0]:.4g} at 0 samples, before any training"
    if len(qualities) > 1:
        yield from _lead_over_first_run(qualities)


def _lead_over_first_run(qualities: Mapping[str, Mapping[float, float]]) -> Iterator[str]:
    """Later runs may start where the first one was when it saved a checkpoint."""
    (first_name, first), *later = qualities.items()
    samples = min(set(first).intersection(*(run for _, run in later)), default=math.inf)
    course = [first[count] for count in sorted(first) if count >= samples]
    # Once training has begun, luck alone may put a run one evaluation ahead.
    steps = 2 if samples else 1
    if len(course) <= steps or course[0] == course[-1]:
        return

    def share(quality: float) -> float:
        return (quality - course[0]) / (course[-1] - course[0])

    shares = {name: share(run[samples]) for name, run in qualities.items()}
    mark = max(MIN_LEAD, min(map(share, course[steps:])))
    leaders = [name for name, run in later if shares[name] >= mark and max(run) < max(first)]
    if not leaders or (samples and len(leaders) < max(len(later), 2)):
        return
    ahead = [shares[name] for name in leaders]
    behind = [shares[name] for name in shares if name not in leaders]
    noise = NOISE_DEVIATIONS * max(pstdev(ahead), pstdev(behind))
    quality, *others = (qualities[name][samples] for name in leaders)
    is_repeat = not samples and quality in (*course, *others)
    if is_repeat or min(ahead) - max(behind) > max(CLEAR_LEAD, noise):
        yield (
            f"at {samples:,.0f} samples, {first_name} has the quality {course[0]:.4g}, and "
            f"{leaders[0]} already has {quality:.4g}"
        )
