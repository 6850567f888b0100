"""Finds a stretch of runs, or of the steps of one run, that was slower than the rest.

It looks at the time per sample without evaluations, so luck in convergence does not count. Neither
does a slow start of a run or of the series, which cannot be told from a warm-up.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations, pairwise
from operator import mul
from statistics import fmean, median, median_low
from typing import NamedTuple

from trainbench.core.findings import Finding, warning
from trainbench.disturbance.significance import MIN_LOST_S, is_above
from trainbench.rules.mllog import Log
from trainbench.rules.run import last, number, until_stop

# The smallest slow-down that is reported. A CPU's speed changes with its clock and its neighbours.
MIN_GPU_SLOWDOWN, MIN_CPU_SLOWDOWN = 0.05, 0.3
MIN_EXTENT = 0.25  # it must cost as much as that slow-down would in this share of the time
WARM_UP_SHARE = 0.1  # of each run, which is left out
SEGMENTS = 16  # a run is cut into this many, because the times of single steps are correlated
MIN_SEGMENTS = 3  # on either side of a change within a run, so that one stall is not a drift


class Pace(NamedTuple):
    """The speed of one run over time."""

    name: str  # such as "run 3"
    seconds: Sequence[float]  # per unit of work, for each stretch of the run
    work: Sequence[float]  # of each stretch, in steps or in samples

    @property
    def total_s(self) -> float:
        return float(sum(map(mul, self.seconds, self.work)))

    def segments(self) -> list[float]:
        """The logarithm of the seconds per unit of work in equal parts, after the warm-up."""
        count = len(self.seconds)
        first = min(math.ceil(WARM_UP_SHARE * count), count - 1)
        parts = min(count - first, SEGMENTS)
        ends = [first + (count - first) * part // parts for part in range(parts + 1)]
        return [math.log(fmean(self.seconds[a:b], self.work[a:b])) for a, b in pairwise(ends)]


def pace_of_log(name: str, log: Log) -> Pace:
    """The pace between the evaluations that a log has, without them if it logs their start."""
    events = until_stop(log)
    start = last(events, "run_start")
    seconds, work = [], []
    since_ms, samples_before, until_ms = number(start and start.time_ms), 0.0, None
    for event in events[events.index(start) :] if start else []:
        if (now := number(event.time_ms)) is None or since_ms is None:
            continue
        samples = number(event.metadata.get("samples_count", event.metadata.get("epoch_num")))
        if event.key == "eval_start":
            until_ms = now
        elif event.key == "eval_stop" and until_ms is None:
            since_ms = now
        elif event.key == "eval_accuracy" and samples is not None:
            length_ms = (until_ms or now) - since_ms
            if samples > samples_before and length_ms > 0:
                work.append(samples - samples_before)
                seconds.append(length_ms / 1000 / work[-1])
            since_ms, samples_before, until_ms = now, max(samples, samples_before), None
    return Pace(name, seconds, work)


class Stretch(NamedTuple):
    """The items from `start` up to `end`, which are slower than the others."""

    start: int
    end: int
    candidates: int  # the number of stretches that it was picked from

    def split(self, values: Sequence[float]) -> tuple[Sequence[float], Sequence[float]]:
        return values[self.start : self.end], [*values[: self.start], *values[self.end :]]

    def slowdown(self, logarithms: Sequence[float]) -> float:
        inside, outside = self.split(logarithms)
        # Of two items the faster counts, so that a slow first run does not blame the second.
        return math.exp(median_low(inside) - median(outside)) - 1


def drift(paces: Sequence[Pace], *, on_gpus: bool) -> Iterator[Finding]:
    """Give at most one warning: of a drift between the runs, or else of one within them."""
    paces = [pace for pace in paces if pace.seconds and min(pace.seconds) > 0]
    min_slowdown = MIN_GPU_SLOWDOWN if on_gpus else MIN_CPU_SLOWDOWN
    total_s = sum(pace.total_s for pace in paces)
    min_cost_s = max(MIN_EXTENT * _lost_share(min_slowdown) * total_s, MIN_LOST_S)
    for find in (_between_runs, _within_runs):
        if message := find(paces, min_slowdown, min_cost_s):
            yield warning("drift", message)
            return


def _between_runs(paces: Sequence[Pace], min_slowdown: float, min_cost_s: float) -> str | None:
    segments = [pace.segments() for pace in paces]
    levels = list(map(median, segments))
    bounds = combinations(range(len(paces) + 1), 2)
    stretch = _slowest(levels, [(start, end) for start, end in bounds if end > 1])
    if not stretch or (slowdown := stretch.slowdown(levels)) < min_slowdown:
        return None
    slow = paces[stretch.start : stretch.end]
    if _lost_share(slowdown) * sum(pace.total_s for pace in slow) < min_cost_s:
        return None
    # A few runs cannot show how much runs differ by chance, so a large change is also accepted if
    # it stands out from the variation within the runs.
    ends = [0, *accumulate(map(len, segments))]
    of_segments = Stretch(ends[stretch.start], ends[stretch.end], stretch.candidates)
    is_large = slowdown >= 2 * min_slowdown
    if not (
        is_above(*stretch.split(levels), stretch.candidates)
        or (is_large and _stands_out(of_segments, [one for run in segments for one in run]))
    ):
        return None
    which = slow[0].name if len(slow) == 1 else f"{slow[0].name} to {slow[-1].name}"
    return f"The speed changed: {which} took {slowdown:.0%} longer per sample than the others."


def _within_runs(paces: Sequence[Pace], min_slowdown: float, min_cost_s: float) -> str | None:
    found = []
    for pace in paces:
        segments = pace.segments()
        bounds = combinations(range(MIN_SEGMENTS, len(segments) + 1), 2)
        stretch = _slowest(segments, [(a, b) for a, b in bounds if b - a >= MIN_SEGMENTS])
        if not stretch or (slowdown := stretch.slowdown(segments)) < min_slowdown:
            continue
        if _stands_out(stretch._replace(candidates=stretch.candidates * len(paces)), segments):
            times = list(map(math.exp, segments))
            slow_share = sum(times[stretch.start : stretch.end]) / sum(times)
            start = WARM_UP_SHARE + (1 - WARM_UP_SHARE) * stretch.start / len(segments)
            cost_s = _lost_share(slowdown) * slow_share * pace.total_s
            found.append((cost_s, pace.name, slowdown, start))
    if sum(cost_s for cost_s, *_ in found) < min_cost_s:
        return None
    _, name, slowdown, start = max(found)
    message = (
        f"The speed changed within {name}: from {start:.0%} of the way, it took {slowdown:.0%} "
        "longer per sample."
    )
    if others := [other for _, other, *_ in found if other != name]:
        message += f" It also changed within {', '.join(others)}."
    return message


def _stands_out(stretch: Stretch, values: Sequence[float]) -> bool:
    return is_above(*stretch.split(values), stretch.candidates)


def _slowest(values: Sequence[float], bounds: list[tuple[int, int]]) -> Stretch | None:
    """Of the stretches with these bounds, the one that lies most clearly above the other values."""
    count, sums = len(values), [0, *accumulate(values)]
    bounds = [(start, end) for start, end in bounds if end - start < count]

    def contrast(bound: tuple[int, int]) -> float:
        inside = bound[1] - bound[0]
        excess = sums[bound[1]] - sums[bound[0]] - sums[-1] * inside / count
        return excess / math.sqrt(inside * (count - inside))

    return Stretch(*max(bounds, key=contrast), len(bounds)) if bounds else None


def _lost_share(slowdown: float) -> float:
    """The share of a slowed stretch's time that the slow-down added."""
    return slowdown / (1 + slowdown)
