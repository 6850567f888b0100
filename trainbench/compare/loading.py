"""Reads one argument of `compare` as a set of named members, whatever kind of job it is.

A member is a suite's benchmark, a study's point, one collective at one size, or one metric.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainbench.audit.auditor import audit
from trainbench.audit.discovery import MISSING_SERIES, discover
from trainbench.compare.compared_result import (
    Figure,
    Side,
    settings_of,
    side_of_folder,
    side_of_series,
)
from trainbench.compare.inference import INFERENCE, sides_of
from trainbench.compare.pair import changes_between
from trainbench.config.identity import FOUND_FILES, identity_of, is_under
from trainbench.config.launcher import JobConfig
from trainbench.config.schema import Config
from trainbench.config.units import size_text
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, gravest, note, warning
from trainbench.inference.job import InferenceJob, Plan
from trainbench.inference.result import InferenceResult, is_inference, load_result
from trainbench.jobs.group import Group
from trainbench.jobs.job import Job
from trainbench.jobs.kinds import jobs_under, kind_at
from trainbench.network.result import NetPoint, NetResult
from trainbench.rules.result import Result
from trainbench.scaling.plan import name_of
from trainbench.scaling.point import ScalePoint
from trainbench.scaling.result import ScaleResult
from trainbench.scaling.study import Study, StudyFolder
from trainbench.series.job import Series
from trainbench.series.suite import Suite
from trainbench.tracking.record import Record, fetched
from trainbench.tracking.store import store_uri

RUN_ID = re.compile(r"(?:runs:/)?([0-9a-f]{32})/?")
TRAINING, GROUP = "training", "a group of jobs"
# The end of a metric's name gives its unit. Higher is better for a rate, and lower for the rest.
UNITS = {"_per_s": "/s", "qps": "/s", "seconds": "s", "_s": "s", "_ms": "ms", "joules": "J"}


@dataclass
class Members:
    kind: str  # completes the sentence "This is a result of ..."
    # Several sides of one name are repeats or, for training, the results of a published round.
    sides: dict[str, list[Side]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)  # the members or points that have no result
    repeats: int = 1
    unfinished: str | None = None  # the name of a job that is still to be resumed

    @property
    def all_sides(self) -> list[Side]:
        return [side for sides in self.sides.values() for side in sides]

    def add(self, name: str, side: Side) -> None:
        self.sides.setdefault(name, []).append(side)
        if side.is_unfinished:
            self.unfinished = side.name

    def leave_out(self, name: str, folder: object, reason: str, *, failed: bool = True) -> None:
        self.findings.append(warning("left_out", f"{name} has no result. {reason}", str(folder)))
        if failed:
            self.failed.add(name)

    def has_failed(self, name: str) -> bool:
        """Whether this member, or the point that it belongs to, was tried without success."""
        return name in self.failed or name.partition(": ")[0] in self.failed


def members_of(given: str | Path, ruleset: str | None) -> Members:
    """`given` is a job's folder, a folder of repeats of a job, logs, or the id of an MLflow run."""
    path = Path(given)
    if not path.exists():
        if run := RUN_ID.fullmatch(str(given)):
            return _of_mlflow_run(run[1])
        raise BadInput(f"{given} is neither a folder nor the id of an MLflow run.")
    kind = kind_at(path)
    if kind and kind not in (Series, Suite):
        return _of_job(path, kind(path))
    if is_inference(path):
        return _of_inference(str(path), load_result(path))
    jobs = (job for job in jobs_under(path) if not _is_training(job))
    folders = [path / job.path.relative_to(path.absolute()) for job in jobs]
    if folders and not any(discover(path)):
        return _of_repeats(path, folders)
    found = _of_training(path, ruleset)
    message = "Left out: only time to train is compared here."
    found.findings += [warning("left_out", message, str(folder)) for folder in folders]
    return found


def _is_training(job: Job[Any]) -> bool:
    return isinstance(job, Series) or (isinstance(job, Group) and job.member_type is Series)


def _of_job(path: Path, job: Job[Any]) -> Members:
    if isinstance(job, Group):
        return _of_group(path, [path / name for name in job.member_names()])
    if isinstance(job, InferenceJob):
        return _of_inference(str(path), job.result(), job.plan)
    if isinstance(job, StudyFolder):
        return _of_study(str(path), job.result(), job if isinstance(job, Study) else None)
    return _of_record(str(path), job)


