"""How far a series has come, read from its folder by whoever asks."""

from dataclasses import dataclass
from statistics import fmean

from trainbench.rules.mllog import Log
from trainbench.rules.rcp import lowest_acceptable_mean
from trainbench.rules.result import Result
from trainbench.rules.run import Evaluation, first, quality_curve
from trainbench.series.attempt import Attempt
from trainbench.series.job import Series


@dataclass(frozen=True)
class Progress:
    result: Result
    planned: int
    current: Attempt | None
    curve: list[Evaluation]
    seconds_left: float | None
    rcp_margin: float | None  # of the runs so far, over the limit for the whole series


class Observer:
    """Scores again only when a run or an attempt has ended, as it may share cores with ranks."""

    def __init__(self, folder: Series) -> None:
        self._folder = folder
        self._result: Result | None = None
        self._state: object = None

    def look(self) -> Progress:
        folder = self._folder
        remaining, attempts = folder.remaining(), folder.attempts()
        state = (
            remaining,
            [attempt.outcome for attempt in attempts if attempt.outcome != "running"],
        )
        if self._result is None or state != self._state:
            self._result, self._state = folder.result(), state
        running = [a for a in attempts if a.outcome == "running" and a.run in remaining]
        log = folder.attempt_log(running[0]) if running else Log()
        per_run = self._seconds_per_run(log)
        left = None if per_run is None else max(per_run * len(remaining) - _span(log), 0)
        current = running[0] if running else None
        curve, margin = quality_curve(log), self._margin(self._result, remaining)
        return Progress(self._result, len(folder.plan.seeds), current, curve, left, margin)

    def _margin(self, result: Result, remaining: list[int]) -> float | None:
        """A forecast of the summary's margin, so there is none where the summary will have none."""
        plan = self._folder.plan
        if not remaining:
            return result.rcp.margin
        runs, rules = min(len(plan.seeds), plan.rules.runs), plan.rules
        counts = [run.samples for run in result.runs if run.converged and run.samples]
        will_be_checked = rules.rcp_applies and runs > 2 * rules.drop and result.rcp.table
        if not (plan.reference and counts and will_be_checked):
            return None
        limit = lowest_acceptable_mean(plan.reference, runs) - rules.rcp_allowance
        return (result.rcp.mean or fmean(counts)) / limit - 1

    def _seconds_per_run(self, current: Log) -> float | None:
        if logs := self._folder.logs():
            return fmean(map(_span, logs.values()))
        reference, start = self._folder.plan.reference, first(current, "run_start")
        curve = quality_curve(current)
        if not (reference and start and curve and curve[-1].samples):
            return None
        seconds_per_sample = (curve[-1].time_ms - start.time_ms) / 1000 / curve[-1].samples
        return _span(current) + max(reference.mean - curve[-1].samples, 0) * seconds_per_sample


def _span(log: Log) -> float:
    return max(log.events[-1].time_ms - log.events[0].time_ms, 0) / 1000 if log.events else 0
