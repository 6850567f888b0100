"""Measures the network between the ranks of a node pool, and enforces `launcher.min_busbw`."""

from collections.abc import Callable

from trainbench.config.study import Net, Sweep
from trainbench.config.units import both_units
from trainbench.core.errors import InfrastructureError, TrainbenchError
from trainbench.launch.pool import NodePool
from trainbench.network.links import diagnose
from trainbench.network.spec import (
    PAIRS,
    ROW_MARK,
    SWEEP,
    Link,
    PairsSpec,
    Row,
    SweepSpec,
    bus_bandwidth,
)

# The shortest sweep that gives a latency and a bandwidth. One of its sizes is 4 MiB.
BRIEF_SWEEP = Sweep(collectives=["all_reduce"], min_size=4, factor=32)
CHECK_ATTEMPTS = 2  # measure twice, so that one busy moment does not fail a job that has queued


def sweep(
    pool: NodePool, settings: Sweep, on_row: Callable[[Row], None] | None = None
) -> list[Row]:
    rows = []

    def listen(rank: int, line: str) -> None:
        if rank == 0 and ROW_MARK in line:
            rows.append(Row.model_validate_json(line.partition(ROW_MARK)[2]))
            if on_row:
                on_row(rows[-1])

    pool.on_ranks(SWEEP, SweepSpec(resources=pool.resources.resources, sweep=settings), listen)
    return rows


def pairwise(pool: NodePool, net: Net) -> list[Link]:
    if pool.resources.ranks < 2:
        return []
    links = pool.on_ranks(PAIRS, PairsSpec(resources=pool.resources.resources, net=net))[0]
    return [Link.model_validate(link) for link in links]


def endpoint_names(hosts: list[str], ranks: int) -> list[str]:
    """Name what the links connect: hosts or, on a single node, ranks."""
    return hosts if len(hosts) > 1 else [f"rank {rank}" for rank in range(ranks)]


class UnfitNetwork(TrainbenchError):
    """The network is too slow or corrupts data. A retry on the same nodes would not help."""

    exit_code = InfrastructureError.exit_code


def check_network(pool: NodePool) -> None:
    """Check the busbw once for each set of agents, and so again when a job moves to other nodes."""
    ranks, required = pool.resources.ranks, pool.resources.launcher.min_busbw
    if not required or pool.passed_network_check or ranks == 1:
        return
    best = 0.0
    for _ in range(CHECK_ATTEMPTS):
        rows = sweep(pool, BRIEF_SWEEP)
        if wrong := sum(row.wrong or 0 for row in rows):
            raise UnfitNetwork(f"All-reduce gave {wrong:,} wrong values, so no run was started.")
        if (best := max(best, bus_bandwidth(rows) or 0)) >= required:
            pool.passed_network_check = True
            return
    net, names = Net(), endpoint_names(pool.nodes().hosts(), ranks)
    causes = " ".join(found.message for found in diagnose(pairwise(pool, net), names, net.slow)[:5])
    raise UnfitNetwork(
        f"The all-reduce bus bandwidth is {both_units(best)}, and launcher.min_busbw asks for "
        f"{both_units(required)}, so no run was started. "
        + (causes or "No node or link stands out from the others.")
    )
