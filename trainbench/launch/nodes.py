"""The driver's handle on a set of agents, whichever launcher started them."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty
from typing import Any

from trainbench.config.launcher import BaseLauncher
from trainbench.core.errors import BadInput, InfrastructureError, TrainbenchError
from trainbench.core.redaction import redact
from trainbench.launch.link import DIAGNOSTIC_LINES, Link, Lost, Poll, ending_of
from trainbench.launch.protocol import (
    FRAME_MARK,
    Exit,
    Frames,
    Gone,
    Measure,
    Output,
    Reading,
    Ready,
    Report,
    Setup,
    Signal,
    Task,
    encode_order,
)
from trainbench.launch.watchdog import Alarm, Watchdog

POLL_S = 0.2
PEER_FAILURE_S = 0.5  # a dead rank's peers fail within this time, and may report before it does
KILL_TIMEOUT_S = 3
# How long to wait for the first stack of a stuck job, for each further one, and for all.
FIRST_STACK_S, NEXT_STACK_S, ALL_STACKS_S = 6, 2, 60
TAIL_LINE_CHARACTERS = 500

logger = logging.getLogger(__name__)

Listener = Callable[[int, str], None]  # is called with a rank and a line of its output
Deadline = Callable[[], bool]  # returns whether the time limit has passed


class Failure(InfrastructureError):
    """A task did not finish. The message names the rank or node that failed."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code  # the exit code of the process that failed, if it exited
        self.exited_at: float | None = None  # when the first process failed, by the monotonic clock


class Stuck(Failure):
    """A `Deadline` raises this, with the reason, to end a task as hung and collect its stacks."""


class TcpFallback(TrainbenchError):
    """NCCL chose TCP on a node with RDMA adapters. A retry on the same nodes would not help."""

    exit_code = InfrastructureError.exit_code


class TimeLimit(Exception):
    """A task was still running at its time limit."""


