"""Audited results as a table, JSON or CSV."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence

from pydantic_core import to_json
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from trainbench.rules.result import Finding, Result

STYLES = {
    "valid": "green",
    "provisional": "yellow",
    "warning": "yellow",
    "invalid": "red",
    "error": "red",
    "note": "dim",
}
FORMULA_STARTS = ("=", "+", "-", "@")


def as_json(results: Sequence[Result]) -> str:
    return to_json(results, indent=2, inf_nan_mode="null").decode() + "\n"


def as_csv(results: Sequence[Result]) -> str:
    rows = [
        {
            "path": _cell(result.path),
            "benchmark": _cell(result.benchmark),
            "ruleset": result.ruleset,
            "division": result.division,
            "verdict": result.verdict,
            "runs": len(result.runs),
            "raw_score_seconds": result.raw_score_seconds,
            "rcp_status": result.rcp.status,
            "rcp_factor": result.rcp.factor,
            "score_seconds": result.score_seconds,
            "energy_joules": result.energy_joules,
            "findings": _cell(" | ".join(_line(finding).plain for finding in result.findings)),
        }
        for result in results
    ]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_table(results: Sequence[Result]) -> Table:
    with_energy = any(result.energy_joules is not None for result in results)
    numbers = ["Runs", "Factor", "Score (s)", *(["Energy (kJ)"] if with_energy else [])]
    table = Table(
        Column("Result set", overflow="fold"),
        Column("Benchmark", overflow="fold"),
        *(Column(name, no_wrap=True) for name in ("Verdict", "RCP")),
        *(Column(name, justify="right", no_wrap=True) for name in numbers),
        box=None,
        pad_edge=False,
    )
    for result in results:
        kilojoules = result.energy_joules and result.energy_joules / 1000
        table.add_row(
            Text(_printable(result.path)),
            Text(_printable(result.benchmark)),
            Text(result.verdict, STYLES[result.verdict]),
            "n/a" if result.rcp.status == "not_applicable" else result.rcp.status,
            str(len(result.runs)),
            f"{result.rcp.factor:.4f}",
            _figure(result.score_seconds),
            *([_figure(kilojoules)] if with_energy else []),
        )
    return table


def findings_and_summary(results: Sequence[Result]) -> Iterator[RenderableType]:
    for result in results:
        if result.findings:
            yield Text.assemble("\n", (_printable(f"{result.path} ({result.benchmark})"), "bold"))
            yield from (Text.assemble("  ", _line(finding)) for finding in result.findings)
    verdicts = Counter(result.verdict for result in results)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    rulesets = ", ".join(sorted({result.ruleset for result in results if result.ruleset}))
    yield Text(f"\n{counts}" + (f" under ruleset {rulesets}." if rulesets else "."))


def _line(finding: Finding) -> Text:
    place = ":".join(str(part) for part in (finding.file, finding.line) if part)
    return Text.assemble(
        (finding.level, STYLES[finding.level]),
        _printable(f" {finding.code}: {f'{place}: ' if place else ''}{finding.message}"),
    )


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.3f}"


def _printable(text: str) -> str:
    """Names come from logs and folders, and must not steer the terminal."""
    return "".join(char if char.isprintable() else "?" for char in text)


def _cell(text: str) -> str:
    text = _printable(text)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
