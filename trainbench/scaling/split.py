"""Speed-up, efficiency, and what the time lost against perfect scaling went to."""

from collections import Counter
from collections.abc import Sequence

from trainbench.core.statistics import Estimate, around
from trainbench.scaling.point import PARTS, Measured


def compared(points: Sequence[Measured]) -> list[Measured]:
    """Each against the first of the smallest points of its line that have a figure.

    A point that is the only one of its line has no speed-up and no efficiency.
    """
    measured = sorted((one for one in points if one.samples_per_s), key=lambda one: one.ranks)
    baselines = {point.line: point for point in reversed(measured)}
    counts = Counter(point.line for point in measured)
    return [
        _against(one, baselines[one.line]) if one.samples_per_s and counts[one.line] > 1 else one
        for one in points
    ]


def _against(point: Measured, base: Measured) -> Measured:
    assert point.samples_per_s and base.samples_per_s
    growth = point.ranks / base.ranks
    throughput = point.samples_per_s / base.samples_per_s / growth
    convergence = (
        round(base.samples / point.samples, 12) if base.samples and point.samples else None
    )
    needed = convergence or 1  # the share of this point's samples that the baseline needs too
    speedup = around(throughput * needed * growth, point.repeats, base.repeats)
    if point is base:
        speedup = Estimate(value=1)
    # Each part's cost per sample beyond the baseline's, over the samples that both need.
    ours, theirs = point.shares, base.shares
    if ours.keys() != theirs.keys():
        ours = theirs = {"training": 1.0}
    lost = {
        name: needed * (ours[name] - theirs[name] * throughput) for name in PARTS if name in ours
    }
    if convergence:
        lost["convergence"] = 1 - convergence
    return point.replace(
        baseline=base.name,
        speedup=speedup,
        efficiency=speedup.times(1 / growth),
        throughput_efficiency=throughput,
        convergence_efficiency=convergence,
        lost=lost,
        lost_seconds={name: share * point.seconds for name, share in lost.items()}
        if point.seconds
        else {},
    )
