"""Measuring the network between a crew's ranks."""

from collections.abc import Callable

from trainbench.config.study import Net, Sweep
from trainbench.network.spec import PAIRS, ROW_MARK, SWEEP, Link, PairsJob, Row, SweepJob
from trainbench.series.pool import NodePool

# Just enough for a latency and a bandwidth. Its sizes pass through 4 MiB.
BRIEF = Sweep(collectives=["all_reduce"], min_size=4, factor=32)


def sweep(pool: NodePool, settings: Sweep, keep: Callable[[Row], None] | None = None) -> list[Row]:
    rows = []

    def listen(rank: int, line: str) -> None:
        if rank == 0 and ROW_MARK in line:
            rows.append(Row.model_validate_json(line.partition(ROW_MARK)[2]))
            if keep:
                keep(rows[-1])

    pool.on_ranks(SWEEP, SweepJob(config=pool.config, sweep=settings), listen)
    return rows


def pairwise(pool: NodePool, net: Net) -> list[Link]:
    if pool.config.ranks < 2:
        return []
    links = pool.on_ranks(PAIRS, PairsJob(config=pool.config, net=net))[0]
    return [Link.model_validate(link) for link in links]


def ends_of(hosts: list[str], ranks: int) -> list[str]:
    """The names of what a pairwise sweep joins."""
    return hosts if len(hosts) > 1 else [f"rank {rank}" for rank in range(ranks)]
