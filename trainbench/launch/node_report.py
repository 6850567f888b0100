"""Condenses the surveys of all nodes into the inventory and the findings that a result stores."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from trainbench.config.units import size_text
from trainbench.core.findings import Finding, note, warning
from trainbench.core.ranges import hostlist
from trainbench.launch.system import ALL_NODES, OTHER_NODES
from trainbench.launch.topology import Adapter, Placement, Slot, Survey, compute_fabric

MAX_ADAPTER_FINDINGS = 32
MIN_MEMLOCK_BYTES = 2**30
Value = TypeVar("Value", int, float)


def facts_of(survey: Survey, *, is_bound: bool) -> dict[str, str]:
    """One node's devices and limits. They hold no serial numbers, so equal nodes compare equal."""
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
    findings = [
        warning(code, f"On {hostlist(affected)}, {text}.")
        for (code, text), affected in adapter_problems(surveys, hosts).items()
    ]
    if (more := len(findings) - MAX_ADAPTER_FINDINGS) > 0:
        message = f"{more:,} more problems with adapters are in the inventory of the nodes."
        return [*findings[:MAX_ADAPTER_FINDINGS], warning(findings[-1].code, message)]
    return findings


def adapter_problems(
    surveys: Sequence[Survey], hosts: Sequence[str]
) -> dict[tuple[str, str], list[str]]:
    """The code and the text of each problem with adapters, and the hosts that have it."""
    usual, hosts_with = _UsualAdapters(surveys), defaultdict(list)
    for host, survey in zip(hosts, surveys, strict=True):
        for problem in usual.problems_of(survey):
            hosts_with[problem].append(host)
    return hosts_with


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


class _UsualAdapters:
    """The usual number, state and speed of these nodes' adapters, to compare each node with."""

    def __init__(self, surveys: Sequence[Survey]) -> None:
        by_name, by_kind = defaultdict(list), defaultdict(list)
        for adapter in (one for survey in surveys for one in survey.adapters if one.is_active):
            by_name[adapter.name].append(adapter)
            by_kind[adapter.kind].append(adapter)
        self._speed_by_name = {name: _usual_speed(peers) for name, peers in by_name.items()}
        self._speed_by_kind = {kind: _usual_speed(peers) for kind, peers in by_kind.items()}
        self._count = _commonest(len(survey.adapters) for survey in surveys)
        self._on_most_nodes = {name for name in by_name if 2 * len(by_name[name]) >= len(surveys)}

    def problems_of(self, survey: Survey) -> Iterator[tuple[str, str]]:
        """The code and the text of each problem."""
        for adapter in survey.adapters:
            name = f"adapter {adapter.name}"
            if adapter.is_active:
                if slowness := self._slowness(adapter, survey):
                    yield "adapter_slow", f"{name} {slowness}"
            elif adapter.name in self._on_most_nodes or _is_needed(adapter, survey):
                yield "adapter_down", f"{name} is {adapter.state}"
        if len(survey.adapters) < self._count:
            for name in sorted(self._on_most_nodes - {one.name for one in survey.adapters}):
                yield "adapter_down", f"adapter {name} is missing"
        memlock = survey.limits.get("memlock_bytes")
        if survey.expects_rdma and memlock is not None and memlock < MIN_MEMLOCK_BYTES:
            limit = f"the hard limit on locked memory is {size_text(memlock)}"
            yield "memlock", f"{limit}, and RDMA needs it to be unlimited"

    def _slowness(self, adapter: Adapter, survey: Survey) -> str | None:
        # The same card may serve a slower network, such as the storage. So one that no rank uses
        # is compared only with the adapter of the same name on the other nodes.
        used = {placement.adapter for placement in survey.placements}
        if used and adapter.name not in used:
            rate, pcie_rate = self._speed_by_name[adapter.name]
        else:
            rate, pcie_rate = self._speed_by_kind[adapter.kind]
        if adapter.gbit_per_s < rate:
            return f"runs at {adapter.gbit_per_s:g} Gb/s, and others of its kind at {rate:g}"
        if 0 < _pcie_rate(adapter.slot) < pcie_rate:
            return f"has a slower PCIe link ({adapter.slot.link}) than others of its kind"
        return None


def _is_needed(inactive: Adapter, survey: Survey) -> bool:
    """Tell a fault from a spare port without a cable, by looking at one node alone."""
    on_infiniband = [one for one in survey.adapters if one.link_layer == "InfiniBand"]
    active = [one for one in survey.adapters if one.is_active]
    if inactive in on_infiniband and not any(one.is_active for one in on_infiniband):
        return len(on_infiniband) > len(active)  # or else the node's fabric is RoCE
    fabric = compute_fabric(survey.adapters)
    of_its_kind = [one for one in survey.adapters if one.kind == inactive.kind]
    if not fabric or fabric[0].kind != inactive.kind or 2 * len(fabric) <= len(of_its_kind):
        return False
    # A complete fabric has an adapter for each GPU, or one for every two or four.
    is_complete = survey.gpus and (len(fabric) >= survey.gpus or survey.gpus % len(fabric) == 0)
    return not is_complete


def _usual_speed(adapters: Sequence[Adapter]) -> tuple[float, float]:
    """The commonest rate of their ports, and that of their PCIe links."""
    return (
        _commonest(adapter.gbit_per_s for adapter in adapters),
        _commonest(_pcie_rate(adapter.slot) for adapter in adapters),
    )


def _commonest(values: Iterable[Value]) -> Value:
    """The most frequent value or, of equally frequent ones, the highest."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))


def _pcie_rate(slot: Slot) -> float:
    """The gigatransfers per second of all lanes together, or 0 if the link is unknown."""
    return float(slot.link.split()[0]) * int(slot.link.rpartition("x")[2]) if slot.link else 0
