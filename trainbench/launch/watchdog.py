"""Uses the agents' heartbeats to tell a dead, stopped or stuck job from a slow one."""

import time
from math import inf
from typing import NamedTuple

from trainbench.launch.protocol import NodeHeartbeat, Phase, Report

MAX_CHECK_GAP_S = 1.0
BUSY_CORES = 0.05  # a process that uses more counts as working; idle threads use far less
# MLPerf allows 30 minutes for initialisation, which is also the default of launcher.stall_s.
STALLS_PER_INITIALISATION = 4
INIT_DEADLINE = f"launcher.start_s and {STALLS_PER_INITIALISATION} times launcher.stall_s"


def init_deadline_s(start_s: float, stall_s: float) -> float:
    """The wall-clock time that ranks may take from their start to their first batch."""
    return start_s + STALLS_PER_INITIALISATION * stall_s


class Alarm(NamedTuple):
    reason: str
    node: int | None = None
    rank: int | None = None
    code: int | None = None


class Watchdog:
    def __init__(self, nodes: int, silence_s: float, stall_s: float, start_s: float = inf) -> None:
        self._silence_s, self._stall_s, self._start_s = silence_s, stall_s, start_s
        self._nodes_in: dict[Phase, set[int]] = {"joining": set(), "initialising": set()}
        self._last_check = time.monotonic()
        self.elapsed = 0.0
        self._last_report = dict.fromkeys(range(nodes), 0.0)  # by node, the oldest first
        self._stopped: dict[int, dict[int, float]] = {}  # when each rank stopped, by node and rank
        self._last_progress = 0.0

    def note(self, node: int, report: Report) -> None:
        del self._last_report[node]
        self._last_report[node] = self.elapsed
        if not isinstance(report, NodeHeartbeat) or report.working:
            self._last_progress = self.elapsed
        if isinstance(report, NodeHeartbeat):
            for phase, nodes in self._nodes_in.items():
                nodes.discard(node)
                if phase == report.phase:
                    nodes.add(node)
            before = self._stopped.pop(node, {})
            if report.stopped:
                self._stopped[node] = {
                    rank: before.get(rank, self.elapsed) for rank in report.stopped
                }

    def check(self) -> Alarm | None:
        # Time in which the driver itself was suspended does not count toward the timeouts.
        now = time.monotonic()
        self.elapsed += min(now - self._last_check, MAX_CHECK_GAP_S)
        self._last_check = now
        node, last_report = next(iter(self._last_report.items()))
        if self.elapsed - last_report > self._silence_s:
            return Alarm(f"has been silent for {self._silence_s:g} s: it is down or cut off", node)
        for node, ranks in self._stopped.items():
            for rank, since in ranks.items():
                if self.elapsed - since > self._silence_s:
                    return Alarm(f"has been stopped for {self._silence_s:g} s", node, rank)
        if self._nodes_in["joining"] and self.elapsed > self._start_s:
            limit = f"{self._start_s:g} s (launcher.start_s)"
            return Alarm(f"the rendezvous and the first collective did not end within {limit}")
        deadline_s = init_deadline_s(self._start_s, self._stall_s)
        if self._nodes_in["initialising"] and self.elapsed > deadline_s:
            return Alarm(f"initialisation did not end within {deadline_s:g} s ({INIT_DEADLINE})")
        if self.elapsed - self._last_progress > self._stall_s:
            return Alarm(f"nothing has computed, printed or advanced for {self._stall_s:g} s")
        return None
