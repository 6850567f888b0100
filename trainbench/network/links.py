"""Choosing the pairs of a pairwise bandwidth test, and finding slow nodes and links in it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median, median_high

from trainbench.config.units import both_units
from trainbench.core.findings import Finding, warning
from trainbench.network.spec import Link

WIDESPREAD = 0.25  # if more than this share of the links is slow, the topology is the cause
FAST_LINK_FACTOR = 2.5
MAX_NAMED = 20

Pair = tuple[int, int]


def round_robin(ends: int, limit: int) -> Iterator[list[Pair]]:
    """Up to `limit` rounds of disjoint pairs, spread evenly over a round-robin tournament."""
    circle = ends - 1 + ends % 2
    for turn in sorted({index * circle // min(limit, circle) for index in range(limit)}):
        if turn < circle:
            partners = ((a, (2 * turn - a) % circle) for a in range(circle))
            pairs = ((a, circle if a == b else b) for a, b in partners)
            yield [(a, b) for a, b in pairs if a < b < ends]


def typical_bandwidth(rates: Iterable[float]) -> float:
    """The upper quartile. The median would not do: one bad node in four slows half of all links."""
    ordered = sorted(rates)
    return ordered[len(ordered) * 3 // 4]


def slow_links(links: Sequence[Link], slow: float) -> set[Link]:
    """The links that are slow in every repeat. Other traffic can slow a good link for a moment."""
    limit = slow * typical_bandwidth(link.bytes_per_s for link in links)
    return {link for link in links if link.best_bytes_per_s < limit}


def diagnose(links: Sequence[Link], names: Sequence[str], slow: float) -> list[Finding]:
    """Name the slow nodes, whose links to all partners are slow, and the other slow links."""
    if not links:
        return []
    typical = typical_bandwidth(link.bytes_per_s for link in links)
    suspects = slow_links(links, slow)
    unexplained = set(suspects)
    sides: defaultdict[tuple[int, str], list[Link]] = defaultdict(list)
    for link in links:
        sides[link.sender, "sends"].append(link)
        sides[link.receiver, "receives"].append(link)
    all_slow = {
        side: node_links
        for side, node_links in sides.items()
        if len(node_links) > 1 and suspects >= set(node_links)
    }
    others = set(links).difference(*all_slow.values())
    # If links between racks are slow, so are all links of a node that had no partner in its own
    # rack. Such a node is blamed only if it is clearly slower than the other slow links.
    slow_rates = [link.bytes_per_s for link in others & suspects]
    is_topology = len(slow_rates) > WIDESPREAD * len(others)
    floor = slow * median_high(slow_rates) if is_topology else math.inf
    blamed: defaultdict[int, list[str]] = defaultdict(list)
    for (end, verb), node_links in sorted(all_slow.items()):
        if (rate := median(link.bytes_per_s for link in node_links)) < floor:
            blamed[end].append(f"{verb} at {both_units(rate)}")
            unexplained -= set(node_links)
    comparison = f"a typical link carries {both_units(typical)}"
    findings = [
        warning(
            "slow_node", f"{names[end]} is slow: it {' and '.join(symptoms)}, and {comparison}."
        )
        for end, symptoms in blamed.items()
    ]
    worst = sorted(unexplained, key=lambda link: (link.bytes_per_s, link.sender, link.receiver))
    for link in worst[:MAX_NAMED]:
        route = f"{names[link.sender]} to {names[link.receiver]}"
        message = f"The link from {route} carries {both_units(link.bytes_per_s)}, and {comparison}."
        findings.append(warning("slow_link", message))
    if len(worst) > MAX_NAMED:
        message = (
            f"{len(worst) - MAX_NAMED} more of the {len(links)} links are slow. The likely cause "
            "is the topology, such as an oversubscribed uplink. See the heat map."
        )
        findings.append(warning("slow_link", message))
    if fast := [link for link in links if link.bytes_per_s > FAST_LINK_FACTOR * typical]:
        best = max(fast, key=lambda link: link.bytes_per_s)
        message = (
            f"{names[best.sender]} reaches {names[best.receiver]} at "
            f"{both_units(best.bytes_per_s)}, and {comparison}. Unless those two are "
            "closer than most, most links are slow."
        )
        findings.append(warning("slow_fabric", message))
    return findings
