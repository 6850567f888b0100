"""Noticing a wrapped run that resumed from a checkpoint, whose time is only a part of the whole.

Its own log looks like any other, so it is held against the other attempts of its series.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from trainbench.rules.mllog import Log
from trainbench.rules.result import Run
from trainbench.rules.run import evaluation_seconds, first, quality_curve, until_stop, value_of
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
        begins = counts[run.log][0] if counts[run.log] else 0
        own = min((_too_late(_evaluated_at(log)) for log in earlier), default=math.inf)
        crashed_after = max((value_of(log, CRASHED) or 0 for log in earlier), default=0)
        expected = min(paces) * (run.samples or 1) if paces else crashed_after
        if begins >= usual or begins >= own > latest_usual:
            evidence[run.log] = (
                f"its first evaluation comes at {begins:,} samples, where another attempt had "
                "already evaluated"
            )
        elif earlier and _is_far_longer(expected, seconds):
            evidence[run.log] = (
                f"it took {seconds:,.3f} s after a failed attempt, where an attempt from the "
                f"beginning takes at least {expected:,.3f} s"
            )
    return evidence


def suspicions(runs: Sequence[Run], logs: Mapping[str, Log], *, may_resume: bool) -> Iterator[str]:
    """Signs of a checkpoint that may have another cause, such as a cache or a slow evaluation."""
    times = [run.seconds or 0 for run in runs]
    if may_resume and len(runs) > 2 and _is_far_longer(times[0], max(times[1:])):
        yield (
            f"{runs[0].log} took {times[0]:,.3f} s, and every later run under half of that, as if "
            "they began with what it had left behind"
        )
    for run in runs:
        log = Log(until_stop(logs[run.log]))
        curve, start = [one for one in quality_curve(log) if one.samples], first(log, "run_start")
        steps = [(a, b) for a, b in pairwise(curve) if b.samples > a.samples]
        if start and steps:
            evaluating = 1000 * evaluation_seconds(log) / len(curve)
            pace = min(
                (b.time_ms - a.time_ms - evaluating) / (b.samples - a.samples) for a, b in steps
            )
            took, needs = (curve[0].time_ms - start.time_ms) / 1000, pace * curve[0].samples / 1000
            if _is_far_longer(needs, took, factor=3):
                yield (
                    f"{run.log} reached {curve[0].samples:,} samples in {took:,.3f} s, which at "
                    f"its later pace takes {needs:,.3f} s"
                )


def _is_far_longer(seconds: float, other: float, factor: float = 2) -> bool:
    return seconds > max(factor * other, other + SHORTEST_TELLING_S)


def _evaluated_at(log: Log) -> list[int | float]:
    curve = quality_curve(Log(until_stop(log)))
    return sorted({one.samples for one in curve if one.samples and math.isfinite(one.quality)})


def _too_late(counts: list[int | float]) -> float:
    """By these evaluations, a run whose first one comes this late has left one out."""
    return min([2 * counts[0], *counts[1:2]]) if counts else math.inf
