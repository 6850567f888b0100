"""The folder that `benchmark.save` names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainbench.core.errors import BadInput


def check_writable(folder: Path) -> None:
    """Before the run, on the node that will write: afterwards the model would be lost."""
    if folder.resolve().is_mount():
        raise BadInput(f"benchmark.save names {folder}, a mount point. Name a folder inside it.")
    try:
        _new_partial(folder).rmdir()
    except OSError as error:
        raise BadInput(f"benchmark.save: cannot write {folder}: {error.strerror}.") from error


@contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """A folder to write into, which then takes the place of this one."""
    partial = _new_partial(folder)
    yield partial
    partial.rename(folder.resolve())  # which fails, rather than replace a folder with files in it


def _new_partial(folder: Path) -> Path:
    partial = Path(f"{folder.resolve()}.partial-{os.getpid()}")
    partial.mkdir(parents=True)
    return partial
