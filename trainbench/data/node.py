"""A data set as a compute node sees it: on a shared file system, or in a copy of its own.

This also evicts its files from the page cache before a run, which needs no root.
"""

import base64
import ctypes
import math
import mmap
import os
from pathlib import Path

from trainbench.core.models import Frozen
from trainbench.data.cache import MANIFEST, Manifest, Prepared, cache_root, find_damage
from trainbench.data.supplied import matching

# The driver has hashed every file. Nodes hash again only those that take a few seconds at most.
HASH_BELOW_BYTES = 2**30
MAX_EVICTED_FILES = 100_000  # beyond this, opening each on every node takes longer than a run
WINDOW_BYTES = 2**30  # how much of a file is mapped at a time to see whether it is cached
IN_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")


class Chunk(Frozen):
    """A piece of a file that the driver sends to nodes that lack the data set."""

    data: Prepared
    name: str
    offset: int
    base64: str


def locate(data: Prepared) -> Path:
    """The data set's folder on this node. This opens no file, so it is safe before `run_start`."""
    return data.folder if data.folder.is_dir() else cache_root() / data.folder.name


def problem_with(data: Prepared) -> str | None:
    if data.supplied:
        return data.supplied.problem_in(locate(data))
    return find_damage(locate(data), data.files, HASH_BELOW_BYTES)


def clear_cache(data: Prepared) -> bool:
    """Evict the data set from the page cache, and return whether that worked."""
    folder, names = locate(data), list(data.files)
    if data.supplied:
        if sum(part.count for part in data.supplied.parts.values()) > MAX_EVICTED_FILES:
            return False
        names = [name for pattern in data.supplied.parts for name in matching(folder, pattern)]
    evicted = [evict(folder / name) for name in names]
    return all(evicted)


def receive(chunk: Chunk) -> None:
    """Write part of a copy that the driver sends. Nodes that share a cache write the same bytes."""
    if locate(chunk.data).is_dir():
        return
    path = _incoming(chunk.data) / chunk.name
    path.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.seek(chunk.offset)
        file.write(base64.b64decode(chunk.base64))


def accept(data: Prepared) -> None:
    """Move a completely received copy into this node's cache."""
    if data.supplied:
        return  # supplied files are never sent
    try:
        if not locate(data).is_dir() and not find_damage(_incoming(data), data.files):
            Manifest(files=data.files).save(_incoming(data) / MANIFEST)
            _incoming(data).rename(locate(data))
    except FileNotFoundError:
        pass  # another node that shares this cache has just moved it


def _incoming(data: Prepared) -> Path:
    return cache_root() / f"{data.folder.name}.incoming"


def evict(path: Path) -> bool:
    """Evict a file, and return whether that worked. Pages that another process maps stay cached."""
    writable = os.access(path, os.W_OK)
    with path.open("rb") as file:
        if writable:
            os.fdatasync(file.fileno())  # pages not yet written cannot be dropped
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if writable or path.stat().st_uid == os.geteuid():
        return not is_cached(path)
    # Linux reports other users' files as always cached, so go by the type of file system instead.
    return _file_system(path) not in IN_MEMORY_FILE_SYSTEMS


def is_cached(path: Path) -> bool:
    import numpy as np  # slow to import, and the driver needs this module too

    mincore = ctypes.CDLL(None).mincore
    size = path.stat().st_size
    for offset in range(0, size, WINDOW_BYTES):
        length = min(WINDOW_BYTES, size - offset)
        window = np.memmap(path, mode="r", offset=offset, shape=length)
        pages = np.zeros(math.ceil(length / mmap.PAGESIZE), dtype=np.uint8)
        address, flags = ctypes.c_void_p(window.ctypes.data), ctypes.c_void_p(pages.ctypes.data)
        if mincore(address, ctypes.c_size_t(length), flags) or (pages & 1).any():
            return True
    return False


def _file_system(path: Path) -> str:
    import psutil

    mounts = [
        m for m in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(m.mountpoint)
    ]
    # Of two mounts at the same place, the later one hides the other.
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
