"""The tracking record of `bench`: the winner's figures and, if there are several, every point's."""

from dataclasses import replace
from pathlib import Path

from trainbench.compare.bench import bench_members
from trainbench.compare.tracked import figures_of_members
from trainbench.config.identity import FOUND_FILES
from trainbench.scaling.bench.job import CSV_FILE
from trainbench.scaling.bench.point import BenchPoint
from trainbench.scaling.bench.result import BenchResult
from trainbench.scaling.mlflow_record import job_record, timeline_of
from trainbench.tracking.record import Record, Status

DESCRIPTION = (
    "Throughput on synthetic batches, which is not a time to train. The metrics are those of the "
    "best point, and each child run is a point."
)
STATUSES: dict[str, Status] = {"ok": "finished", "oom": "finished", "failed": "failed"}
FIGURES = {"step_seconds", "tokens_per_s_per_device", "gpu_joules_per_step", "projected_seconds"}


def bench_record(path: Path, result: BenchResult) -> Record:
    points = [point for point in result.points if not point.is_trial]
    shown, timeline = result.winner or points[0], timeline_of(result, path)
    children = [
        Record(
            id=str(index),
            name=point.name,
            status=STATUSES[point.status] if result.complete else "unfinished",
            parameters=point.values if result.complete else {},
            tags={"kind": "point", "outcome": point.status, "hosts": " ".join(point.hosts)},
            metrics=_metrics(point),
            timeline=timeline,
        )
        for index, point in enumerate(points)
    ]
    # MLflow keeps a parameter's first value, and the winner may change until the job is complete.
    config = shown.config.model_dump(mode="json", exclude=FOUND_FILES) if result.complete else {}
    job = job_record(path, result, DESCRIPTION, [CSV_FILE])
    name = shown.config.benchmark.name
    tags = {
        "measure": result.measure,
        "benchmark": name,
        "winner": " ".join(shown.overrides) if result.winner else None,
        "system": shown.system.facts if shown.system else {},
    }
    return replace(
        job,
        parameters=config,
        tags={**job.tags, **tags},
        metrics=_metrics(shown),
        figures=figures_of_members(f"bench of {name}", bench_members(path.name, result)),
        children=children if len(children) > 1 else [],
    )


def _metrics(point: BenchPoint) -> dict[str, float | None]:
    if not point.performance:
        return {}
    performance = point.performance.model_dump(exclude={"gpu_throttled_by"})
    return point.model_dump(include=FIGURES) | performance
