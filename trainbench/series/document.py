"""Describes a series, or any other set of training runs, and a suite as documents."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

from trainbench.config.benchmark import Target
from trainbench.config.units import size_text
from trainbench.core.findings import error, gravest
from trainbench.report.document import (
    Block,
    Document,
    Drawing,
    Facts,
    Plots,
    Sections,
    Table,
    Text,
    cell,
    rerun_command,
    summary_of,
)
from trainbench.report.text import figure, seconds_text
from trainbench.rules import official
from trainbench.rules.mllog import Log
from trainbench.rules.rcp import Rules
from trainbench.rules.rcp_table import RcpTable
from trainbench.rules.result import Performance, RcpCheck, Result, Run
from trainbench.rules.run import evaluation_seconds, first, last, quality_curve
from trainbench.series import plots
from trainbench.series.attempt import facts_of, systems_of
from trainbench.series.suite_summary import Entry, Summary

if TYPE_CHECKING:
    from trainbench.series.job import Series

PLAN_NOTE = "plan.json in the series' folder has the whole config, the seeds and the RCP table."


def series_document(series: "Series", result: Result | None = None) -> Document:
    """Describe a series. Pass `result` if it is known, so that the logs are not scored twice."""
    plan, config, scored = series.plan, series.config, result or series.result()
    target = config.benchmark.target

    def details() -> Sections:
        from trainbench.disturbance.document import step_time_blocks

        logs = {series.log_file(run).name: log for run, log in series.logs().items()}
        table = plan.rcp.table if plan.rcp else None
        start = {"launcher": config.launcher.kind, "started": f"{plan.created:%Y-%m-%d %H:%M} UTC"}
        command = rerun_command("run", plan.overrides, plan.config_dirs)
        return {
            **log_sections(scored, logs, target or official_target(scored), table, plan.rules),
            "Step times": step_time_blocks(series.monitored()),
            "System": [Facts(start | facts_of(series.attempts()))],
            "Nodes": [
                Facts(last.summary())
                for last in systems_of(series.attempts())[-1:]
                if last.inventory
            ],
            "To reproduce it": [command, Text(PLAN_NOTE)],
        }

    size = f"on {config.nodes} x {config.local_ranks} ranks ({config.device})"
    document = result_document(scored, target or official_target(scored))
    return replace(document, subtitle=size, details=details)


def result_document(result: Result, target: Target | None) -> Document:
    """Describe a scored set of runs as far as that is possible without its logs."""
    sentences = []
    if result.score_seconds:
        counted = f"{sum(run.counted for run in result.runs)} of {len(result.runs)} runs"
        factor = f", times the RCP factor {result.rcp.factor:.4f}" if result.rcp.factor > 1 else ""
        sentences.append(f"Time to {target or 'the target'}: the mean of {counted}{factor}.")
    if not result.score_seconds or result.verdict != "valid":
        sentences.append(gravest(result.findings))
    performance = _performance_lines(result.performance) if result.performance else {}
    performance |= _energy_line(result)
    return Document(
        result.benchmark,
        result.verdict,
        score=seconds_text(result.score_seconds) if result.score_seconds else "No score",
        summary=" ".join(sentences).strip(),
        key_figures=performance | {"RCP": _rcp_line(result.rcp), "Score": _score_line(result)},
        findings=result.findings,
        sections={"Runs": [runs_table(result)]},
    )


def official_target(result: Result) -> Target | None:
    if not (found := official.target_of(result.benchmark, result.ruleset)):
        return None
    return Target(value=found[1], direction="min" if found[0] == "<" else "max")


def runs_table(result: Result) -> Table:
    rows = [
        {
            "Log": run.log,
            "Seed": cell(run.seed, str),
            "Samples": run.samples,
            "Seconds": cell(run.seconds, "{:,.3f}".format),
            "Note": _note_on(run, result),
        }
        for run in result.runs
    ]
    return Table(rows, dimmed={index for index, run in enumerate(result.runs) if not run.counted})


def _note_on(run: Run, result: Result) -> str:
    if not run.converged or not run.compliant:
        return "did not converge" if run.compliant else "not compliant"
    if run.counted or result.raw_score_seconds is None or run.seconds is None:
        return ""
    if not run.in_window:
        return "outside the median window"
    if run.seconds < 0:
        return "dropped: no time"
    # Like the scorer, min() takes the first in launch order among equal times.
    candidates = (other for other in result.runs if other.counted or other is run)
    fastest = min(candidates, key=lambda other: other.seconds or 0)
    return "dropped: fastest" if fastest is run else "dropped: slowest"


def _rcp_line(rcp: RcpCheck) -> str:
    status = rcp.status.replace("_", " ")
    if rcp.margin is None:
        return status
    return (
        f"{status} (mean {figure(rcp.mean)}, reference {figure(rcp.reference_mean)}, "
        f"limit {figure(rcp.limit)}, margin {rcp.margin:+.1%})"
    )


def _score_line(result: Result) -> str:
    if result.score_seconds is None:
        return "none"
    score = f"{result.score_seconds:,.3f} s"
    if result.rcp.factor > 1:
        return f"{score} = {result.raw_score_seconds:,.3f} s x {result.rcp.factor:.4f}"
    return score


def _energy_line(result: Result) -> dict[str, str]:
    """The energy and the mean power by the power logs, or the power alone if there is no score."""
    if result.energy_joules and result.score_seconds:
        watts = result.energy_joules / result.score_seconds
        return {"Energy": f"{result.energy_joules / 1000:,.3f} kJ, at a mean of {watts:,.0f} W"}
    means = [r.energy_joules / r.seconds for r in result.runs if r.energy_joules and r.seconds]
    if not means:
        return {}
    return {"Power": f"a mean of {fmean(means):,.0f} W in {len(means)} of {len(result.runs)} runs"}


def _performance_lines(found: Performance) -> dict[str, str]:
    speed, power = [f"{figure(found.samples_per_s)} samples/s"], []
    if found.tokens_per_s:
        speed.append(f"{figure(found.tokens_per_s)} tokens/s")
    if found.utilisation:
        speed.append(f"{found.utilisation:.1%} MFU")
    if found.peak_memory_bytes:
        speed.append(f"peak memory {size_text(found.peak_memory_bytes)} per rank")
    if found.gpu_joules_per_run:
        power.append(f"{figure(found.gpu_joules_per_run / 1000)} kJ per run")
    if found.gpu_peak_watts:
        power.append(f"up to {found.gpu_peak_watts:.0f} W each")
    if found.gpu_lowest_mhz:
        power.append(f"down to {found.gpu_lowest_mhz:.0f} MHz")
    lines = {"Speed": ", ".join(speed)}
    if power:
        lines["GPUs"] = f"{', '.join(power)} (not an official power measurement)"
    return lines


def log_sections(
    result: Result,
    logs: Mapping[str, Log],
    target: Target | None,
    table: RcpTable | None,
    rules: Rules,
) -> Sections:
    """Return the sections that need the runs' logs: the curves, and where the time went."""
    curves: list[Drawing] = []
    if any(map(quality_curve, logs.values())):
        curves.append(("quality", partial(plots.quality, result, logs, target)))
    if table and rules.rcp_applies:
        curves.append(("convergence", partial(plots.convergence, result, table, rules)))
    return {"Convergence": [Plots(curves)], "Where the time went": _time_blocks(result, logs)}


