"""What the driver and the node agents say to each other, as JSON lines.

The driver only broadcasts. Agents' messages are cut into short frames, because srun merges the
output of all nodes and keeps a line whole only below 1,024 bytes.
"""

import json
from collections import defaultdict
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, TypeAdapter

from trainbench.core.models import Frozen

FRAME_BYTES = 900
SCRATCH = "TRAINBENCH_SCRATCH"  # names a folder on the node that is deleted when its agent exits
FRAME_MARK = b"@trainbench"
FLIGHT_MARK = "@flight "  # starts a line in which a rank prints one collective of its flight record

Phase = Literal["joining", "initialising"]  # the parts of a rank's start that have a deadline


class Setup(Frozen):
    kind: Literal["setup"] = "setup"
    nodes: int
    ranks_per_node: int
    env: dict[str, str] = Field(default_factory=dict)
    sources: dict[str, str] = Field(default_factory=dict)  # Python files to make importable
    preload: list[str] = Field(default_factory=list)
    heartbeat_s: float = 1
    driver_timeout_s: float | None = None  # the agent exits if the driver is silent for this long


class Rendezvous(Frozen):
    address: str
    port: int


class Binding(NamedTuple):
    cpus: str  # such as 0-13,112-125
    numa: int


class Task(Frozen):
    """Processes to start on every node. Each runs a command, or calls a function with one model."""

    kind: Literal["task"] = "task"
    id: int = 0
    members: list[int] | None = None  # run only on these nodes, which get their ranks in this order
    processes: int = 1
    function: str | None = None
    argument: Any = None
    command: list[str] = Field(default_factory=list)
    workdir: str | None = None  # a node that lacks it uses the folder of the user's Python files
    prefix: list[str] = Field(default_factory=list)  # words before the command, such as numactl
    env: dict[str, str] = Field(default_factory=dict)
    node_env: dict[str, list[str]] = Field(default_factory=dict)  # a value per node, or one for all
    rendezvous: Rendezvous | None = None
    # By node and local rank, or one list for all nodes. A node with an empty list binds nothing.
    bindings: list[list[Binding]] = Field(default_factory=list)
    nccl_log: str | None = None  # the NCCL_DEBUG_FILE in which to look for the transport


class Signal(Frozen):
    kind: Literal["kill", "ping", "print_stacks"]


class Measure(Frozen):
    """Start metering each node's cores and this many of its GPUs, or with None stop and report."""

    kind: Literal["measure"] = "measure"
    gpus: int | None


class CoreUse(Frozen):
    """How the CPUs that a node's ranks may run on were used."""

    kernel: str  # its boot id, which containers on one machine share
    cpus: str  # such as 0-55
    busy_s: float  # the CPU time of all processes, whether or not the node can see them
    own_s: float  # that of the job, of its scheduler and of the kernel's threads
    stolen_s: float  # what the hypervisor gave to other virtual machines
    waited_s: float  # how long the ranks' busy threads waited for a core, added up
    longest_wait_s: float  # the same for the one thread that waited most
    others: dict[str, float]  # the CPU time of the busiest other programs that the node can see


class SharedGpu(Frozen):
    """A GPU of the job on which other processes computed too."""

    index: int  # its number in nvidia-smi
    others_s: float  # how long their kernels ran
    programs: list[str]  # those whose names the node can see


class Load(Frozen):
    """What else ran on a node while it was metered."""

    host: str
    seconds: float
    cores: CoreUse | None = None
    shared_gpus: list[SharedGpu] = Field(default_factory=list)


class Metered(Frozen):
    """The power readings of a node's GPUs."""

    kind: Literal["metered"] = "metered"
    joules: float | None = None
    peak_watts: float | None = None  # of one GPU
    lowest_mhz: int | None = None
    throttled_by: list[str] = Field(default_factory=list)


class Reading(Frozen):
    """An agent's answer to the order to stop metering. It is empty if there was no start."""

    kind: Literal["reading"] = "reading"
    load: Load | None = None
    power: Metered | None = None


class Started(Frozen):
    """Sent before the slow imports, so that a node which fails during them can be named."""

    kind: Literal["started"] = "started"
    host: str


class Ready(Frozen):
    kind: Literal["ready"] = "ready"
    host: str


class NodeHeartbeat(Frozen):
    kind: Literal["heartbeat"] = "heartbeat"
    working: bool = False  # a child has computed, printed or advanced since the last heartbeat
    stopped: list[int] = Field(default_factory=list)  # ranks that a signal has suspended
    phase: Phase | None = None  # of the rank that is furthest behind


class Output(Frozen):
    kind: Literal["output"] = "output"
    task: int
    rank: int
    text: str


class Exit(Frozen):
    kind: Literal["exit"] = "exit"
    task: int
    rank: int
    code: int  # negative for a signal
    value: Any = None  # what the function returned, or the message of its BadInput


class Gone(Frozen):
    """Reports that an agent has died. Ray's bridge sends it in the agent's place."""

    kind: Literal["gone"] = "gone"
    reason: str


Order = Setup | Task | Signal | Measure
Report = Started | Ready | NodeHeartbeat | Output | Exit | Gone | Reading
LAZY = ConfigDict(defer_build=True)  # build on first use, so that other commands start faster
ORDERS: TypeAdapter[Order] = TypeAdapter(Annotated[Order, Field(discriminator="kind")], config=LAZY)
REPORTS: TypeAdapter[Report] = TypeAdapter(
    Annotated[Report, Field(discriminator="kind")], config=LAZY
)


def encode_order(order: Order) -> bytes:
    return order.model_dump_json().encode() + b"\n"


def encode_report(node: int, report: Report) -> bytes:
    # ASCII, so that a cut never falls inside a character.
    body = json.dumps(report.model_dump(mode="json")).encode()
    return b"".join(
        b"%s %d %d %s\n" % (FRAME_MARK, node, end >= len(body), body[end - FRAME_BYTES : end])
        for end in range(FRAME_BYTES, len(body) + FRAME_BYTES, FRAME_BYTES)
    )


class Frames:
    """Reassembles the agents' reports from their frames."""

    def __init__(self) -> None:
        self._parts: defaultdict[int, list[bytes]] = defaultdict(list)

    def add(self, line: bytes) -> tuple[int, Report] | None:
        """Take a line that holds FRAME_MARK; return the node and its report once that is whole."""
        _, number, is_last, part = line[line.index(FRAME_MARK) :].split(b" ", 3)
        node = int(number)
        self._parts[node].append(part)
        if is_last == b"0":
            return None
        return node, REPORTS.validate_json(b"".join(self._parts.pop(node)))
