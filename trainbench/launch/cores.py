"""Measures who uses a node's cores, and how long the ranks have to wait for one.

The kernel counts both for every container and PID namespace, so a process that cannot be seen from
here still shows in them. The agent does the reading, and the ranks do nothing for it.
"""

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from trainbench.core.ranges import ranges
from trainbench.launch import step_processes, sysfs
from trainbench.launch.protocol import CoreUse

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
MIN_INTERVAL_S = 2
MAX_OVERHEAD = 0.002  # the share of one core that listing the processes may take
MAX_NAMED = 3
KERNEL_THREADS_PARENT = 2
JOB_VARIABLE = "SLURM_JOB_ID"
# The arguments of the programs that run a job: trainbench's driver, and Slurm's and Ray's daemons.
INFRASTRUCTURE = re.compile(
    r"([^\0]*/)?(slurm\w+|srun\0|munged\0|raylet\0|gcs_server\0|ray-dashboard|ray::\w+Agent)"
    r"|([^\0]*\0){0,3}([^\0]*/)?trainbench(\0|\.launch\.ray)"
    r"|([^\0]*\0){1,2}[^\0]*/ray/(_private|autoscaler|dashboard)/"
)


class Process(NamedTuple):
    name: str  # of its program, without arguments
    parent: int
    seconds: float  # of CPU time
    reaped_seconds: float  # the CPU time of its children that have ended
    cpu: int  # where it last ran


class ThreadTimes(NamedTuple):
    running: float = 0
    waiting: float = 0  # ready to run, and without a core


