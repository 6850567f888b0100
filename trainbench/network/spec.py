"""The arguments and results of network benchmarks. The driver imports this, so it has no torch."""

from typing import Literal

from pydantic import Field

from trainbench.config.launcher import Resources
from trainbench.config.study import Collective, Net, Sweep
from trainbench.core.models import Frozen

COLLECTIVES_MODULE = "trainbench.network.collectives"
SWEEP = "trainbench.network.collectives:sweep"
FABRIC = "trainbench.network.collectives:sweep_fabric"
PAIRS = "trainbench.network.transfers:measure"
ROW_MARK = "@row "  # rows are printed as they come, so an interrupted sweep keeps them
VALUE_BYTES, SHARE_ALIGNMENT = 4, 16

FailureStatus = Literal["crashed", "unfinished"]


class SweepSpec(Frozen):
    resources: Resources
    sweep: Sweep


class PairsSpec(Frozen):
    resources: Resources
    net: Net
    across_rails: bool  # whether each rank sends to another local rank than its own


class Row(Frozen):
    """One collective at one size. Every time is the slowest rank's."""

    collective: str
    nodes: int
    ranks: int
    bytes: int
    seconds: float  # the mean
    algbw_bytes_per_s: float
    busbw_bytes_per_s: float
    iterations: int | None = None
    p50_seconds: float | None = None
    p90_seconds: float | None = None
    p99_seconds: float | None = None
    wrong: int | None = None  # the number of wrong values on all ranks; None if not checked
    point: int = 0
    in_place_seconds: float | None = None  # only from nccl-tests, whose `seconds` are out of place
    groups: int = 1  # how many groups ran it at once; the other fields describe one of them


class FailedTest(Frozen):
    """A test of nccl-tests that did not reach its end, and so has no rows."""

    collective: str | None  # None if the output does not say
    status: FailureStatus
    message: str


class Link(Frozen):
    """The bandwidth from one node to another or, on a single node, from one rank to another."""

    sender: int
    receiver: int
    # The slowest rank's rate times the number of ranks on the node, as the median of the repeats.
    bytes_per_s: float
    best_bytes_per_s: float
    by_rank: list[float] = Field(default_factory=list)  # each sending local rank's best rate
    rail_shift: int = 0  # local rank r sent to local rank r + rail_shift, modulo the node's ranks
    test: str | None = None  # the test of nccl-tests, which runs in both directions at once
    failure: FailureStatus | None = None  # set if that test never finished; the rates are then 0


def aligned_size(collective: str, size: int, ranks: int) -> int:
    """The size rounded down as in nccl-tests. NCCL is slower on shares that are not aligned."""
    is_divided = collective in ("all_gather", "reduce_scatter", "all_to_all")
    unit = SHARE_ALIGNMENT * ranks if is_divided else VALUE_BYTES
    return max(size // unit, 1) * unit


def bus_factor(collective: Collective | str, ranks: int) -> float:
    """The ratio of busbw to algbw, as nccl-tests defines it."""
    if collective in ("broadcast", "reduce", "send_receive"):
        return 1.0
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


def row_of(collective: str, nodes: int, ranks: int, size: int, seconds: float) -> Row:
    return Row(
        collective=collective,
        nodes=nodes,
        ranks=ranks,
        bytes=size,
        seconds=seconds,
        algbw_bytes_per_s=size / seconds,
        busbw_bytes_per_s=size / seconds * bus_factor(collective, ranks),
    )


def bus_bandwidth(rows: list[Row]) -> float | None:
    """The busbw of the largest all-reduce. It is not a link's rate: see `fabric_of` for that."""
    reduced = [row for row in rows if row.collective == "all_reduce" and row.ranks > 1]
    return max(reduced, key=lambda row: row.bytes).busbw_bytes_per_s if reduced else None
