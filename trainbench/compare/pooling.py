"""Compares B with several earlier results at once, whose spread shows how much nights differ."""

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean, variance

from trainbench.compare.pair import Pair
from trainbench.core.statistics import CONFIDENCE, Ratio

MIN_POOLED = 3  # the spread of two results gives an interval that is too wide to pass any gate
# These findings say that an interval lacks the variation between jobs, which a pooled one has.
ABOUT_ONE_JOB = ("no_interval", "within_job")


def pooled(pairs: Sequence[Pair], b_with_itself: Pair) -> Pair:
    """Merge the pairs of B with each earlier result, newest first, all of which have a ratio.

    The list of changes is that since the newest. `b_with_itself` gives the noise within B.
    """
    ratio = _pooled_ratio([pair.ratio for pair in pairs], b_with_itself.ratio)
    system, convergence = ratio, None
    if all(pair.convergence for pair in pairs):
        system = _pooled_ratio([pair.system for pair in pairs], b_with_itself.system)
        convergence = _pooled_ratio([pair.convergence for pair in pairs], b_with_itself.convergence)
    latest, by_time_per_sample = pairs[0], all(pair.by_time_per_sample for pair in pairs)
    # A finding that the latest result does not share says which earlier one it is about.
    findings = dict.fromkeys(
        finding if finding.file or finding in latest.findings else finding.replace(file=pair.a)
        for pair in pairs
        for finding in pair.findings
    )
    return latest.replace(
        a=f"the geometric mean of {len(pairs)} results, up to {latest.a}",
        a_value=geometric_mean(pair.a_value for pair in pairs),
        ratio=ratio,
        system=system,
        convergence=convergence,
        by_time_per_sample=by_time_per_sample,
        over_latest=latest.system if by_time_per_sample else latest.ratio,
        a_failed_runs=sum(pair.a_failed_runs for pair in pairs),
        findings=[finding for finding in findings if finding.code not in ABOUT_ONE_JOB],
    )


def _pooled_ratio(of_each: Sequence[Ratio | None], of_b: Ratio | None) -> Ratio:
    """The geometric mean of the ratios, with a prediction interval.

    B is one more night, so it varies as much as the earlier nights do among themselves, or as
    much as its own runs show if that is more. The baseline's mean adds its own error.
    """
    ratios = [ratio for ratio in of_each if ratio]
    logs = [math.log(ratio.centre) for ratio in ratios]
    between_nights = variance(logs)
    within_b = of_b.log_error**2 / 2 if of_b and of_b.log_error else 0  # it counts B twice
    return Ratio(
        value=geometric_mean(ratio.value for ratio in ratios),
        centre=math.exp(fmean(logs)),
        log_error=math.sqrt(max(between_nights, within_b) + between_nights / len(logs)),
        freedom=len(logs) - 1,
    ).at(CONFIDENCE)
