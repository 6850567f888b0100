"""File locks with one owner at a time. The kernel frees a lock however its owner dies."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainbench.core.errors import BadInput

TIMEOUT_S = 1.0  # `owning` retries this long, because `is_owned` takes the lock for a moment


@contextmanager
def owning(path: Path, refusal: str) -> Iterator[None]:
    """Hold the lock, or raise BadInput with the message `refusal` if another process has it."""
    deadline = time.monotonic() + TIMEOUT_S
    with path.open("a+b") as file:
        while not _try_lock(file.fileno(), fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise BadInput(refusal)
            time.sleep(0.02)
        yield


def is_owned(path: Path) -> bool:
    """Whether a process has the lock. This writes nothing, so a read-only folder will do."""
    try:
        with path.open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
