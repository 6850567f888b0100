"""Evicting files from the page cache without root, and checking that they left."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np
import psutil

WINDOW_BYTES = 2**30
IN_MEMORY = ("tmpfs", "ramfs")


def evict(path: Path) -> bool:
    """Whether the file is out of the cache afterwards. Pages that another process maps stay."""
    writable = os.access(path, os.W_OK)
    with path.open("rb") as file:
        if writable:
            os.fdatasync(file.fileno())  # pages not yet written cannot be dropped
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if writable or path.stat().st_uid == os.geteuid():
        return not is_cached(path)
    # Linux reports the pages of other people's files as always present.
    return _file_system(path) not in IN_MEMORY


def is_cached(path: Path) -> bool:
    mincore = ctypes.CDLL(None).mincore
    size = path.stat().st_size
    for offset in range(0, size, WINDOW_BYTES):
        length = min(WINDOW_BYTES, size - offset)
        window = np.memmap(path, mode="r", offset=offset, shape=length)
        pages = np.zeros(-(-length // mmap.PAGESIZE), dtype=np.uint8)
        address, flags = ctypes.c_void_p(window.ctypes.data), ctypes.c_void_p(pages.ctypes.data)
        if mincore(address, ctypes.c_size_t(length), flags) or (pages & 1).any():
            return True
    return False


def _file_system(path: Path) -> str:
    mounts = [
        m for m in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(m.mountpoint)
    ]
    return max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
