"""Reads a series' progress from its folder, and shows it as a live panel or as plain lines."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trainbench.config.benchmark import Target
from trainbench.report.live import Display
from trainbench.report.text import duration
from trainbench.rules.mllog import Log
from trainbench.rules.rcp import lowest_acceptable_mean
from trainbench.rules.result import Result
from trainbench.rules.run import Evaluation, first, quality_curve
from trainbench.series.attempt import Attempt
from trainbench.series.job import Series

PLAIN_LINE_S = 30  # without a terminal, progress is printed after this long a silence
BARS = "▁▂▃▄▅▆▇█"
CURVE_WIDTH = 40


@dataclass(frozen=True)
class Progress:
    result: Result
    planned: int
    current: Attempt | None
    curve: list[Evaluation]
    seconds_left: float | None
    rcp_margin: float | None  # how far the mean of the samples so far is above the RCP limit


class Observer:
    """Reads the progress. It rescores only when an attempt ends, as it may share the ranks' CPU."""

    def __init__(self, series: Series) -> None:
        self._series = series
        self._result: Result | None = None
        self._state: object = None

    def progress(self) -> Progress:
        series = self._series
        remaining, attempts = series.remaining(), series.attempts()
        state = (
            remaining,
            [attempt.outcome for attempt in attempts if attempt.outcome != "running"],
        )
        if self._result is None or state != self._state:
            self._result, self._state = series.result(), state
        running = [a for a in attempts if a.outcome == "running" and a.run in remaining]
        log = series.attempt_log(running[0]) if running else Log()
        per_run = self._seconds_per_run(log)
        left = None if per_run is None else max(per_run * len(remaining) - _log_seconds(log), 0)
        current = running[0] if running else None
        curve, margin = quality_curve(log), self._margin(self._result, remaining)
        return Progress(self._result, len(series.plan.seeds), current, curve, left, margin)

    def _margin(self, result: Result, remaining: list[int]) -> float | None:
        """Forecast the final RCP margin. Return None if the final result will have no margin."""
        plan = self._series.plan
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
        if logs := self._series.logs():
            return fmean(map(_log_seconds, logs.values()))
        reference, start = self._series.plan.reference, first(current, "run_start")
        curve = quality_curve(current)
        if not (reference and start and curve and curve[-1].samples):
            return None
        seconds_per_sample = (curve[-1].time_ms - start.time_ms) / 1000 / curve[-1].samples
        return (
            _log_seconds(current) + max(reference.mean - curve[-1].samples, 0) * seconds_per_sample
        )


def _log_seconds(log: Log) -> float:
    """Return the seconds from the first event to the last."""
    return max(log.events[-1].time_ms - log.events[0].time_ms, 0) / 1000 if log.events else 0


class SeriesDisplay(Display):
    def __init__(self, series: Series) -> None:
        super().__init__()
        self._plan, self._observer = series.plan, Observer(series)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        result = self._observer.progress().result
        self._printed = {run.log for run in result.runs} | {f.message for f in result.findings}
        if self._plan.reference:  # import SciPy now, so that it does not slow a timed run
            lowest_acceptable_mean(self._plan.reference, self._plan.rules.runs)

    def refresh(self) -> None:
        progress = self._observer.progress()
        for finding in progress.result.findings:
            if finding.code in ("retry", "after_run") and finding.message not in self._printed:
                self._printed.add(finding.message)
                self._say(finding.message)
        for run in progress.result.runs:
            if run.log not in self._printed:
                self._printed.add(run.log)
                outcome = "reached the target" if run.converged else "did not converge"
                took = f" in {run.seconds:,.3f} s" if run.seconds is not None else ""
                took += f" and {run.samples:,} samples" if run.samples else ""
                overall = "" if self._console.is_terminal else f" ({overall_line(progress)})"
                self._say(f"{run.log}: {outcome}{took}{overall}")
                for finding in progress.result.findings:
                    if finding.file == run.log and finding.code != "failed_run":
                        self._say(f"  {finding.message}")
        if self._console.is_terminal:
            self._live.start()
            self._live.update(self._panel(progress), refresh=True)
        elif progress.curve and time.monotonic() - self._last_line_time > PLAIN_LINE_S:
            current = current_line(progress, self._plan.config.benchmark.target)
            self._say(f"{current} ({overall_line(progress)})")

    def close(self) -> None:
        super().close()
        with suppress(OSError):
            self._live.stop()

    def _panel(self, progress: Progress) -> Group:
        target = self._plan.config.benchmark.target
        overall, current = Table.grid(padding=(0, 1)), Table.grid(padding=(0, 1))
        bar = ProgressBar(total=progress.planned, completed=len(progress.result.runs), width=20)
        overall.add_row(bar, overall_line(progress))
        curve = _sparkline([point.quality for point in progress.curve], target)
        current.add_row(Text(curve.ljust(20), "cyan"), current_line(progress, target))
        return Group(overall, current)


def overall_line(progress: Progress) -> str:
    parts = [f"{len(progress.result.runs)} of {progress.planned} runs done"]
    if progress.seconds_left:
        parts.append(f"about {duration(progress.seconds_left)} left")
    if progress.rcp_margin is not None:
        parts.append(f"RCP margin {progress.rcp_margin:+.1%}")
    return ", ".join(parts)


def current_line(progress: Progress, target: Target | None) -> str:
    if progress.current is None:
        return "waiting for the nodes"
    if not progress.curve:
        return f"run {progress.current.run}: no evaluation yet"
    last, goal = progress.curve[-1], f", for {target}" if target else ""
    return f"run {progress.current.run}: {last.quality:.4g} at {last.samples:,} samples{goal}"


def _sparkline(values: list[float], target: Target | None) -> str:
    values = [value for value in values if math.isfinite(value)]
    stride = math.ceil(len(values) / CURVE_WIDTH) or 1
    values = values[::-stride][::-1]  # counted from the end, so that the latest value is kept
    scale = [*values, target.value] if target else values
    low, high = min(scale, default=0), max(scale, default=0)
    return "".join(BARS[round((v - low) / (high - low or 1) * (len(BARS) - 1))] for v in values)
