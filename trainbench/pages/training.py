"""The pages of a series and of an audited result set."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from trainbench.audit.tree import described
from trainbench.config.benchmark import Target
from trainbench.core.findings import gravest
from trainbench.pages import result_plots
from trainbench.pages.page import Block, Command, Facts, Findings, Page, Plots, repeating
from trainbench.report.plots import Drawing
from trainbench.report.result import performance_lines, rcp_line, runs_table
from trainbench.report.terminal import seconds_text
from trainbench.rules import official
from trainbench.rules.mllog import Log, read_log
from trainbench.rules.official import target_of
from trainbench.rules.rcp import Rules
from trainbench.rules.rcp_table import RcpTable
from trainbench.rules.result import Result
from trainbench.rules.run import evaluation_seconds, first, last, quality_curve
from trainbench.series.attempt import facts_of
from trainbench.series.job import Series


def series_page(folder: Series) -> Page:
    plan, config, result = folder.plan, folder.config, folder.result()
    logs = {folder.log_file(run).name: log for run, log in folder.logs().items()}
    table = plan.rcp.table if plan.rcp else None
    page = _page(
        result, logs, config.benchmark.target or _official_target(result), table, plan.rules
    )
    page.title += f" on {config.nodes} x {config.local_ranks} ranks ({config.device})"
    size = {"launcher": config.launcher.kind, "started": f"{plan.created:%Y-%m-%d %H:%M} UTC"}
    page.sections["System"] = [Facts(size | facts_of(folder.attempts()))]
    page.sections["To reproduce it"] = [
        (repeating("run", plan.overrides, plan.config_dirs)),
        "plan.json in the series' folder holds the whole config, the seeds and the RCP table.",
    ]
    return page


def set_page(place: Path, result: Result) -> Page:
    folder = place if place.is_dir() else place.parent
    logs = {run.log: _read(folder / run.log) for run in result.runs}
    table, rules = None, Rules(runs=len(result.runs))
    if result.ruleset:
        table = official.table_of(result.ruleset, result.benchmark)
        rules = official.rules_of(result.benchmark, closed=result.division != "open")
    page = _page(result, logs, _official_target(result), table, rules)
    facts = described(folder)
    page.title += f" on {facts['system_name']}" if facts.get("system_name") else ""
    page.sections["System"] = [Facts(facts)]
    page.sections["To reproduce it"] = [audit_command(place, [result])]
    return page


def _official_target(result: Result) -> Target | None:
    if not (found := target_of(result.benchmark, result.ruleset)):
        return None
    return Target(value=found[1], direction="min" if found[0] == "<" else "max")


def audit_command(path: Path, results: Sequence[Result]) -> Command:
    rulesets = {result.ruleset for result in results if result.ruleset}
    flags = [f"--ruleset={rulesets.pop()}"] if len(rulesets) == 1 else []
    return Command(shlex.join(["trainbench", "audit", str(path), *flags]))


def _read(path: Path) -> Log:
    return read_log(path) if path.is_file() else Log()


def _page(
    result: Result,
    logs: Mapping[str, Log],
    target: Target | None,
    table: RcpTable | None,
    rules: Rules,
) -> Page:
    counted = sum(run.counted for run in result.runs)
    summary = f"Time to {target or 'the target'}: the mean of {counted} of {len(result.runs)} runs"
    summary += f", times the RCP factor {result.rcp.factor:.4f}." if result.rcp.factor > 1 else "."
    if not result.score_seconds or result.verdict != "valid":
        summary = f"{summary * bool(result.score_seconds)} {gravest(result.findings)}"
    speed = dict(performance_lines(result.performance)) if result.performance else {}
    return Page(
        title=result.benchmark,
        verdict=result.verdict,
        tone=result.verdict,
        score=seconds_text(result.score_seconds) if result.score_seconds else "No score",
        summary=summary.strip(),
        findings=result.findings,
        sections={
            "Runs": [runs_table(result)],
            "Convergence": [
                f"RCP check: {rcp_line(result.rcp)}.",
                Plots(_curves(result, logs, target, table if rules.rcp_applies else None, rules)),
            ],
            "Where the time went": list(_time_blocks(result, logs, speed)),
            "Retries and findings": [Findings(result.findings) if result.findings else "None."],
        },
    )


def _curves(
    result: Result,
    logs: Mapping[str, Log],
    target: Target | None,
    table: RcpTable | None,
    rules: Rules,
) -> Iterator[Drawing]:
    if any(map(quality_curve, logs.values())):
        yield "quality", partial(result_plots.quality, result, logs, target)
    if table:
        yield "convergence", partial(result_plots.convergence, result, table, rules)


def _time_blocks(result: Result, logs: Mapping[str, Log], speed: dict[str, str]) -> Iterator[Block]:
    timed = [run for run in result.runs if run.seconds]
    if not (runs := [run for run in timed if run.counted] or timed):
        return
    whole = fmean(run.seconds or 0 for run in runs)
    evaluating = fmean(evaluation_seconds(logs[run.log]) for run in runs)
    parts = {"Training": whole - evaluating, "Evaluation": evaluating} if evaluating else {}
    facts = {
        name: f"{seconds_text(part)} a run, {part / whole:.0%}" for name, part in parts.items()
    }
    marks = [
        (first(logs[r.log], "init_start"), last(logs[r.log].events, "init_stop")) for r in runs
    ]
    if waits := [(stop.time_ms - start.time_ms) / 1000 for start, stop in marks if start and stop]:
        facts["Initialisation"] = f"{seconds_text(fmean(waits))} a run, off the clock"
    yield Facts(facts | speed)
    yield Plots([("times", partial(result_plots.times, result, logs))])
