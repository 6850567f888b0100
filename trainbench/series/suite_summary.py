"""The contents of `suite.json`: how each series of a suite ended."""

from collections.abc import Sequence
from pathlib import Path

from trainbench.core.findings import error
from trainbench.core.models import Frozen, Stored
from trainbench.rules.result import Result, unscored

SUMMARY = "suite.json"


class Entry(Frozen):
    folder: str
    exit_code: int = 0
    result: Result | None = None  # once the series has finished
    problem: str | None = None


class Summary(Stored):
    series: list[Entry]


def with_suite(results: Sequence[Result], folder: Path, summary: Summary) -> list[Result]:
    """Add the failures that only the suite in `folder` knows, such as a series that never began."""
    problems = {(folder / entry.folder).as_posix(): entry.problem for entry in summary.series}
    found = []
    for result in results:
        problem = problems.pop(result.path, None)
        is_cut_short = result.verdict == "provisional"
        failure = [error("failed", problem)] if problem and is_cut_short else []
        found.append(result.with_findings(failure))
    return found + [
        unscored(name, error("failed", problem or "It has not begun."))
        for name, problem in problems.items()
    ]
