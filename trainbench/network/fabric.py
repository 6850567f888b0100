"""What timings of collectives prove about the links inside a node and between nodes.

The busbw of nccl-tests assumes a ring. NCCL's trees, NVLS and SHARP move fewer bytes over the
slowest links than a ring does, so that busbw can be twice what those links carry. The figures here
count only the bytes that every algorithm must move.
"""

from collections.abc import Sequence

from trainbench.config.units import both_units, rate_text
from trainbench.core.models import Frozen
from trainbench.network.spec import Row

MAX_LATENCY_BYTES = 2**14  # the time of a larger message depends on the bandwidth too
MIN_BANDWIDTH_BYTES = 2**21  # a smaller message times the latency, or bursts past a rate limit
# The collectives that NCCL may or may not run as a ring, and how often that goes round.
RING_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}


class Bandwidth(Frozen):
    """A rate in one direction, which the links reached whichever algorithm ran."""

    bytes_per_s: float
    # Set if the algorithm is unknown: the higher rate that the links reached if it was a ring.
    if_ring_bytes_per_s: float | None = None
    collective: str  # the collective and the message size that it comes from
    bytes: int

    def text(self) -> str:
        if not self.if_ring_bytes_per_s:
            return both_units(self.bytes_per_s)
        return f"at least {both_units(self.bytes_per_s)}"


class Latency(Frozen):
    seconds: float  # of the smallest all-reduce, or else all-gather or reduce-scatter
    hop_seconds: float  # the same, divided by the steps of a ring over its ranks


class Fabric(Frozen):
    """The links inside a node and those between nodes. What was not measured is None."""

    in_node_per_rank: Bandwidth | None = None
    between_nodes_per_node: Bandwidth | None = None  # all adapters of a node together
    in_node_latency: Latency | None = None
    between_nodes_latency: Latency | None = None

    @property
    def busbw(self) -> float | None:
        """The figure that `launcher.min_busbw` gates: between nodes or, on one node, inside it."""
        found = self.between_nodes_per_node or self.in_node_per_rank
        return found.bytes_per_s if found else None

    def descriptions(self) -> dict[str, str]:
        """Each known bandwidth in words, with the one between nodes first."""
        found = {}
        if between := self.between_nodes_per_node:
            found["Between nodes"] = f"{between.text()} per node{_if_ring(between)}"
        if inside := self.in_node_per_rank:
            found["Inside a node"] = f"{inside.text()} per rank{_if_ring(inside)}"
        return found


def _if_ring(bandwidth: Bandwidth) -> str:
    rate = bandwidth.if_ring_bytes_per_s
    return f", and {rate_text(rate)} if NCCL used a ring" if rate else ""


def fabric_of(rows: Sequence[Row], backend: str | None) -> Fabric:
    """The figures that one point's rows prove. `backend` is "gloo", "nccl" or "nccl-tests"."""
    inside = [row for row in rows if row.nodes == 1 and row.ranks > 1]
    between = [row for row in rows if row.nodes > 1 and _uses_every_adapter(row)]
    is_ring = backend == "gloo"  # gloo has no other algorithm
    return Fabric(
        in_node_per_rank=_bandwidth(inside, is_ring),
        between_nodes_per_node=_bandwidth(between, is_ring),
        in_node_latency=_latency(inside),
        between_nodes_latency=_latency(between),
    )


def _uses_every_adapter(row: Row) -> bool:
    """In these three, a single rank of a node does all its sending or receiving."""
    return row.ranks == row.nodes or row.collective not in ("send_receive", "gather", "scatter")


def proven_rate(row: Row) -> float:
    """The rate that each node's links must have reached or, inside a node, each rank's link."""
    ends = row.nodes if row.nodes > 1 else row.ranks
    from_other_ends = (ends - 1) / ends
    if row.collective in ("all_gather", "reduce_scatter", "gather", "scatter"):
        share = from_other_ends
    elif row.collective == "all_to_all":  # each rank has a message of its own, and none can merge
        share = from_other_ends * row.ranks / ends
    else:  # even if the switches reduce, the whole message must cross each end's link once
        share = 1
    return row.algbw_bytes_per_s * share * _groups_per_link(row)


def _ring_rate(row: Row) -> float:
    """The rate that the same links reached if the collective ran as a ring."""
    if row.collective not in RING_PASSES:
        return proven_rate(row)
    return row.busbw_bytes_per_s * _groups_per_link(row)


def _groups_per_link(row: Row) -> int:
    """Groups that span the nodes all use each node's adapters. Groups inside a node share none."""
    return row.groups if row.nodes > 1 else 1


def _bandwidth(rows: Sequence[Row], is_ring: bool) -> Bandwidth | None:
    """The best rate among the largest messages of each collective."""
    large = (row for row in rows if row.bytes >= MIN_BANDWIDTH_BYTES)
    largest = {row.collective: row for row in sorted(large, key=lambda row: row.bytes)}.values()
    if not largest:
        return None
    rate_of = _ring_rate if is_ring else proven_rate
    best = max(largest, key=rate_of)
    is_exact = _ring_rate(best) <= rate_of(best) * (1 + 1e-9)
    return Bandwidth(
        bytes_per_s=rate_of(best),
        if_ring_bytes_per_s=None if is_exact else _ring_rate(best),
        collective=best.collective,
        bytes=best.bytes,
    )


def _latency(rows: Sequence[Row]) -> Latency | None:
    small = [r for r in rows if r.bytes <= MAX_LATENCY_BYTES and r.collective in RING_PASSES]
    if not small:
        return None
    row = min(small, key=lambda row: (row.collective != "all_reduce", row.bytes))
    seconds = row.p50_seconds or row.seconds
    return Latency(
        seconds=seconds, hop_seconds=seconds / (RING_PASSES[row.collective] * (row.ranks - 1))
    )
