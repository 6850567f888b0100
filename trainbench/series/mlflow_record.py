"""The tracking record of a series: its score, and a child with the quality curve of each run."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from trainbench.compare.compared_result import SYSTEM_FILE, SystemFacts
from trainbench.compare.run_details import DETAILS_FILE, RunDetails
from trainbench.compare.tracked import series_figure
from trainbench.config.identity import FOUND_FILES, identity_of
from trainbench.core.files import REPORT
from trainbench.report.text import seconds_text
from trainbench.rules.mllog import Log
from trainbench.rules.result import Result
from trainbench.rules.run import first, quality_curve
from trainbench.series.attempt import facts_of
from trainbench.series.job import Series
from trainbench.tracking.record import Metric, Record, Timeline, findings_tag, outcome_text


def series_record(series: Series) -> Record:
    # MLflow's parameters cannot change, so they leave out the settings that `resume` amended.
    plan, config = series.plan, series.frozen_plan.config
    logs = {series.log_file(run).name: log for run, log in series.logs().items()}
    result, attempts = series.result(), series.attempts()
    system = SystemFacts(facts=series.facts())
    record = result_record(
        plan.id,
        series.path.name,
        result,
        series.log_paths(),
        read=logs.__getitem__,
        quality_name=config.benchmark.target.metric if config.benchmark.target else "quality",
    )
    tags = {
        "kind": "reference" if plan.is_reference else "series",
        "overrides": " ".join(plan.overrides),
        "system": facts_of(attempts),
        "subject": identity_of(config).subject,
        "rcp": {"version": plan.rcp.version, "digest": plan.rcp.digest} if plan.rcp else None,
    }
    return replace(
        record,
        experiment=config.experiment,
        outcome="unfinished" if series.remaining() else record.outcome,
        folder=series.path,
        status="unfinished" if series.remaining() else "finished",
        parameters=config.model_dump(mode="json", exclude=FOUND_FILES) | {"ranks": config.ranks},
        tags={**record.tags, **tags},
        figures=[series_figure(plan, result)],
        texts={
            **record.texts,
            SYSTEM_FILE: system.model_dump_json(indent=2),
            DETAILS_FILE: RunDetails.of(series).model_dump_json(),
        },
        files=[path for path in (series.plan_file, series.path / REPORT) if path.exists()],
    ).labelled(plan.labels)


def result_record(
    id: str,
    name: str,
    result: Result,
    log_paths: Mapping[str, Path],
    read: Callable[[str], Log],
    quality_name: str = "quality",
) -> Record:
    """The record of any scored set of runs.

    `log_paths` and `read` take the name that the result gives to a run's log. A log is read only
    if something has to be published.
    """

    @cache
    def run_timeline(log_name: str) -> Timeline:
        return _timeline_of(read(log_name), quality_name)

    def whole_timeline() -> Timeline:
        timelines = [run_timeline(run.log) for run in result.runs]
        times = [time for run in timelines for time in (run.start_ms, run.end_ms) if time]
        return Timeline(min(times, default=None), max(times, default=None))

    runs = [
        Record(
            id=run.log,
            name=Path(run.log).stem,
            status="finished" if run.converged else "failed",
            parameters={"seed": run.seed},
            tags={"counted": run.counted, "converged": run.converged},
            metrics={"seconds": run.seconds, "samples": run.samples},
            timeline=partial(run_timeline, run.log),
            files=[log_paths[run.log]],
            is_immutable=True,
        )
        for run in result.runs
    ]
    metrics = {
        "score_seconds": result.score_seconds,
        "raw_score_seconds": result.raw_score_seconds,
        "rcp_factor": result.rcp.factor,
        "rcp_margin": result.rcp.margin,
    }
    if result.performance:
        metrics |= result.performance.model_dump(exclude={"gpu_throttled_by"})
    score = seconds_text(result.score_seconds) if result.score_seconds else ""
    return Record(
        id,
        name,
        outcome=outcome_text(result.verdict, score, result.findings),
        description=_description(result),
        tags={
            "benchmark": result.benchmark,
            "verdict": result.verdict,
            "rcp.status": result.rcp.status,
            "runs": len(result.runs),
            "findings": findings_tag(result.findings),
        },
        metrics=metrics,
        timeline=whole_timeline,
        texts={"result.json": result.model_dump_json(indent=2)},
        children=runs,
    )


def _timeline_of(log: Log, quality_name: str) -> Timeline:
    """The quality and the time on the clock at each evaluation, by the number of samples."""
    if not log.events:
        return Timeline()
    run_start = first(log, "run_start")
    curves = []
    for index, point in enumerate(quality_curve(log), start=1):
        step = point.samples if isinstance(point.samples, int) else index
        curves.append(Metric(quality_name, point.quality, step, int(point.time_ms)))
        if run_start:
            seconds = (point.time_ms - run_start.time_ms) / 1000
            curves.append(Metric("clock_seconds", seconds, step, int(point.time_ms)))
    return Timeline(int(log.events[0].time_ms), int(log.events[-1].time_ms), curves)


def _description(result: Result) -> str:
    score = f"{result.score_seconds:,.3f} s to the target" if result.score_seconds else "no score"
    counted = sum(run.counted for run in result.runs)
    return (
        f"**{result.verdict.capitalize()}: {score}.** {counted} of {len(result.runs)} runs count, "
        f"and the RCP check says {result.rcp.status.replace('_', ' ')}. Each child run has its "
        "quality curve, whose step is the number of samples."
    )
