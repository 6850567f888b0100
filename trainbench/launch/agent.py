"""The node agent: imports the heavy libraries once, then forks fresh processes on demand.

It has one thread, so that forking is safe. It never blocks on the driver, so that a slow driver
cannot hold up a rank that prints.
When its standard input closes, it kills its children and exits.
"""

import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import get_args

import psutil

from trainbench.core.importing import make_importable
from trainbench.core.redaction import redact, secrets_in
from trainbench.launch import nccl, stacks
from trainbench.launch.child import Child, build_validators, spawn
from trainbench.launch.hardware import usable_cores, without_mig_names
from trainbench.launch.limits import raise_soft_limits
from trainbench.launch.meter import NodeMeter
from trainbench.launch.protocol import (
    ORDERS,
    SCRATCH,
    Exit,
    Measure,
    NodeHeartbeat,
    Order,
    Output,
    Phase,
    Reading,
    Ready,
    Report,
    Setup,
    Started,
    Task,
    encode_report,
)
from trainbench.launch.supervisor import (
    PR_SET_CHILD_SUBREAPER,
    end_descendants,
    fork_under_supervisor,
    kill_descendants,
    prctl,
)
from trainbench.launch.watchdog import BUSY_CORES

READ_BYTES = 2**20
MAX_LINE_BYTES = 2**20
MAX_BACKLOG_BYTES = 2**28
# An exited rank's output is read until it has been quiet for this long, or until the timeout.
DRAIN_QUIET_S, DRAIN_TIMEOUT_S = 2, 30


