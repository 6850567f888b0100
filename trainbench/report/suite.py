"""The outcome of a suite, as stored and in the terminal."""

from rich.table import Column, Table
from rich.text import Text

from trainbench.core.models import Frozen, Stored
from trainbench.report.headline import verdict_text
from trainbench.report.terminal import console
from trainbench.rules.result import Result

SUMMARY = "suite.json"


class Entry(Frozen):
    folder: str
    exit_code: int = 0
    result: Result | None = None  # once the series has finished
    problem: str | None = None


class Summary(Stored):
    series: list[Entry]


def show_summary(summary: Summary) -> None:
    numbers = (Column(name, justify="right") for name in ("Runs", "Score (s)"))
    table = Table("Benchmark", "Verdict", "RCP", *numbers, box=None, pad_edge=False)
    for entry in summary.series:
        if (result := entry.result) is None:
            table.add_row(entry.folder, Text("failed", "red") if entry.problem else "unfinished")
            continue
        table.add_row(
            entry.folder,
            verdict_text(result.verdict, result.findings),
            result.rcp.status.replace("_", " "),
            str(len(result.runs)),
            "-" if result.score_seconds is None else f"{result.score_seconds:,.3f}",
        )
    out = console()
    out.print()
    out.print(table, soft_wrap=False)
