"""Samples the files that a node's ranks have open or mapped, wherever those files lie.

This complements inotify, which sees every read but only in the folders that it was given. A sample
sees a file only while it is in use, so it finds large files such as checkpoints.
"""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainbench.config.file_kinds import SYSTEM_PATH

SHORTEST_PAUSE_S = 0.1
CORE_SHARE = 0.005  # the pauses are long enough for sampling to take this share of one core
MAX_FILES = 5000


class OpenFiles:
    def __init__(self, agent: int) -> None:
        self._agent, self._started = agent, time.time()
        self._due = time.monotonic() + SHORTEST_PAUSE_S
        self._seen: set[str] = set()
        self.modified: dict[Path, float] = {}  # mtimes of the files older than the attempt

    @property
    def pause_s(self) -> float:
        return max(self._due - time.monotonic(), 0)

    def sample_if_due(self) -> None:
        if self.pause_s:
            return
        cpu_before = time.process_time()
        for process in _descendants(self._agent):
            with suppress(OSError):  # the process may have ended
                for name in {*_open_for_reading(process), *_mapped(process)} - self._seen:
                    self._note(name)
        cost = time.process_time() - cpu_before
        self._due = time.monotonic() + max(SHORTEST_PAUSE_S, cost / CORE_SHARE)

    def _note(self, name: str) -> None:
        if len(self._seen) < MAX_FILES:
            self._seen.add(name)
        is_users = name.startswith("/dev/shm/") or not SYSTEM_PATH.search(name)
        if is_users and name.startswith("/") and len(self.modified) < MAX_FILES:
            with suppress(OSError):
                status = Path(name).stat()
                is_file = stat.S_ISREG(status.st_mode) and status.st_size
                if is_file and status.st_mtime < self._started:
                    self.modified[Path(name)] = status.st_mtime


def _descendants(parent: int) -> Iterator[int]:
    """Unlike psutil, this does not read the status of every process on the node."""
    with suppress(OSError):
        for child in map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split()):
            if child != os.getpid():
                yield child
                yield from _descendants(child)


def _open_for_reading(process: int) -> Iterator[str]:
    for link in Path(f"/proc/{process}/fd").iterdir():
        with suppress(OSError):
            if link.lstat().st_mode & stat.S_IRUSR:  # the link has the mode of the descriptor
                yield str(link.readlink())


def _mapped(process: int) -> Iterator[str]:
    for line in Path(f"/proc/{process}/maps").read_text(errors="replace").splitlines():
        _, slash, name = line.partition("/")
        if slash and ".so" not in name.rpartition("/")[2]:
            yield slash + name