class Agent:
    def __init__(self, node: int, scratch: Path) -> None:
        self.node, self.scratch = node, scratch
        self.setup = Setup(nodes=1, ranks_per_node=1)
        self.secrets: list[str] = []
        self.children: dict[int, Child] = {}
        self.task = Task()  # the latest one
        self.nccl_log: nccl.LogFiles | None = None
        self.spared: list[psutil.Process] = []  # daemons started by hooks, which are not killed
        self.inbox, self.outbox = bytearray(), bytearray()
        self.last_order = self.last_heartbeat = time.monotonic()
        self.cpu_seconds: dict[int, float] = {}
        self.working = False
        self.meter: NodeMeter | None = None
        self.driver_fd = os.dup(1)
        os.dup2(2, 1)  # keep what libraries print out of the stream of reports
        os.set_blocking(self.driver_fd, False)
        self.wake_fd, self.wake_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self.wake_end)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(f"The agent of node {node} got SIGTERM."))
        prctl(PR_SET_CHILD_SUBREAPER, 1)

    def serve(self) -> None:
        while time.monotonic() - self.last_order < (self.setup.driver_timeout_s or inf):
            pipes = self.child_pipes() if len(self.outbox) < MAX_BACKLOG_BYTES else {}
            to_write = [self.driver_fd] if self.outbox else []
            wake_at = min(
                self.last_heartbeat + self.setup.heartbeat_s, self.meter.due if self.meter else inf
            )
            timeout = max(wake_at - time.monotonic(), 0)
            if any(child.code is not None for child in self.children.values()):
                timeout = min(timeout, DRAIN_QUIET_S / 4)
            readable, writable, _ = select.select([0, self.wake_fd, *pipes], to_write, [], timeout)
            for descriptor in set(readable) & pipes.keys():
                self.read_child(pipes[descriptor])
            if self.wake_fd in readable:
                os.read(self.wake_fd, READ_BYTES)
                self.reap()
            for child in list(filter(self.is_drained, self.children.values())):
                self.finish(child)
            if 0 in readable and not self.read_orders():
                return
            if time.monotonic() >= self.last_heartbeat + self.setup.heartbeat_s:
                self.send_heartbeat()
            if self.meter and time.monotonic() >= self.meter.due:
                self.meter.sample()
            if writable:
                self.flush()

    def flush(self) -> None:
        with suppress(BlockingIOError):
            del self.outbox[: os.write(self.driver_fd, self.outbox)]

    def child_pipes(self) -> dict[int, Child]:
        children = self.children.values()
        return {
            fd: child
            for child in children
            for fd in (child.output_fd, child.heartbeat_fd)
            if fd >= 0
        }

    def report(self, report: Report) -> None:
        self.outbox += encode_report(self.node, report)

    def read_orders(self) -> bool:
        data = os.read(0, READ_BYTES)
        self.inbox += data
        if b"\n" in data:
            *lines, self.inbox = self.inbox.split(b"\n")
            for line in lines:
                self.obey(ORDERS.validate_json(line))
        self.last_order = time.monotonic()
        return bool(data)

    def obey(self, order: Order) -> None:
        if isinstance(order, Setup):
            self.set_up(order)
        elif isinstance(order, Task):
            self.start(order)
        elif isinstance(order, Measure):
            self.measure(order.gpus)
        elif order.kind == "kill":
            kill_descendants(self.spared)
        elif order.kind == "print_stacks":
            self.print_stacks()

    def measure(self, gpus: int | None) -> None:
        reading, self.meter = self.meter.stop() if self.meter else Reading(), None
        if gpus is None:
            self.report(reading)
        else:
            self.meter = NodeMeter(gpus, self.task)

    def start(self, task: Task) -> None:
        if task.workdir and not Path(task.workdir).is_dir():
            task = task.replace(workdir=str(self.scratch))
        self.task, self.spared = task, psutil.Process().children()
        self.nccl_log = nccl.LogFiles(task.nccl_log, task.workdir) if task.nccl_log else None
        members = task.members or range(self.setup.nodes)
        build_validators(task)
        for local_rank in range(task.processes if self.node in members else 0):
            agent_fds = [self.driver_fd, self.wake_fd, self.wake_end, *self.child_pipes()]
            child = spawn(task, members.index(self.node), len(members), local_rank, agent_fds)
            self.children[child.pid] = child

    def print_stacks(self) -> None:
        def read_output() -> None:
            for child in self.children.values():
                self.read_child(child)

        if self.task.function:
            stacks.ask_our_ranks(self.children)
        else:
            stacks.abort_commands(self.children, read_output)

    def set_up(self, setup: Setup) -> None:
        self.setup = setup
        # Slurm's name for a node is the one that --exclude takes, and may not be its host name.
        host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        self.report(Started(host=host))
        self.flush()
        os.environ.update(setup.env | {SCRATCH: str(self.scratch)})
        os.environ.setdefault(
            "OMP_NUM_THREADS", str(max(usable_cores() // setup.ranks_per_node, 1))
        )
        self.secrets = secrets_in(os.environ)
        if setup.sources:
            make_importable(setup.sources, self.scratch)
            paths = [str(self.scratch), os.environ.get("PYTHONPATH", "")]
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        gc.disable()  # garbage collection would slow the imports by a tenth
        for module in setup.preload:
            # A rank that needs the module will report the error.
            with suppress(Exception), without_mig_names():
                importlib.import_module(module)
        gc.freeze()  # so that collections in the children do not copy the imported pages
        gc.enable()
        self.report(Ready(host=host))

    def read_child(self, child: Child, *, last: bool = False) -> None:
        child.output_fd = _read_into(child.output, child.output_fd)
        child.heartbeat_fd = _read_into(child.return_json, child.heartbeat_fd)
        child.take_heartbeats()
        self.working, child.last_output_at = True, time.monotonic()
        send_all = last or len(child.output) > MAX_LINE_BYTES
        if end := len(child.output) if send_all else child.output.rfind(b"\n") + 1:
            text = redact(child.output[:end].decode(errors="replace"), self.secrets)
            self.report(Output(task=child.task, rank=child.rank, text=text))
            del child.output[:end]

    def read_nccl_log(self) -> None:
        """Send what matters of NCCL's log, as the output of one of this node's ranks."""
        if self.nccl_log and self.children and (lines := list(self.nccl_log.news())):
            text = redact("\n".join(lines), self.secrets)
            rank = min(child.rank for child in self.children.values())
            self.report(Output(task=self.task.id, rank=rank, text=text))

    def reap(self) -> None:
        if self.meter:  # the counters of a rank that has exited can be read until it is reaped
            self.meter.cores.sample_ranks()
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self.children.get(ended[0]):
                    child.code = os.waitstatus_to_exitcode(ended[1])
                    child.exited_at = child.last_output_at = time.monotonic()

    def is_drained(self, child: Child) -> bool:
        """Whether an exited child's output is complete. A filter such as tee may delay it."""
        if child.code is None:
            return False
        if child.output_fd < 0 or child.code < 0 or not self.task.rendezvous:
            return True
        now = time.monotonic()
        return now > min(child.last_output_at + DRAIN_QUIET_S, child.exited_at + DRAIN_TIMEOUT_S)

    def finish(self, child: Child) -> None:
        assert child.code is not None
        self.read_child(child, last=True)
        self.read_nccl_log()
        for descriptor in {child.output_fd, child.heartbeat_fd} - {-1}:
            os.close(descriptor)
        del self.children[child.pid]
        if self.task.rendezvous and not self.children:
            kill_descendants(self.spared)  # processes left over from a run would slow the next
            if self.nccl_log:
                self.nccl_log.remove()
        value = json.loads(child.return_json) if child.code >= 0 and child.return_json else None
        self.report(Exit(task=child.task, rank=child.rank, code=child.code, value=value))

    def send_heartbeat(self) -> None:
        self.read_nccl_log()
        before, self.cpu_seconds, stopped = self.cpu_seconds, {}, set()
        for child in self.children.values():
            with suppress(psutil.Error):
                parent = psutil.Process(child.pid)
                for process in (parent, *parent.children(recursive=True)):
                    used = self.cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                    # A process that is stopped but still gains CPU time is only being throttled.
                    is_stopped = process.status() == psutil.STATUS_STOPPED
                    if is_stopped and used == before.get(process.pid):
                        stopped.add(child.rank)
        now = time.monotonic()
        spinning = {pid for pid, child in self.children.items() if child.spins}
        spent = (
            self.cpu_seconds[pid] - before.get(pid, 0) for pid in self.cpu_seconds.keys() - spinning
        )
        busy = max(spent, default=0) > BUSY_CORES * (now - self.last_heartbeat)
        phases = {child.phase for child in self.children.values()}
        phase = next((phase for phase in get_args(Phase) if phase in phases), None)
        self.report(
            NodeHeartbeat(working=self.working or busy, stopped=sorted(stopped), phase=phase)
        )
        self.last_heartbeat, self.working = now, False


def _read_into(buffer: bytearray, descriptor: int) -> int:
    """Read what is waiting. Returns the descriptor, or -1 once it has ended and is closed."""
    if descriptor < 0:
        return descriptor
    try:
        data = os.read(descriptor, READ_BYTES)
    except BlockingIOError:
        return descriptor
    buffer += data
    if data:
        return descriptor
    os.close(descriptor)
    return -1


def main() -> None:
    node = int(sys.argv[1] if len(sys.argv) > 1 else os.environ["SLURM_PROCID"])
    fork_under_supervisor()
    raise_soft_limits()
    with tempfile.TemporaryDirectory(prefix="trainbench-") as scratch, suppress(BrokenPipeError):
        try:
            Agent(node, Path(scratch)).serve()
        finally:
            end_descendants()
    os._exit(0)  # a normal exit would spend a second unloading torch


if __name__ == "__main__":
    main()
