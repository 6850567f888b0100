"""Made-up RCP tables."""

from trainbench.rules.rcp_table import (
    INTERVAL_KEY,
    RcpPoint,
    RcpTable,
)


def point_of(counts, interval=0, batch_size=8, **provenance):
    provenance |= {INTERVAL_KEY: interval} if interval else {}
    return RcpPoint(batch_size=batch_size, counts=counts, provenance=provenance)


def table_of(*points, **fields):
    return RcpTable(benchmark="b", subject="s", points=list(points), **fields)


def seeded(seeds, **provenance):
    """A table in which the seed decides a run's count."""
    seeds = list(seeds)
    return table_of(point_of([100 + seed for seed in seeds], seeds=seeds, **provenance))
