"""Noticing a wrapped run that resumed from a checkpoint, whose time is only a part of the whole.

Its own log looks like any other, so it is held against the other attempts of its series.
"""

import math
from collections.abc import Mapping, Sequence

from trainbench.rules.mllog import Log
from trainbench.rules.result import Run
from trainbench.rules.run import quality_curve, until_stop, value_of
from trainbench.series.receipts import CRASHED

SHORTEST_TELLING_S = 0.5  # a smaller difference between two runs may be the scheduler's


def resumed_runs(
    runs: Sequence[Run], logs: Mapping[str, Log], abandoned: Mapping[str, list[Log]]
) -> dict[str, str]:
    """The evidence, by the log's name. `runs` have converged, and `abandoned` attempts failed."""
    counts = {run.log: _evaluated_at(logs[run.log]) for run in runs}
    usual = min((_too_late(one) for one in counts.values() if len(one) > 1), default=math.inf)
    first_tries = [run for run in runs if not abandoned.get(run.log)]
    paces = [(run.seconds or 0) / (run.samples or 1) for run in first_tries]
    latest_usual = max((counts[run.log][0] for run in first_tries if counts[run.log]), default=0)
    evidence = {}
    for run in runs:
        earlier, seconds = abandoned.get(run.log, []), run.seconds or 0
        first = counts[run.log][0] if counts[run.log] else 0
        own = min((_too_late(_evaluated_at(log)) for log in earlier), default=math.inf)
        crashed_after = max((value_of(log, CRASHED) or 0 for log in earlier), default=0)
        expected = min(paces) * (run.samples or 1) if paces else crashed_after
        if first >= usual or first >= own > latest_usual:
            evidence[run.log] = (
                f"its first evaluation comes at {first:,} samples, where another attempt had "
                "already evaluated"
            )
        elif earlier and expected > max(2 * seconds, seconds + SHORTEST_TELLING_S):
            evidence[run.log] = (
                f"it took {seconds:,.3f} s after a failed attempt, where an attempt from the "
                f"beginning takes at least {expected:,.3f} s"
            )
    return evidence


def _evaluated_at(log: Log) -> list[int | float]:
    curve = quality_curve(Log(until_stop(log)))
    return sorted({one.samples for one in curve if one.samples and math.isfinite(one.quality)})


def _too_late(counts: list[int | float]) -> float:
    """By these evaluations, a run whose first one comes this late has left one out."""
    return min([2 * counts[0], *counts[1:2]]) if counts else math.inf
