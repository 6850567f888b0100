"""A series' result in the terminal."""

import os
import sys
from collections.abc import Iterator

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from trainbench.rules.result import Finding, Result, Run

PIPED_WIDTH = 240
STYLES = {
    "valid": "green",
    "provisional": "yellow",
    "warning": "yellow",
    "invalid": "red",
    "error": "red",
    "note": "dim",
}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has gone must not stop a series, or turn its exit code into 1."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def console(*, stderr: bool = False) -> Console:
    """One that prints text as it stands: names and logs are never markup."""
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    width = PIPED_WIDTH if piped else None
    return _Console(
        stderr=stderr, width=width, markup=False, emoji=False, highlight=False, soft_wrap=True
    )


def printable(text: str) -> str:
    """Names come from logs and folders, and must not steer the terminal."""
    return "".join(char if char.isprintable() else "?" for char in text)


def finding_line(finding: Finding) -> Text:
    place = ":".join(str(part) for part in (finding.file, finding.line) if part)
    return Text.assemble(
        (finding.level, STYLES[finding.level]),
        printable(f" {finding.code}: {f'{place}: ' if place else ''}{finding.message}"),
    )


def figure(count: float | None) -> str:
    """A convergence count, be it millions of samples or a fraction of an epoch."""
    return "-" if count is None else f"{count:,.0f}" if count >= 1000 else f"{count:.4g}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def show_result(result: Result) -> None:
    out = console()
    if result.runs:
        out.print()
        out.print(_runs_table(result), soft_wrap=False)
    out.print()
    for line in (*map(finding_line, result.findings), *_summary(result)):
        out.print(line)


def _runs_table(result: Result) -> Table:
    numbers = (Column(name, justify="right") for name in ("Seed", "Samples", "Seconds"))
    table = Table("Log", *numbers, "", box=None, pad_edge=False)
    for run in result.runs:
        table.add_row(
            printable(run.log),
            "-" if run.seed is None else str(run.seed),
            figure(run.samples),
            "-" if run.seconds is None else f"{run.seconds:,.3f}",
            _remark(run, result),
            style=None if run.counted else "dim",
        )
    return table


def _remark(run: Run, result: Result) -> str:
    if not run.converged or not run.compliant:
        return "did not converge" if run.compliant else "not compliant"
    if run.counted or result.raw_score_seconds is None or run.seconds is None:
        return ""
    if not run.in_window:
        return "outside the median window"
    return f"dropped: {'fastest' if run.seconds <= result.raw_score_seconds else 'slowest'}"


def _summary(result: Result) -> Iterator[Text]:
    rcp = result.rcp
    detail = ""
    if rcp.margin is not None:
        detail = (
            f" (mean {figure(rcp.mean)}, reference {figure(rcp.reference_mean)}, "
            f"limit {figure(rcp.limit)}, margin {rcp.margin:+.1%})"
        )
    yield Text(f"RCP    {rcp.status.replace('_', ' ')}{detail}")
    score = "none"
    if result.score_seconds is not None:
        score = f"{result.score_seconds:,.3f} s"
        score += (
            f" = {result.raw_score_seconds:,.3f} s x {rcp.factor:.4f}" if rcp.factor > 1 else ""
        )
    yield Text.assemble("Score  ", (score, "bold"))
    yield Text.assemble(
        f"Result {result.benchmark}: ", (result.verdict, f"bold {STYLES[result.verdict]}")
    )
