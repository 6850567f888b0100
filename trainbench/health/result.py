"""What an acceptance stores as it goes, and its result, which `accept.json` holds."""

from datetime import datetime
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding
from trainbench.core.models import Frozen, Stored


class Reading(Frozen):
    """One figure of one node. Where it is measured on each GPU, this is the slowest GPU's."""

    value: float  # in FLOP/s or bytes/s
    share: float  # of what its peers typically gave at the same time
    gpu: int | None = None  # the GPU's number in nvidia-smi


class Typical(Frozen):
    """What one kind of node typically gives, and what it should give."""

    kind: str
    figure: str
    value: float
    peers: int  # how many devices or nodes were compared
    expected: float | None = None
    source: str | None = None  # of the expected value
    is_too_slow: bool = False


class Fault(Frozen):
    """One reason to drain a node."""

    host: str
    code: str
    evidence: str
    figure: str | None = None  # set if the fault is that this figure is low
    share: float | None = None  # that figure, as a share of the peers'
    slowdown: float | None = None  # the factor by which it lengthens a job's training steps
    cycle: int = 0  # the cycle that first showed it, counted from 0
    after_seconds: float = 0  # when that was, in the acceptance's own running time


class Training(Frozen):
    """The short `bench` on the healthy nodes."""

    model: str
    nodes: int
    step_seconds: float
    tokens_per_s_per_device: float | None = None
    utilisation: float | None = None


class Cycle(Stored):
    """All checks, made once, as `cycles/N.json` holds them. A burn-in has many cycles."""

    started: datetime
    seconds: float
    rounds: int  # the measurements that were made one after another
    kinds: dict[str, str]  # by host
    readings: dict[str, dict[str, Reading]]  # by host and figure
    typical: list[Typical]
    training: Training | None = None
    checks: dict[str, str]  # what each check that has no figure found
    system: dict[str, str]
    findings: list[Finding]  # those that are no single node's fault


class Progress(Stored):
    """What is known so far, as `progress.json` holds it. It outlives a driver that dies."""

    hosts: list[str] = Field(default_factory=list)
    given_up: list[str] = Field(default_factory=list)  # the hosts that are not checked any more
    faults: list[Fault] = Field(default_factory=list)
    stage: str = ""  # what is being checked
    cycles: int = 0  # how many are finished
    seconds: float = 0  # that they took

    @property
    def remaining_hosts(self) -> list[str]:
        given_up = set(self.given_up)
        return [host for host in self.hosts if host not in given_up]


class Moment(Frozen):
    """The end of one cycle of a burn-in."""

    after_seconds: float
    shares: dict[str, float]  # the lowest share of the figures of each node that is to be drained
    tokens_per_s_per_device: float | None = None


class Acceptance(Stored):
    file_name: ClassVar[str] = "accept.json"

    verdict: Literal["pass", "fail", "unfinished"]
    exclude: list[str]  # the hosts to drain
    findings: list[Finding]
    id: str
    created: datetime
    complete: bool
    hosts: list[str]
    faults: list[Fault]
    cycles: int
    seconds: float
    rounds: int  # of the last cycle
    kinds: dict[str, str]  # by host
    readings: dict[str, dict[str, Reading]]  # by host and figure; the worst of any cycle
    typical: list[Typical]  # this and the next three fields are those of the last cycle
    training: Training | None
    checks: dict[str, str]
    system: dict[str, str]
    timeline: list[Moment]


def read_acceptance(folder: Path) -> Acceptance:
    if not (folder / Acceptance.file_name).is_file():
        raise BadInput(
            f"{folder} has no {Acceptance.file_name}. Name the folder of a `trainbench accept`."
        )
    return Acceptance.load(folder / Acceptance.file_name)
