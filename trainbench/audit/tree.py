"""Reads and checks a submission's other files: system description, options, scaling.json."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from trainbench.core.findings import Finding, error, warning
from trainbench.core.models import flattened
from trainbench.rules.mllog import short_repr
from trainbench.rules.result import Result
from trainbench.rules.run import number
from trainbench.rules.system import DIVISIONS, check_system

MAX_SIDE_FILE_BYTES = 2**18
# The fields of a system description that a series records too, with the series' name for each.
SERIES_KEY_OF_FIELD = {
    "host_processor_model_name": "cpu",
    "host_memory_capacity": "memory",
    "accelerator_model_name": "gpu",
    "accelerator_memory_capacity": "gpu_memory",
    "operating_system": "os",
}


def submitter_of(folder: Path) -> Path | None:
    """Return SUBMITTER for a folder SUBMITTER/results/SYSTEM/BENCHMARK, and else None."""
    results = folder.parent.parent
    in_tree = results.name == "results" and (results.parent / "systems").is_dir()
    return results.parent if in_tree else None


def read_small(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError("there is no such file")
    if path.stat().st_size > MAX_SIDE_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_SIDE_FILE_BYTES // 1024} KiB")
    return path.read_bytes()


def read_object(path: Path) -> dict[str, Any]:
    content = from_json(read_small(path))
    if not isinstance(content, dict):
        raise ValueError("it holds no JSON object")
    return content


def system_file_of(folder: Path) -> Path | None:
    submitter = submitter_of(folder)
    return submitter / "systems" / f"{folder.parent.name}.json" if submitter else None


def system_description_of(folder: Path) -> dict[str, str]:
    """Return a set's system description with dotted keys, or nothing if it cannot be read."""
    with suppress(OSError, ValueError):
        if file := system_file_of(folder.absolute()):
            return dict(flattened(read_object(file)))
    return {}


def check_system_of(folder: Path, ruleset: str) -> tuple[str | None, list[Finding]]:
    """Check a set's system description. Return its division and the findings."""
    if (path := system_file_of(folder)) is None:
        return None, []
    name = os.path.relpath(path, folder)
    try:
        system = read_object(path)
    except (OSError, ValueError) as problem:
        return None, [error("system", f"The system description cannot be read: {problem}.", name)]
    division = system.get("division")
    return division if division in DIVISIONS else None, list(check_system(system, ruleset, name))


def options_of(folder: Path) -> set[str]:
    """Read the options in the `package_checker_params` of a set, its system and its submitter."""
    submitter = submitter_of(folder)
    options = set()
    for place in (folder, folder.parent, submitter) if submitter else (folder,):
        with suppress(OSError, ValueError):
            options |= set(read_small(place / "package_checker_params").decode().split())
    return {option.replace("_", "-") for option in options}


def check_layout(folder: Path, result: Result, runs: int) -> Iterator[Finding]:
    """Warn of a layout that the official package checker would reject or skip."""
    if not submitter_of(folder):
        return
    if folder.name != result.benchmark:
        message = f"The folder is named {folder.name}; a submission wants {result.benchmark}."
        yield warning("layout", message)
    if len(result.runs) > runs:
        message = (
            f"A submission holds exactly {runs} logs, and this set has {len(result.runs)}. "
            "`trainbench export` writes the scored ones."
        )
        yield warning("layout", message)


def check_scaling(folder: Path, result: Result) -> Iterator[Finding]:
    """Warn unless scaling.json declares the RCP factor that the logs give."""
    path, factor = folder / "scaling.json", result.rcp.factor
    if not path.exists():
        if submitter_of(folder) and factor > 1 and result.verdict == "valid":
            message = f"There is none, and the logs give the factor {factor:.6f}."
            yield warning("scaling_factor", message, path.name)
        return
    try:
        declared = read_object(path).get("scaling_factor")
    except (OSError, ValueError) as problem:
        yield warning("scaling_factor", f"The file cannot be read: {problem}.", path.name)
        return
    if not math.isclose(number(declared) or 0, factor, rel_tol=1e-6):
        message = (
            f"scaling_factor is {short_repr(declared)}, and the logs give {factor:.6f}, "
            "which the score here uses."
        )
        yield warning("scaling_factor", message, path.name)
