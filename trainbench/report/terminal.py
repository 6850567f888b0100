"""Figures, findings and tables as text."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from trainbench.core.findings import Finding
from trainbench.core.statistics import Estimate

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


def seconds_text(seconds: float) -> str:
    """To four figures, in the unit that suits it."""
    units = [(5400, 3600, "h"), (120, 60, "min"), (1, 1, "s"), (1e-3, 1e-3, "ms"), (0, 1e-6, "us")]
    _, size, unit = next(unit for unit in units if abs(seconds) >= unit[0])
    return f"{figure(seconds / size)} {unit}" if abs(seconds) > 1e-10 else "0 s"


def with_interval(estimate: Estimate, text: Callable[[float], str]) -> str:
    """The ends leave out a unit that they share with the value."""
    value = text(estimate.value)
    if estimate.low is None or estimate.high is None:
        return value
    unit = value.lstrip("0123456789.,-")
    low, high = text(estimate.low), text(estimate.high)
    if all(end.lstrip("0123456789.,-") == unit for end in (low, high)):
        low, high = low.removesuffix(unit), high.removesuffix(unit)
    return f"{value} ({low} to {high})"


def table_of(rows: Iterable[Mapping[str, object]]) -> Table:
    """The first column is text and the others are figures. An empty column is left out."""
    rows = list(rows)
    keys = dict.fromkeys(key for row in rows for key in row)
    first, *others = [key for key in keys if any(row.get(key) for row in rows)]
    columns = (Column(key, justify="right") for key in others)
    table = Table(Column(first, overflow="fold"), *columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(row.get(key) or "-")) for key in (first, *others)))
    return table


def print_all(parts: Iterable[RenderableType]) -> None:
    out = console()
    for part in parts:
        out.print(part, soft_wrap=not isinstance(part, Table))
