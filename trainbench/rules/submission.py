"""Judges a set of logs by all the MLPerf rules: compliance, seeds, clocks and RCP."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache

from trainbench.core.findings import Finding, error, note, warning
from trainbench.rules import official
from trainbench.rules.compliance import (
    not_in_ruleset,
    official_name_hint,
    reaches_target,
    violations,
)
from trainbench.rules.evaluation_schedule import check_schedule
from trainbench.rules.judge import judge
from trainbench.rules.log_checks import (
    DATED_BACK,
    check_clock,
    check_duplicates,
    check_one_setup,
    check_seeds,
    timing_problem,
)
from trainbench.rules.mllog import Log, short_repr
from trainbench.rules.rcp import Rules
from trainbench.rules.rcp_table import RcpTable
from trainbench.rules.result import RcpCheck, Result, Run
from trainbench.rules.run import (
    EVALUATION_KEYS,
    SIZE_KEYS,
    convergence_count,
    first,
    last,
    mixed_sizes,
    sizes_of,
    summarise,
    until_stop,
    value_of,
)

NamedLogs = Sequence[tuple[str, Log]]

# Options, by the names that a `package_checker_params` file gives them.
RCP_BYPASS = "rcp-bypass"
SEED_BYPASS = "seed-checker-bypass"
BERT_TRAIN_SAMPLES = "rcp-bert-train-samples"


@cache
def judged_keys() -> frozenset[str]:
    """Return the MLLOG keys that `read_log` must keep for a log to be judged."""
    return official.ruled_keys() | {"seed", "submission_platform", *EVALUATION_KEYS, *SIZE_KEYS}


def judge_official(
    logs: NamedLogs,
    benchmark: str,
    ruleset: str,
    table: RcpTable | None,
    *,
    planned: int = 0,
    findings: Sequence[Finding] = (),
    division: str | None = None,
    options: Collection[str] = (),
    checked: Callable[[Run], Run] | None = None,
) -> Result:
    """Judge logs given in launch order. By default the division is read from the logs.

    A series passes `checked`, which corrects each run with what the driver observed. In a series, a
    run that stops short of the target has failed, though the official summarizer would count it.
    """
    if not division:
        logged = [value_of(log, "submission_division") for _, log in logs]
        division = "open" if "open" in logged and "closed" not in logged else "closed"
    rules = official.rules_of(benchmark, closed=division == "closed")
    in_ruleset = ruleset in official.rulesets_with(benchmark)
    found = [] if in_ruleset else [error("ruleset", not_in_ruleset(benchmark, ruleset))]
    runs, off_schedule = [], list[Finding]()
    for name, log in logs:
        rule_violations = violations(name, log, ruleset)
        rule_violations += _other_benchmark(name, log, benchmark)
        count = convergence_count(
            log, benchmark, ruleset, bert_train_samples=BERT_TRAIN_SAMPLES in options
        )
        run = summarise(name, log).replace(compliant=not rule_violations, samples=count)
        found += [*rule_violations, *_other_division(name, log, division)]
        found += check_clock(run, log, benchmark)
        if in_ruleset and run.compliant:
            stop_findings = list(_check_stop(run, log, benchmark, ruleset, is_audit=not checked))
            found += stop_findings
            if checked and any(finding.code == "target_missed" for finding in stop_findings):
                run = run.replace(compliant=False, converged=False)
        runs.append(checked(run) if checked else run)
        if run.global_batch_size and run.global_batch_size > 0:
            off_schedule += check_schedule(name, log, benchmark, ruleset, run.global_batch_size)
    found += [*_deduplicated(off_schedule), *check_duplicates(runs), *mixed_sizes(dict(logs))]
    if division == "closed":
        found += _check_seeds(logs, runs, bypass=SEED_BYPASS in options)
    result = judge(
        runs, rules, table, benchmark=benchmark, findings=[*found, *findings], planned=planned
    )
    result = _with_official_rcp_verdict(result, rules, options)
    result = result.replace(ruleset=ruleset, division=division, sizes=sizes_of(dict(logs).values()))
    if checked:  # a series has better evidence of these faults in its attempts
        return result
    mixed = check_one_setup(runs, dict(logs).values())
    return result.with_findings([*_check_short_times(result, dict(logs)), *mixed])


def judge_unofficial(logs: NamedLogs, benchmark: str) -> Result:
    """Judge logs of a benchmark whose target, run count and RCP table are unknown."""
    runs, found = [], list[Finding]()
    for name, log in logs:
        broken = violations(name, log, ruleset=None)
        runs.append(summarise(name, log).replace(compliant=not broken))
        found += [*broken, *_other_benchmark(name, log, benchmark)]
        found += check_clock(runs[-1], log, benchmark)
    message = (
        f"{short_repr(benchmark)} is not an official benchmark, so only the rules common to all "
        "were checked, and the result is provisional. For its target, run count and RCP, audit the "
        f"series folder that holds its plan.json.{official_name_hint(benchmark)}"
    )
    found += [*check_duplicates(runs), warning("unknown_benchmark", message)]
    rules = Rules(runs=max(len(runs), 3), rcp_applies=False)
    result = judge(runs, rules, None, benchmark=benchmark, findings=found)
    verdict = "invalid" if result.verdict == "invalid" else "provisional"
    sizes = sizes_of(log for _, log in logs)
    result = result.replace(verdict=verdict, rcp=RcpCheck(status="missing"), sizes=sizes)
    return result.with_findings([*_check_short_times(result, dict(logs)), *mixed_sizes(dict(logs))])


def _check_short_times(result: Result, logs: dict[str, Log]) -> Iterator[Finding]:
    """Make a result provisional if the official tools count a time that is too short."""
    missed = {finding.file for finding in result.findings if finding.code == "target_missed"}
    for run in result.runs:
        problem = timing_problem(logs[run.log])
        if not problem and run.log in missed:
            problem = "it misses the target"
        if problem and run.in_window and run.compliant:
            message = f"The official tools count this run's time, which is too short: {problem}."
            yield warning("short_time", f"{message} The result is provisional.", run.log)


def _other_benchmark(name: str, log: Log, benchmark: str) -> Iterator[Finding]:
    if (event := first(log, "submission_benchmark")) and event.value != benchmark:
        message = f"This is a log of {short_repr(event.value)}, in a set of {benchmark}."
        yield error("mixed_benchmarks", message, name, event.line)


def _other_division(name: str, log: Log, division: str) -> Iterator[Finding]:
    if (event := first(log, "submission_division")) and event.value != division:
        message = f"The log's division is {short_repr(event.value)}, and the set's is {division!r}."
        yield warning("division", message, name, event.line)


def _check_stop(
    run: Run, log: Log, benchmark: str, ruleset: str, *, is_audit: bool
) -> Iterator[Finding]:
    """Warn if a run stops before the target, or reaches it without the status 'success'."""
    events = until_stop(log)
    stop = last(log.events, "run_stop") or events[-1]
    consequence = "Its time counts all the same, as it does in the official summarizer."
    evaluated = log.events if benchmark in DATED_BACK else events
    if not reaches_target(evaluated, benchmark, ruleset):
        message = "The run stops before any evaluation reaches the target."
        message += f" {consequence}" if is_audit else ""
        yield warning("target_missed", message, run.log, stop.line)
    elif not run.converged:
        message = (
            f"The run reaches its target, but stops with the status "
            f"{short_repr(stop.metadata.get('status'))} instead of 'success'. {consequence} "
            "The RCP check takes it for a run that did not converge."
        )
        yield warning("run_status", message, run.log, stop.line)


def _deduplicated(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Report a mistake that shows in many logs only for the first of them."""
    by_message: dict[str, list[Finding]] = {}
    for finding in findings:
        by_message.setdefault(finding.message, []).append(finding)
    for finding, *others in by_message.values():
        more = f" The same holds for {len(others)} more of the logs." if others else ""
        yield finding.replace(message=finding.message + more)


