"""Copying a study to MLflow: a parent run with the plots, and a child for each point."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trainbench.core.files import REPORT
from trainbench.core.models import digest
from trainbench.network.result import NetPoint, NetResult
from trainbench.scaling.point import ScalePoint
from trainbench.scaling.result import ScaleResult
from trainbench.scaling.study import RESULTS
from trainbench.tracking.family import Family, Reading
from trainbench.tracking.publish import Publication, notes_of, publish
from trainbench.tracking.store import DESCRIPTION

if TYPE_CHECKING:
    from mlflow import MlflowClient

ABOUT = {
    "net": "A network sweep. Each child run is a point, and its charts' step is the bytes sent.",
    "scale": "A scaling study. The charts' step is the number of ranks, and `lost.*` are shares of "
    "the time, against perfect scaling. Each child run is a point.",
}


def publish_study(
    client: "MlflowClient",
    path: Path,
    result: NetResult | ScaleResult,
    series: Mapping[int, Publication],
) -> str:
    """Returns the id of the parent run. Each point's series goes under that point."""
    family, fingerprint = Family(client, result.experiment, result.id, path), digest(result)
    if published := family.holding(fingerprint, len(result.points)):
        return published
    kind, start = Path(result.file_name).stem, int(result.created.timestamp() * 1000)
    end = max(int((path / result.file_name).stat().st_mtime * 1000), start)
    parent, curves = family.run_id(None, path.name, start), []
    points: Sequence[NetPoint | ScalePoint] = result.points
    for index, point in enumerate(points):
        if isinstance(result, NetResult):
            readings = list(_of_rows(result, index, end))
            measured = bool(readings)
        else:
            readings = list(_of_point(result.points[index], end))
            measured = bool(result.points[index].samples_per_s)
            line = f"{line} " if (line := result.points[index].line) else ""
            curves += [one._replace(key=line + one.key, step=point.ranks) for one in readings]
        child = family.run_id(str(index), point.name, start, parent)
        parameters = {"nodes": point.nodes, "ranks": point.ranks} | point.values
        family.log(child, readings, parameters, {"kind": "point", "hosts": " ".join(point.hosts)})
        if index in series:
            publish(client, series[index], under=child)
        client.set_terminated(child, "FINISHED" if measured else "FAILED", end)
    tags = {"kind": kind, "folder": path, "overrides": " ".join(result.overrides)}
    tags[DESCRIPTION] = ABOUT[kind]
    tags["findings"] = notes_of(result.findings) or "none"
    if isinstance(result, ScaleResult):
        tags |= {"benchmark": result.points[0].benchmark, "measure": result.measure}
    family.log(parent, curves, {}, tags)
    for file in filter(Path.exists, (path / name for name in (*RESULTS, REPORT))):
        client.log_artifact(parent, str(file))
    ending = "FAILED" if result.failure_code else "FINISHED" if result.complete else "KILLED"
    client.set_terminated(parent, ending, end)
    family.seal(parent, fingerprint)
    return parent


def _of_rows(result: NetResult, point: int, time_ms: int) -> Iterator[Reading]:
    """Curves over the size of the message."""
    for row in result.rows:
        if row.point == point:
            name = row.collective
            yield Reading(f"{name}.busbw_bytes_per_s", row.busbw_bytes_per_s, time_ms, row.bytes)
            yield Reading(f"{name}.seconds", row.seconds, time_ms, row.bytes)


def _of_point(point: ScalePoint, time_ms: int) -> Iterator[Reading]:
    figures = {
        "time_to_train_seconds": point.seconds,
        "samples_per_s": point.samples_per_s,
        "speedup": point.speedup.value if point.speedup else None,
        "efficiency": point.efficiency.value if point.efficiency else None,
        "bytes_sent_per_step": point.bytes_sent_per_step,
        "busbw_bytes_per_s": point.busbw_bytes_per_s,
    } | {f"lost.{part}": share for part, share in point.lost.items()}
    return (Reading(key, value, time_ms) for key, value in figures.items())
