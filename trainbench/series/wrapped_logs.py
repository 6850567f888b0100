"""Checks the logs of a wrapped command: their timestamps, and signs of a resumed checkpoint.

A run that resumed from a checkpoint has a normal log and too short a time. It is found by comparing
it with the other attempts of its series.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise

from trainbench.config.benchmark import INIT_LIMIT_S, Wrapped
from trainbench.core.findings import Finding, error, note, warning
from trainbench.rules.log_checks import (
    DATED_BACK,
    check_clock,
    check_duplicates,
    check_seeds,
    timing_problem,
)
from trainbench.rules.mllog import Log
from trainbench.rules.result import Run
from trainbench.rules.run import (
    evaluation_seconds,
    first,
    quality_curve,
    summarise,
    until_stop,
    value_of,
)
from trainbench.series.adapter import LogChecks
from trainbench.series.carried_state import is_slower
from trainbench.series.head_start import head_starts
from trainbench.series.timestamps import (
    ARRIVAL_KEY,
    CRASHED_KEY,
    ENDED_KEY,
    SKEW_KEY,
    SKEW_LIMIT_MS,
    Timing,
    timing_of,
)

# Below this relative difference from our reading of a log, the official time is used.
NEGLIGIBLE = 0.001
MIN_DIFFERENCE_S = 0.5  # a smaller difference between two runs may be scheduling noise
SLOW_FIRST_RUN = 1.25  # times the time per sample of every later run
REPLAY = "To judge recorded logs, use `trainbench audit`, or set benchmark.command.replay=true."


class WrappedLogChecks(LogChecks):
    """Both `logs` and the logs of `abandoned` attempts are keyed by the run's log file name."""

    def __init__(
        self, benchmark: Wrapped, logs: Mapping[str, Log], abandoned: Mapping[str, list[Log]]
    ) -> None:
        self._benchmark, self._logs = benchmark, logs
        self._is_replay = self._benchmark.command.replay
        self._runs = {name: summarise(name, log) for name, log in logs.items()}
        self._timings = {name: self._timing(log) for name, log in logs.items()}
        self._problems = {} if self._is_replay else self._timestamp_problems()
        timed = [
            run.replace(seconds=self._seconds(name))
            for name, run in self._runs.items()
            if run.converged and name not in self._problems and not self._is_replay
        ]
        self._resumed = _resumed_runs(timed, logs, abandoned)
        may_resume = bool(self._benchmark.user_files and self._benchmark.user_files.may_resume)
        not_resumed = [run for run in timed if run.log not in self._resumed]
        curves = {run.log: quality_curve(Log(until_stop(logs[run.log]))) for run in not_resumed}
        signs = _signs_of_resuming(not_resumed, logs, may_resume=may_resume)
        self._suspicion = next(chain(signs, head_starts(curves, benchmark.target)), None)
        self._believed = not_resumed

    def checked(self, run: Run) -> Run:
        """A run whose time cannot be believed has failed, and so counts as the slowest."""
        if run.log in self._problems:
            return run.replace(compliant=False, seconds=None)
        log = self._logs[run.log]
        stops = [event for event in log.events if event.key == "run_stop"]
        return run.replace(
            seconds=self._seconds(run.log),
            converged=run.converged
            and all(stop.metadata.get("status") == "success" for stop in stops),
            compliant=run.compliant
            and run.log not in self._resumed
            and not self._init_overran(log),
        )

    def findings(self) -> Iterator[Finding]:
        if self._is_replay:
            message = "The logs were replayed, and not measured here, so the result is provisional."
            yield warning("replay", message)
        if self._suspicion:
            message = (
                f"Runs may have resumed from a checkpoint, so the result is provisional: "
                f"{self._suspicion}. Give each attempt an empty folder for checkpoints and caches."
            )
            yield warning("maybe_resumed", message)
        else:
            yield from _slow_first_run(self._believed)
        for index, (name, log) in enumerate(self._logs.items()):
            if problem := self._problems.get(name):
                # In the first run this is an error, since every later run would have it too.
                hint = f" {REPLAY}" if "recorded log" in problem else ""
                message = f"The run has no time that can be believed: {problem}.{hint}"
                level = error if index == 0 else warning
                yield level("timestamps", message, name)
            elif reason := self._resumed.get(name):
                message = (
                    f"The run seems to have resumed from a checkpoint: {reason}. Every attempt "
                    "must start from the beginning, so it counts as failed."
                )
                yield warning("resumed", message, name)
            else:
                yield from self._time_findings(name, log)
            yield from self._content_findings(name, log)
        if self._benchmark.target:  # official benchmarks have none, and are checked by their rules
            if self._is_replay:
                yield from check_duplicates(self._runs.values())
            if self._benchmark.division == "closed":
                stopped = [pair for pair in self._logs.items() if first(pair[1], "run_stop")]
                yield from check_seeds(stopped)

    def _timing(self, log: Log) -> Timing:
        if self._is_replay:
            return Timing()
        dated_back = self._benchmark.name in DATED_BACK
        if first(log, ARRIVAL_KEY):
            return timing_of(log, self._benchmark.target, dated_back=dated_back)
        if abs(skew := value_of(log, SKEW_KEY) or 0) > SKEW_LIMIT_MS:
            return Timing(problem=f"run_start and run_stop come from clocks {skew:,} ms apart")
        return Timing(problem=timing_problem(log))

    def _seconds(self, name: str) -> float | None:
        by_arrivals, official = self._timings[name].seconds, self._runs[name].seconds
        if by_arrivals is None or (
            official and abs(by_arrivals - official) <= NEGLIGIBLE * official
        ):
            return official
        return by_arrivals

    def _timestamp_problems(self) -> dict[str, str]:
        reasons = {name: t.problem for name, t in self._timings.items() if t.problem}
        for copy in check_duplicates(self._runs.values()):
            reasons.setdefault(str(copy.file), "it repeats the timestamps of an earlier run")
        # A wrong clock is off by the same amount in other runs too. A recorded log is not.
        offsets = {name: t.offset for name, t in self._timings.items() if t.offset}
        for name, offset in offsets.items():
            others = [other for other in offsets.values() if other is not offset]
            if others and not offset.is_confirmed and not any(map(offset.overlaps, others)):
                reasons.setdefault(
                    name,
                    "its timestamps lie outside the attempt, by another amount than those of the "
                    "other runs. It is a recorded log",
                )
        return reasons

    def _init_overran(self, log: Log) -> bool:
        start, stop = first(log, "init_start"), first(log, "run_start")
        limit_ms = 1000 * INIT_LIMIT_S[self._benchmark.division]
        overran = start and stop and stop.time_ms - start.time_ms > limit_ms
        return bool(overran and self._benchmark.target)

    def _time_findings(self, name: str, log: Log) -> Iterator[Finding]:
        seconds, official = self._seconds(name), self._runs[name].seconds
        if seconds and official is not None and abs(seconds - official) > 0.01 * seconds + 0.05:
            message = (
                "The run restarted, or its ranks did not start and stop together. It is timed from "
                f"the first start until the last rank was done, {seconds:,.3f} s. The official "
                f"tools would read {official:,.3f} s."
            )
            yield warning("restart", message, name)
        if seconds and (lag := self._timings[name].stop_lag_s) > 0.25 * seconds + 2:
            message = (
                f"run_stop arrived {lag:,.1f} s later than its timestamp says. Either the output "
                "is buffered, or the time is too short by that much. Flush each MLLOG line."
            )
            yield warning("late_stop", message, name)
        if (process := self._timings[name].idle_process) is not None:
            yield self._idle_finding(process, name)
        if self._benchmark.target and not first(log, ARRIVAL_KEY):
            yield from check_clock(self._runs[name], log)
        if self._init_overran(log):
            message = "Initialisation took longer than may be untimed, so the run counts as failed."
            yield warning("init_limit", message, name)

    def _idle_finding(self, process: int, name: str) -> Finding:
        if self._benchmark.command.per == "node":
            message = (
                f"The command on node {process} exited before half of the run was over. Unless "
                "another node starts ranks there, the time is not that of all the nodes."
            )
            return warning("idle_node", message, name)
        message = (
            f"Rank {process} exited before half of the run was over, so it did not do its share, "
            "and the result is provisional. If one process starts the others, set "
            "benchmark.command.per=node."
        )
        return warning("idle_rank", message, name)

    def _content_findings(self, name: str, log: Log) -> Iterator[Finding]:
        benchmark = self._benchmark
        if ending := value_of(log, ENDED_KEY):
            message = f"The run ended because {ending}."
            yield note("not_converged", message, file=name)
        stated, logged = benchmark.global_batch_size, self._runs[name].global_batch_size
        if stated and logged and stated != logged:
            message = (
                f"The run logs the global batch size {logged}, and the config states {stated}."
            )
            yield warning("batch_size", message, name)
        if benchmark.division == "closed" and value_of(log, "submission_division") == "open":
            message = (
                "The log says open, so the closed division's rules were not applied to it. "
                "Log closed, or set benchmark.division=open."
            )
            yield error("division", message, name)


