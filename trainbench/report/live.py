"""Progress while a series runs: a panel on a terminal, plain lines elsewhere."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trainbench.config.benchmark import Target
from trainbench.report.terminal import console, duration, printable
from trainbench.rules.rcp import lowest_acceptable_mean
from trainbench.series.job import Series
from trainbench.series.progress import Observer, Progress

REFRESH_S = 0.5
PLAIN_LINE_S = 30
BARS = "▁▂▃▄▅▆▇█"
CURVE_WIDTH = 40


class Display(ABC):
    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._spoke = time.monotonic()
        self._job_text = ""

    @abstractmethod
    def refresh(self) -> None: ...

    def note_job(self, text: str) -> None:
        if text != self._job_text:
            self._job_text = text
            self._say(text[0].upper() + text[1:])

    def close(self) -> None:
        with suppress(OSError):
            self.refresh()

    def _say(self, text: str) -> None:
        self._spoke = time.monotonic()
        self._console.print(printable(text))


class SeriesDisplay(Display):
    def __init__(self, folder: Series) -> None:
        super().__init__()
        self._plan, self._observer = folder.plan, Observer(folder)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        result = self._observer.look().result
        self._said = {run.log for run in result.runs} | {f.message for f in result.findings}
        if self._plan.reference:  # SciPy loads now, and not beside a timed run
            lowest_acceptable_mean(self._plan.reference, self._plan.rules.runs)

    def refresh(self) -> None:
        progress = self._observer.look()
        for finding in progress.result.findings:
            if finding.code in ("retry", "after_run") and finding.message not in self._said:
                self._said.add(finding.message)
                self._say(finding.message)
        for run in progress.result.runs:
            if run.log not in self._said:
                self._said.add(run.log)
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
        elif progress.curve and time.monotonic() - self._spoke > PLAIN_LINE_S:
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
    values = values[:: -math.ceil(len(values) / CURVE_WIDTH) or -1][::-1]
    scale = [*values, target.value] if target else values
    low, high = min(scale, default=0), max(scale, default=0)
    return "".join(BARS[round((v - low) / (high - low or 1) * (len(BARS) - 1))] for v in values)


@contextmanager
def showing(display: Display) -> Iterator[Display]:
    """Keeps the display up to date from a thread, so that a slow terminal holds up no run."""
    done = threading.Event()

    def keep_fresh() -> None:
        while not done.wait(REFRESH_S):
            with suppress(OSError):
                display.refresh()

    thread = threading.Thread(target=keep_fresh, daemon=True)
    thread.start()
    try:
        yield display
    finally:
        done.set()
        thread.join()
        display.close()
