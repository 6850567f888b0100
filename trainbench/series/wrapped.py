"""What must be checked in logs that somebody else's code wrote."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

from trainbench.config.benchmark import INIT_LIMIT_S, Wrapped
from trainbench.core.findings import Finding, error, warning
from trainbench.rules.log_checks import check_clock, check_duplicates, check_seeds, misread_clock
from trainbench.rules.mllog import Log
from trainbench.rules.result import Run
from trainbench.rules.run import first, number, summarise, value_of
from trainbench.series.checkpoints import resumed_runs, suspicions
from trainbench.series.plan import Plan
from trainbench.series.receipts import (
    ENDED,
    RECEIPT,
    SKEW,
    SKEW_LIMIT_MS,
    Timing,
    timing_of,
)

# These evaluate checkpoints after the training, and their rules date run_stop back.
DATED_BACK = ("stable_diffusion", "qwen35_397b_grpo")
# Below this share, the official reading of a log that several ranks wrote is as good as ours.
NEGLIGIBLE = 0.001
REPLAY = "To judge recorded logs, use `trainbench audit`, or set benchmark.command.replay=true."


class WrappedLogs:
    """The logs of a command's runs, by file name, and of its `abandoned` attempts at each."""

    def __init__(
        self, plan: Plan, logs: Mapping[str, Log], abandoned: Mapping[str, list[Log]]
    ) -> None:
        assert isinstance(plan.config.benchmark, Wrapped)
        self._benchmark, self._logs = plan.config.benchmark, logs
        self._is_replay = self._benchmark.command.replay
        self._runs = {name: summarise(name, log) for name, log in logs.items()}
        self._timings = {name: self._timing(log) for name, log in logs.items()}
        self._misfits = {} if self._is_replay else self._misfit_reasons()
        timed = [
            run.replace(seconds=self._seconds(name))
            for name, run in self._runs.items()
            if run.converged and name not in self._misfits and not self._is_replay
        ]
        self._resumed = resumed_runs(timed, logs, abandoned)
        may_resume = bool(self._benchmark.user_files and self._benchmark.user_files.may_resume)
        whole = [run for run in timed if run.log not in self._resumed]
        self._suspicion = next(suspicions(whole, logs, may_resume=may_resume), None)

    def checked(self, run: Run) -> Run:
        """A run whose time cannot be believed has failed, and so counts as the slowest."""
        if run.log in self._misfits:
            return run.replace(compliant=False, seconds=None)
        log = self._logs[run.log]
        stops = [event for event in log.events if event.key == "run_stop"]
        return run.replace(
            seconds=self._seconds(run.log),
            converged=run.converged
            and all(stop.metadata.get("status") == "success" for stop in stops)
            and not self._ranks_short_of_target(log),
            compliant=run.compliant and run.log not in self._resumed and not self._overran(log),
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
        for index, (name, log) in enumerate(self._logs.items()):
            if problem := self._misfits.get(name):
                # One odd run may be bad luck. If it is the first, the others would be alike.
                hint = f" {REPLAY}" if "recorded log" in problem else ""
                message = f"The run has no time that can be believed: {problem}.{hint}"
                yield (warning if index else error)("timestamps", message, name)
            elif reason := self._resumed.get(name):
                message = (
                    f"The run seems to have resumed from a checkpoint: {reason}. Every attempt "
                    "must start from the beginning, so it counts as failed."
                )
                yield warning("resumed", message, name)
            else:
                yield from self._about_time(name, log)
            yield from self._about_content(name, log)
        if self._benchmark.target:  # the rules of an official benchmark have their own checks
            yield from check_duplicates(self._runs.values()) if self._is_replay else ()
            if self._benchmark.division == "closed":
                stopped = [pair for pair in self._logs.items() if first(pair[1], "run_stop")]
                yield from check_seeds(stopped)

    def _timing(self, log: Log) -> Timing:
        if self._is_replay:
            return Timing()
        dated_back = self._benchmark.name in DATED_BACK
        if first(log, RECEIPT):
            return timing_of(log, dated_back=dated_back)
        if abs(skew := value_of(log, SKEW) or 0) > SKEW_LIMIT_MS:
            return Timing(problem=f"run_start and run_stop come from clocks {skew:,} ms apart")
        return Timing(problem=misread_clock(log))

    def _seconds(self, name: str) -> float | None:
        ours, official = self._timings[name].seconds, self._runs[name].seconds
        if ours is None or (official and abs(ours - official) <= NEGLIGIBLE * official):
            return official
        return ours

    def _misfit_reasons(self) -> dict[str, str]:
        reasons = {name: one.problem for name, one in self._timings.items() if one.problem}
        for copy in check_duplicates(self._runs.values()):
            reasons.setdefault(str(copy.file), "it repeats the timestamps of an earlier run")
        # A wrong clock is off by the same amount in other runs too. A recorded log is not.
        offsets = {name: one.offset for name, one in self._timings.items() if one.offset}
        for name, offset in offsets.items():
            others = [other for other in offsets.values() if other is not offset]
            if others and not offset.is_confirmed and not any(map(offset.overlaps, others)):
                reasons.setdefault(
                    name,
                    "its timestamps lie outside the attempt, by another amount than those of the "
                    "other runs. It is a recorded log",
                )
        return reasons

    def _ranks_short_of_target(self, log: Log) -> list[int]:
        """Where each rank logs the quality of its own share, the luckiest must not decide."""
        target, met = self._benchmark.target, dict[int, bool]()
        for event, receipt in pairwise(log.events):
            if target and event.key == "eval_accuracy" and receipt.key == RECEIPT:
                rank, quality = receipt.metadata["process"], number(event.value)
                met[rank] = met.get(rank) or (quality is not None and target.is_met_by(quality))
        return [rank for rank in met if not met[rank]] if any(met.values()) else []

    def _overran(self, log: Log) -> bool:
        start, stop = first(log, "init_start"), first(log, "run_start")
        limit_ms = 1000 * INIT_LIMIT_S[self._benchmark.division]
        overran = start and stop and stop.time_ms - start.time_ms > limit_ms
        return bool(overran and self._benchmark.target)

    def _about_time(self, name: str, log: Log) -> Iterator[Finding]:
        seconds, official = self._seconds(name), self._runs[name].seconds
        if seconds and official is not None and abs(seconds - official) > 0.01 * seconds + 0.05:
            message = (
                "The run restarted, or its ranks logged their own starts and stops. It is timed "
                f"from the first start to the last stop, {seconds:,.3f} s. The official tools "
                f"would read {official:,.3f} s."
            )
            yield warning("restart", message, name)
        if seconds and (lag := self._timings[name].stop_lag_s) > 0.25 * seconds + 2:
            message = (
                f"run_stop arrived {lag:,.1f} s later than its timestamp says. Either the output "
                "is buffered, or the time is too short by that much. Flush each MLLOG line."
            )
            yield warning("late_stop", message, name)
        if self._benchmark.target and not first(log, RECEIPT):
            yield from check_clock(self._runs[name], log)
        if self._overran(log):
            yield warning("init_limit", "Initialisation ran past its limit, off the clock.", name)

    def _about_content(self, name: str, log: Log) -> Iterator[Finding]:
        benchmark = self._benchmark
        if ending := value_of(log, ENDED):
            message = f"The run ended because {ending}."
            yield Finding(level="note", code="not_converged", message=message, file=name)
        if ranks := self._ranks_short_of_target(log):
            message = (
                f"Rank {ranks[0]} never reaches the target, though another does. Log one quality, "
                "reduced over all ranks."
            )
            yield warning("target_missed", message, name)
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
