"""Seeing to it that no process outlives the one that started it."""

import ctypes
from collections.abc import Collection
from contextlib import suppress

import psutil

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
MOST_SWEEPS = 20


def prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def die_with_parent(by_signal: int) -> None:
    prctl(PR_SET_PDEATHSIG, by_signal)


def kill_descendants(spared: Collection[psutil.Process] = ()) -> None:
    """All but the `spared` children of this process and theirs."""
    killed: set[psutil.Process] = set()
    for _ in range(MOST_SWEEPS):  # one may have forked between the listing and its death
        found: set[psutil.Process] = set()
        for child in set(psutil.Process().children()) - set(spared):
            with suppress(psutil.Error):
                found |= {child, *child.children(recursive=True)}
        if found <= killed:
            return
        for process in found - killed:
            with suppress(psutil.Error):
                process.kill()
        killed |= found
