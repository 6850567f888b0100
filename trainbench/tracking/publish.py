"""Copying a result to MLflow: a parent run, and a child for each of its runs.

Publishing again finds the same runs by their tag and completes them, so it is always safe.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainbench.models import digest
from trainbench.rules.mllog import Log, read_log
from trainbench.rules.result import Result, Run
from trainbench.rules.run import first, quality_curve
from trainbench.series.folder import Folder
from trainbench.tracking.store import experiment_id, runs_in

if TYPE_CHECKING:
    from mlflow import MlflowClient

VALUE_CHARACTERS = 6000
KEY_CHARACTERS = 250


@dataclass(frozen=True)
class Publication:
    id: str
    name: str
    experiment: str
    result: Result
    logs: Path  # the folder that the result's log names are relative to
    final: bool = True
    metric: str = "quality"
    parameters: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)


def publication_of(folder: Folder) -> Publication:
    plan, config = folder.plan, folder.frozen_plan.config  # parameters cannot change
    tags: dict[str, Any] = {"kind": "reference" if plan.is_reference else "series"}
    tags |= {"folder": folder.path, "overrides": " ".join(plan.overrides)}
    if finished := [a for a in folder.attempts() if a.outcome == "finished" and a.system]:
        last = finished[-1]
        assert last.system
        facts = last.system.software | last.system.hardware | last.details
        tags["system"] = facts | {"hosts": " ".join(last.hosts)}
    if plan.rcp:
        tags["rcp"] = {"version": plan.rcp.version, "digest": plan.rcp.digest}
    return Publication(
        id=plan.id,
        name=folder.path.name,
        experiment=config.experiment,
        result=folder.result(),
        logs=folder.path,
        final=not folder.remaining(),
        metric=config.benchmark.target.metric if config.benchmark.target else "quality",
        parameters=config.model_dump(mode="json") | {"ranks": config.ranks},
        tags=tags,
        files=[folder.plan_file],
    )


def audited_publication(result: Result, logs: Path) -> Publication:
    # The same logs under the same rules are one result, from wherever they were audited.
    identity = digest([result.benchmark, result.ruleset, result.runs])[:32]
    name = "/".join(part for part in logs.parts[-4:] if part not in ("/", "results"))
    tags = {"kind": "audit", "folder": logs, "ruleset": result.ruleset, "division": result.division}
    sizes = [run.global_batch_size for run in result.runs]
    parameters = {
        "benchmark": {"name": result.benchmark, "global_batch_size": next(iter(sizes), None)}
    }
    return Publication(identity, name, "trainbench", result, logs, parameters=parameters, tags=tags)


def publish(client: "MlflowClient", publication: Publication) -> str:
    """Returns the id of the parent run."""
    return _Publisher(client, publication).publish()


class _Publisher:
    def __init__(self, client: "MlflowClient", publication: Publication) -> None:
        self.client, self.publication = client, publication
        self.experiment = experiment_id(client, publication.experiment)
        found = runs_in(client, self.experiment, f"tags.`trainbench.id` = '{publication.id}'")
        self.known = {run.data.tags.get("trainbench.log"): run for run in found}

    def publish(self) -> str:
        publication, result = self.publication, self.publication.result
        fingerprint = digest([result, publication.final])
        if (known := self.known.get(None)) and known.data.tags.get(
            "trainbench.done"
        ) == fingerprint:
            return str(known.info.run_id)
        logs = [read_log(publication.logs / run.log) for run in result.runs]
        times = [int(log.events[at].time_ms) for log in logs if log.events for at in (0, -1)]
        start, end = min(times, default=None), max(times, default=None)
        parent = self.run_id(None, publication.name, start, {})
        for run, log in zip(result.runs, logs, strict=True):
            self.publish_child(parent, run, log)
        # A metric cannot be taken back, so a series that is still under way gets no score.
        scores = {
            "score_seconds": result.score_seconds,
            "raw_score_seconds": result.raw_score_seconds,
            "rcp_factor": result.rcp.factor,
            "rcp_margin": result.rcp.margin,
        }
        metrics = [(key, value, end or 0, 0) for key, value in scores.items() if publication.final]
        notes = "\n".join(f"- {f.level} `{f.code}`: {f.message}" for f in result.findings)
        tags = {"benchmark": result.benchmark, "verdict": result.verdict, "findings": notes or None}
        tags |= {"rcp.status": result.rcp.status, "runs": str(len(result.runs))}
        self.log(parent, metrics, publication.parameters, tags | publication.tags)
        self.client.log_text(parent, result.model_dump_json(indent=2), "result.json")
        for path in publication.files:
            self.client.log_artifact(parent, str(path))
        self.client.set_terminated(parent, "FINISHED" if publication.final else "KILLED", end)
        self.client.set_tag(parent, "trainbench.done", fingerprint, synchronous=True)
        return parent

    def publish_child(self, parent: str, run: Run, log: Log) -> None:
        times = [int(event.time_ms) for event in log.events] or [0]
        child = self.run_id(run.log, Path(run.log).stem, times[0], {"mlflow.parentRunId": parent})
        tags = {"counted": run.counted, "converged": run.converged}
        if (known := self.known.get(run.log)) and known.info.end_time:
            return self.log(child, [], {}, tags)
        start = first(log, "run_start")
        metrics = [("seconds", run.seconds, times[-1], 0), ("samples", run.samples, times[-1], 0)]
        for index, point in enumerate(quality_curve(log), start=1):
            step = point.samples if isinstance(point.samples, int) else index
            metrics.append((self.publication.metric, point.quality, int(point.time_ms), step))
            if start:
                elapsed = (point.time_ms - start.time_ms) / 1000
                metrics.append(("clock_seconds", elapsed, int(point.time_ms), step))
        self.log(child, metrics, {"seed": run.seed}, tags)
        self.client.log_artifact(child, str(self.publication.logs / run.log))
        self.client.set_terminated(
            child, "FINISHED" if run.converged else "FAILED", times[-1] or None
        )
        return None

    def run_id(self, log: str | None, name: str, start: int | None, tags: dict[str, str]) -> str:
        if log in self.known:
            return str(self.known[log].info.run_id)
        tags = tags | {"trainbench.id": self.publication.id}
        tags |= {"trainbench.log": log} if log else {}
        created = self.client.create_run(self.experiment, start, tags, name[:KEY_CHARACTERS])
        return str(created.info.run_id)

    def log(
        self, run_id: str, metrics: list[Any], parameters: dict[str, Any], tags: dict[str, Any]
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        self.client.log_batch(
            run_id,
            # MLflow would store an infinity as the largest float, which looks like a number.
            [
                Metric(key, value if math.isfinite(value) else math.nan, time_ms, step)
                for key, value, time_ms, step in metrics
                if value is not None
            ],
            [Param(key, text) for key, text in dict(_flattened(parameters)).items()],
            [RunTag(key, text) for key, text in dict(_flattened(tags)).items()],
            synchronous=True,
        )


def _flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None and value != []:
            name = re.sub(r"[^\w. -]", "_", prefix + key)
            yield name[:KEY_CHARACTERS], str(value)[:VALUE_CHARACTERS]
