"""Checks of the nodes themselves, for `doctor`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from trainbench.config.benchmark import Wrapped
from trainbench.config.study import Sweep
from trainbench.core.errors import InfrastructureError, TrainbenchError
from trainbench.data.cache import Prepared
from trainbench.series.pool import NodePool
from trainbench.series.probe import sweep

SHOWN_HOSTS = 8


class Check(NamedTuple):
    name: str
    text: str
    exit_code: int = 0


def checked(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, check())
    except TrainbenchError as error:
        return Check(name, str(error), error.exit_code)


def check_nodes(pool: NodePool, data: Prepared | None) -> Iterator[Check]:
    """Stops at the first check without which the rest make no sense."""
    checks: dict[str, Callable[[], str]] = {
        "nodes": lambda: _hosts(pool),
        "software": lambda: _listed(pool.surveys()[0].system.software) + ", alike on all nodes",
        "devices": lambda: _devices(pool),
        "network": lambda: _network(pool),
    }
    for name, check in checks.items():
        yield (outcome := checked(name, check))
        if outcome.exit_code:
            return
    if data:
        yield checked("data on nodes", lambda: _data(pool, data))
    if not isinstance(pool.config.benchmark, Wrapped):  # a command's nodes need not have torch
        yield checked("all-reduce", lambda: _all_reduce(pool))


def _listed(facts: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def _hosts(pool: NodePool) -> str:
    hosts = pool.nodes().hosts()
    more = f" and {len(hosts) - SHOWN_HOSTS} more" if len(hosts) > SHOWN_HOSTS else ""
    return ", ".join(hosts[:SHOWN_HOSTS]) + more


def _devices(pool: NodePool) -> str:
    config = pool.config
    kinds = {
        f"{_listed(s.system.hardware)}, {s.gpus} GPUs in use"
        if s.gpus
        else _listed(s.system.hardware)
        for s in pool.surveys()
    }
    return f"{config.local_ranks} ranks per node on {config.device}: {'; '.join(sorted(kinds))}"


def _network(pool: NodePool) -> str:
    interfaces = ", ".join(" ".join(pair) for pair in pool.surveys()[0].interfaces) or "loopback"
    return f"ranks meet at {pool.address()}; the first node has {interfaces}"


def _data(pool: NodePool, data: Prepared) -> str:
    pool.provide(data)
    return "intact on every node"


def _all_reduce(pool: NodePool) -> str:
    (row,) = sweep(pool, Sweep(collectives=["all_reduce"], sizes=[2**20], budget_s=0.05))
    if row.wrong:
        raise InfrastructureError(f"{row.wrong} values were wrong.")
    return f"right on {row.ranks} ranks; 1 MiB took {1000 * row.seconds:.1f} ms"