def _resumed_runs(
    runs: Sequence[Run], logs: Mapping[str, Log], abandoned: Mapping[str, list[Log]]
) -> dict[str, str]:
    """Why each of the converged `runs` seems to have resumed, by the name of its log."""
    counts = {run.log: _evaluated_at(logs[run.log]) for run in runs}
    series_limit = min(
        (_skip_threshold(found) for found in counts.values() if len(found) > 1), default=math.inf
    )
    first_tries = [run for run in runs if not abandoned.get(run.log)]
    seconds_per_sample = [(run.seconds or 0) / (run.samples or 1) for run in first_tries]
    latest_first_count = max(
        (counts[run.log][0] for run in first_tries if counts[run.log]), default=0
    )
    evidence = {}
    for run in runs:
        earlier, seconds = abandoned.get(run.log, []), run.seconds or 0
        first_count = counts[run.log][0] if counts[run.log] else 0
        own_limit = min((_skip_threshold(_evaluated_at(log)) for log in earlier), default=math.inf)
        crashed_after = max((value_of(log, CRASHED_KEY) or 0 for log in earlier), default=0)
        expected = (
            min(seconds_per_sample) * (run.samples or 1) if seconds_per_sample else crashed_after
        )
        if first_count >= series_limit or first_count >= own_limit > latest_first_count:
            evidence[run.log] = (
                f"its first evaluation comes only at {first_count:,} samples, and another attempt "
                "evaluated earlier than that"
            )
        elif earlier and _is_far_longer(expected, seconds):
            evidence[run.log] = (
                f"it took {seconds:,.3f} s after a failed attempt, where an attempt from the "
                f"beginning takes at least {expected:,.3f} s"
            )
    return evidence


