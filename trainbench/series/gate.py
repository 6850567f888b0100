"""Stopping before the first run if the network is slower than the user requires."""

from trainbench.config.study import Net
from trainbench.config.units import both_units
from trainbench.core.errors import InfrastructureError, TrainbenchError
from trainbench.network.links import diagnose
from trainbench.network.spec import bus_bandwidth
from trainbench.series.pool import NodePool
from trainbench.series.probe import BRIEF, ends_of, pairwise, sweep

TRIES = 2  # one busy moment must not cost a place in the queue


class UnfitNetwork(TrainbenchError):
    """Unlike other failures of the infrastructure, not worth a retry on the same nodes."""

    exit_code = InfrastructureError.exit_code


def check_network(pool: NodePool) -> None:
    """Once for each set of agents, so also when a series carries on on other nodes."""
    config, required = pool.config, pool.config.launcher.min_busbw
    if not required or pool.passed_gate or config.ranks == 1:
        return
    best = 0.0
    for _ in range(TRIES):
        rows = sweep(pool, BRIEF)
        if wrong := sum(row.wrong or 0 for row in rows):
            raise UnfitNetwork(f"All-reduce gave {wrong:,} wrong values, so no run was started.")
        if (best := max(best, bus_bandwidth(rows) or 0)) >= required:
            pool.passed_gate = True
            return
    net, names = Net(), ends_of(pool.nodes().hosts(), config.ranks)
    blame = " ".join(found.message for found in diagnose(pairwise(pool, net), names, net.slow)[:5])
    raise UnfitNetwork(
        f"The all-reduce bus bandwidth is {both_units(best)}, and launcher.min_busbw asks for "
        f"{both_units(required)}, so no run was started. "
        + (blame or "No node or link stands out from the others.")
    )
