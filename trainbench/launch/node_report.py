"""Condenses the surveys of all nodes into the inventory and the findings that a result stores."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from trainbench.config.units import size_text
from trainbench.core.findings import Finding, note, warning
from trainbench.core.ranges import hostlist
from trainbench.launch.system import ALL_NODES, OTHER_NODES
from trainbench.launch.topology import Adapter, Placement, Slot, Survey

MAX_ADAPTER_FINDINGS = 32
MIN_MEMLOCK_BYTES = 2**30
Value = TypeVar("Value", int, float)


def facts_of(survey: Survey, *, is_bound: bool) -> dict[str, str]:
    """One node's devices and limits. Nothing in them is unique to a node, so that they group."""
    facts = {f"NUMA node {numa}": f"CPUs {cpus}" for numa, cpus in survey.numa_cpus.items()}
    for rank, placement in enumerate(survey.placements):
        facts[f"local rank {rank}"] = _placement_text(placement, is_bound=is_bound)
    for adapter in survey.adapters:
        port = f"{adapter.state}, {adapter.gbit_per_s:g} Gb/s {adapter.link_layer}"
        facts[f"adapter {adapter.name}"] = ", ".join([port, *_slot_text(adapter.slot)])
    for name, limit in survey.limits.items():
        text = f"{limit:,}" if limit is not None else "unlimited"
        if limit and name.endswith("_bytes"):
            text = size_text(limit)
        facts[f"limit on {name.removesuffix('_bytes').replace('_', ' ')}"] = text
    return facts


def _placement_text(placement: Placement, *, is_bound: bool) -> str:
    gpu = placement.gpu
    adapter = [f"nearest adapter {placement.adapter}"] if placement.adapter else []
    binding = f"bound to CPUs {placement.cpus}" if is_bound and placement.cpus else "not bound"
    return ", ".join([f"GPU {gpu.index}", *_slot_text(gpu.slot), *adapter, binding])


def _slot_text(slot: Slot) -> Iterator[str]:
    if slot.numa is not None:
        yield f"NUMA node {slot.numa}"
    if slot.address:
        yield " ".join(filter(None, ["PCIe", "/".join([*slot.bridges, slot.address]), slot.link]))


def grouped(
    facts_by_node: Sequence[Mapping[str, str]], hosts: Sequence[str]
) -> dict[str, dict[str, str]]:
    """For each fact, the hosts that have each of its values. The commonest is not spelt out."""
    inventory = {}
    for name in dict.fromkeys(name for facts in facts_by_node for name in facts):
        by_value = defaultdict(list)
        for host, facts in zip(hosts, facts_by_node, strict=True):
            by_value[facts.get(name, "none")].append(host)
        usual = max(by_value, key=lambda value: len(by_value[value]))
        unusual = {value: hostlist(by_value[value]) for value in by_value if value != usual}
        inventory[name] = unusual | {usual: OTHER_NODES if unusual else ALL_NODES}
    return inventory


def adapter_findings(surveys: Sequence[Survey], hosts: Sequence[str]) -> list[Finding]:
    """Adapters that are down, missing or slower than others of their kind, and a low memlock."""
    usual, hosts_with = _Usual(surveys), defaultdict(list)
    for host, survey in zip(hosts, surveys, strict=True):
        for problem in usual.problems_of(survey):
            hosts_with[problem].append(host)
    findings = [
        warning(code, f"On {hostlist(affected)}, {text}.")
        for (code, text), affected in hosts_with.items()
    ]
    if (more := len(findings) - MAX_ADAPTER_FINDINGS) > 0:
        message = f"{more:,} more problems with adapters are in the inventory of the nodes."
        return [*findings[:MAX_ADAPTER_FINDINGS], warning(findings[-1].code, message)]
    return findings


def binding_findings(surveys: Sequence[Survey], hosts: Sequence[str]) -> Iterator[Finding]:
    """Report the nodes whose topology is known, and whose ranks could still not be bound."""
    unbound = [
        host
        for host, survey in zip(hosts, surveys, strict=True)
        if any(one.gpu.slot.numa is not None and not one.cpus for one in survey.placements)
    ]
    if unbound:
        message = (
            f"The ranks on {hostlist(unbound)} were not bound, because the job has too few cores "
            "on the NUMA nodes of their GPUs. Ask for whole nodes, or for more cores."
        )
        yield note("ranks_unbound", message)


class _Usual:
    """What the adapters of these nodes are like as a rule."""

    def __init__(self, surveys: Sequence[Survey]) -> None:
        adapters = [adapter for survey in surveys for adapter in survey.adapters]
        active = [adapter for adapter in adapters if adapter.is_active]
        self._active_names = Counter(adapter.name for adapter in active)
        self._count = _commonest(len(survey.adapters) for survey in surveys)
        self._on_most_nodes = {n for n, k in self._active_names.items() if 2 * k >= len(surveys)}
        self._rates, self._links, self._mostly_active = {}, {}, set()
        for kind, count in Counter(adapter.kind for adapter in adapters).items():
            if peers := [adapter for adapter in active if adapter.kind == kind]:
                self._rates[kind] = _commonest(peer.gbit_per_s for peer in peers)
                self._links[kind] = _commonest(_pcie_rate(peer.slot) for peer in peers)
            if 2 * len(peers) > count:
                self._mostly_active.add(kind)

    def problems_of(self, survey: Survey) -> Iterator[tuple[str, str]]:
        """The code and the text of each problem."""
        for adapter in survey.adapters:
            name = f"adapter {adapter.name}"
            if not adapter.is_active:
                if self._should_be_active(adapter, survey):
                    yield "adapter_down", f"{name} is {adapter.state}"
            elif adapter.gbit_per_s < (rate := self._rates[adapter.kind]):
                rates = f"{adapter.gbit_per_s:g} Gb/s, and others of its kind at {rate:g}"
                yield "adapter_slow", f"{name} runs at {rates}"
            elif 0 < _pcie_rate(adapter.slot) < self._links[adapter.kind]:
                link = f"a slower PCIe link ({adapter.slot.link}) than others of its kind"
                yield "adapter_slow", f"{name} has {link}"
        if len(survey.adapters) < self._count:
            for name in sorted(self._on_most_nodes - {one.name for one in survey.adapters}):
                yield "adapter_down", f"adapter {name} is missing"
        memlock = survey.limits.get("memlock_bytes")
        if survey.adapters and memlock is not None and memlock < MIN_MEMLOCK_BYTES:
            limit = f"the hard limit on locked memory is {size_text(memlock)}"
            yield "memlock", f"{limit}, and RDMA needs it to be unlimited"

    def _should_be_active(self, adapter: Adapter, survey: Survey) -> bool:
        """Tell a fault from a spare port, such as the second port of a card on every node."""
        on_infiniband = [one for one in survey.adapters if one.link_layer == "InfiniBand"]
        return (
            adapter.name in self._active_names
            or adapter.kind in self._mostly_active
            or (adapter in on_infiniband and not any(one.is_active for one in on_infiniband))
        )


def _commonest(values: Iterable[Value]) -> Value:
    """The most frequent value or, of equally frequent ones, the highest."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))


def _pcie_rate(slot: Slot) -> float:
    """The gigatransfers per second of all lanes together, or 0 if the link is unknown."""
    return float(slot.link.split()[0]) * int(slot.link.rpartition("x")[2]) if slot.link else 0
