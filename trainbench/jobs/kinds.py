"""The registry of the kinds of job, and the one function that says what a folder holds."""

import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainbench.core.errors import BadInput
from trainbench.core.importing import plugins

if TYPE_CHECKING:
    from trainbench.jobs.job import Job

# Each kind is recognised by its plan file. They are tried in order, and imported only when found.
KINDS = {
    "plan.json": "trainbench.series.job:Series",
    "study.json": "trainbench.scaling.study:Study",
    "bench_plan.json": "trainbench.scaling.bench.job:Bench",
    "accept_plan.json": "trainbench.health.job:Accept",
    "inference.json": "trainbench.inference.job:InferenceJob",
    "quick_plan.json": "trainbench.inference.quick.job:QuickSweep",
    "suite.json": "trainbench.series.suite:Suite",
    "generation.json": "trainbench.series.rcp_generation:RcpGeneration",
    "sweep.json": "trainbench.inference.job:InferenceSweep",
    "doctor.json": "trainbench.health.doctor:NodeCheck",
    "short_plan.json": "trainbench.reproduce.short_run:ShortRun",
    "net.json": "trainbench.scaling.study:ImportedNet",
    "scale.json": "trainbench.scaling.study:ImportedScale",
}
# Another package registers a kind here instead. The entry point NAME adds the command
# `trainbench NAME`, and its plan file must be NAME.json.
PLUGIN_GROUP = "trainbench.jobs"
MAX_DEPTH = 32
TRACKING_STORES = ("mlartifacts", "mlruns")  # MLflow keeps copies of our files in these


def kind_at(path: Path) -> "type[Job[Any]] | None":
    """The kind of job that the folder holds, if any."""
    try:
        stems = {name.removesuffix(".json") for name in os.listdir(path) if name.endswith(".json")}  # noqa: PTH208
    except OSError:
        return None
    for plan_name, target in KINDS.items():
        if plan_name.removesuffix(".json") in stems:
            return _kind(target)
    return next(filter(None, map(plugin_kind, sorted(stems))), None)


def plugin_kind(name: str) -> "type[Job[Any]] | None":
    target = plugins(PLUGIN_GROUP).get(name)
    return _kind(target) if target else None


def _kind(target: str) -> "type[Job[Any]]":
    kind: type[Job[Any]] = pkgutil.resolve_name(target)
    return kind


def open_job(path: Path) -> "Job[Any]":
    if kind := kind_at(path):
        return kind(path)
    raise BadInput(
        f"{path.absolute()} is not a job folder: it has no plan.json, nor the plan of another kind "
        "of job. Name the folder that trainbench printed."
    )


def jobs_under(path: Path) -> Iterator["Job[Any]"]:
    """The outermost jobs in a folder and its subfolders, in the order of their names."""
    visited: set[Path] = set()

    def walk(folder: Path, depth: int) -> Iterator["Job[Any]"]:
        if folder.resolve() in visited or depth > MAX_DEPTH:
            return
        visited.add(folder.resolve())
        if kind := kind_at(folder):
            yield kind(folder)
            return
        for name in sorted(next(os.walk(folder), ("", [], []))[1]):
            if not name.startswith(".") and name not in TRACKING_STORES:
                yield from walk(folder / name, depth + 1)

    return walk(path, 0)
