"""Copying a result to MLflow: a parent run, and a child for each of its runs.

Publishing again finds the same runs by their tag and completes them, so it is always safe.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainbench.config.identity import FOUND_FILES, identity_of
from trainbench.core.files import REPORT
from trainbench.core.findings import Finding
from trainbench.core.models import digest
from trainbench.rules.mllog import Log, read_log
from trainbench.rules.result import Result, Run
from trainbench.rules.run import first, quality_curve
from trainbench.series.attempt import facts_of
from trainbench.series.job import Series
from trainbench.tracking.family import Family, Reading
from trainbench.tracking.store import DESCRIPTION

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run as MlflowRun


@dataclass(frozen=True)
class Publication:
    id: str
    name: str
    experiment: str
    result: Result
    logs: dict[str, Path]  # by the names that the result gives them
    folder: Path | None = None  # of a series
    final: bool = True
    metric: str = "quality"
    parameters: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)


def publication_of(folder: Series) -> Publication:
    plan, config = folder.plan, folder.frozen_plan.config  # parameters cannot change
    tags: dict[str, Any] = {"kind": "reference" if plan.is_reference else "series"}
    tags |= {"folder": folder.path, "overrides": " ".join(plan.overrides)}
    tags |= {"system": facts_of(folder.attempts()), "subject": identity_of(config).subject}
    if plan.rcp:
        tags["rcp"] = {"version": plan.rcp.version, "digest": plan.rcp.digest}
    return Publication(
        id=plan.id,
        name=folder.path.name,
        experiment=config.experiment,
        result=folder.result(),
        logs=folder.log_paths(),
        folder=folder.path,
        final=not folder.remaining(),
        metric=config.benchmark.target.metric if config.benchmark.target else "quality",
        parameters=config.model_dump(mode="json", exclude=FOUND_FILES) | {"ranks": config.ranks},
        tags=tags,
        files=list(filter(Path.exists, [folder.plan_file, folder.path / REPORT])),
    )


def audited_publication(result: Result, logs: Path) -> Publication:
    # The same logs under the same rules are one result, from wherever they were audited.
    runs = [run.model_dump(exclude={"trained"}) for run in result.runs]
    identity = digest([result.benchmark, result.ruleset, runs])[:32]
    name = "/".join(part for part in logs.parts[-4:] if part not in ("/", "results"))
    tags = {"kind": "audit", "folder": logs, "ruleset": result.ruleset, "division": result.division}
    sizes = [run.global_batch_size for run in result.runs]
    parameters = {
        "benchmark": {"name": result.benchmark, "global_batch_size": next(iter(sizes), None)}
    }
    paths = {run.log: logs / run.log for run in result.runs}
    return Publication(
        identity, name, "trainbench", result, paths, parameters=parameters, tags=tags
    )


def notes_of(findings: Iterable[Finding]) -> str:
    return "\n".join(f"- {found.level} `{found.code}`: {found.message}" for found in findings)


def publish(client: "MlflowClient", publication: Publication, under: str | None = None) -> str:
    """Returns the id of the parent run, which goes `under` that run if one is given."""
    result = publication.result
    seconds = {run.log: run.seconds for run in result.runs}

    def is_other(child: "MlflowRun") -> bool:
        name = child.data.tags["trainbench.log"]
        return name not in seconds or child.data.metrics.get("seconds") not in (None, seconds[name])

    family = Family(client, publication.experiment, publication.id, publication.folder, is_other)
    fingerprint = digest([result, publication.final])
    if published := family.holding(fingerprint, len(result.runs)):
        return published
    logs = [read_log(publication.logs[run.log]) for run in result.runs]
    times = [int(log.events[at].time_ms) for log in logs if log.events for at in (0, -1)]
    start, end = min(times, default=None), max(times, default=None)
    parent = family.run_id(None, publication.name, start, under)
    for run, log in zip(result.runs, logs, strict=True):
        _publish_run(family, publication, parent, run, log)
    # A metric cannot be taken back, so a series that is still under way gets no score.
    scores = {
        "score_seconds": result.score_seconds,
        "raw_score_seconds": result.raw_score_seconds,
        "rcp_factor": result.rcp.factor,
        "rcp_margin": result.rcp.margin,
    } | (result.performance.model_dump(exclude={"gpu_throttled_by"}) if result.performance else {})
    readings = [Reading(key, value, end or 0) for key, value in scores.items() if publication.final]
    tags = {"benchmark": result.benchmark, "verdict": result.verdict}
    tags |= {"rcp.status": result.rcp.status, "runs": str(len(result.runs))}
    tags |= {"findings": notes_of(result.findings)} if result.findings else {}
    tags[DESCRIPTION] = _description(result)
    family.log(parent, readings, publication.parameters, tags | publication.tags)
    client.log_text(parent, result.model_dump_json(indent=2), "result.json")
    for path in publication.files:
        client.log_artifact(parent, str(path))
    client.set_terminated(parent, "FINISHED" if publication.final else "KILLED", end)
    family.seal(parent, fingerprint)
    return parent


def _description(result: Result) -> str:
    score = f"{result.score_seconds:,.3f} s to the target" if result.score_seconds else "no score"
    counted = sum(run.counted for run in result.runs)
    return (
        f"**{result.verdict.capitalize()}: {score}.** {counted} of {len(result.runs)} runs count, "
        f"and the RCP check says {result.rcp.status.replace('_', ' ')}. Each child run has its "
        "quality curve, whose step is the number of samples."
    )


def _publish_run(family: Family, publication: Publication, parent: str, run: Run, log: Log) -> None:
    times = [int(event.time_ms) for event in log.events] or [0]
    child = family.run_id(run.log, Path(run.log).stem, times[0], parent)
    tags = {"counted": run.counted, "converged": run.converged}
    if (known := family.known.get(run.log)) and known.info.end_time:
        return family.log(child, [], {}, tags)
    start = first(log, "run_start")
    readings = [
        Reading("seconds", run.seconds, times[-1]),
        Reading("samples", run.samples, times[-1]),
    ]
    for index, point in enumerate(quality_curve(log), start=1):
        step, time_ms = (
            point.samples if isinstance(point.samples, int) else index,
            int(point.time_ms),
        )
        readings.append(Reading(publication.metric, point.quality, time_ms, step))
        if start:
            elapsed = (point.time_ms - start.time_ms) / 1000
            readings.append(Reading("clock_seconds", elapsed, time_ms, step))
    family.log(child, readings, {"seed": run.seed}, tags)
    family.client.log_artifact(child, str(publication.logs[run.log]))
    ending = "FINISHED" if run.converged else "FAILED"
    return family.client.set_terminated(child, ending, times[-1] or None)
