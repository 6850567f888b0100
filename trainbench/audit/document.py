"""Describes audited results as documents: one result set, a table of many, or a whole folder."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trainbench.audit.tree import system_description_of
from trainbench.report.document import (
    Cell,
    Command,
    Document,
    Facts,
    Row,
    Sections,
    Table,
    cell,
    finding_text,
    summary_of,
)
from trainbench.rules import official
from trainbench.rules.mllog import Log, read_log
from trainbench.rules.rcp import Rules
from trainbench.rules.result import Result


def set_document(place: Path, result: Result) -> Document:
    """Describe one audited result set in full. `place` is its folder, or its only log."""
    from trainbench.series import document as runs  # slow to import, and `audit` does not need it

    folder = place if place.is_dir() else place.parent
    target, system = runs.official_target(result), system_description_of(folder)

    def details() -> Sections:
        paths = {run.log: folder / run.log for run in result.runs}
        logs = {name: read_log(path) if path.is_file() else Log() for name, path in paths.items()}
        table, rules = None, Rules(runs=len(result.runs))
        if result.ruleset:
            table = official.table_of(result.ruleset, result.benchmark)
            rules = official.rules_of(result.benchmark, closed=result.division != "open")
        return {
            **runs.log_sections(result, logs, target, table, rules),
            "System": [Facts(system)],
            "To reproduce it": [_audit_command(place, [result])],
        }

    subtitle = f"on {system['system_name']}" if system.get("system_name") else ""
    return replace(runs.result_document(result, target), subtitle=subtitle, details=details)


def audit_document(path: Path, results: Sequence[Result]) -> Document:
    """Describe the results of auditing `path` as a table, in the order in which they were found."""
    verdicts = Counter(result.verdict for result in results)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    rulesets = ", ".join(sorted({result.ruleset for result in results if result.ruleset}))
    return replace(
        summary_of(path.absolute().name, [_part(result) for result in results]),
        summary=f"{counts} under ruleset {rulesets}." if rulesets else f"{counts}.",
        sections={"Results": [_table(results)]},
        details=lambda: {"To reproduce it": [_audit_command(path, results)] if results else []},
        print_part_findings=True,
        csv_rows=lambda: [_csv_row(result) for result in results],
    )


def overview_document(
    path: Path, results: Sequence[Result], others: Mapping[str, Document]
) -> Document:
    """Describe everything under `path`. `others` maps folders to the documents of other jobs."""
    audited = audit_document(path, sorted(results, key=lambda result: result.verdict == "valid"))
    parts, rows, csv_rows = list(audited.parts), [], [_csv_row(result) for result in results]
    for folder, other in others.items():
        parts.append(replace(other, title=folder, subtitle=f"({other.title})"))
        what, verdict = f"{other.title} {other.subtitle}".strip(), other.headline.cell
        rows.append({"Folder": folder, "What": what, "Verdict": verdict, "Figure": other.score})
        csv_rows.append(
            {
                "path": folder,
                "benchmark": other.title,
                "verdict": other.verdict,
                "findings": " | ".join(map(finding_text, other.all_findings)),
                "figure": other.score,
            }
        )
    return replace(
        summary_of(audited.title, parts),
        summary="For one result's curves and system, report on its own folder.",
        sections={**audited.sections, "Studies, sweeps and inference": [Table(rows)]},
        details=audited.details,
        print_part_findings=True,
        csv_rows=lambda: csv_rows,
    )


def _part(result: Result) -> Document:
    return Document(
        result.path,
        result.verdict,
        subtitle=f"({result.benchmark})",
        score=f"{result.score_seconds:,.3f} s" if result.score_seconds else "",
        findings=result.findings,
    )


def _table(results: Sequence[Result]) -> Table:
    rows = [
        {
            "Result set": result.path,
            "Benchmark": result.benchmark,
            "Verdict": _part(result).headline.cell,
            "RCP": "n/a" if result.rcp.status == "not_applicable" else result.rcp.status,
            "Runs": len(result.runs),
            "Factor": cell(result.rcp.factor, "{:.4f}".format),
            "Score (s)": _score(result),
            "Energy (kJ)": cell(result.energy_joules, lambda joules: f"{joules / 1000:,.3f}"),
        }
        for result in results
    ]
    return Table(rows)


def _score(result: Result) -> Cell | None:
    if len(result.runs) == 1 and (seconds := result.runs[0].seconds) is not None:
        return Cell(f"(one run: {seconds:,.3f})")
    return cell(result.score_seconds, "{:,.3f}".format)


def _csv_row(result: Result) -> Row:
    return {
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
        "findings": " | ".join(map(finding_text, result.findings)),
    }


def _audit_command(path: Path, results: Sequence[Result]) -> Command:
    rulesets = {result.ruleset for result in results if result.ruleset}
    flags = [f"--ruleset={rulesets.pop()}"] if len(rulesets) == 1 else []
    return Command(shlex.join(["trainbench", "audit", str(path), *flags]))
