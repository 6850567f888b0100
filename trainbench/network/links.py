"""Choosing the pairs of a pairwise bandwidth test, and finding slow nodes and links in it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median, median_high

from trainbench.config.units import both_units
from trainbench.core.findings import Finding, warning
from trainbench.network.spec import Link

WIDESPREAD_SHARE = 0.25  # if more than this share of the links is slow, the topology is the cause
FAST_LINK_FACTOR = 2.5  # a link this much faster than the typical one suggests that most are slow
MAX_LISTED = 20

Pair = tuple[int, int]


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


def typical_bandwidth(rates: Iterable[float]) -> float:
    """The upper quartile. The median would not do: one bad node in four slows half of all links."""
    ordered = sorted(rates)
    return ordered[len(ordered) * 3 // 4]


def slow_links(links: Sequence[Link], slow_fraction: float) -> set[Link]:
    """The links that are slow in every repeat. Other traffic can slow a good link for a moment."""
    limit = slow_fraction * typical_bandwidth(link.bytes_per_s for link in links)
    return {link for link in links if link.best_bytes_per_s < limit}


def diagnose(links: Sequence[Link], names: Sequence[str], slow_fraction: float) -> list[Finding]:
    """Name the slow nodes, whose links to all partners are slow, and the other slow links."""
    if not links:
        return []
    typical = typical_bandwidth(link.bytes_per_s for link in links)
    suspects = slow_links(links, slow_fraction)
    unexplained = set(suspects)
    by_node_and_direction: defaultdict[tuple[int, str], list[Link]] = defaultdict(list)
    for link in links:
        by_node_and_direction[link.sender, "sends"].append(link)
        by_node_and_direction[link.receiver, "receives"].append(link)
    all_slow = {
        key: node_links
        for key, node_links in by_node_and_direction.items()
        if len(node_links) > 1 and suspects >= set(node_links)
    }
    others = set(links).difference(*all_slow.values())
    # If links between racks are slow, so are all links of a node that had no partner in its own
    # rack. Such a node is blamed only if it is clearly slower than the other slow links.
    slow_rates = [link.bytes_per_s for link in others & suspects]
    is_topology = len(slow_rates) > WIDESPREAD_SHARE * len(others)
    blame_below = slow_fraction * median_high(slow_rates) if is_topology else math.inf
    blamed: defaultdict[int, list[str]] = defaultdict(list)
    for (node, verb), node_links in sorted(all_slow.items()):
        if (rate := median(link.bytes_per_s for link in node_links)) < blame_below:
            blamed[node].append(f"{verb} at {both_units(rate)}")
            unexplained -= set(node_links)
    comparison = f"a typical link carries {both_units(typical)}"
    findings = [
        warning(
            "slow_node", f"{names[node]} is slow: it {' and '.join(symptoms)}, and {comparison}."
        )
        for node, symptoms in blamed.items()
    ]
    worst = sorted(unexplained, key=lambda link: (link.bytes_per_s, link.sender, link.receiver))
    for link in worst[:MAX_LISTED]:
        route = f"{names[link.sender]} to {names[link.receiver]}"
        message = f"The link from {route} carries {both_units(link.bytes_per_s)}, and {comparison}."
        findings.append(warning("slow_link", message))
    if len(worst) > MAX_LISTED:
        message = (
            f"{len(worst) - MAX_LISTED} more of the {len(links)} links are slow. The likely cause "
            "is the topology, such as an oversubscribed uplink. See the heat map."
        )
        findings.append(warning("slow_link", message))
    if fast := [link for link in links if link.bytes_per_s > FAST_LINK_FACTOR * typical]:
        best = max(fast, key=lambda link: link.bytes_per_s)
        message = (
            f"{names[best.sender]} reaches {names[best.receiver]} at "
            f"{both_units(best.bytes_per_s)}, and {comparison}. Either those two have a shorter "
            "path than the rest, such as a shared switch, or most links are slow."
        )
        findings.append(warning("slow_fabric", message))
    return findings
