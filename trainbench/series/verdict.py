"""Judges a series: scores its logs, and adds the findings that only its attempts can show."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from trainbench.config.benchmark import Target, Wrapped
from trainbench.core.findings import Finding, error, note, warning
from trainbench.launch.system import MIXED
from trainbench.rules import official
from trainbench.rules.judge import judge
from trainbench.rules.mllog import Log
from trainbench.rules.rcp_table import RcpTable
from trainbench.rules.result import Result, Run
from trainbench.rules.run import (
    evaluation_of,
    first,
    mixed_sizes,
    number,
    quality_curve,
    sizes_of,
    summarise,
    until_stop,
)
from trainbench.rules.scoring import median_window, olympic_mean
from trainbench.rules.submission import judge_official
from trainbench.series.adapter import adapter_of
from trainbench.series.attempt import EARLY_FAILURE_MESSAGE, Attempt, systems_of
from trainbench.series.carried_state import cache_findings, first_evaluation_findings
from trainbench.series.changes import (
    SeriesInputs,
    change_findings,
    edited_since_planning,
    edited_since_reference,
    environment_findings,
    variables_unlike_reference,
)
from trainbench.series.logged_settings import settings_findings, shared_settings
from trainbench.series.plan import Plan
from trainbench.series.published_score import against_published
from trainbench.series.timestamps import ARRIVAL_KEY

# These errors are about the median window, which may yet move while extra runs are to come.
WINDOW_ERRORS = ("failed_runs", "rcp_too_fast")
LOSS_NAME = re.compile(r"(?i)loss|perplexity|ppl|nll|entropy")
FRACTION_NAME = re.compile(r"(?i)acc|auc|f1|top.?\d|(^|[\W_])m?(ap|iou)([\W_\d]|$)|dice")


@dataclass(frozen=True)
class Evidence:
    """The contents of a series folder. Logs are keyed by file name, in launch order."""

    logs: dict[str, Log]
    attempts: list[Attempt] = field(default_factory=list)
    abandoned: dict[str, list[Log]] = field(default_factory=dict)  # failed attempts at each run
    findings: Sequence[Finding] = ()  # about the files themselves


def judge_series(plan: Plan, evidence: Evidence) -> Result:
    benchmark, logs, attempts = plan.config.benchmark, evidence.logs, evidence.attempts
    table, table_findings = _table_that_applies(plan, evidence)
    findings = [*plan.findings, *evidence.findings, *table_findings, *_departures(plan)]
    findings += [
        *_log_findings(logs, is_official=bool(benchmark.ruleset)),
        *_attempt_findings(attempts),
        *change_findings(plan, attempts),
    ]
    checks = adapter_of(plan.config).log_checks(logs, evidence.abandoned)
    findings += checks.findings()
    if not (table and plan.rules.rcp_applies):
        findings += first_evaluation_findings(benchmark, logs)
    if benchmark.ruleset:
        result = judge_official(
            list(logs.items()),
            benchmark.name,
            benchmark.ruleset,
            table,
            planned=len(plan.seeds),
            findings=findings,
            division=benchmark.division,
            checked=checks.checked,
        )
    else:
        runs = []
        for name, log in logs.items():
            run, target_findings = _check_target(plan, summarise(name, log), log)
            runs.append(checks.checked(run))
            findings += target_findings
        findings += mixed_sizes(logs)
        result = judge(
            runs,
            plan.rules,
            table,
            benchmark=benchmark.name,
            findings=findings,
            planned=len(plan.seeds),
        ).replace(sizes=sizes_of(logs.values()))
    result = result.replace(inputs=SeriesInputs(attempts).summary())
    result = result.with_findings(environment_findings(attempts, result.runs))
    result = result.with_findings(cache_findings(attempts, result.runs))
    if benchmark.kind == "command":  # our own loop takes its settings from the plan
        result = result.with_findings(settings_findings(logs, result.runs))
        if inputs := result.inputs:
            result = result.replace(inputs=inputs.replace(logged=shared_settings(logs.values())))
    if isinstance(benchmark, Wrapped) and benchmark.published:
        gap = against_published(plan.config, benchmark.published, logs.values(), result)
        result = result.with_findings(gap)
    return result.with_findings(_cannot_be_valid(plan, result))


def is_lost(plan: Plan, result: Result) -> bool:
    """Whether no outcome of the remaining runs could make the series valid."""
    if plan.is_reference:
        return not all(run.converged and run.compliant for run in result.runs)
    may_move = WINDOW_ERRORS if len(plan.seeds) > plan.rules.runs else ()
    return any(found.level == "error" and found.code not in may_move for found in result.findings)


def _cannot_be_valid(plan: Plan, result: Result) -> Iterator[Finding]:
    """Report a series with extra runs that has too many failures even if the rest succeed."""
    rules, left = plan.rules, len(plan.seeds) - len(result.runs)
    if left and len(plan.seeds) > rules.runs:
        times = [1 if run.converged and run.compliant else math.inf for run in result.runs]
        times += [1] * left
        window = median_window(times, rules.runs, rules.drop)
        if olympic_mean(times[window], rules.drop) == math.inf:
            message = (
                f"{times.count(math.inf)} runs have failed. The median window would hold too many "
                f"of them however the other {left} went, so those were not made."
            )
            yield error("cannot_be_valid", message)


def _check_target(plan: Plan, run: Run, log: Log) -> tuple[Run, list[Finding]]:
    """Accept a run's claim of success only if its log shows the target being met."""
    target = plan.config.benchmark.target
    if target and (rank := _rank_short_of(target, log)) is not None:
        message = (
            f"Rank {rank} never reaches the target, though another does. Log one quality, "
            "reduced over all ranks."
        )
        return run.replace(converged=False), [warning("target_missed", message, run.log)]
    if not (run.converged and target):
        return run, []
    events = [event for event in until_stop(log) if event.key == "eval_accuracy"]
    # Before any training, a value that meets the target is a placeholder.
    met = [
        event
        for event in events
        if number(event.value) is not None
        and target.is_met_by(event.value)
        and event.metadata.get("samples_count") != 0
    ]
    if not met or number(events[-1].value) is None:
        why = "its last evaluation is not a number" if met else f"no evaluation reaches {target}"
        message = f"The run claims success, but {why}."
        return run.replace(converged=False), [warning("target_missed", message, run.log)]
    if problem := _impossible_quality(target, met[0].value):
        message = f"The run claims success with a {target.metric} of {met[0].value:g}. {problem}"
        return run.replace(converged=False), [warning("target_missed", message, run.log)]
    # Count samples up to the first evaluation that met the target, even if the run trained on.
    samples = evaluation.samples if (evaluation := evaluation_of(met[0])) else None
    trained = max((point.samples for point in quality_curve(Log(events))), default=None)
    if not samples or trained == samples:
        return run.replace(samples=samples), []
    message = (
        f"The run met the target at {samples:,} samples and trained on to {trained:,}, so its time "
        "is too long. Log run_stop at the first evaluation that meets the target."
    )
    return run.replace(samples=samples, trained=trained), [warning("trained_on", message, run.log)]


