"""Finds the results under a folder that `audit` does not: studies, inference results, suites."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainbench.audit.discovery import MAX_DEPTH, TRACKING_STORES, discover
from trainbench.inference.plan import PLAN as INFERENCE_PLAN
from trainbench.network.result import NetResult
from trainbench.scaling.result import ScaleResult
from trainbench.scaling.study import Study
from trainbench.series.suite_summary import SUMMARY

STUDY_FILES = {Study.plan_name, NetResult.file_name, ScaleResult.file_name}


@dataclass
class Contents:
    studies: list[Path] = field(default_factory=list)  # scaling studies and network sweeps
    inference: list[Path] = field(default_factory=list)
    suites: list[Path] = field(default_factory=list)


def contents_of(path: Path) -> Contents:
    """Of the folder itself and of everything under it."""
    found, visited = Contents(), set[Path]()

    def walk(folder: Path, depth: int) -> None:
        if folder.resolve() in visited or depth > MAX_DEPTH:
            return
        visited.add(folder.resolve())
        children, files = [], set()
        with suppress(OSError):  # a folder that cannot be read is reported by `audit`
            entries = sorted(folder.iterdir())
            children = [entry for entry in entries if entry.is_dir()]
            files = {entry.name for entry in entries if entry.is_file()}
        if files & STUDY_FILES:
            found.studies.append(folder)
        elif INFERENCE_PLAN in files:
            found.inference.append(folder)
        elif SUMMARY in files:
            found.suites.append(folder)
        for child in children:
            if not child.name.startswith(".") and child.name not in TRACKING_STORES:
                walk(child, depth + 1)

    walk(path, 0)
    return found


def holds_training_runs(path: Path) -> bool:
    return next(discover(path), None) is not None