class Nodes:
    def __init__(self, link: Link, setup: Setup, limits: BaseLauncher, poll: Poll) -> None:
        self._link, self._setup, self._limits, self._poll = link, setup, limits, poll
        self._frames = Frames()
        self._hosts: dict[int, str] = {}
        self._last_task_id = 0
        self._readings: dict[int, Reading] = {}
        self.members = list(range(setup.nodes))  # the nodes that tasks run on, in rank order
        self.last_task_ended_everywhere = True
        self.exit_times: dict[int, float] = {}  # by rank of the last task, on the monotonic clock
        self.has_bound_ranks = False  # running a task with bindings sets this
        self.job_folder: Path | None = None  # where to save the stacks of a stuck task
        self._closed = threading.Event()
        link.send(encode_order(setup))
        if setup.driver_timeout_s:
            threading.Thread(target=self._ping, daemon=True).start()

    def _ping(self) -> None:
        while not self._closed.wait(self._setup.heartbeat_s):
            self._link.send(encode_order(Signal(kind="ping")))

    def close(self) -> None:
        self._closed.set()
        self._link.close()

    def hosts(self) -> list[str]:
        """Wait until every agent is ready, and return the host names of the nodes in use."""
        count, deadline = self._setup.nodes, time.monotonic() + self._limits.start_s
        while len(self._hosts) < count:
            self._poll()
            received = self._receive()
            if received and isinstance(received[1], Ready):
                self._hosts[received[0]] = received[1].host
            elif time.monotonic() > deadline:
                joined = ", ".join(list(self._hosts.values())[:20]) or "none"
                raise Failure(
                    f"Only {len(self._hosts)} of {count} nodes joined within "
                    f"{self._limits.start_s:g} s (launcher.start_s). Joined: {joined}."
                )
        return [self._hosts[node] for node in self.members]

    def meter(self, gpus: int | None) -> None:
        """Start metering each node's cores and this many of its GPUs, or with None stop."""
        self._readings.clear()
        self._link.send(encode_order(Measure(gpus=gpus)))

    def readings(self) -> list[Reading]:
        """Wait for the readings of the nodes in use. Stop the meters first."""
        nodes, deadline = self.members, time.monotonic() + self._limits.silence_s
        for node in nodes:
            while node not in self._readings and time.monotonic() < deadline:
                self._poll()
                self._receive()
        return [self._readings[node] for node in nodes if node in self._readings]

    def call(self, function: str, argument: Any = None) -> list[Any]:
        """Call `module:function` once on each node, and return the results in node order."""
        return self.run(Task(function=function, argument=argument))

    def run(
        self, task: Task, listener: Listener | None = None, is_late: Deadline | None = None
    ) -> list[Any]:
        """Run the task and return each process's result. If one fails, the others are killed."""
        running = self._start(task, listener)
        try:
            alarm = self._watch(running, is_late)
            if alarm and alarm.node is None and task.rendezvous:
                self._collect_stacks(running)
        finally:
            if not running.done:
                self._link.send(encode_order(Signal(kind="kill")))
                running.give_up()
                self._collect(running, KILL_TIMEOUT_S)
            self.last_task_ended_everywhere = running.done
        if alarm:
            raise self._failure(alarm, running)
        return [running.exits[rank].value for rank in sorted(running.exits)]

    def _start(self, task: Task, listener: Listener | None) -> "Running":
        count = len(self.hosts())
        self._last_task_id += 1
        logger.debug("Running %s on %d nodes", task.function or task.command, count)
        members = None if self.members == list(range(self._setup.nodes)) else self.members
        running = Running(task.replace(id=self._last_task_id, members=members), count, listener)
        self._link.send(encode_order(running.task))
        self.exit_times = running.exit_times
        self.has_bound_ranks |= bool(task.bindings)
        return running

    def _watch(self, running: "Running", is_late: Deadline | None) -> Alarm | None:
        limits, places = self._limits, {node: place for place, node in enumerate(self.members)}
        watchdog = Watchdog(len(places), limits.silence_s, limits.stall_s, limits.start_s)
        while not running.done and not running.failed:
            self._poll()
            if (received := self._receive()) and received[0] in places:
                watchdog.note(places[received[0]], received[1])
                running.note(received[1])
            if alarm := watchdog.check():
                return alarm
            try:
                if is_late and is_late():
                    raise TimeLimit
            except Stuck as stuck:
                return Alarm(str(stuck))
        if not running.failed:
            return None
        self._collect(running, PEER_FAILURE_S)
        # Blame the first rank that was killed by a signal, or else the first that failed.
        culprit = min(running.failed, key=lambda ended: ended.code >= 0)
        if culprit.code == BadInput.exit_code and isinstance(culprit.value, str):
            raise BadInput(culprit.value)
        return Alarm(
            ending_of(culprit.code),
            culprit.rank // running.task.processes,
            culprit.rank,
            culprit.code,
        )

    def _collect(self, running: "Running", seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with suppress(Failure):
            while not running.done and time.monotonic() < deadline:
                if received := self._receive():
                    running.note(received[1])

    def _collect_stacks(self, running: "Running") -> None:
        running.give_up()
        running.stacks = {rank: [] for rank in running.unfinished}
        self._link.send(encode_order(Signal(kind="print_stacks")))
        deadline, limit = time.monotonic() + FIRST_STACK_S, time.monotonic() + ALL_STACKS_S
        with suppress(Failure):
            while not running.done and time.monotonic() < min(deadline, limit):
                if received := self._receive():
                    running.note(received[1])
                    if isinstance(received[1], Output):
                        deadline = time.monotonic() + NEXT_STACK_S

    def _describe_hang(self, running: "Running") -> str:
        from trainbench.launch.hang_report import HangReport

        report = HangReport(running.stacks, self.hosts(), running.task.processes)
        return report.saved_in(self.job_folder)

    def _receive(self) -> tuple[int, Report] | None:
        try:
            item = self._link.inbox.get(timeout=POLL_S)
        except Empty:
            return None
        if isinstance(item, Lost):
            self._link.inbox.put(item)  # so that every later wait fails at once too
            raise Failure(redact(f"Lost the nodes: {item.reason}"))
        received = self._frames.add(item) if FRAME_MARK in item else None
        if received and isinstance(received[1], Gone):
            self._lose(received[0], redact(received[1].reason))
        if received and isinstance(received[1], Reading):
            self._readings[received[0]] = received[1]
        return received

    def _lose(self, node: int, reason: str) -> None:
        raise Failure(f"Lost {self._name(node)}: {reason}")

    def _name(self, node: int) -> str:
        return f"node {self._hosts.get(node, node)}"

    def _failure(self, alarm: Alarm, running: "Running") -> Failure:
        task = running.task
        rank = (alarm.node or 0) * task.processes if alarm.rank is None else alarm.rank
        who = "" if alarm.node is None else f"{self._name(self.members[alarm.node])} "
        if alarm.rank is not None:
            process = f"rank {rank}" if task.rendezvous else task.function or "a hook"
            who = f"{process} on {who}"
        elif alarm.node is None:
            rank = running.unfinished[0]
            hosts = self.hosts()
            nodes = list(dict.fromkeys(hosts[r // task.processes] for r in running.unfinished))
            what = "ranks are" if task.rendezvous else f"{task.function or 'a hook'} is"
            who = f"{what} stuck on {', '.join(nodes[:8])}{' and more' if len(nodes) > 8 else ''}: "
        tail = "".join(f"\n  {line}" for line in running.tails[rank])
        last = f" Last output of rank {rank}:{tail}" if tail else ""
        message = (
            f"{who}{alarm.reason}.{last}{self._describe_hang(running) if running.stacks else ''}"
        )
        failure = Failure(message[0].upper() + message[1:], alarm.code)
        failure.exited_at = running.failed_at
        return failure


class Running:
    """The output and exits that have arrived so far for one task."""

    def __init__(self, task: Task, nodes: int, listener: Listener | None) -> None:
        self.task, self.count, self._listener = task, nodes * task.processes, listener
        self.exits: dict[int, Exit] = {}
        self.exit_times: dict[int, float] = {}
        self.failed: list[Exit] = []
        self.failed_at: float | None = None
        self.unfinished: list[int] = []  # the ranks that had to be killed
        self.stacks: dict[int, list[str]] = {}  # what each rank printed after it was found stuck
        self.tails: defaultdict[int, deque[str]] = defaultdict(
            lambda: deque(maxlen=DIAGNOSTIC_LINES)
        )

    @property
    def done(self) -> bool:
        return len(self.exits) == self.count

    def give_up(self) -> None:
        """Note which ranks are still running. We kill those, so their exits are not faults."""
        self.unfinished = self.unfinished or [r for r in range(self.count) if r not in self.exits]

    def note(self, report: Report) -> None:
        if isinstance(report, Output) and report.task == self.task.id:
            lines = report.text.removesuffix("\n").split("\n")
            if report.rank in self.stacks:
                self.stacks[report.rank] += lines
                return
            for line in lines:
                self.tails[report.rank].append(line[:TAIL_LINE_CHARACTERS])
                if self._listener:
                    self._listener(report.rank, line)
        elif isinstance(report, Exit) and report.task == self.task.id:
            self.exits[report.rank], self.exit_times[report.rank] = report, time.monotonic()
            if report.code and not self.unfinished:
                self.failed.append(report)
                self.failed_at = self.failed_at or time.monotonic()