def _check_seeds(logs: NamedLogs, runs: Sequence[Run], *, bypass: bool) -> Iterator[Finding]:
    complete = []
    for (name, log), run in zip(logs, runs, strict=True):
        has_keys = first(log, "seed") and run.global_batch_size
        if run.compliant or (has_keys and not log.unreadable_lines and not log.problem):
            complete.append((name, log))
        else:
            message = (
                "The rules let this run count as a failed one, but the official package checker "
                "rejects any log with a garbled line or without a seed and a batch size."
            )
            yield warning("incomplete_log", message, name)
    for finding in check_seeds(complete):
        yield _bypassed(finding, SEED_BYPASS) if bypass else finding


def _with_official_rcp_verdict(result: Result, rules: Rules, options: Collection[str]) -> Result:
    """Apply the official checker's special cases: failed runs, BERT's unit and the bypass."""
    unconverged = sum(run.in_window and not run.converged for run in result.runs)
    if rules.rcp_applies and unconverged > rules.drop:
        return result.replace(rcp=RcpCheck(status="fail", table=result.rcp.table))
    if result.rcp.status not in ("fail", "missing"):
        return result
    findings = result.findings
    if result.benchmark == "bert" and BERT_TRAIN_SAMPLES not in options:
        message = "If epoch_num holds epochs and not samples, pass --bert-train-samples."
        findings = [*findings, note("rcp_unit", message)]
    if RCP_BYPASS in options:
        findings = [_bypassed(f, RCP_BYPASS) if f.code == "rcp_too_fast" else f for f in findings]
    return result.replace(verdict="provisional", findings=[]).with_findings(findings)


def _bypassed(finding: Finding, option: str) -> Finding:
    """Turn an error into a warning, because the submitter has opted out of its check."""
    message = f"{finding.message} `{option}` in package_checker_params leaves this to the review."
    return finding.replace(level="warning", message=message)
