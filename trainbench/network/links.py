"""Who meets whom in a pairwise sweep, and which nodes and links its figures show to be slow."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from trainbench.config.units import both_units
from trainbench.core.findings import Finding, warning
from trainbench.network.spec import Link

WIDESPREAD = 0.25  # of the links: so many slow ones are the topology
FAR_ABOVE = 2.5
MAX_NAMED = 20

Pair = tuple[int, int]


def round_robin(ends: int, limit: int) -> Iterator[list[Pair]]:
    """A round-robin tournament: nobody is in two pairs of a round, and no pair meets twice."""
    circle = ends - 1 + ends % 2
    for turn in sorted({index * circle // min(limit, circle) for index in range(limit)}):
        if turn < circle:
            partners = ((one, (2 * turn - one) % circle) for one in range(circle))
            pairs = ((one, circle if one == other else other) for one, other in partners)
            yield [(one, other) for one, other in pairs if one < other < ends]


def typical_bandwidth(rates: Iterable[float]) -> float:
    """The upper quartile. One bad node in four has a part in half of all links."""
    ordered = sorted(rates)
    return ordered[len(ordered) * 3 // 4]


def slow_links(links: Sequence[Link], slow: float) -> set[Link]:
    """By its best look: a busy moment makes a good link slow, and nothing makes a bad one fast."""
    limit = slow * typical_bandwidth(link.bytes_per_s for link in links)
    return {link for link in links if link.best_bytes_per_s < limit}


def diagnose(links: Sequence[Link], names: Sequence[str], slow: float) -> list[Finding]:
    """A node is to blame for links that are slow to all its partners."""
    if not links:
        return []
    usual = typical_bandwidth(link.bytes_per_s for link in links)
    suspects = slow_links(links, slow)
    unexplained = set(suspects)
    sides: defaultdict[tuple[int, str], list[Link]] = defaultdict(list)
    for link in links:
        sides[link.sender, "sends"].append(link)
        sides[link.receiver, "receives"].append(link)
    accused = {side: own for side, own in sides.items() if len(own) > 1 and suspects >= set(own)}
    others = set(links).difference(*accused.values())
    # Between racks all links are slow. A node that met none of its own rack is no worse than that.
    thin = sorted(link.bytes_per_s for link in others & suspects)
    floor = slow * thin[len(thin) // 2] if len(thin) > WIDESPREAD * len(others) else math.inf
    blamed: defaultdict[int, list[str]] = defaultdict(list)
    for (end, verb), own in sorted(accused.items()):
        if (rate := median(link.bytes_per_s for link in own)) < floor:
            blamed[end].append(f"{verb} at {both_units(rate)}")
            unexplained -= set(own)
    beside = f"a typical link carries {both_units(usual)}"
    findings = [
        warning("slow_node", f"{names[end]} is slow: it {' and '.join(how)}, and {beside}.")
        for end, how in blamed.items()
    ]
    worst = sorted(unexplained, key=lambda link: (link.bytes_per_s, link.sender, link.receiver))
    for link in worst[:MAX_NAMED]:
        way = f"{names[link.sender]} to {names[link.receiver]}"
        message = f"The link from {way} carries {both_units(link.bytes_per_s)}, and {beside}."
        findings.append(warning("slow_link", message))
    if len(worst) > MAX_NAMED:
        message = (
            f"{len(worst) - MAX_NAMED} more of the {len(links)} links are slow. So many point to "
            "the topology, such as a thin uplink: see the heat map."
        )
        findings.append(warning("slow_link", message))
    if fast := [link for link in links if link.bytes_per_s > FAR_ABOVE * usual]:
        best = max(fast, key=lambda link: link.bytes_per_s)
        message = (
            f"{names[best.sender]} reaches {names[best.receiver]} at "
            f"{both_units(best.bytes_per_s)}, and {beside}. Unless those two are closer than most, "
            "most links are slow."
        )
        findings.append(warning("slow_fabric", message))
    return findings
