"""Finds every set of runs under a path, and checks and scores each."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainbench.audit import tree
from trainbench.audit.discovery import (
    MISSING_SERIES,
    UNKNOWN,
    LogSet,
    MissingSeries,
    RunSet,
    SeriesFolder,
    as_text,
    discover,
    left_out,
)
from trainbench.audit.older_rounds import explain_round
from trainbench.core.errors import BadInput, NewerFormat
from trainbench.core.findings import error, warning
from trainbench.rules import official
from trainbench.rules.log_checks import Fingerprint, check_duplicates, fingerprint
from trainbench.rules.performance import with_performance
from trainbench.rules.power import with_energy
from trainbench.rules.result import Result, unscored
from trainbench.rules.submission import BERT_TRAIN_SAMPLES, judge_official, judge_unofficial


def audit(
    path: Path | str, ruleset: str | None = None, *, bert_train_samples: bool = False
) -> list[Result]:
    """Score and check one log, or every result set under a folder. Nothing is written."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 - resolve() would follow symlinks
    if not path.exists():
        raise BadInput(f"{path} does not exist. Give a log, or a folder with logs under it.")
    ruleset = None if ruleset is None else official.ruleset_named(ruleset)
    options = {BERT_TRAIN_SAMPLES} if bert_train_samples else set()
    run_sets: Iterable[RunSet] = discover(path)
    submitted_benchmarks: set[str] = set()
    if ruleset is None:  # inferring the ruleset needs all sets in memory at once
        run_sets = list(run_sets)
        log_sets = [run_set for run_set in run_sets if isinstance(run_set, LogSet)]
        submitted_benchmarks = {run_set.benchmark for run_set in log_sets if _is_submitted(run_set)}
    results = []
    for run_set in run_sets:
        if isinstance(run_set, MissingSeries):
            result = unscored(run_set.folder.name, error(MISSING_SERIES, run_set.reason))
        elif isinstance(run_set, SeriesFolder):
            result = _audit_series(run_set.folder, ruleset)
        elif official.rulesets_with(run_set.benchmark):
            benchmarks = submitted_benchmarks if _is_submitted(run_set) else {run_set.benchmark}
            chosen = ruleset or _infer_ruleset(benchmarks)
            result = _audit_official(run_set, chosen, options, check_folder=path.is_dir())
        else:
            result = judge_unofficial(run_set.logs, run_set.benchmark).with_findings(
                run_set.findings
            )
        if isinstance(run_set, LogSet):
            result = with_performance(result, dict(run_set.logs))
        relative = run_set.folder.relative_to(path).as_posix() if path.is_dir() else "."
        results.append(result.replace(path=as_text(relative)))
    if not results:
        raise BadInput(
            f"No file under {path} holds the MLLOG lines of a run, as plain text or .gz. Give a "
            "training log, or a folder with logs under it."
        )
    return list(_with_duplicate_warnings(results))


def _is_submitted(log_set: LogSet) -> bool:
    """Whether a set is in a submission tree. All such sets are assumed to share a ruleset."""
    return bool(tree.submitter_of(log_set.folder) and official.rulesets_with(log_set.benchmark))


def _infer_ruleset(benchmarks: set[str]) -> str:
    possible = [
        ruleset
        for ruleset in official.rulesets()
        if all(ruleset in official.rulesets_with(benchmark) for benchmark in benchmarks)
    ]
    if len(possible) == 1:
        return possible[0]
    names = ", ".join(sorted(benchmarks))
    if not possible:
        raise BadInput(f"No ruleset has all of {names}. Audit one round at a time, with --ruleset.")
    raise BadInput(
        f"Logs do not name their ruleset, and these ({names}) fit {', '.join(possible)}. "
        f"Say which, such as --ruleset {possible[-1]}."
    )


def _audit_official(
    log_set: LogSet, ruleset: str, options: set[str], *, check_folder: bool
) -> Result:
    folder, rules = log_set.folder, official.rules_of(log_set.benchmark)
    division, findings = tree.check_system_of(folder, ruleset)
    logs = list(log_set.logs)
    # A file without events is left out, unless the set would then have too few runs.
    while len(logs) > rules.runs and not logs[-1][1].events:
        findings.append(left_out(*logs.pop()))
    result = judge_official(
        logs,
        log_set.benchmark,
        ruleset,
        official.table_of(ruleset, log_set.benchmark),
        findings=[*findings, *log_set.findings],
        division=division,
        options=options | tree.options_of(folder),
    )
    result = with_energy(result, folder, rules.drop)
    if check_folder:
        result = result.with_findings(
            [*tree.check_layout(folder, result, rules.runs), *tree.check_scaling(folder, result)]
        )
    is_submitted = check_folder and _is_submitted(log_set)
    return result.with_findings(explain_round(result, logs, is_submitted=is_submitted))


def _audit_series(folder: Path, ruleset: str | None) -> Result:
    from trainbench.series.job import Series  # slow to import, and most audits need none

    try:
        result = Series(folder).result()
    except NewerFormat:
        raise
    except (BadInput, OSError) as problem:
        return unscored(UNKNOWN, error("unreadable", str(problem)))
    if ruleset and result.ruleset not in (None, ruleset):
        message = f"The series is judged by the ruleset of its plan, {result.ruleset}."
        return result.with_findings([warning("ruleset", message)])
    return result


def _with_duplicate_warnings(results: list[Result]) -> Iterator[Result]:
    """Warn of runs that appear in two sets. Copies within a set are already reported."""
    seen: dict[Fingerprint, str] = {}
    for result in results:
        copies = [run for run in result.runs if fingerprint(run) in seen]
        yield result.with_findings(check_duplicates(copies, seen) if copies else ())
        for run in result.runs:
            if key := fingerprint(run):
                seen.setdefault(key, f"{result.path}/{run.log}")
