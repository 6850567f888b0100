"""The RCP check: did the runs converge suspiciously faster than the reference runs?

RCP stands for reference convergence point. The check follows the official checker step for step,
with one addition for trainbench's own tables, which record their evaluation interval: a series may
always converge one evaluation earlier than the median reference run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median_low, pstdev
from typing import NamedTuple

from trainbench.rules.rcp_table import RcpPoint, RcpTable
from trainbench.rules.result import RcpCheck
from trainbench.rules.scoring import olympic_mean

SIGNIFICANCE = 0.05
BISECTION_TOLERANCE = 1e-4
SIMULATED_SERIES = 20_000
GRID = 60  # the simulation tries this many standard deviations, and as many means for each


@dataclass(frozen=True)
class Rules:
    """How a benchmark's runs are counted."""

    runs: int
    drop: int = 1  # how many of the fastest runs are dropped, and how many of the slowest
    rcp_applies: bool = True
    rcp_allowance: float = 0  # subtracted from the lowest acceptable mean
    unconverged_samples: float = math.inf  # what the RCP check counts for a failed run
    # False for official benchmarks: their summarizer times a compliant run whatever its status.
    only_converged_runs_are_timed: bool = True


class Reference(NamedTuple):
    """The statistics of the reference runs at one batch size."""

    batch_size: int
    mean: float
    deviation: float
    size: int  # the sample size in the t-test
    min_margin: float = 0  # the limit lies at least this far below the mean


def check(
    table: RcpTable, batch_size: int, counts: Sequence[float], rules: Rules, *, strict: bool = False
) -> RcpCheck:
    """Test convergence counts, infinite for a run that did not converge, against a table."""
    reference = reference_for(table, batch_size, rules, strict=strict)
    if reference is None:
        return RcpCheck(status="missing", table=table.digest)
    mean = olympic_mean(counts, rules.drop)
    if not 0 < mean < math.inf:
        return RcpCheck(status="not_applicable", table=table.digest)
    # With fewer runs than required the mean is noisier, so use the limit for that many runs.
    runs = min(len(counts), rules.runs)
    limit = lowest_acceptable_mean(reference, runs) - rules.rcp_allowance
    below_table = batch_size < reference.batch_size
    passed = mean >= limit or math.isclose(mean, limit, rel_tol=1e-12)
    return RcpCheck(
        status="pass" if passed else "missing" if below_table else "fail",
        factor=max(reference.mean / mean, 1.0) if passed else 1.0,
        table=table.digest,
        mean=mean,
        reference_mean=reference.mean,
        limit=limit,
    )


def reference_for(
    table: RcpTable, batch_size: int, rules: Rules, *, strict: bool = False
) -> Reference | None:
    """Find or interpolate the reference for a batch size.

    Below the table's smallest batch size, that one is used. Above its largest there is none.
    `strict` uses the table's true lower envelope, where the official checker prunes only once.
    """
    pruning = lower_envelope if strict else prune
    points = pruning(references(table, rules.drop))
    if batch_size <= points[0].batch_size:
        return points[0]
    for low, high in pairwise(points):
        if batch_size == high.batch_size:
            return high
        if batch_size < high.batch_size:
            return interpolate(low, high, batch_size)._replace(size=2 * rules.runs)
    return None


def references(table: RcpTable, drop: int) -> list[Reference]:
    return [reference_of(point, drop) for point in table.points]


def reference_of(point: RcpPoint, drop: int) -> Reference:
    mean = olympic_mean(point.counts, drop)
    one_evaluation_early = median_low(point.counts) - point.eval_interval
    return Reference(
        point.batch_size,
        mean,
        pstdev(point.counts),  # of all runs, as in the checker; the rules' example drops two
        len(point.counts) - 2 * drop,
        min_margin=mean - one_evaluation_early if point.eval_interval else 0,
    )


def interpolate(low: Reference, high: Reference, batch_size: int) -> Reference:
    def between(start: float, end: float) -> float:
        slope = (end - start) / (high.batch_size - low.batch_size)
        return slope * (batch_size - low.batch_size) + start

    mean, deviation = between(low.mean, high.mean), between(low.deviation, high.deviation)
    margin = between(low.min_margin, high.min_margin)
    return Reference(batch_size, mean, deviation, size=0, min_margin=margin)


