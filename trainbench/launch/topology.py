"""A node's GPUs and RDMA adapters, and which cores and which adapter are nearest to each GPU."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from pydantic import Field

from trainbench.core.models import Frozen
from trainbench.core.ranges import ranges
from trainbench.launch.system import System

# A rank's main thread and NCCL's proxy thread both spin, so each needs a CPU of its own.
MIN_CPUS_PER_RANK = 2
# Many ordinary Ethernet cards can do RDMA too. They have at most this many ports, at this rate.
ORDINARY_PORTS, ORDINARY_GBIT_PER_S = 2, 100

Core = tuple[int, ...]  # the CPUs (hardware threads) of one physical core


class Slot(Frozen):
    """Where a device sits on the PCIe tree. Virtual machines may hide any of this."""

    address: str | None = None  # such as 0000:18:00.0
    bridges: list[str] = Field(default_factory=list)  # from the root complex down to the device
    numa: int | None = None
    link: str | None = None  # such as "32.0 GT/s x16"


class Gpu(Frozen):
    name: str
    index: int  # its number in nvidia-smi or rocm-smi, whatever the visibility variables say
    slot: Slot


class Adapter(Frozen):
    """One port of an RDMA adapter (HCA)."""

    name: str  # as NCCL_IB_HCA takes it: mlx5_0, or mlx4_0:2 on an adapter with several ports
    board: str  # the model of the card, or empty if it is unknown
    link_layer: str  # InfiniBand, Ethernet (which is RoCE) or Unknown (which is EFA)
    state: str  # ACTIVE, DOWN, INIT or ARMED
    gbit_per_s: float
    slot: Slot

    @property
    def is_active(self) -> bool:
        return self.state.startswith("ACTIVE")

    @property
    def kind(self) -> tuple[str, str]:
        """Adapters of one kind serve one network, such as the compute fabric or the storage."""
        return self.board, self.link_layer


class Placement(Frozen):
    """What one local rank uses."""

    gpu: Gpu
    adapter: str | None  # the name of the active RDMA adapter that is nearest to the GPU
    cpus: str | None  # its share of the cores of the GPU's NUMA node, or None if it has none


class Survey(Frozen):
    """What one node reports about itself."""

    system: System
    details: dict[str, str]  # every fact, including those that may vary between runs
    gpus: int  # how many are visible
    interfaces: list[tuple[str, str]]
    files: dict[str, str] = Field(default_factory=dict)  # fingerprints of the user's files
    placements: list[Placement] = Field(default_factory=list)  # by local rank; empty on CPUs
    adapters: list[Adapter] = Field(default_factory=list)
    numa_cpus: dict[int, str] = Field(default_factory=dict)  # the job's CPUs, by NUMA node
    limits: dict[str, int | None] = Field(default_factory=dict)  # None means unlimited
    # NCCL's variables, from the environment and from nccl.conf.
    nccl_settings: dict[str, str] = Field(default_factory=dict)
    command_sets_up_nccl_log: bool = False  # a wrapped command does so in its own scripts

    @property
    def expects_rdma(self) -> bool:
        """Whether the node has a network that is meant for RDMA, so that TCP would be a fault."""
        active = [adapter for adapter in self.adapters if adapter.is_active]
        is_set_up = not self.nccl_settings.keys().isdisjoint(["NCCL_IB_HCA", "NCCL_IB_GID_INDEX"])
        return (
            any(adapter.link_layer != "Ethernet" for adapter in self.adapters)
            or len(active) > ORDINARY_PORTS
            or any(adapter.gbit_per_s > ORDINARY_GBIT_PER_S for adapter in active)
            or (is_set_up and bool(self.adapters))
        )


def place(
    gpus: Sequence[Gpu], adapters: Sequence[Adapter], cores: Mapping[int, Sequence[Core]]
) -> list[Placement]:
    """Place one rank on each GPU. `cores` has the cores that the job may use, by NUMA node."""
    found = zip(gpus, _nearest_adapters(gpus, adapters), _shares_of_cores(gpus, cores), strict=True)
    return [Placement(gpu=gpu, adapter=adapter, cpus=cpus) for gpu, adapter, cpus in found]


def compute_fabric(adapters: Sequence[Adapter]) -> list[Adapter]:
    """The active adapters of the kind that has the most bandwidth in all."""
    by_kind = defaultdict(list)
    for adapter in adapters:
        if adapter.is_active:
            by_kind[adapter.kind].append(adapter)
    return max(by_kind.values(), key=lambda kind: sum(one.gbit_per_s for one in kind), default=[])


def _nearest_adapters(gpus: Sequence[Gpu], adapters: Sequence[Adapter]) -> Sequence[str | None]:
    if not (candidates := compute_fabric(adapters)):
        return [None] * len(gpus)
    chosen: list[str] = []
    for gpu in gpus:
        # Of adapters that are equally near, take the one that the fewest GPUs have so far.
        scores = [(_nearness(gpu.slot, one.slot), -chosen.count(one.name)) for one in candidates]
        chosen.append(candidates[scores.index(max(scores))].name)
    return chosen


def _nearness(one: Slot, other: Slot) -> tuple[int, bool]:
    """The number of PCIe bridges that two devices share, and whether they share a NUMA node."""
    return len(set(one.bridges) & set(other.bridges)), one.numa == other.numa


def _shares_of_cores(
    gpus: Sequence[Gpu], cores: Mapping[int, Sequence[Core]]
) -> Sequence[str | None]:
    """Split each NUMA node's cores among its GPUs.

    If one rank cannot get a share, no rank does, because an unbound rank would use others' cores.
    """
    ranks_on = Counter(gpu.slot.numa for gpu in gpus)
    shares = []
    for rank, gpu in enumerate(gpus):
        numa = gpu.slot.numa
        near = [] if numa is None else cores.get(numa, [])
        size = len(near) // ranks_on[numa]
        first = size * sum(earlier.slot.numa == numa for earlier in gpus[:rank])
        shares.append([cpu for core in near[first : first + size] for cpu in core])
    if any(len(share) < MIN_CPUS_PER_RANK for share in shares):
        return [None] * len(gpus)
    return [ranges(share) for share in shares]
