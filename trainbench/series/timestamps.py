"""Checks a wrapped command's timestamps against the times at which its lines arrived.

After each line that bears on the run's time, the driver logs an arrival event. It says which
process printed the line, when the command was launched and when the line arrived, by the clock of
that node. A line may arrive late, but cannot be written before the launch or after its arrival.
"""

import math
import re
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from trainbench.config.benchmark import Target
from trainbench.rules.mllog import Event, Log
from trainbench.rules.run import evaluation_of, first, number, until_stop

# The MLLOG keys of events that the driver adds to a command's log.
PREFIX = "trainbench_"
ARRIVAL_KEY = "trainbench_received"
ENDED_KEY = "trainbench_ended"  # why a run ended without a run_stop
CRASHED_KEY = "trainbench_crashed"  # how many seconds after run_start the command failed
EXITED_KEY = "trainbench_exited"  # how many seconds after the launch a process exited early
SKEW_KEY = "trainbench_clock_skew_ms"  # only in logs of format 1
TIMED_KEYS = ("run_start", "run_stop", "eval_accuracy")
STEP_KEYS = ("step_num", "step", "global_step", "iteration", "iter")
TRAINING_EVENT = re.compile(r"loss|tracked_stats|(epoch|block)_stop|eval_accuracy")

SKEW_LIMIT_MS = 250  # the precision with which the driver can compare two nodes' clocks
ROUNDING_MS = 1000  # a script may cut its timestamps to whole seconds
DRIFT = 0.001  # how fast two clocks may drift apart: twice NTP's maximum slew rate
JITTER_MS = 100  # the delay of a line that is not buffered
MAX_OFFSET_MS = 26 * 3600_000  # the span of the time zones
SHORTEST_RUN_S = 0.002
SHORTEST_SHARED_RUN_S = 0.25  # in a shorter run, ranks may end far apart by chance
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
    idle_process: int | None = None  # one that exited before half of the run was over


class _Implausible(Exception):
    """A log contradicts what the driver saw."""


def timing_of(log: Log, target: Target | None = None, *, dated_back: bool = False) -> Timing:
    """Time a log by its arrival events. With `dated_back`, evaluations may outlast run_stop."""
    by_process: defaultdict[int, list[Line]] = defaultdict(list)
    for event, arrival in pairwise(log.events):
        if arrival.key == ARRIVAL_KEY:
            line = Line(event, arrival.metadata["launched_ms"], arrival.time_ms)
            by_process[arrival.metadata["process"]].append(line)
    try:
        timing = _timed(log, by_process, target, dated_back)
        if timing.seconds:
            _require_no_earlier_training(log)
    except _Implausible as implausible:
        return Timing(problem=str(implausible))
    return timing


def start_on_node_ms(log: Log) -> float | None:
    """When the run started by its node's clock, even if the log's timestamps are far from that."""
    for event, arrival in pairwise(log.events):
        if event.key == "run_start" and arrival.key == ARRIVAL_KEY:
            line = Line(event, arrival.metadata["launched_ms"], arrival.time_ms)
            return line.logged if line.fits(line.logged) else line.received
    start = first(log, "run_start")
    return start.time_ms if start else None


