"""The tracking record of a study: its curves and files, and a child for each point."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trainbench.compare.network import figures_of
from trainbench.compare.tracked import tracked
from trainbench.core.files import REPORT
from trainbench.network.fabric import Fabric
from trainbench.network.result import NetPoint, NetResult
from trainbench.scaling.point import ScalePoint
from trainbench.scaling.profile import TRACE_FILE
from trainbench.scaling.result import ScaleResult, StudyResult
from trainbench.scaling.study import RESULTS
from trainbench.tracking.record import Metric, Record, Status, Timeline, TrackedFigure, findings_tag

# MLflow needs several transactions for each run, so hundreds of imported pairs would take minutes.
MAX_NET_POINTS = 50
DESCRIPTIONS = {
    "net": "A network sweep. Each child run is a point. The step of its charts is the message "
    "size in bytes.",
    "scale": "A scaling study. Each child run is a point. The step of the charts is the number of "
    "ranks, and `lost.*` are the shares of the time that are lost against perfect scaling.",
}
LARGE_SWEEP = "A network sweep with too many points for a child run each. `net.csv` has them all."


def study_record(
    path: Path, result: NetResult | ScaleResult, series_records: Mapping[int, Record]
) -> Record:
    """`series_records` has the series of each point that has one, by the index of the point."""
    kind, timeline = Path(result.file_name).stem, timeline_of(result, path)

    def point_record(
        index: int, point: NetPoint | ScalePoint, curves: list[Metric], is_measured: bool
    ) -> Record:
        return Record(
            id=str(index),
            name=point.name,
            status="finished" if is_measured else "failed",
            parameters={"nodes": point.nodes, "ranks": point.ranks} | point.values,
            tags={"kind": "point", "hosts": " ".join(point.hosts)},
            timeline=timeline._replace(curves=curves),
            files=list((path / "points" / str(index)).glob(TRACE_FILE)),
            children=[series_records[index]] if index in series_records else [],
        )

    job = job_record(path, result, DESCRIPTIONS[kind], RESULTS)
    tags = dict(job.tags)
    points, curves_by_ranks = [], []
    if isinstance(result, NetResult):
        job = replace(job, figures=_link_bandwidths(result))
        is_large = len(result.points) > MAX_NET_POINTS
        if is_large:
            job = replace(job, description=LARGE_SWEEP)
        for index, net_point in enumerate([] if is_large else result.points):
            curves = _curves_by_message_size(result, index)
            metrics = [*curves, *_fabric_metrics(net_point.fabric or Fabric())]
            points.append(point_record(index, net_point, metrics, bool(curves or net_point.links)))
    else:
        tags |= {"benchmark": result.points[0].benchmark, "measure": result.measure}
        for index, point in enumerate(result.points):
            metrics = _scaling_metrics(point)
            points.append(point_record(index, point, metrics, bool(point.samples_per_s)))
            prefix = f"{point.line} " if point.line else ""
            curves_by_ranks += [Metric(prefix + m.key, m.value, point.ranks) for m in metrics]
    return replace(
        job, tags=tags, timeline=timeline._replace(curves=curves_by_ranks), children=points
    )


def job_record(path: Path, result: StudyResult, description: str, files: Sequence[str]) -> Record:
    """What the records of a study and of `bench` have in common. `files` are names in `path`."""
    others = (path / name for name in (*files, REPORT) if name != result.file_name)
    return Record(
        result.id,
        path.name,
        result.experiment,
        folder=path,
        status=_status_of(result),
        description=description,
        tags={
            "kind": Path(result.file_name).stem,
            "overrides": " ".join(result.overrides),
            "findings": findings_tag(result.findings),
        },
        timeline=timeline_of(result, path),
        files=[file for file in others if file.exists()],
        texts={result.file_name: result.model_dump_json(indent=2)},
    )


def timeline_of(result: StudyResult, folder: Path) -> Timeline:
    """From the start of the job to when its result was last saved."""
    start_ms, file = int(result.created.timestamp() * 1000), folder / result.file_name
    end_ms = max(int(file.stat().st_mtime * 1000), start_ms) if file.exists() else None
    return Timeline(start_ms, end_ms)


def _status_of(result: StudyResult) -> Status:
    if result.failure_code:
        return "failed"
    return "finished" if result.complete else "unfinished"


def _link_bandwidths(result: NetResult) -> list[TrackedFigure]:
    """The figures to follow over time. A sweep has too many rows to follow each."""
    return [
        tracked("net", replace(figure, findings=result.findings))
        for index, point in enumerate(result.points[:MAX_NET_POINTS])
        for figure in figures_of(result, index, point.name)
        if figure.measure == "bandwidth"
    ]


def _curves_by_message_size(result: NetResult, point: int) -> list[Metric]:
    curves = []
    for row in result.rows:
        if row.point == point:
            name = row.collective
            curves.append(Metric(f"{name}.busbw_bytes_per_s", row.busbw_bytes_per_s, row.bytes))
            curves.append(Metric(f"{name}.seconds", row.seconds, row.bytes))
    return curves


def _fabric_metrics(fabric: Fabric) -> list[Metric]:
    bandwidths = {
        "between_nodes_per_node_bytes_per_s": fabric.between_nodes_per_node,
        "in_node_per_rank_bytes_per_s": fabric.in_node_per_rank,
    }
    return [Metric(name, found.bytes_per_s) for name, found in bandwidths.items() if found]


def _scaling_metrics(point: ScalePoint) -> list[Metric]:
    return [
        Metric("time_to_train_seconds", point.seconds),
        Metric("samples_per_s", point.samples_per_s),
        Metric("speedup", point.speedup.value if point.speedup else None),
        Metric("efficiency", point.efficiency.value if point.efficiency else None),
        Metric("bytes_sent_per_step", point.bytes_sent_per_step),
        Metric("busbw_bytes_per_s", point.busbw_bytes_per_s),
        *(Metric(f"lost.{part}", share) for part, share in point.lost.items()),
    ]
