"""Reads one argument of `compare` as a set of named members, whatever kind of job it is.

The code of each kind is imported only when that kind is compared, so that `compare` starts quickly.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from trainbench.audit.auditor import audit
from trainbench.audit.discovery import MISSING_SERIES, discover
from trainbench.compare.compared_result import (
    SYSTEM_FILE,
    Figure,
    Side,
    SystemFacts,
    settings_of,
    side_of_folder,
    side_of_series,
)
from trainbench.compare.members import GROUP, INFERENCE, TRAINING, Members
from trainbench.compare.pair import changes_between
from trainbench.compare.run_details import DETAILS_FILE, RunDetails
from trainbench.core.errors import BadInput
from trainbench.core.findings import note, warning
from trainbench.jobs.group import Group
from trainbench.jobs.job import Job
from trainbench.jobs.kinds import jobs_under, kind_at
from trainbench.rules.result import Result
from trainbench.series.job import Series
from trainbench.series.suite import Suite
from trainbench.tracking.labels import Labels
from trainbench.tracking.record import Record, fetched
from trainbench.tracking.store import store_uri

RUN_ID = re.compile(r"(?:runs:/)?([0-9a-f]{32})/?")
RESULT_FILES = (
    "result.json",
    Series.plan_name,
    "net.json",
    "scale.json",
    "bench.json",
    "quick.json",
    SYSTEM_FILE,
    DETAILS_FILE,
)
# The end of a metric's name gives its unit. Higher is better for a rate, and lower for the rest.
UNITS = {"_per_s": "/s", "qps": "/s", "seconds": "s", "_s": "s", "_ms": "ms", "joules": "J"}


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
    if not kind and (found := _of_result_file(str(path), path)):
        return found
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
    if job.kind == "inference":
        from trainbench.compare.inference import inference_members

        found = inference_members(str(path), cast(Any, job.result()), job.plan)
        return replace(found, unfinished=str(path) if job.remaining() else None)
    if job.kind == "study":
        from trainbench.compare.studies import study_members

        return study_members(str(path), job)
    if job.kind == "bench":
        from trainbench.compare.bench import bench_members

        return bench_members(str(path), cast(Any, job.result())).labelled(job.plan.labels)
    if job.kind == "quick sweep":
        from trainbench.compare.quick import quick_members

        found = quick_members(str(path), cast(Any, job.result()).curves).labelled(job.plan.labels)
        return replace(found, unfinished=str(path) if job.remaining() else None)
    return _of_record(str(path), job)


def _of_result_file(name: str, folder: Path) -> Members | None:
    """Read a result whose plan is not beside it, as in the files of an MLflow run."""
    if (folder / "bench.json").is_file():
        from trainbench.compare.bench import bench_members
        from trainbench.scaling.bench.result import BenchResult

        result = BenchResult.load(folder / BenchResult.file_name)
        return bench_members(name, result).labelled(result.labels)
    if (folder / "result.json").is_file():
        from trainbench.compare.inference import inference_members
        from trainbench.inference.result import is_inference, load_result

        if is_inference(folder):
            return inference_members(name, load_result(folder), None)
    return None


def _of_training(path: Path, ruleset: str | None) -> Members:
    found = Members(TRAINING)
    for result in audit(path, ruleset):
        if result.findings and result.findings[0].code == MISSING_SERIES:
            found.leave_out(result.benchmark, path, result.findings[0].message)
        else:
            found.add(result.benchmark, side_of_folder(path / result.path, result))
    return found


def _of_mlflow_run(run_id: str) -> Members:
    with fetched(store_uri(), run_id, RESULT_FILES) as (folder, tags):
        labels, kind = Labels.from_mlflow_tags(tags), kind_at(folder)
        name = f"{labels.name} (run {run_id[:8]})"
        if tags.get("kind") == "quick":
            from trainbench.compare.quick import quick_members
            from trainbench.inference.quick.result import RESULT, QuickResult

            return quick_members(name, QuickResult.load(folder / RESULT).curves).labelled(labels)
        if not kind and (found := _of_result_file(name, folder)):
            return found
        if kind and kind.kind == "study":
            from trainbench.compare.studies import study_members

            return study_members(name, kind(folder))
        if not (folder / "result.json").is_file():
            raise BadInput(f"The MLflow run {run_id} has no result. Give that of a whole job.")
        result = Result.load(folder / "result.json")
        side = Side(name, result)
        if kind is Series:
            side = side_of_series(name, result, Series(folder).plan, _system_of(folder, tags))
        if (folder / DETAILS_FILE).is_file():  # 0.2.0 did not publish it
            side = replace(side, details=RunDetails.load(folder / DETAILS_FILE))
    found = Members(TRAINING)
    found.add(result.benchmark, side)
    return found


def _system_of(folder: Path, tags: Mapping[str, str]) -> dict[str, str]:
    if (folder / SYSTEM_FILE).is_file():
        return SystemFacts.load(folder / SYSTEM_FILE).facts
    prefix = "system."  # 0.2.0 published them only as tags
    return {key.removeprefix(prefix): text for key, text in tags.items() if key.startswith(prefix)}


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
            group.add_if_scored(name, job.all_sides[0])
            group.unfinished = group.unfinished or job.unfinished
        else:
            _absorb(group, job, prefix=f"{name} ")
    return group


def _absorb(whole: Members, part: Members, prefix: str = "") -> None:
    for name, sides in part.sides.items():
        whole.sides.setdefault(prefix + name, []).extend(sides)
    whole.findings += part.findings
    whole.failed |= {prefix + name for name in part.failed}
    whole.unfinished = whole.unfinished or part.unfinished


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
