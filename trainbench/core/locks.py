"""One owner at a time. The kernel frees a lock when its owner dies, however it dies."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainbench.core.errors import BadInput

PATIENCE_S = 1.0  # outlasts somebody who only looks


@contextmanager
def owning(path: Path, refusal: str) -> Iterator[None]:
    deadline = time.monotonic() + PATIENCE_S
    with path.open("a+b") as file:
        while not _taken(file.fileno(), fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise BadInput(refusal)
            time.sleep(0.02)
        yield


def is_owned(path: Path) -> bool:
    """Writes nothing, so it also works on a folder that is read-only."""
    try:
        with path.open("rb") as file:
            return not _taken(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _taken(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
