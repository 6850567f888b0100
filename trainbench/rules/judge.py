"""Turns runs into a result with a score and a verdict, for both `run` and `audit`."""

import math
from collections.abc import Iterator, Sequence

from trainbench.core.findings import Finding, Verdict, error, has_error, note, warning
from trainbench.rules import rcp
from trainbench.rules.official import is_official_subject
from trainbench.rules.rcp import Rules
from trainbench.rules.rcp_table import RcpTable
from trainbench.rules.result import RcpCheck, Result, Run
from trainbench.rules.scoring import kept_indices, median_window, olympic_mean


def judge(
    runs: Sequence[Run],
    rules: Rules,
    table: RcpTable | None,
    *,
    benchmark: str,
    path: str = ".",
    findings: Sequence[Finding] = (),
    planned: int = 0,
) -> Result:
    """Score runs given in launch order. The result is provisional until `planned` runs exist."""
    window = median_window([_seconds(run, rules) for run in runs], rules.runs, rules.drop)
    scored = runs[window]
    seconds = [_seconds(run, rules) for run in scored]
    raw = olympic_mean(seconds, rules.drop)
    kept = kept_indices(seconds, rules.drop) if raw < math.inf else []
    counted = {window.start + index for index in kept}
    check, rcp_findings = _check_rcp(scored, rules, table)
    needed = max(rules.runs, planned)
    found = [*_run_findings(runs, window, rules, needed), *rcp_findings, *findings]
    verdict: Verdict = "valid"
    if has_error(found):
        verdict = "invalid"
    elif len(runs) < needed or check.status == "missing":
        verdict = "provisional"
    return Result(
        path=path,
        benchmark=benchmark,
        verdict=verdict,
        raw_score_seconds=raw if counted else None,
        score_seconds=raw * check.factor if counted else None,
        rcp=check,
        runs=[
            run.replace(in_window=window.start <= index < window.stop, counted=index in counted)
            for index, run in enumerate(runs)
        ],
        findings=found,
    )


def _seconds(run: Run, rules: Rules) -> float:
    """Return the time that a run counts with, which is infinite for a failed run."""
    timed = run.compliant and (run.converged or not rules.only_converged_runs_are_timed)
    return run.seconds if timed and run.seconds is not None and run.seconds >= 0 else math.inf


def _run_findings(
    runs: Sequence[Run], window: slice, rules: Rules, needed: int
) -> Iterator[Finding]:
    untimed = [run.log for run in runs[window] if _seconds(run, rules) == math.inf]
    unconverged = [run.log for run in runs[window] if not run.converged]
    # The official tools keep two counts, of untimed and of unconverged runs, and limit each.
    failed = max(untimed, unconverged, key=len)
    # While extra runs are to come, the median window may still move away from the failed runs.
    is_final = needed == rules.runs or len(runs) >= needed
    if len(failed) > rules.drop:
        yield Finding(
            level="error" if is_final else "warning",
            code="failed_runs",
            message=f"{len(failed)} runs did not converge or comply ({', '.join(failed)}); "
            f"the rules allow {rules.drop}.",
        )
    else:
        for log in untimed:
            message = "The run did not converge or comply, and counts as the slowest."
            yield warning("failed_run", message, log)
    for run in (*runs[: window.start], *runs[window.stop :]):
        if not run.converged or _seconds(run, rules) == math.inf:
            message = "The run did not converge or comply. It is outside the median window."
            yield warning("failed_run", message, run.log)
    if len(runs) < needed:
        message = f"{len(runs)} of {needed} runs; a final result needs {needed - len(runs)} more."
        yield warning("run_count", message)
    if len(runs) > rules.runs:
        span = f"{runs[window][0].log} to {runs[window][-1].log}"
        message = f"Of {len(runs)} runs, the median window of {rules.runs} is scored: {span}."
        yield note("median_window", message)


def _check_rcp(
    runs: Sequence[Run], rules: Rules, table: RcpTable | None
) -> tuple[RcpCheck, list[Finding]]:
    sizes = {run.global_batch_size for run in runs if run.global_batch_size is not None}
    if not rules.rcp_applies or not any(run.converged for run in runs):
        return RcpCheck(status="not_applicable"), []
    if len(sizes) != 1:
        logged = " and ".join(map(str, sorted(sizes))) or "none"
        message = f"The runs must log one global_batch_size, and they log {logged}."
        return RcpCheck(status="fail"), [error("batch_size", message)]
    (batch_size,) = sizes
    if table is None:
        return RcpCheck(status="missing"), [missing_rcp(None, batch_size)]
    counts = [
        run.samples if run.converged and run.samples else rules.unconverged_samples for run in runs
    ]
    if len(runs) > 2 * rules.drop and any(run.converged and not run.samples for run in runs):
        message = "A converged run does not log how many samples it took."
        return RcpCheck(status="fail"), [error("rcp_samples", message)]
    check = rcp.check(table, batch_size, counts, rules)
    findings = []
    if check.status == "missing":
        findings.append(missing_rcp(table, batch_size))
    if check.status == "fail":
        findings.append(_too_fast(check, final=len(runs) >= rules.runs))
    strict = rcp.check(table, batch_size, counts, rules, strict=True)
    if strict.status != check.status or not math.isclose(strict.factor, check.factor):
        message = (
            "The table is pruned as the official checker prunes it. Its true lower envelope would "
            f"give the status {strict.status} and the factor {strict.factor:.4f}."
        )
        findings.append(note("rcp_envelope", message))
    return check, findings


def missing_rcp(table: RcpTable | None, batch_size: int) -> Finding:
    reason = "No RCP table exists for this model, data and target"
    if table:
        sizes = ", ".join(map(str, table.batch_sizes))
        reason = f"The RCP table (batch sizes {sizes}) does not cover batch size {batch_size}"
    remedy = "`trainbench rcp generate` with the same overrides makes the reference runs."
    if table and is_official_subject(table.subject):
        remedy = "A submission at this batch size must come with new reference runs."
    message = f"{reason}, so the result is provisional. {remedy}"
    return warning("rcp_missing", message)


def _too_fast(check: RcpCheck, *, final: bool) -> Finding:
    return Finding(
        level="error" if final else "warning",
        code="rcp_too_fast",
        message=f"The runs converged too fast: a mean of {check.mean:,.7g} samples (or the RCP "
        f"table's epochs or tokens), where the reference takes {check.reference_mean:,.7g} and the "
        f"lowest acceptable mean is {check.limit:,.7g}. "
        "Look for changed hyperparameters, or evaluation data in the training data. This is a "
        f"t-test at p = {rcp.SIGNIFICANCE}, so by design up to 1 honest series in 20 fails it by "
        "luck. If nothing differs from the reference, report this result along with a new series: "
        "rerunning until one passes is against the rules.",
    )
