"""Uses the agents' heartbeats to tell a dead, stopped or stuck job from a slow one."""

import time
from typing import NamedTuple

from trainbench.launch.protocol import NodeHeartbeat, Report

MAX_CHECK_GAP_S = 1.0


class Alarm(NamedTuple):
    reason: str
    node: int | None = None
    rank: int | None = None
    code: int | None = None


class Watchdog:
    def __init__(self, nodes: int, silence_s: float, stall_s: float) -> None:
        self._silence_s, self._stall_s = silence_s, stall_s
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
        if self.elapsed - self._last_progress > self._stall_s:
            return Alarm(f"nothing has computed, printed or advanced for {self._stall_s:g} s")
        return None
