"""Runs and watches a command that the driver starts itself: an srun step, or a batch script.

Its processes are not the agents' descendants, so the agents' heartbeats say nothing about them.
The driver asks the agents now and then how much CPU time those processes have used instead.
"""

import os
import re
import signal
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from queue import Empty
from typing import TYPE_CHECKING

from trainbench.core.errors import TrainbenchError
from trainbench.core.redaction import redact, secrets_in
from trainbench.launch import step_processes
from trainbench.launch.hang_report import HangReport
from trainbench.launch.link import DIAGNOSTIC_LINES, Link, Lost
from trainbench.launch.nodes import (
    FIRST_STACK_S,
    POLL_S,
    TAIL_LINE_CHARACTERS,
    Deadline,
    Failure,
    Listener,
    Stuck,
    TimeLimit,
)
from trainbench.launch.step_processes import Step, Usage
from trainbench.launch.watchdog import BUSY_CORES, MAX_CHECK_GAP_S

if TYPE_CHECKING:
    from trainbench.launch.pool import NodePool

LABELLED = re.compile(r" *(\d+): (.*)", re.DOTALL)  # a line of `srun --label`
SAMPLES_PER_TIMEOUT = 4
CLEANUP_S = 120  # a script may have to remove containers of tens of gigabytes

Start = Callable[[Mapping[str, str]], Link]  # starts the command with these variables


def run_step(
    pool: "NodePool",
    start: Start,
    env: Mapping[str, str],
    listener: Listener,
    is_late: Deadline,
    *,
    is_script: bool,
) -> None:
    """Run the command to its end. A script counts as one process, whatever it starts."""
    step = Step(id=uuid.uuid4().hex)
    env = {"PYTHONFAULTHANDLER": "1", **env, step_processes.VARIABLE: step.id}
    running = _RunningStep(pool, step, start(env), secrets_in({**os.environ, **env}))
    try:
        for line in running.lines(is_late):
            if is_script:
                listener(0, line)
            elif labelled := LABELLED.match(line):
                listener(int(labelled[1]), labelled[2])
    except Stuck as stuck:
        raise Failure(f"The command is stuck: {stuck}.{running.describe_hang()}") from None
    finally:
        running.end()


class _RunningStep:
    def __init__(self, pool: "NodePool", step: Step, link: Link, secrets: list[str]) -> None:
        self._pool, self._step, self._link, self._secrets = pool, step, link, secrets
        self._limits = pool.resources.launcher
        self._tail: deque[str] = deque(maxlen=DIAGNOSTIC_LINES)
        self._ended: Lost | None = None
        # These times are in seconds since the start, without those in which the driver was stopped.
        self._elapsed = self._last_progress = self._last_sample = 0.0
        self._cpu_seconds: dict[tuple[str, int], float] = {}  # by host and process id
        self._stopped_since: dict[tuple[str, int], float] = {}

    def lines(self, is_late: Deadline) -> Iterator[str]:
        interval = min(self._limits.stall_s, self._limits.silence_s) / SAMPLES_PER_TIMEOUT
        last_check = time.monotonic()
        while not self._ended:
            if is_late():
                raise TimeLimit
            self._pool.poll()
            line, now = self._next_line(), time.monotonic()
            self._elapsed += min(now - last_check, MAX_CHECK_GAP_S)
            last_check = now
            if line is not None:
                self._last_progress = self._elapsed
                self._tail.append(line[:TAIL_LINE_CHARACTERS])
                yield line
            elif not self._ended and self._elapsed > self._last_sample + interval:
                self._check_processes()
        if self._ended.code:
            raise Failure(redact(self._ended.reason, self._secrets), self._ended.code)

    def _next_line(self) -> str | None:
        try:
            item = self._link.inbox.get(timeout=POLL_S)
        except Empty:
            return None
        if isinstance(item, Lost):
            self._ended = item
            return None
        return redact(item.decode(errors="replace"), self._secrets)

    def _remaining_lines(self, seconds: float) -> list[str]:
        deadline, lines = time.monotonic() + seconds, []
        while not self._ended and time.monotonic() < deadline:
            if (line := self._next_line()) is not None:
                lines.append(line)
        return lines

    def _check_processes(self) -> None:
        """Raise Stuck if no process makes progress, or if one has stayed suspended."""
        hosts, answers = self._pool.nodes().hosts(), self._on_nodes("usage")
        used, stopped = {}, {}
        for host, answer in zip(hosts, answers, strict=True):
            for process in map(Usage.model_validate, answer):
                key = host, process.pid
                used[key] = process.cpu_seconds
                spent = process.cpu_seconds - self._cpu_seconds.get(key, 0)
                if spent > BUSY_CORES * (self._elapsed - self._last_sample):
                    self._last_progress = self._elapsed
                # A process that is stopped but still gains CPU time is only being throttled.
                if process.is_stopped and not spent:
                    stopped[key] = self._stopped_since.get(key, self._elapsed)
                    if self._elapsed - stopped[key] > (silence_s := self._limits.silence_s):
                        who = "a process" if process.rank is None else f"rank {process.rank}"
                        raise Stuck(f"{who} on node {host} has been stopped for {silence_s:g} s")
        self._cpu_seconds, self._stopped_since, self._last_sample = used, stopped, self._elapsed
        if self._elapsed - self._last_progress > (stall_s := self._limits.stall_s):
            raise Stuck(f"nothing has computed, printed or advanced for {stall_s:g} s")

    def describe_hang(self) -> str:
        # While srun is suspended, it cannot kill the other tasks when the first has aborted.
        self._link.send_signal(signal.SIGSTOP)
        try:
            with suppress(Failure):
                self._on_nodes("print_stacks")
        finally:
            self._link.send_signal(signal.SIGCONT)
        printed: defaultdict[int, list[str]] = defaultdict(list)
        for line in self._remaining_lines(FIRST_STACK_S):
            labelled = LABELLED.match(line)
            is_rank = labelled and int(labelled[1]) < self._pool.resources.ranks
            rank, text = (int(labelled[1]), labelled[2]) if labelled and is_rank else (0, line)
            printed[rank].append(text)
        hosts, ranks_per_node = self._pool.nodes().hosts(), self._pool.resources.local_ranks
        report = HangReport(printed or {0: []}, hosts, ranks_per_node)
        tail = "".join(f"\n  {line}" for line in self._tail)
        return (f" Last output:{tail}" if tail else "") + report.saved_in(self._pool.job_folder)

    def end(self) -> None:
        """Let the command clean up after itself, and then kill whatever is left on the nodes."""
        if not self._ended:
            # srun cancels its step at this signal, and a script runs its traps.
            self._link.send_signal(signal.SIGTERM)
            self._link.send_signal(signal.SIGCONT)
            self._remaining_lines(CLEANUP_S)
        self._link.close(at_once=True)
        with suppress(TrainbenchError):  # a lost node, or a request to stop, is reported elsewhere
            if self._pool.nodes().last_task_ended_everywhere:
                self._on_nodes("kill")
        self._pool.nodes().exit_times = {}  # they are those of our calls, not of the command

    def _on_nodes(self, function: str) -> list[list[object]]:
        return self._pool.nodes().call(f"{step_processes.__name__}:{function}", self._step)