def _impossible_quality(target: Target, quality: float) -> str | None:
    """Say why a quality that meets the target cannot be a real one."""
    if (
        target.direction == "min"
        and LOSS_NAME.search(target.metric)
        and quality == 0 < target.value
    ):
        return "An evaluation gives exactly 0 if it has skipped all its batches, as after a NaN."
    is_fraction = target.direction == "max" and 0 < target.value < 1
    if is_fraction and FRACTION_NAME.search(target.metric) and quality > 1:
        return f"That is in percent, and the target {target.value:g} is a fraction."
    return None


def _rank_short_of(target: Target, log: Log) -> int | None:
    """Find a rank that misses the target while another meets it, if each logs its own quality."""
    has_met: dict[int, bool] = {}
    for event, arrival in pairwise(log.events):
        if event.key == "eval_accuracy" and arrival.key == ARRIVAL_KEY:
            rank, quality = arrival.metadata["process"], number(event.value)
            has_met[rank] = has_met.get(rank) or (quality is not None and target.is_met_by(quality))
    short = [rank for rank in has_met if not has_met[rank]]
    return short[0] if short and any(has_met.values()) else None


def _table_that_applies(plan: Plan, evidence: Evidence) -> tuple[RcpTable | None, list[Finding]]:
    """The plan's table, unless the runs turned out to be of something else."""
    if not plan.rcp:
        return None, []
    table, size = plan.rcp.table, sizes_of(evidence.logs.values()).get("model_parameters")
    if size and table.model_parameters and size != table.model_parameters:
        message = (
            f"The RCP table was made for a model of {table.model_parameters:,} parameters, and "
            f"this one has {size:,}, so it does not apply."
        )
        return None, [warning("rcp_model", message)]
    edited = edited_since_planning(plan, evidence.attempts)
    if edited and not plan.config.benchmark.ruleset:
        message = (
            f"{', '.join(edited)} changed after the series was planned, so its RCP table does not "
            "apply."
        )
        return None, [warning("rcp_model", message)]
    edited = edited_since_reference(plan, evidence.attempts)
    if edited and not plan.config.benchmark.ruleset:
        message = (
            f"{', '.join(edited)} changed after the RCP table was made, so the table does not "
            "apply. Make it again with `trainbench rcp generate --replace`."
        )
        return None, [warning("rcp_model", message)]
    variables = variables_unlike_reference(plan, evidence.attempts)
    if variables and not plan.config.benchmark.ruleset:
        message = f"The RCP table was made with another {', '.join(variables)} in the shell"
        if not plan.config.benchmark.has_computed_revision:
            message += ". It was applied, because benchmark.revision is stated."
            return table, [warning("other_variables", message)]
        message += (
            ", so it does not apply. Restore the shell, remake the table with `trainbench rcp "
            "generate --replace`, or state benchmark.revision if the task is the same."
        )
        return None, [warning("rcp_model", message)]
    if plan.config.benchmark.ruleset and plan.rcp.origin != "official":
        message = (
            "The runs were checked against an RCP table of your own. Only MLCommons' review can "
            "accept new reference runs, so the result is provisional."
        )
        is_same = table == official.table_of(plan.config.benchmark.ruleset, table.benchmark)
        return table, [] if is_same else [warning("rcp_unofficial", message)]
    return table, []


