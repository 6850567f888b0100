"""A handle on agents that goes on without the nodes which die, hang or never start."""

import time
from math import inf
from typing import Any, NamedTuple

from trainbench.config.launcher import BaseLauncher
from trainbench.launch.link import Link, Poll, ending_of
from trainbench.launch.nodes import POLL_S, Failure, Nodes, Running
from trainbench.launch.protocol import (
    Exit,
    Ready,
    Report,
    Setup,
    Signal,
    Started,
    Task,
    encode_order,
)
from trainbench.launch.watchdog import MAX_CHECK_GAP_S

# A node may take this many times as long to start as the first half of the nodes took.
SLOWEST_START = 3


class NodeLost(Failure):
    """A node failed while it took part in a task. The other nodes can still be used."""


class Outcome(NamedTuple):
    """What the processes of one node made of a task."""

    values: list[Any]  # by local rank; empty if there is a problem
    problem: str = ""  # the end of a sentence about the task, such as "exited with code 1: ..."
    code: int | None = 0  # the exit code, or None if the task has hung


class SurvivingNodes(Nodes):
    def __init__(self, link: Link, setup: Setup, limits: BaseLauncher, poll: Poll) -> None:
        super().__init__(link, setup, limits, poll)
        self.names: dict[int, str] = {}  # of every node that has started, even if it is now lost
        self.lost: dict[int, str] = {}  # how each failed, such as "was silent for 30 s"
        self._last_report: dict[int, float] = {}  # of the nodes that are ready and not lost
        self._last_tick, self._elapsed, self._last_silence_check = time.monotonic(), 0.0, 0.0

    def hosts(self) -> list[str]:
        if len(self._hosts) < self._setup.nodes:
            self._await_start()
        return [self._hosts[node] for node in self.members]

    def _await_start(self) -> None:
        count, limits, deadline = self._setup.nodes, self._limits, inf
        self.members = []
        while len(self._hosts.keys() | self.lost.keys()) < count:
            self._poll()
            self._receive()
            if 2 * len(self._hosts) >= count:
                deadline = min(deadline, SLOWEST_START * self._elapsed + limits.silence_s)
            if self._elapsed > min(deadline, limits.start_s):
                break
        if not self._last_report:
            raise Failure(f"No node joined within {self._elapsed:.0f} s.")
        for node in range(count):
            if node not in self._hosts:
                self.lost.setdefault(node, f"did not start within {self._elapsed:.0f} s")
                self._hosts[node] = self.names.get(node, str(node))
        self.members = sorted(self._last_report)
        # A faulty node can hang the rendezvous, which needs far less time than a node's start.
        self._limits = limits.replace(start_s=min(limits.start_s, limits.stall_s))

    def run_apart(self, task: Task) -> dict[int, Outcome]:
        """Run a task in which no node waits for another. A node that is lost has no outcome."""
        running, members = self._start(task, None), self.members
        self.members = []  # so that the loss of a node does not end the task
        waiting, outcomes = set(members), {}
        deadline = self._elapsed + self._limits.stall_s
        try:
            while not waiting <= self.lost.keys() and self._elapsed < deadline:
                self._poll()
                if not (received := self._receive()):
                    continue
                node, report = received
                running.note(report)
                if not isinstance(report, Exit) or report.task != running.task.id:
                    continue
                if node in waiting and (outcome := _outcome(running, report)):
                    outcomes[node] = outcome
                    waiting.remove(node)
        finally:
            self.members = members
            if not running.done:
                self._link.send(encode_order(Signal(kind="kill")))
        hung = Outcome([], f"did not end within {self._limits.stall_s:g} s", code=None)
        return outcomes | dict.fromkeys(waiting - self.lost.keys(), hung)

    def _receive(self) -> tuple[int, Report] | None:
        received = super()._receive()
        # Time in which the driver was suspended or busy does not count toward the timeouts.
        now = time.monotonic()
        self._elapsed += min(now - self._last_tick, MAX_CHECK_GAP_S)
        self._last_tick = now
        if received and received[0] not in self.lost:
            self._note(*received)
        if self._elapsed > self._last_silence_check + POLL_S:
            self._last_silence_check, limit = self._elapsed, self._limits.silence_s
            for node, last_report in list(self._last_report.items()):
                if self._elapsed - last_report > limit:
                    self._give_up(
                        node, f"was silent for {limit:g} s, so it is down, hung or cut off"
                    )
        return received

    def _note(self, node: int, report: Report) -> None:
        if isinstance(report, Started | Ready) and node not in self.names:
            is_taken = report.host in self.names.values()  # a machine may run several Ray nodes
            self.names[node] = f"{report.host}/{node}" if is_taken else report.host
        if isinstance(report, Ready):
            self._hosts[node] = self.names[node]
        if node in self._hosts:
            self._last_report[node] = self._elapsed

    def _lose(self, node: int, reason: str) -> None:
        self._give_up(node, f"died ({reason.rstrip('.')})")

    def _give_up(self, node: int, how: str) -> None:
        self.lost.setdefault(node, how)
        self._last_report.pop(node, None)
        if node in self.members:
            raise NodeLost(f"Lost {self._name(node)}, which {self.lost[node]}.")


def _outcome(running: Running, report: Exit) -> Outcome | None:
    """The outcome on a node once one of its processes has failed, or all of them have ended."""
    processes = running.task.processes
    place, local_rank = divmod(report.rank, processes)
    if report.code:
        said = report.value or next(reversed(running.tails[report.rank]), "")
        where = f" on local rank {local_rank}" if processes > 1 else ""
        problem = f"{ending_of(report.code)}{where}" + (f" ({said})" if said else "")
        return Outcome([], problem, report.code)
    ranks = range(place * processes, (place + 1) * processes)
    if not all(rank in running.exits for rank in ranks):
        return None
    return Outcome([running.exits[rank].value for rank in ranks])
