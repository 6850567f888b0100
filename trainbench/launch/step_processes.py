"""On a node: finds a command's processes that the agent did not start, such as those of srun.

They are recognised by a variable in their environment, which srun and pyxis hand on.
"""

import os
from contextlib import suppress

import psutil

from trainbench.core.models import Frozen
from trainbench.launch import stacks

VARIABLE = "TRAINBENCH_STEP"


class Step(Frozen):
    id: str  # the value of VARIABLE


class Usage(Frozen):
    pid: int
    cpu_seconds: float
    is_stopped: bool
    rank: int | None  # its task number, if srun started it


def usage(step: Step) -> list[Usage]:
    found = []
    for process in _processes_of(step):
        with suppress(psutil.Error):
            rank = process.environ().get("SLURM_PROCID", "")
            found.append(
                Usage(
                    pid=process.pid,
                    cpu_seconds=sum(process.cpu_times()[:2]),
                    is_stopped=process.status() == psutil.STATUS_STOPPED,
                    rank=int(rank) if rank.isdecimal() else None,
                )
            )
    return found


def print_stacks(step: Step) -> None:
    processes = _processes_of(step)
    pids = {process.pid for process in processes}
    roots = []
    for process in processes:
        with suppress(psutil.Error):
            if process.ppid() not in pids:
                roots.append(process.pid)
    stacks.abort_commands(roots, read_output=lambda: None)


def kill(step: Step) -> None:
    for process in _processes_of(step):
        with suppress(psutil.Error):
            process.kill()


def _processes_of(step: Step) -> set[psutil.Process]:
    """The processes that have the variable, and their descendants, which may have dropped it."""
    marked = set()
    children: dict[int, list[psutil.Process]] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().real == os.getuid():
                children.setdefault(process.ppid(), []).append(process)
                if process.environ().get(VARIABLE) == step.id:
                    marked.add(process)
    found = list(marked)
    for process in found:  # the list grows as descendants are found
        found += [child for child in children.get(process.pid, []) if child not in marked]
    return set(found)