def prune(points: list[Reference]) -> list[Reference]:
    """Drop points that converge more slowly than the line between their neighbours.

    Like the official checker, this starts at the fastest point and makes only one pass.
    """
    fastest = points.index(min(points, key=lambda point: point.mean))
    kept = [points[fastest]]
    for point, following in pairwise(points[fastest + 1 :]):
        if point.mean <= interpolate(kept[-1], following, point.batch_size).mean:
            kept.append(point)
    return kept if kept[-1] is points[-1] else [*kept, points[-1]]


def lower_envelope(points: list[Reference]) -> list[Reference]:
    """Prune until no more points are dropped, as the text of the rules describes."""
    pruned = prune(points)
    return pruned if len(pruned) == len(points) else lower_envelope(pruned)


def lowest_acceptable_mean(reference: Reference, runs: int) -> float:
    # Allow at least `min_margin`: counts are rounded up to whole evaluations, which can hide all
    # the spread that a t-test needs.
    return min(_t_test_limit(reference, runs), reference.mean - reference.min_margin)


def _t_test_limit(reference: Reference, runs: int) -> float:
    """Return the mean below which a one-sided t-test finds the runs faster than the reference."""
    from scipy.special import stdtrit  # slow to import, and most commands never need it

    if reference.deviation == 0:
        return reference.mean
    trimmed = runs - 2  # the checker subtracts 2 even where more runs are dropped
    error = reference.deviation * math.sqrt(1 / reference.size + 1 / trimmed)
    exact = reference.mean + stdtrit(reference.size + trimmed - 2, SIGNIFICANCE) * error
    # The checker bisects to a fixed tolerance, which matters for tables that count epochs.
    low, high = 0.0, reference.mean
    while high - low > BISECTION_TOLERANCE and low < (middle := (low + high) / 2) < high:
        low, high = (low, middle) if middle > exact else (middle, high)
    return (low + high) / 2


def false_alarm_rate(point: RcpPoint, rules: Rules, limit: float) -> float:
    """Estimate how often an honest series has a mean below `limit`, and so fails by bad luck.

    The samples that a run needs are modelled as normally distributed, and rounded up to a whole
    evaluation. A few reference runs leave the mean and the deviation uncertain, so each simulated
    series draws both from their posterior distribution. A bootstrap would not do, because it never
    gives a count below the lowest of the reference runs.
    """
    import numpy as np
    from scipy.special import ndtr

    # Everything below is measured in evaluations from the median run.
    origin, step = median_low(point.counts), _count_resolution(point)
    counts = [round((count - origin) / step) for count in point.counts]
    values, repeats = np.unique(counts, return_counts=True)

    # The usual uninformative prior: flat in the mean and in the logarithm of the deviation.
    spread = max(pstdev(counts), 0.25)
    deviations = np.geomspace(spread / 4, spread * 6, GRID)[:, None]
    widths = 4 * deviations / len(counts) ** 0.5 + 0.5
    means = fmean(counts) - 0.5 + widths * np.linspace(-1, 1, GRID)
    log_weights = np.log(widths) + np.zeros_like(means)
    for value, times in zip(values, repeats, strict=True):
        chance = ndtr((value - means) / deviations) - ndtr((value - 1 - means) / deviations)
        log_weights += times * np.log(np.maximum(chance, 1e-300))
    weights = np.exp(log_weights - log_weights.max()).ravel()

    random = np.random.default_rng(0)  # so that a table always gives the same estimate
    drawn = random.choice(weights.size, (SIMULATED_SERIES, 1), p=weights / weights.sum())
    noise = random.standard_normal((SIMULATED_SERIES, rules.runs))
    runs = np.ceil(means.ravel()[drawn] + deviations.ravel()[drawn // GRID] * noise)
    olympic_means = np.sort(runs)[:, rules.drop : rules.runs - rules.drop].mean(axis=1)
    return float(np.mean(olympic_means < (limit - origin) / step - 1e-9))


def _count_resolution(point: RcpPoint) -> float:
    """Return the evaluation interval, or the smallest gap between counts if none is recorded."""
    gaps = [high - low for low, high in pairwise(sorted(set(point.counts)))]
    step = point.eval_interval or min(gaps, default=point.counts[0] / 100)
    return max(step, pstdev(point.counts) / 100)  # a finer step would only add rounding errors
