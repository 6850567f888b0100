"""Checks a wrapped command's timestamps against the times at which its lines arrived.

After each line that bears on the run's time, the driver logs an arrival event. It says which
process printed the line, when the command was launched and when the line arrived, by the clock of
that node. A line may arrive late, but cannot be written before the launch or after its arrival.
"""

import math
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from trainbench.rules.mllog import Event, Log
from trainbench.rules.run import evaluation_of, number

# The MLLOG keys of events that the driver adds to a command's log.
PREFIX = "trainbench_"
ARRIVAL_KEY = "trainbench_received"
ENDED_KEY = "trainbench_ended"  # why a run ended without a run_stop
CRASHED_KEY = "trainbench_crashed"  # how many seconds after run_start the command failed
SKEW_KEY = "trainbench_clock_skew_ms"  # only in logs of format 1
TIMED_KEYS = ("run_start", "run_stop", "eval_accuracy")

SKEW_LIMIT_MS = 250  # the precision with which the driver can compare two nodes' clocks
ROUNDING_MS = 1000  # a script may cut its timestamps to whole seconds
DRIFT = 0.001  # how fast two clocks may drift apart: twice NTP's maximum slew rate
JITTER_MS = 100  # the delay of a line that is not buffered
MAX_OFFSET_MS = 26 * 3600_000  # the span of the time zones
SHORTEST_RUN_S = 0.002
MS_PER_UNIT = {"seconds": 1e3, "microseconds": 1e-3, "nanoseconds": 1e-6}


class Line(NamedTuple):
    """An event and its arrival. All times are in milliseconds."""

    event: Event
    launched: float
    received: float

    @property
    def logged(self) -> float:
        return self.event.time_ms

    def fits(self, time_ms: float) -> bool:
        """Whether the line can have been written at that time."""
        latest = self.received + SKEW_LIMIT_MS + DRIFT * (self.received - self.launched)
        return self.launched - ROUNDING_MS <= time_ms <= latest


class Offset(NamedTuple):
    """The range of milliseconds by which a process's clock may be ahead of its node's."""

    low: float
    high: float
    is_confirmed: bool  # the timestamps fit the attempt, or kept pace with the lines' arrival

    def overlaps(self, other: "Offset") -> bool:
        return self.low <= other.high and other.low <= self.high


class Timing(NamedTuple):
    seconds: float | None = None  # from the first run_start to the last run_stop
    problem: str | None = None  # why the log has no time that can be believed
    stop_lag_s: float = 0  # how much later run_stop arrived than its timestamp says
    offset: Offset | None = None  # of the process whose clock is the least certain


class _Implausible(Exception):
    """A log contradicts what the driver saw."""


def timing_of(log: Log, *, dated_back: bool = False) -> Timing:
    """Time a log by its arrival events. With `dated_back`, evaluations may outlast run_stop."""
    by_process: defaultdict[int, list[Line]] = defaultdict(list)
    for event, arrival in pairwise(log.events):
        if arrival.key == ARRIVAL_KEY:
            line = Line(event, arrival.metadata["launched_ms"], arrival.time_ms)
            by_process[arrival.metadata["process"]].append(line)
    processes = [
        lines for lines in by_process.values() if _with_keys(lines, "run_start", "run_stop")
    ]
    try:
        return _timed(processes, dated_back)
    except _Implausible as implausible:
        return Timing(problem=str(implausible))


def _timed(processes: list[list[Line]], dated_back: bool) -> Timing:
    starts, ends, lags, offsets = [], [], [0.0], []
    for lines in processes:
        _require_one_run(lines)
        offsets.append(_offset_of(lines))
        # All nodes were asked at one moment, so their launch times differ by their clock skew.
        skew = lines[0].launched - processes[0][0].launched
        offset = offsets[-1].low + (skew if abs(skew) > SKEW_LIMIT_MS else 0)
        start, stop = _with_keys(lines, "run_start"), _with_keys(lines, "run_stop")
        starts += [line.logged - offset for line in start]
        if stop:
            timed = [] if dated_back else lines[: lines.index(stop[0])]
            ends += [line.logged - offset for line in (*stop, *_with_keys(timed, "eval_accuracy"))]
        if start and stop:
            between_arrivals = stop[0].received - start[0].received
            lags.append(between_arrivals - (stop[0].logged - start[0].logged))
    if not (starts and ends):
        return Timing()
    seconds, lag = (max(ends) - min(starts)) / 1000, 0 if dated_back else max(lags) / 1000
    _require_no_earlier_training(processes)
    if seconds < 0:
        raise _Implausible(f"run_stop is {-seconds:,.3f} s before run_start")
    if seconds < SHORTEST_RUN_S:
        raise _Implausible(
            "it took no time, as when a script prints its whole log after the training"
        )
    if lag > 10 * seconds + 1:  # no buffer delays a line by ten times the length of the run
        raise _Implausible(
            f"its timestamps are {seconds:,.3f} s apart, and run_stop arrived "
            f"{seconds + lag:,.3f} s after run_start"
        )
    return Timing(seconds, None, lag, min(offsets, key=lambda offset: offset.is_confirmed))


def _with_keys(lines: list[Line], *keys: str) -> list[Line]:
    return [line for line in lines if line.event.key in keys]


def _require_one_run(lines: list[Line]) -> None:
    stopped = math.inf
    for line in lines:
        if line.event.key == "run_stop":
            stopped = min(stopped, line.logged)
        elif line.event.key == "run_start" and line.logged > stopped:
            raise _Implausible(
                "it holds more than one run, as when a script appends to one file and prints it"
            )


def _require_no_earlier_training(processes: list[list[Line]]) -> None:
    for lines in processes:
        starts = _with_keys(lines, "run_start")
        for line in lines[: lines.index(starts[0])] if starts else ():
            if (evaluation := evaluation_of(line.event)) and evaluation.samples:
                raise _Implausible(
                    f"it had trained on {evaluation.samples:,} samples before run_start"
                )


def _offset_of(lines: list[Line]) -> Offset:
    if all(line.fits(line.logged) for line in lines):
        return Offset(0, 0, is_confirmed=True)
    for unit, factor in MS_PER_UNIT.items():
        if all(line.fits(line.logged * factor) for line in lines):
            raise _Implausible(f"its time_ms holds {unit}, and must hold milliseconds")
    times = [line.logged for line in lines]
    if not all(number(time) is not None for time in times):
        raise _Implausible("its time_ms is not a time")
    span, lasted = max(times) - min(times), lines[-1].received - lines[0].launched
    low = max(line.logged - line.received for line in lines)
    high = min(times) - lines[0].launched + JITTER_MS + DRIFT * lasted
    if low > high:
        raise _Implausible(
            f"its timestamps span {span / 1000:,.3f} s and lie outside the attempt, which had "
            f"lasted {lasted / 1000:,.3f} s. It is a recorded log, or its clock was set"
        )
    # A clock that is merely wrong still keeps pace with the lines as they arrive.
    between_arrivals = lines[-1].received - lines[0].received
    kept_pace = abs(between_arrivals - span) < min(max(JITTER_MS, 0.05 * span), span / 2)
    if not kept_pace and abs(low) > MAX_OFFSET_MS:
        raise _Implausible(
            f"its timestamps are {abs(low) / 86_400_000:,.0f} days off its node's clock, and did "
            "not keep pace with it. It is a recorded log, or time_ms is not in milliseconds"
        )
    return Offset(low, high, kept_pace)
