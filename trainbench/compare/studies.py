"""Which figures of a scaling study or a network sweep are compared."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainbench.compare.compared_result import (
    Figure,
    Side,
    settings_of,
    side_of_folder,
)
from trainbench.compare.members import Members
from trainbench.compare.network import figures_of
from trainbench.config.identity import FOUND_FILES, identity_of, is_under
from trainbench.config.launcher import JobConfig
from trainbench.config.schema import Config
from trainbench.core.findings import gravest
from trainbench.jobs.job import Job
from trainbench.network.result import NetPoint, NetResult
from trainbench.scaling.plan import name_of
from trainbench.scaling.point import ScalePoint
from trainbench.scaling.study import Study, StudyFolder

if TYPE_CHECKING:
    from trainbench.scaling.bench.point import BenchPoint


def study_members(name: str, job: Job[Any]) -> Members:
    assert isinstance(job, StudyFolder)
    # A result from `--from` or from MLflow has no plan, and so no configs and no series.
    result, study = job.result(), job if isinstance(job, Study) else None
    found = Members("a network sweep" if isinstance(result, NetResult) else "a scaling study")
    found.unfinished = None if result.complete else name
    points: Sequence[NetPoint | ScalePoint] = result.points
    for index, point in enumerate(points):
        if not point.ranks and isinstance(point, NetPoint) and point.links:
            continue  # a matrix of imported pairs, each of which is a point of its own
        config = study.plan.points[index].config if study else None
        label = _label(point, points)
        findings = [
            finding
            for finding in result.findings
            if not finding.file or f"{finding.file} ".startswith(f"{point.name} ")
        ]
        errors = [finding for finding in findings if finding.level == "error"]
        # A point that only misses a threshold, such as launcher.min_busbw, is still compared.
        failures = [error for error in errors if error.code in ("failed_point", "wrong_values")]
        caveats = [found.replace(level="warning") for found in findings if found.level != "note"]
        if isinstance(result, NetResult):
            figures = list(figures_of(result, index, label))
        else:
            figures = list(_throughput(result.points[index], config, label))
        figures = [
            replace(figure, run_id=result.id, findings=[*caveats, *figure.findings])
            for figure in figures
        ]
        series = study.series(index) if study and study.plan.has_series else None
        if series and series.has_result() and not failures:
            side = side_of_folder(series.path, series.result())
            found.add_if_scored(label, replace(side, throughput=figures[0] if figures else None))
        elif figures and not failures:
            for figure in figures:
                found.add(figure.title, side_of_point(name, figure, point, config))
        else:
            reason = gravest(failures or errors) or "It has not been measured."
            found.leave_out(label, name, reason, failed=bool(errors))
    return found


def _label(point: NetPoint | ScalePoint, points: Sequence[NetPoint | ScalePoint]) -> str:
    """Name a point so that it matches the point of another study with the same axis values."""
    if point.values and point.name == name_of(point.values):
        return label_of(point.values)
    if isinstance(point, NetPoint) and point.files and point.ranks:
        # The name of an imported log is needed only to tell tests of one size apart.
        sizes = [(other.ranks, other.nodes) for other in points]
        if sizes.count((point.ranks, point.nodes)) == 1:
            return f"{point.ranks} ranks" + (f" on {point.nodes} nodes" if point.nodes > 1 else "")
    if isinstance(point, ScalePoint) and not point.recipe:
        return f"{point.benchmark} {point.name}"  # a published system may run several benchmarks
    return point.name


def label_of(values: dict[str, str]) -> str:
    """A point's name, whatever the order in which its axes were given."""
    return name_of(dict(sorted(values.items(), key=lambda axis: axis[0].split(".")[::-1])))


def side_of_point(
    name: str, figure: Figure, point: "NetPoint | ScalePoint | BenchPoint", config: JobConfig | None
) -> Side:
    system = (point.system.facts if point.system else {}) | {"hosts": " ".join(point.hosts)}
    settings = settings_of(config.model_dump(mode="json", exclude=FOUND_FILES)) if config else {}
    source = "study" if config else "gathered"
    return Side(name, figure, system | settings, source=source, system=set(system))


def _throughput(point: ScalePoint, config: JobConfig | None, label: str) -> Iterator[Figure]:
    if not (point.samples_per_s and point.global_batch_size):
        return
    is_quick = point.status == "throughput"
    work = {
        "benchmark": point.benchmark,
        "global_batch_size": str(point.global_batch_size),
        "measurement": "a few steps" if is_quick else "whole runs",
    }
    if isinstance(config, Config):
        task = identity_of(config).task
        work |= {k: str(v) for k, v in task.items() if not is_under(k, ["benchmark.target"])}
    else:
        work["recipe"] = point.recipe or point.line
    # A point's repeats give no interval. In quick mode they come from one launch, and so miss the
    # variation between launches. Otherwise they vary with luck in convergence.
    yield Figure(label, "throughput", point.samples_per_s, f"{point.unit}/s", work)