def _time_blocks(result: Result, logs: Mapping[str, Log]) -> list[Block]:
    timed = [run for run in result.runs if run.seconds]
    if not (runs := [run for run in timed if run.counted] or timed):
        return []
    facts = {}
    if evaluation := fmean(evaluation_seconds(logs[run.log]) for run in runs):
        total = fmean(run.seconds or 0 for run in runs)
        for name, seconds in (("Training", total - evaluation), ("Evaluation", evaluation)):
            facts[name] = f"{seconds_text(seconds)} per run, {seconds / total:.0%}"
    init_seconds = []
    for run in runs:
        start, stop = first(logs[run.log], "init_start"), last(logs[run.log].events, "init_stop")
        if start and stop:
            init_seconds.append((stop.time_ms - start.time_ms) / 1000)
    if init_seconds:
        facts["Initialisation"] = f"{seconds_text(fmean(init_seconds))} per run, off the clock"
    return [Facts(facts), Plots([("times", partial(plots.times, result, logs))])]


def suite_document(summary: Summary) -> Document:
    parts = [_entry_document(entry) for entry in summary.series]
    rows = []
    for entry, part in zip(summary.series, parts, strict=True):
        row: dict[str, object] = {"Benchmark": entry.folder, "Verdict": part.headline.cell}
        if result := entry.result:
            row["RCP"] = result.rcp.status.replace("_", " ")
            row["Runs"] = len(result.runs)
            row["Score (s)"] = cell(result.score_seconds, "{:,.3f}".format)
        rows.append(row)
    return replace(summary_of("Suite", parts), sections={"Series": [Table(rows)]})


def _entry_document(entry: Entry) -> Document:
    if entry.result:
        return replace(result_document(entry.result, None), title=entry.folder)
    if entry.problem:
        return Document(entry.folder, "failed", findings=[error("failed", entry.problem)])
    return Document(entry.folder, "unfinished")
