"""Audited results as a table, JSON or CSV."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pydantic_core import to_json
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from trainbench.report.headline import verdict_text
from trainbench.report.sheet import sheet_of
from trainbench.report.terminal import finding_line, printable
from trainbench.rules.result import Result


def as_json(results: Sequence[Result]) -> str:
    return to_json(results, indent=2, inf_nan_mode="null").decode() + "\n"


def as_csv(results: Sequence[Result]) -> str:
    rows = [
        {
            "path": result.path,
            "benchmark": result.benchmark,
            "ruleset": result.ruleset,
            "division": result.division,
            "verdict": result.verdict,
            "runs": len(result.runs),
            "raw_score_seconds": result.raw_score_seconds,
            "rcp_status": result.rcp.status,
            "rcp_factor": result.rcp.factor,
            "score_seconds": result.score_seconds,
            "energy_joules": result.energy_joules,
            "findings": " | ".join(finding_line(finding).plain for finding in result.findings),
        }
        for result in results
    ]
    return sheet_of(rows)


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
            Text(printable(result.path)),
            Text(printable(result.benchmark)),
            verdict_text(result.verdict, result.findings),
            "n/a" if result.rcp.status == "not_applicable" else result.rcp.status,
            str(len(result.runs)),
            f"{result.rcp.factor:.4f}",
            _score(result),
            *([_figure(kilojoules)] if with_energy else []),
        )
    return table


def findings_and_summary(results: Sequence[Result]) -> Iterator[RenderableType]:
    for result in results:
        if result.findings:
            yield Text.assemble("\n", (printable(f"{result.path} ({result.benchmark})"), "bold"))
            yield from (Text.assemble("  ", finding_line(finding)) for finding in result.findings)
    verdicts = Counter(result.verdict for result in results)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    rulesets = ", ".join(sorted({result.ruleset for result in results if result.ruleset}))
    yield Text(f"\n{counts}" + (f" under ruleset {rulesets}." if rulesets else "."))


def _score(result: Result) -> str:
    if len(result.runs) == 1 and (seconds := result.runs[0].seconds) is not None:
        return f"(one run: {_figure(seconds)})"
    return _figure(result.score_seconds)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.3f}"
