"""Measures the network between the ranks of a node pool, and enforces `launcher.min_busbw`."""

from collections.abc import Callable

from trainbench.config.study import Net, Sweep
from trainbench.config.units import both_units
from trainbench.core.errors import InfrastructureError, TrainbenchError
from trainbench.core.findings import warning
from trainbench.launch.nodes import Failure
from trainbench.launch.pool import NodePool
from trainbench.network.diagnosis import diagnose
from trainbench.network.fabric import Fabric, fabric_of
from trainbench.network.links import Pairwise
from trainbench.network.spec import FABRIC, PAIRS, ROW_MARK, SWEEP, Link, PairsSpec, Row, SweepSpec

CHECK_ATTEMPTS = 2  # measure twice, so that one busy moment does not fail a job that has queued
MAX_CAUSES = 5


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


def sweep_fabric(pool: NodePool, iterations: int | None = None) -> list[Row]:
    """Time the links inside the nodes and those between them. `fabric_of` reads the rows."""
    resources = pool.resources.resources
    if resources.ranks < 2:
        return []
    settings = Sweep(iterations=iterations)
    rows = pool.on_ranks(FABRIC, SweepSpec(resources=resources, sweep=settings))[0]
    return [Row.model_validate(row) for row in rows]


def pairwise(pool: NodePool, net: Net, *, across_rails: bool = True) -> Pairwise:
    """Measure the links between pairs of nodes along each rail, and then across the rails."""
    if pool.resources.ranks < 2:
        return Pairwise([], [])
    links = _transfers(pool, net, across_rails=False)
    ends, adapters = endpoint_names(pool.nodes().hosts(), pool.resources.ranks), _adapters(pool)
    along = Pairwise(ends, links, adapters)
    # NCCL_CROSS_NIC=0 is how a site tells NCCL that its rails are not connected.
    are_rails_apart = pool.surveys()[0].nccl_settings.get("NCCL_CROSS_NIC") == "0"
    if not (across_rails and adapters) or are_rails_apart:
        return along
    try:
        return along._replace(links=[*along.links, *_transfers(pool, net, across_rails=True)])
    except Failure as failure:
        if not pool.nodes().last_task_ended_everywhere:
            raise
        message = (
            "Transfers along the rails work, but those across them failed. If the rails are not "
            f"connected, set launcher.env.NCCL_CROSS_NIC=0. {str(failure).splitlines()[0]}"
        )
        return along._replace(findings=[warning("cross_rail_failed", message)])


def _transfers(pool: NodePool, net: Net, *, across_rails: bool) -> list[Link]:
    spec = PairsSpec(resources=pool.resources.resources, net=net, across_rails=across_rails)
    return [Link.model_validate(link) for link in pool.on_ranks(PAIRS, spec)[0]]


def _adapters(pool: NodePool) -> list[list[str]]:
    """The adapter of each local rank on each node, or nothing unless they use several rails."""
    if pool.has_used_tcp():
        return []
    ranks = pool.resources.local_ranks
    adapters = [
        [placement.adapter or "none" for placement in survey.placements[:ranks]]
        for survey in pool.surveys()
    ]
    has_rails = len(adapters) > 1 and any(len(set(names)) > 1 for names in adapters)
    return adapters if has_rails and all(len(names) == ranks for names in adapters) else []


def endpoint_names(hosts: list[str], ranks: int) -> list[str]:
    """Name what the links connect: hosts or, on a single node, ranks."""
    return hosts if len(hosts) > 1 else [f"rank {rank}" for rank in range(ranks)]


class UnfitNetwork(TrainbenchError):
    """The network is too slow or corrupts data. A retry on the same nodes would not help."""

    exit_code = InfrastructureError.exit_code


def check_network(pool: NodePool) -> None:
    """Check the bandwidth once for each set of agents, so again if a job moves to other nodes."""
    ranks, required = pool.resources.ranks, pool.resources.launcher.min_busbw
    if not required or pool.passed_network_check or ranks == 1:
        return
    attempts = []
    for _ in range(CHECK_ATTEMPTS):
        rows = sweep_fabric(pool)
        if wrong := sum(row.wrong or 0 for row in rows):
            raise UnfitNetwork(f"Collectives gave {wrong:,} wrong values, so no run was started.")
        attempts.append(fabric_of(rows, pool.resources.backend))
        if (attempts[-1].busbw or 0) >= required:
            pool.passed_network_check = True
            return
    net, best = Net(), max(attempts, key=lambda fabric: fabric.busbw or 0)
    findings = diagnose(pairwise(pool, net, across_rails=False), net.slow).findings
    causes = " ".join(finding.message for finding in findings[:MAX_CAUSES])
    raise UnfitNetwork(
        f"{shortfall(best, required)}, so no run was started. "
        + (causes or "No node or link stands out from the others.")
    )


def shortfall(fabric: Fabric, required: float) -> str:
    """The start of a sentence that sets the measured bandwidth against `launcher.min_busbw`."""
    place, rate = next(iter(fabric.descriptions().items()), ("", "not measured"))
    subject = f"The bandwidth {place.lower()}".strip()
    return f"{subject} is {rate}, and launcher.min_busbw asks for {both_units(required)}"