def _timed(
    log: Log, by_process: dict[int, list[Line]], target: Target | None, dated_back: bool
) -> Timing:
    starts, ends, lags, offsets = [], [], [0.0], []
    stopping = {rank: lines for rank, lines in by_process.items() if _with_keys(lines, "run_stop")}
    claimed = max((_samples_of(event) for event in until_stop(log)), default=0)
    launched = next((lines[0].launched for lines in by_process.values()), 0)
    for lines in by_process.values():
        _require_one_run(lines)
        start, stop = _with_keys(lines, "run_start"), _with_keys(lines, "run_stop")
        if stop:
            work = _with_keys(lines[: lines.index(stop[0])], "eval_accuracy")
        else:
            work = _training_lines(lines, claimed, target)
        work = [] if dated_back or not stopping else work
        if not (start or stop or work):
            continue
        clock = _offset_of(lines)
        if start or stop:
            offsets.append(clock)
        # All nodes were asked at one moment, so their launch times differ by their clock skew.
        skew = lines[0].launched - launched
        offset = clock.low + (skew if abs(skew) > SKEW_LIMIT_MS else 0)
        starts += [line.logged - offset for line in start]
        ends += [line.logged - offset for line in (*stop, *work)]
        if start and stop:
            between_arrivals = stop[0].received - start[0].received
            lags.append(between_arrivals - (stop[0].logged - start[0].logged))
    if not (starts and ends):
        return Timing()
    seconds, lag = (max(ends) - min(starts)) / 1000, 0 if dated_back else max(lags) / 1000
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
    offset_of_run = min(offsets, key=lambda offset: offset.is_confirmed)
    # If the clock is wrong, buffering makes the start seem late, so assume the earliest start.
    doubt = max(offset.high - offset.low for offset in offsets)
    halfway_s = (min(starts) - doubt - launched) / 1000 + seconds / 2
    early = _exited_before(log, halfway_s) if seconds > SHORTEST_SHARED_RUN_S else set()
    return Timing(seconds, None, lag, offset_of_run, min(early - stopping.keys(), default=None))


def _training_lines(lines: list[Line], claimed: float, target: Target | None) -> list[Line]:
    """The lines of a process without a run_stop that show it still training towards the target."""
    for index, (event, *_) in enumerate(lines):
        quality = number(event.value) if event.key == "eval_accuracy" else None
        is_trained = event.metadata.get("samples_count") != 0
        if target and quality is not None and is_trained and target.is_met_by(quality):
            return lines[: index + 1]
    return [
        line
        for line in lines
        if 0 < _samples_of(line.event) < claimed
        or (line.event.key == "eval_accuracy" and _samples_of(line.event) == claimed)
    ]


def _exited_before(log: Log, since_launch_s: float) -> set[int]:
    exits = (event for event in log.events if event.key == EXITED_KEY)
    return {event.metadata["process"] for event in exits if event.value < since_launch_s}


def _samples_of(event: Event) -> float:
    """The samples trained at an event. A `*_start` event gives 0, as it may log a block's size."""
    if evaluation := evaluation_of(event):
        return evaluation.samples
    return 0 if event.key.endswith("_start") else number(event.metadata.get("samples_count")) or 0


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


def _require_no_earlier_training(log: Log) -> None:
    start = first(log, "run_start")
    assert start
    index = log.events.index(start)
    for event in reversed(log.events[:index]):
        # A line of another rank may overtake run_start, and then has a later timestamp.
        if not (progress := progress_of(event)) or event.time_ms > start.time_ms:
            continue
        same_key = (other for other in log.events[index:] if other.key == event.key)
        later = list(filter(None, map(progress_of, same_key)))
        if event.key == "eval_accuracy" or not _starts_over(event, later):
            unit = "epochs" if event.key == "epoch_stop" else "steps"
            unit = "samples" if _samples_of(event) else unit
            raise _Implausible(f"it had trained on {progress:,} {unit} before run_start")


def _starts_over(event: Event, later: list[float]) -> bool:
    """Whether the `later` counts of the same key begin anew, as they do after a warm-up."""
    if not later:
        return not (_samples_of(event) or TRAINING_EVENT.search(event.key))
    # A run that logs every tenth step begins at 10, however short its warm-up was.
    is_first_interval = not _samples_of(event) and later[1:2] == [2 * later[0]]
    return later[0] <= progress_of(event) or is_first_interval


def progress_of(event: Event) -> float:
    """The samples, or else the steps or epochs, that an event says have been trained."""
    if "samples_count" in event.metadata or event.key.endswith("_start") or "warm" in event.key:
        return _samples_of(event)
    fields = (event.value if isinstance(event.value, dict) else {}) | event.metadata
    keys = (*STEP_KEYS, "epoch_num") if event.key == "epoch_stop" else STEP_KEYS
    counts = (number(fields.get(key)) or 0 for key in keys)
    return _samples_of(event) or max(0, *counts)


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