def _of_training(path: Path, ruleset: str | None) -> Members:
    found = Members(TRAINING)
    for result in audit(path, ruleset):
        if result.findings and result.findings[0].code == MISSING_SERIES:
            found.leave_out(result.benchmark, path, result.findings[0].message)
        else:
            found.add(result.benchmark, side_of_folder(path / result.path, result))
    return found


def _of_mlflow_run(run_id: str) -> Members:
    files = ["result.json", Series.plan_name, NetResult.file_name, ScaleResult.file_name]
    with fetched(store_uri(), run_id, files) as (folder, tags):
        name = f"{tags.get('mlflow.runName')} (run {run_id[:8]})"
        if is_inference(folder):
            return _of_inference(name, load_result(folder))
        if (kind := kind_at(folder)) and issubclass(kind, StudyFolder):
            return _of_study(name, kind(folder).result(), None)
        if not (folder / "result.json").is_file():
            raise BadInput(f"The MLflow run {run_id} has no result. Give that of a whole job.")
        result = Result.load(folder / "result.json")
        side = Side(name, result)
        if kind is Series:
            prefix = "system."
            system = {k.removeprefix(prefix): v for k, v in tags.items() if k.startswith(prefix)}
            side = side_of_series(name, result, Series(folder).plan, system)
    found = Members(TRAINING)
    found.add(result.benchmark, side)
    return found


def _of_repeats(path: Path, folders: Sequence[Path]) -> Members:
    """Pool jobs that repeat one measurement. Jobs with different settings form a group instead."""
    jobs = [members_of(folder, None) for folder in folders]
    if len({job.kind for job in jobs}) > 1:
        raise BadInput(f"{path} holds jobs of different kinds. Give one of them.")
    pooled = Members(jobs[0].kind, repeats=len(jobs))
    for job in jobs:
        _absorb(pooled, job)
    changed = {
        change.what
        for first, *others in pooled.sides.values()
        for other in others
        for change in changes_between(first, other)
        if change.what not in first.system | other.system
    }
    if not changed:
        return pooled
    group = _of_group(path, folders)
    keys = ", ".join(sorted(changed))
    message = f"These are not repeats of one benchmark: they differ in {keys}."
    group.findings.append(note("no_repeats", message, file=str(path)))
    return group


def _of_group(path: Path, folders: Sequence[Path]) -> Members:
    """Name the members after their folders. A job without a result is left out."""
    group = Members(GROUP)
    names = [folder.relative_to(path).as_posix() for folder in folders]
    # A sweep numbers its folders, and another sweep may have the same members in another order.
    unnumbered = [re.sub(r"^\d+-", "", name) for name in names]
    if len(set(unnumbered)) == len(names):
        names = unnumbered
    for name, folder in zip(names, folders, strict=True):
        if not folder.is_dir():
            group.leave_out(name, path, "Its folder is missing.")
            continue
        try:
            job = members_of(folder, None)
        except BadInput as problem:
            group.leave_out(name, path, str(problem))
            continue
        if job.kind in (TRAINING, INFERENCE) and len(job.all_sides) == 1:
            _add_if_scored(group, name, job.all_sides[0])
        else:
            _absorb(group, job, prefix=f"{name} ")
    return group


def _absorb(whole: Members, part: Members, prefix: str = "") -> None:
    for name, sides in part.sides.items():
        whole.sides.setdefault(prefix + name, []).extend(sides)
    whole.findings += part.findings
    whole.failed |= {prefix + name for name in part.failed}
    whole.unfinished = whole.unfinished or part.unfinished


def _add_if_scored(found: Members, name: str, side: Side) -> None:
    result = side.result
    value = result.score_seconds if isinstance(result, Result) else result.value
    if value and result.verdict != "invalid":
        found.add(name, side)
        return
    found.leave_out(name, side.name, gravest(result.findings), failed=not side.is_unfinished)
    if side.is_unfinished:
        found.unfinished = side.name


def _of_inference(name: str, result: InferenceResult, plan: Plan | None = None) -> Members:
    return Members(INFERENCE, sides_of(name, result, plan))