def _signs_of_resuming(
    runs: Sequence[Run], logs: Mapping[str, Log], *, may_resume: bool
) -> Iterator[str]:
    """Signs of a checkpoint that may have another cause, such as a cache or a slow evaluation."""
    times = [run.seconds or 0 for run in runs]
    if may_resume and len(runs) > 2 and _is_far_longer(times[0], max(times[1:])):
        yield (
            f"{runs[0].log} took {times[0]:,.3f} s, and every later run under half of that, as if "
            "they began with what it had left behind"
        )
    counts = [run.samples or math.inf for run in runs]
    if len(runs) > 2 and math.inf > counts[0] > 2 * max(counts[1:]):
        yield (
            f"{runs[0].log} needed {counts[0]:,} samples, and every later run under half of that, "
            "as if they began with what it had learnt"
        )
    for run in runs:
        log = Log(until_stop(logs[run.log]))
        curve, start = (
            [point for point in quality_curve(log) if point.samples],
            first(log, "run_start"),
        )
        steps = [(a, b) for a, b in pairwise(curve) if b.samples > a.samples]
        if start and steps:
            evaluating = 1000 * evaluation_seconds(log) / len(curve)
            pace = min(
                (b.time_ms - a.time_ms - evaluating) / (b.samples - a.samples) for a, b in steps
            )
            took, expected = (
                (curve[0].time_ms - start.time_ms) / 1000,
                pace * curve[0].samples / 1000,
            )
            if _is_far_longer(expected, took, factor=3):
                yield (
                    f"{run.log} reached {curve[0].samples:,} samples in {took:,.3f} s, which at "
                    f"its later pace takes {expected:,.3f} s"
                )


def _slow_first_run(runs: Sequence[Run]) -> Iterator[Finding]:
    """The score drops the slowest run, and with it any work that only the first run does."""
    if len(runs) > 2 and is_slower(runs[0], runs[1:], SLOW_FIRST_RUN, MIN_DIFFERENCE_S):
        message = (
            "The first run was far slower than all the others. That is in order if it compiled "
            "code for them. If it prepared data for them, the score is too short."
        )
        yield warning("slow_first_run", message, runs[0].log)


def _is_far_longer(seconds: float, other: float, factor: float = 2) -> bool:
    return seconds > max(factor * other, other + MIN_DIFFERENCE_S)


def _evaluated_at(log: Log) -> list[int | float]:
    curve = quality_curve(Log(until_stop(log)))
    return sorted(
        {point.samples for point in curve if point.samples and math.isfinite(point.quality)}
    )


def _skip_threshold(counts: list[int | float]) -> float:
    """The sample count at which a first evaluation shows that an earlier one was skipped."""
    return min([2 * counts[0], *counts[1:2]]) if counts else math.inf
