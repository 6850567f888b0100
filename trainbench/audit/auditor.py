"""From a path to one result for each set of runs under it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainbench.audit import tree
from trainbench.audit.discovery import UNKNOWN, LogSet, SeriesFolder, as_text, discover, left_out
from trainbench.audit.power import with_energy
from trainbench.core.errors import BadInput, NewerFormat
from trainbench.core.findings import error, warning
from trainbench.rules import official
from trainbench.rules.log_checks import Fingerprint, check_duplicates, fingerprint
from trainbench.rules.performance import with_performance
from trainbench.rules.result import Result, unscored
from trainbench.rules.submission import BERT_TRAIN_SAMPLES, judge_official, judge_unofficial


def audit(
    path: Path | str, ruleset: str | None = None, *, bert_train_samples: bool = False
) -> list[Result]:
    """Score and check one log, or every result set under a folder. Nothing is written."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 - a linked set keeps its place in its tree
    if not path.exists():
        raise BadInput(f"{path} does not exist. Give a log, or a folder with logs under it.")
    ruleset = None if ruleset is None else official.ruleset_named(ruleset)
    options = {BERT_TRAIN_SAMPLES} if bert_train_samples else set()
    found: Iterable[SeriesFolder | LogSet] = discover(path)
    submitted: set[str] = set()
    if ruleset is None:  # only then are all sets in memory at once
        found = list(found)
        sets = [each for each in found if isinstance(each, LogSet)]
        submitted = {each.benchmark for each in sets if _is_submitted(each)}
    results = []
    for each in found:
        if isinstance(each, SeriesFolder):
            result = _audit_series(each.folder, ruleset)
        elif official.rulesets_with(each.benchmark):
            benchmarks = submitted if _is_submitted(each) else {each.benchmark}
            chosen = ruleset or _inferred(benchmarks)
            result = _audit_official(each, chosen, options, whole=path.is_dir())
        else:
            result = judge_unofficial(each.logs, each.benchmark).with_findings(each.findings)
        if isinstance(each, LogSet):
            result = with_performance(result, dict(each.logs))
        relative = each.folder.relative_to(path).as_posix() if path.is_dir() else "."
        results.append(result.replace(path=as_text(relative)))
    if not results:
        raise BadInput(
            f"No file under {path} holds the MLLOG lines of a run, as plain text or .gz. Give a "
            "training log, or a folder with logs under it."
        )
    return list(_with_copies_named(results))


def _is_submitted(found: LogSet) -> bool:
    """Sets in submitters' trees are taken to be of one round. Others tell nothing of each other."""
    return bool(tree.submitter_of(found.folder) and official.rulesets_with(found.benchmark))


def _inferred(benchmarks: set[str]) -> str:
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


def _audit_official(found: LogSet, ruleset: str, options: set[str], *, whole: bool) -> Result:
    folder, rules = found.folder, official.rules_of(found.benchmark)
    division, findings = tree.check_system_of(folder, ruleset)
    logs = list(found.logs)
    # A file without any event stands for a failed run only while the set is short of runs.
    while len(logs) > rules.runs and not logs[-1][1].events:
        findings.append(left_out(*logs.pop()))
    result = judge_official(
        logs,
        found.benchmark,
        ruleset,
        official.table_of(ruleset, found.benchmark),
        findings=[*findings, *found.findings],
        division=division,
        options=options | tree.options_of(folder),
    )
    result = with_energy(result, folder, rules.drop)
    if not whole:
        return result
    return result.with_findings(
        [*tree.check_layout(folder, result, rules.runs), *tree.check_scaling(folder, result)]
    )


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


def _with_copies_named(results: list[Result]) -> Iterator[Result]:
    """Copies within a set have been named by now. These are runs that stand in two sets."""
    seen: dict[Fingerprint, str] = {}
    for result in results:
        copies = [run for run in result.runs if fingerprint(run) in seen]
        yield result.with_findings(check_duplicates(copies, seen) if copies else ())
        for run in result.runs:
            if key := fingerprint(run):
                seen.setdefault(key, f"{result.path}/{run.log}")
