"""Copies the user's code into a package, without secrets or what a results repository refuses."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from trainbench.audit.discovery import discover
from trainbench.audit.masking import masked_file
from trainbench.config.file_kinds import is_python_environment
from trainbench.core.errors import BadInput
from trainbench.jobs.kinds import TRACKING_STORES, open_job

MAX_FILE_BYTES = 50 * 2**20  # the official repository checker refuses larger files
LOG_FILES = (".log", ".out", ".err")


def code_under(
    folder: Path, package: Path, is_output: Callable[[Path], bool] = lambda _: False
) -> Iterator[Path]:
    """The files under `--code` that are code. Links to folders are not followed."""

    def is_code(path: Path) -> bool:
        return not (is_output(path) or _is_not_code(path, package))

    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if is_code(Path(parent, name))]
        paths = (Path(parent, name) for name in sorted(names) if not name.endswith(LOG_FILES))
        yield from (path for path in paths if path.is_file() and is_code(path))


def _is_not_code(path: Path, package: Path) -> bool:
    """Whether a file or folder under `--code` is hidden, a cache, or output of trainbench."""
    if path.name.startswith((".", "mlflow.db")) or path.name in ("__pycache__", *TRACKING_STORES):
        return True
    if path == package or _is_job(path) or is_python_environment(path):
        return True
    # Only its content tells the default output folder from a user's package of the same name.
    if path.name != "results" or not path.is_dir():
        return False
    return (path / "mlflow.db").exists() or any(map(_is_job, path.iterdir())) or any(discover(path))


def _is_job(folder: Path) -> bool:
    """Whether the folder has a valid plan, and not just a user's file named like sweep.json."""
    try:
        return bool(open_job(folder).plan)
    except (BadInput, OSError):
        return False


def copy_file(source: Path, target: Path) -> list[str]:
    """Copy a file with its secrets masked, and return warnings about it."""
    if source.stat().st_size > MAX_FILE_BYTES:
        return [f"{source} is left out: a submission's files may have 50 MiB at most."]
    target.parent.mkdir(parents=True, exist_ok=True)
    content = source.read_bytes()
    masked = content if b"\0" in content else masked_file(content, source.suffix)
    target.write_bytes(masked)
    shutil.copymode(source, target)
    if masked != content:
        return [f"{source} contains a password or a token, which is *** in the package's copy."]
    if " " in target.name:
        return [f"Rename {target.name}: the official repository checker refuses names with spaces."]
    return []
