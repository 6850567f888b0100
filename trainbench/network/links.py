"""Which nodes and ranks a pairwise bandwidth test pairs, and what it returns."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

from trainbench.core.findings import Finding
from trainbench.network.spec import Link

Pair = tuple[int, int]


class Round(NamedTuple):
    """Transfers that run at the same time."""

    pairs: list[Pair]  # the sender and the receiver
    rail_shift: int


class Pairwise(NamedTuple):
    """The result of a pairwise test."""

    ends: Sequence[str]  # the hosts or, on a single node, the ranks; a link has indices into this
    links: Sequence[Link]
    # The adapter of each local rank on each host. It is empty unless hosts have several rails.
    adapters: Sequence[Sequence[str]] = ()
    findings: Sequence[Finding] = ()  # what could not be measured


def round_robin(endpoints: int, max_rounds: int) -> Iterator[list[Pair]]:
    """Up to `max_rounds` rounds of disjoint pairs of nodes, spread evenly over a round robin."""
    # The circle method: in each turn, each node meets its mirror image on a circle of odd length.
    # The node on the axis meets the last node or, if the number of nodes is odd, sits out.
    all_rounds = endpoints - 1 + endpoints % 2
    turns = {index * all_rounds // min(max_rounds, all_rounds) for index in range(max_rounds)}
    for turn in sorted(turns):
        if turn < all_rounds:
            partners = ((a, (2 * turn - a) % all_rounds) for a in range(all_rounds))
            pairs = ((a, all_rounds if a == b else b) for a, b in partners)
            yield [(a, b) for a, b in pairs if a < b < endpoints]


def schedule(endpoints: int, ranks_each: int, max_rounds: int, across_rails: bool) -> list[Round]:
    """The rounds of a pairwise sweep. There are at most twice `max_rounds`, at any cluster size.

    Across rails, each shift between local ranks gets one round in each direction.
    """
    turns = list(round_robin(endpoints, max_rounds))
    shifts = range(1, ranks_each)[:max_rounds] if across_rails else [0] * len(turns)
    return [
        Round([(b, a) if is_reversed else (a, b) for a, b in pairs], shift)
        for shift, pairs in zip(shifts, cycle(turns))
        for is_reversed in (False, True)
    ]


def typical_bandwidth(rates: Iterable[float]) -> float:
    """The upper quartile. The median would not do: one bad node in four slows half of all links."""
    ordered = sorted(rates)
    return ordered[len(ordered) * 3 // 4]


def has_slow_link(links: Sequence[Link], slow_fraction: float) -> bool:
    """Whether a link was slow in every repeat. Other traffic can slow a good link for a moment."""
    limit = slow_fraction * typical_bandwidth(link.bytes_per_s for link in links)
    return any(link.best_bytes_per_s < limit for link in links)
