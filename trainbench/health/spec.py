"""What the nodes of an acceptance are given and return. It has no torch, for the driver's sake."""

from pathlib import Path

from pydantic import Field

from trainbench.config.schema import Config
from trainbench.core.models import Frozen

DEVICES_MODULE = "trainbench.health.devices"
MEASURE_DEVICES, FINGERPRINTS = f"{DEVICES_MODULE}:measure", f"{DEVICES_MODULE}:fingerprints"
READ_STORAGE = "trainbench.health.devices:read_storage"
READ_COUNTERS = "trainbench.health.counters:read"


class DeviceSpec(Frozen):
    config: Config  # of a job on one node
    ports: list[int]  # for each node's own rendezvous
    figures: list[str] = Field(default_factory=list)


class DeviceReport(Frozen):
    values: dict[str, float]  # by figure
    wrong: int = 0  # the wrong values that the all-reduce gave


class StorageSpec(Frozen):
    folder: Path | None  # by default the node's data cache
    size: int
    seconds: float


class StorageReport(Frozen):
    bytes_per_s: float | None = None
    obstacle: str | None = None  # why it could not be measured


class Counters(Frozen):
    """A node's error counters, by a name such as "uncorrected ECC errors on GPU 3"."""

    machine: str  # the same for nodes that share a kernel, and so its cores
    serious: dict[str, int] = Field(default_factory=dict)  # a node fails if one of these rises
    lasting: dict[str, int] = Field(default_factory=dict)  # or if one of these is above 0
    minor: dict[str, int] = Field(default_factory=dict)
    unreadable: list[str] = Field(default_factory=list)  # the kinds of counter that are not offered