def _of_study(name: str, result: NetResult | ScaleResult, study: Study | None) -> Members:
    """Read a study's points. `study` is None for a result from `--from` or from MLflow."""
    found = Members("a network sweep" if isinstance(result, NetResult) else "a scaling study")
    found.unfinished = None if result.complete else name
    points: Sequence[NetPoint | ScalePoint] = result.points
    for index, point in enumerate(points):
        config = study.plan.points[index].config if study else None
        label = _label(point)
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
            figures = list(_bandwidths(result, index, label))
        else:
            figures = list(_throughput(result.points[index], config, label))
        figures = [replace(figure, run_id=result.id, findings=caveats) for figure in figures]
        series = study.series(index) if study and study.plan.has_series else None
        if series and series.has_result() and not failures:
            side = side_of_folder(series.path, series.result())
            _add_if_scored(found, label, replace(side, throughput=figures[0] if figures else None))
        elif figures and not failures:
            for figure in figures:
                found.add(figure.title, _side_of_point(name, figure, point, config))
        else:
            reason = gravest(failures or errors) or "It has not been measured."
            found.leave_out(label, name, reason, failed=bool(errors))
    return found


def _label(point: NetPoint | ScalePoint) -> str:
    """Name a point so that it matches the point of another study with the same axis values."""
    if point.values and point.name == name_of(point.values):
        axes = sorted(point.values.items(), key=lambda axis: axis[0].split(".")[::-1])
        return name_of(dict(axes))
    if isinstance(point, ScalePoint) and not point.recipe:
        return f"{point.benchmark} {point.name}"  # a published system may run several benchmarks
    return point.name


def _side_of_point(
    name: str, figure: Figure, point: NetPoint | ScalePoint, config: JobConfig | None
) -> Side:
    system = (point.system.facts if point.system else {}) | {"hosts": " ".join(point.hosts)}
    settings = settings_of(config.model_dump(mode="json", exclude=FOUND_FILES)) if config else {}
    source = "study" if config else "gathered"
    return Side(name, figure, system | settings, source=source, system=set(system))


def _bandwidths(result: NetResult, point: int, label: str) -> Iterator[Figure]:
    for row in result.rows:
        if row.point == point:
            name = f"{label}: {row.collective} {size_text(row.bytes)}"
            measure, rate = "busbw", row.busbw_bytes_per_s
            if row.ranks == 1:  # nothing crosses a link, so busbw is always 0
                measure, rate = "algbw", row.algbw_bytes_per_s
            work = {"ranks": str(row.ranks), "bytes": str(row.bytes)}
            yield Figure(name, measure, rate / 1e9, "GB/s", work)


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
    # In quick mode the repeats are step times. Otherwise they vary with luck in convergence.
    rates = [point.global_batch_size / step for step in point.repeats] if is_quick else []
    unit = f"{point.unit}/s"
    yield Figure(label, "throughput", point.samples_per_s, unit, work, measurements=rates)


def _of_record(name: str, job: Job[Any]) -> Members:
    """Read a kind of job that `compare` does not know, such as a plug-in, from its record."""
    if not job.has_result():
        raise BadInput(f"{name} has no result yet.")
    found = Members(f"the kind {job.kind}", unfinished=name if job.remaining() else None)
    record = job.record()
    for figure in _metrics(record, {}):
        figure = replace(figure, run_id=record.id)
        if figure.value is None:
            found.leave_out(figure.title, name, "Its job did not succeed, or gave no number.")
        else:
            found.add(figure.title, Side(name, figure, dict(figure.work), source=job.kind))
    if not (found.sides or found.failed):
        raise BadInput(f"{name} has no metrics to compare.")
    return found


def _metrics(record: Record, work: Mapping[str, str], prefix: str = "") -> Iterator[Figure]:
    """Yield the metrics of a record and of its children.

    A record does not say which of its parameters define the work, so all of them must match.
    """
    work = {**work, **settings_of(record.parameters)}
    for key, value in record.metrics.items():
        if value is None:
            continue
        is_sound = record.status == "finished" and math.isfinite(value)
        unit = next((unit for ending, unit in UNITS.items() if key.endswith(ending)), "")
        message = f"The name {key} does not say whether higher or lower is better."
        findings = [] if unit else [warning("unknown_direction", message)]
        yield Figure(prefix + key, key, value if is_sound else None, unit, work, findings=findings)
    for child in record.children:
        yield from _metrics(child, work, f"{prefix}{child.name}: ")