def _departures(plan: Plan) -> list[Finding]:
    """Check the plan again, because the shipped config may have been corrected since."""
    is_reported = any(finding.code == "departure" for finding in plan.findings)
    if is_reported or not plan.config.benchmark.must_equal_reference:
        return []
    from trainbench.config.closed_division import departures  # Hydra is slow to import

    return departures(plan.config)


def _log_findings(logs: dict[str, Log], *, is_official: bool) -> Iterator[Finding]:
    clears = [event for log in logs.values() if (event := first(log, "cache_clear"))]
    if cached := [event for event in clears if event.value is False]:
        why = "another process had it mapped, it lies in memory, or it has too many files"
        if has_no_data := cached[0].metadata.get("method") == "none":
            why = "the benchmark names no data, and launcher.clear_cache is not set"
        yield Finding(
            # Only the official rules ask for a cleared cache where there is no data to evict.
            level="note" if has_no_data and not is_official else "warning",
            code="cache_clear",
            message=f"The page cache was not cleared before {len(cached)} of {len(logs)} runs: "
            f"{why}.",
        )
    for name, log in logs.items():
        stop, init_stop = first(log, "run_stop"), first(log, "init_stop")
        if stop and (reason := stop.metadata.get("reason")):
            message = f"The run ended because {reason}."
            yield note("not_converged", message, file=name)
        if init_stop and (overrun := number(init_stop.metadata.get("overrun_ms"))):
            message = f"Initialisation ran {overrun / 1000:,.1f} s past its limit, on the clock."
            yield warning("init_limit", message, name)


def _attempt_findings(attempts: list[Attempt]) -> Iterator[Finding]:
    for attempt in attempts:
        if not attempt.reason:
            continue
        reason = attempt.reason.partition(" Last output")[0].splitlines()[0]
        if attempt.outcome != "finished":
            code, what = "retry", " did not finish."
        elif reason.startswith(EARLY_FAILURE_MESSAGE):
            code, what = "rank_died", ":"
        else:
            code, what = "after_run", " went wrong after its clock had stopped."
        message = f"Attempt {attempt.number} at run {attempt.run}{what} {reason}"
        yield warning(code, message, f"attempts/{attempt.name}")
    yield from (found for attempt in attempts for found in attempt.findings)
    yield from dict.fromkeys(found for system in systems_of(attempts) for found in system.findings)
    facts = {pair for attempt in attempts for pair in attempt.system_facts.items()}
    if mixed := sorted(f"{key} {text}" for key, text in facts if MIXED in text):
        yield warning("mixed_hardware", f"The nodes are not alike: {'; '.join(mixed)}.")
    if gpu := next((a.details["unused_gpu"] for a in attempts if "unused_gpu" in a.details), None):
        message = f"The runs used CPUs only, on nodes that have GPUs ({gpu})."
        yield warning("gpus_unused", message)