class CoreMeter:
    """Measures from its creation until `stop`.

    The ranks are the agent's descendants. With `has_step`, srun has started them instead.
    """

    def __init__(self, agent: int, cpus: set[int], *, has_step: bool = False) -> None:
        self._agent, self._cpus, self._proc = agent, cpus, str(sysfs.path("proc"))
        self._first_totals = self._totals()
        self._first = self._latest = self._list_processes()
        self._has_step, self._in_step = has_step, dict[int, bool]()
        self.ranks = self._find_ranks()  # with their children, and later those that have ended
        self.names: dict[int, str] = {}  # of the other programs that have done some work
        self._first_threads = dict(self._threads())
        self._latest_threads = dict(self._first_threads)
        self._own_s: dict[int, float] = {}  # of our processes that the agent did not start
        self._others_s: dict[int, float] = {}
        self.due = time.monotonic() + MIN_INTERVAL_S

    def sample(self) -> None:
        """Look at all processes, because one that ends takes its name and its counters with it."""
        started = time.thread_time()
        self._latest = self._list_processes()
        self.ranks |= self._find_ranks()
        self.sample_ranks()
        ancestors = _ancestors(self._latest, self._agent)
        agents_tree = _descendants(self._latest, self._agent) | {self._agent}
        for pid in self._latest.keys() - agents_tree:
            process, first = self._latest[pid], self._first.get(pid)
            used = process.seconds - (first.seconds if first else 0)
            if pid in self.ranks:
                reaped = process.reaped_seconds - (first.reaped_seconds if first else 0)
                self._own_s[pid] = used + reaped
                continue
            if used <= 0:
                continue
            self.names[pid] = process.name
            if process.cpu not in self._cpus:
                continue
            if pid in ancestors or self._is_infrastructure(pid):
                self._own_s[pid] = used
            else:
                self._others_s[pid] = used
        cost = time.thread_time() - started
        self.due = time.monotonic() + max(cost / MAX_OVERHEAD, MIN_INTERVAL_S)

    def sample_ranks(self) -> None:
        self._latest_threads.update(self._threads())

    def stop(self) -> CoreUse | None:
        """Return None where the kernel does not show how busy its cores are."""
        totals = self._totals()
        self.sample()
        if not (totals and self._first_totals):
            return None
        busy, stolen, throttled = (a - b for a, b in zip(totals, self._first_totals, strict=True))
        own = _tree_seconds(self._latest, self._agent) - _tree_seconds(self._first, self._agent)
        # A container that has used up its CPU quota waits too, and not for another process.
        waits = [max(wait - throttled, 0) for wait in self._waits_of_busy_threads()]
        others = Counter[str]()
        for pid, used in self._others_s.items():
            others[self.names[pid]] += round(used * TICKS_PER_S)
        return CoreUse(
            kernel=_text(f"{self._proc}/sys/kernel/random/boot_id").strip(),
            cpus=ranges(self._cpus),
            busy_s=busy,
            stolen_s=stolen,
            own_s=own + sum(self._own_s.values()),
            waited_s=sum(waits),
            longest_wait_s=max(waits, default=0),
            others={name: ticks / TICKS_PER_S for name, ticks in others.most_common(MAX_NAMED)},
        )

    def _find_ranks(self) -> set[int]:
        for pid in self._latest.keys() - self._in_step.keys() if self._has_step else ():
            pairs = _text(f"{self._proc}/{pid}/environ").split("\0")
            variables = dict(pair.partition("=")[::2] for pair in pairs)
            is_our_job = variables.get(JOB_VARIABLE) == os.environ.get(JOB_VARIABLE)
            self._in_step[pid] = is_our_job and step_processes.VARIABLE in variables
        in_step = {pid for pid, is_in_step in self._in_step.items() if is_in_step}
        return _descendants(self._latest, self._agent) | in_step

    def _waits_of_busy_threads(self) -> list[float]:
        """Helper threads are left out, because they mostly wait for their own rank's core."""
        times = []
        for thread, latest in self._latest_threads.items():
            first = self._first_threads.get(thread, ThreadTimes())
            times.append(
                ThreadTimes(latest.running - first.running, latest.waiting - first.waiting)
            )
        busiest = max((thread.running for thread in times), default=0)
        return [thread.waiting for thread in times if thread.running >= busiest / 3]

    def _totals(self) -> tuple[float, float, float] | None:
        """The seconds for which our CPUs ran processes, were stolen, and were throttled."""
        names = {f"cpu{cpu}" for cpu in self._cpus}
        lines = map(str.split, _text(f"{self._proc}/stat").splitlines())
        rows = [list(map(int, ticks)) for name, *ticks in lines if name in names]
        if not rows:
            return None
        user, nice, system, _, _, _, _, steal, *_ = map(sum, zip(*rows, strict=True))
        cgroup = sysfs.text_of(sysfs.path("sys/fs/cgroup/cpu.stat"))
        throttled = re.search(r"throttled_usec (\d+)", cgroup)
        return (
            (user + nice + system) / TICKS_PER_S,
            steal / TICKS_PER_S,
            int(throttled[1]) / 10**6 if throttled else 0,
        )

    def _list_processes(self) -> dict[int, Process]:
        """This reads /proc itself, because psutil takes several times as long."""
        found = {}
        for pid in _numbered_entries(self._proc):
            start, _, rest = _text(f"{self._proc}/{pid}/stat").rpartition(") ")
            if fields := rest.split():  # numbered as in proc_pid_stat(5), less 3
                found[pid] = Process(
                    name=start.partition("(")[2],
                    parent=int(fields[1]),
                    seconds=(int(fields[11]) + int(fields[12])) / TICKS_PER_S,
                    reaped_seconds=(int(fields[13]) + int(fields[14])) / TICKS_PER_S,
                    cpu=int(fields[36]),
                )
        return found

    def _threads(self) -> Iterator[tuple[int, ThreadTimes]]:
        for pid in self.ranks & self._latest.keys():
            for thread in _numbered_entries(folder := f"{self._proc}/{pid}/task"):
                if fields := _text(f"{folder}/{thread}/schedstat").split():
                    yield thread, ThreadTimes(int(fields[0]) / 10**9, int(fields[1]) / 10**9)

    def _is_infrastructure(self, pid: int) -> bool:
        arguments = _text(f"{self._proc}/{pid}/cmdline")
        # Kernel threads move the job's own packets and files.
        is_kernel_thread = self._latest[pid].parent == KERNEL_THREADS_PARENT and not arguments
        return is_kernel_thread or bool(INFRASTRUCTURE.match(arguments))


def _descendants(processes: dict[int, Process], root: int) -> set[int]:
    children = defaultdict(list)
    for pid, process in processes.items():
        children[process.parent].append(pid)
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return set(found)


def _ancestors(processes: dict[int, Process], pid: int) -> set[int]:
    found = set()
    while pid in processes and pid not in found:
        found.add(pid)
        pid = processes[pid].parent
    return found


def _tree_seconds(processes: dict[int, Process], root: int) -> float:
    """The CPU time of a process and of all its descendants, including those that have ended."""
    tree = (_descendants(processes, root) | {root}) & processes.keys()
    return sum(processes[pid].seconds + processes[pid].reaped_seconds for pid in tree)


def _numbered_entries(folder: str) -> list[int]:
    with suppress(OSError):  # the process has ended
        return [int(name) for name in os.listdir(folder) if name.isdecimal()]  # noqa: PTH208
    return []


def _text(file: str) -> str:
    """Like `sysfs.text_of`, at a fifth of its cost, because this runs while the clock does."""
    with suppress(OSError), open(file, "rb", buffering=0) as opened:  # noqa: PTH123
        return opened.read().decode(errors="replace")
    return ""
