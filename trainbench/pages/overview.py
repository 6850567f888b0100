"""The page of a folder that holds several results, of any kind."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainbench.core.findings import error
from trainbench.pages.page import Findings, Page
from trainbench.pages.training import audit_command
from trainbench.report.audit import as_table
from trainbench.report.suite import Summary
from trainbench.report.terminal import table_of
from trainbench.rules.result import Result, unscored


def overview_page(path: Path, results: Sequence[Result], others: Mapping[str, Page]) -> Page:
    """`others` are the pages of studies, sweeps and inference results, by their folders."""
    tones = Counter[str](result.verdict for result in results)
    tones.update(page.tone for page in others.values())
    worst = next((tone for tone in ("invalid", "provisional") if tone in tones), "valid")
    by_folder = [(result.path, result.findings) for result in results]
    by_folder += [(folder, list(page.findings)) for folder, page in others.items()]
    findings = [
        finding.replace(file="/".join(filter(None, [folder, finding.file])))
        for level in ("error", "warning")
        for folder, found in by_folder
        for finding in found
        if finding.level == level
    ]
    rows = [
        {"Folder": folder, "What": page.title, "Verdict": page.headline[0], "Figure": page.score}
        for folder, page in others.items()
    ]
    return Page(
        title=path.absolute().name,
        verdict="valid" if worst == "valid" else f"{tones[worst]} {worst}",
        tone=worst,
        score=f"{tones['valid']} of {tones.total()} results valid",
        summary="For one result's curves and system, report on its own folder.",
        findings=findings,
        sections={
            "Results": [as_table(sorted(results, key=lambda result: result.verdict == "valid"))],
            "Studies, sweeps and inference": [table_of(rows)] if rows else [],
            "Findings": [Findings(findings)],
            "To reproduce it": [audit_command(path, results)] if results else [],
        },
    )


def with_suite(results: Sequence[Result], folder: Path, summary: Summary) -> list[Result]:
    """Adds the failures that only a suite's summary knows, such as a series that never began."""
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
