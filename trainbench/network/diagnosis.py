"""Turns a pairwise test into findings about slow nodes, adapters, rails and links."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from trainbench.config.units import both_units
from trainbench.core.findings import Finding, warning
from trainbench.core.ranges import hostlist
from trainbench.network.blame import Blame, End, Route, Trial, blame
from trainbench.network.links import Pairwise
from trainbench.network.spec import Link

FAST_LINK_FACTOR = 2.5  # a link this much faster than the typical one suggests that most are slow
MAX_LISTED = 20
ACROSS_RAILS = "transfers across rails"


class Diagnosis(NamedTuple):
    suspects: list[str]  # the hosts that are slow or have a slow adapter, worst first
    findings: list[Finding]  # those about the suspects come first, in the same order


def diagnose(pairwise: Pairwise, slow_fraction: float) -> Diagnosis:
    """Name what explains the slow and failed links, and then the slow links that remain."""
    trials = _trials(pairwise, slow_fraction)
    evidence = _without_ambiguous_nodes(blame(trials), pairwise)
    worst: dict[End, Blame] = {}
    for each in evidence:
        worst.setdefault(each.end, each)
    slow_rails = _slow_rails(worst, pairwise)
    by_node: defaultdict[int, list[Blame]] = defaultdict(list)
    for end, each in worst.items():
        if end.local_rank not in slow_rails:
            by_node[end.node].append(each)
    findings = [
        *(found for blamed in by_node.values() for found in _node_findings(blamed, pairwise)),
        *slow_rails.values(),
        *_slow_groups(trials, evidence, pairwise),
        *_slow_links(trials, evidence, pairwise),
        *_fabric_findings(trials, pairwise),
        *pairwise.findings,
    ]
    return Diagnosis([pairwise.ends[node] for node in by_node], findings)


def _trials(pairwise: Pairwise, slow_fraction: float) -> list[Trial]:
    """Links across rails pass more switches, so they are compared only with each other."""
    routes: defaultdict[str, list[Route]] = defaultdict(list)
    for link in pairwise.links:
        if not link.test or link.sender < link.receiver:  # nccl-tests' links are listed twice
            name = link.test or (ACROSS_RAILS if link.rail_shift else "")
            routes[name] += _routes(link, by_rank=bool(pairwise.adapters))
    return [
        Trial(name, found, slow_fraction, both_ways=name not in ("", ACROSS_RAILS))
        for name, found in routes.items()
        if not all(route.failure for route in found)
    ]


def _routes(link: Link, by_rank: bool) -> Iterator[Route]:
    if not by_rank:
        ends = End(link.sender), End(link.receiver)
        yield Route(*ends, link.bytes_per_s, link.best_bytes_per_s, link.failure)
        return
    for rank, rate in enumerate(link.by_rank):
        peer = (rank + link.rail_shift) % len(link.by_rank)
        yield Route(End(link.sender, rank), End(link.receiver, peer), rate, rate)


def _without_ambiguous_nodes(evidence: list[Blame], pairwise: Pairwise) -> list[Blame]:
    """Between just two nodes, a node that is slow on all rails makes the other look the same."""
    if len(pairwise.ends) > 2 or not pairwise.adapters:
        return evidence
    ranks_of = [{each.end for each in evidence if each.end.node == node} for node in (0, 1)]
    return [] if len(pairwise.adapters[0]) in map(len, ranks_of) else evidence


def _slow_rails(worst: dict[End, Blame], pairwise: Pairwise) -> dict[int, Finding]:
    """The local ranks that are slow on most nodes, which points at a switch and not at a node."""
    by_rank: defaultdict[int, list[Blame]] = defaultdict(list)
    for end, each in worst.items():
        if end.local_rank is not None:
            by_rank[end.local_rank].append(each)
    findings = {}
    for rank, blamed in by_rank.items():
        if len(blamed) > len(pairwise.ends) / 2:
            node = blamed[0].end.node
            message = (
                f"The rail of local rank {rank} is slow on {len(blamed)} of {len(pairwise.ends)} "
                f"nodes, so check its switches and settings. The worst adapter is "
                f"{pairwise.adapters[node][rank]} of {pairwise.ends[node]}: {_symptoms(blamed[0])}"
            )
            findings[rank] = warning("slow_rail", message)
    return findings


def _node_findings(blamed: Sequence[Blame], pairwise: Pairwise) -> Iterator[Finding]:
    """One finding for a whole node, or else one for each of its slow adapters."""
    node = blamed[0].end.node
    host = pairwise.ends[node]
    if not pairwise.adapters or len(blamed) == len(pairwise.adapters[node]):
        state = "is slow" if blamed[0].rates else "is suspect"
        extent = " on every adapter" if pairwise.adapters else ""
        yield warning("slow_node", f"{host} {state}{extent}: {_symptoms(blamed[0])}")
        return
    by_adapter: defaultdict[str, list[Blame]] = defaultdict(list)
    for each in blamed:
        by_adapter[pairwise.adapters[node][each.end.local_rank or 0]].append(each)
    for adapter, ranks in by_adapter.items():
        numbers = " and ".join(map(str, sorted(each.end.local_rank or 0 for each in ranks)))
        message = f"{host} has a slow adapter, {adapter} (local rank {numbers}): "
        yield warning("slow_adapter", message + _symptoms(ranks[0]))


def _symptoms(evidence: Blame) -> str:
    trial, failed = evidence.trial, sum(bool(route.failure) for route in evidence.bad)
    context = f"in {trial.name}, " if trial.name else ""
    if evidence.rates and not failed:
        rates = (f"{verb} at {both_units(rate)}" for verb, rate in evidence.rates.items())
        return f"{context}it {' and '.join(rates)}, and {_comparison(trial)}."
    counts = {"crashed or hung": failed, "slow": evidence.bad_pairs - failed}
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    text = f"{context}{evidence.bad_pairs} of its {evidence.pairs} pairs were bad ({kinds})"
    if evidence.rates:
        return f"{text}."
    return f"{text}, against {evidence.bad_elsewhere:.0%} of the other pairs."


def _comparison(trial: Trial) -> str:
    is_whole_node = trial.routes[0].sender.local_rank is None
    return f"a typical {'link' if is_whole_node else 'rank'} carries {both_units(trial.typical)}"


def _slow_groups(
    trials: Sequence[Trial], evidence: Sequence[Blame], pairwise: Pairwise
) -> Iterator[Finding]:
    """Name the groups of nodes, such as racks, between which every link is slow."""
    blamed = {each.end.node for each in evidence}
    for trial in trials:
        routes = [
            route
            for route in trial.routes
            if not route.failure and blamed.isdisjoint([route.sender.node, route.receiver.node])
        ]
        groups = _joined_by(route for route in routes if route not in trial.bad)
        group_of = {node: number for number, group in enumerate(groups) for node in group}
        between = [
            route
            for route in routes
            if route.sender.node in group_of
            and route.receiver.node in group_of
            and group_of[route.sender.node] != group_of[route.receiver.node]
        ]
        if len(between) > 1:
            names = [hostlist(pairwise.ends[node] for node in group) for group in groups]
            more = "; and more" if len(groups) > MAX_LISTED else ""
            middle = sorted(between, key=lambda route: route.rate)[len(between) // 2]
            message = (
                f"There are {len(groups)} groups that are slow to each other "
                f"({'; '.join(names[:MAX_LISTED])}{more}), so look at what joins them. The median "
                f"between groups is {_rate_in(middle, trial)}."
            )
            yield warning("slow_groups", message)
            return  # other trials would only show the same again


def _joined_by(routes: Iterable[Route]) -> list[list[int]]:
    """The groups of nodes that these routes connect, directly or through other nodes."""
    group_of: dict[int, set[int]] = {}
    for route in routes:
        ends = route.sender, route.receiver
        one, other = (group_of.setdefault(end.node, {end.node}) for end in ends)
        if one is not other:
            one |= other
            group_of |= dict.fromkeys(other, one)
    return [sorted(group) for node, group in sorted(group_of.items()) if node == min(group)]


def _slow_links(
    trials: Sequence[Trial], evidence: Sequence[Blame], pairwise: Pairwise
) -> Iterator[Finding]:
    """The worst slow route of each pair of nodes that no blamed end explains."""
    explained = {(each.end, verb) for each in evidence for verb in each.rates or ["runs"]}
    slow = [
        (route, trial)
        for trial in trials
        for route in sorted(trial.bad)
        if not route.failure  # the test that failed has a finding of its own
        and explained.isdisjoint([(route.sender, "sends"), (route.receiver, "receives")])
        and explained.isdisjoint([(route.sender, "runs"), (route.receiver, "runs")])
    ]
    worst: dict[tuple[int, int], tuple[Route, Trial]] = {}
    for route, trial in sorted(slow, key=lambda item: item[0].rate / item[1].typical):
        worst.setdefault((route.sender.node, route.receiver.node), (route, trial))
    for route, trial in list(worst.values())[:MAX_LISTED]:
        sender, receiver = _name(route.sender, pairwise), _name(route.receiver, pairwise)
        ends = f"between {sender} and" if trial.both_ways else f"from {sender} to"
        message = f"The link {ends} {receiver} carries {_rate_in(route, trial)}."
        yield warning("slow_link", message)
    if len(worst) > MAX_LISTED:
        message = (
            f"{len(worst) - MAX_LISTED} more links are slow. The likely cause is the topology, "
            "such as an oversubscribed uplink. See the heat map."
        )
        yield warning("slow_link", message)


def _fabric_findings(trials: Sequence[Trial], pairwise: Pairwise) -> Iterator[Finding]:
    """Signs that the typical link itself is slow."""
    by_name = {trial.name: trial for trial in trials}
    along, across = by_name.get(""), by_name.get(ACROSS_RAILS)
    if along and across and across.typical < along.slow_fraction * along.typical:
        message = (
            f"A typical rank carries {both_units(across.typical)} across rails, and "
            f"{both_units(along.typical)} along its own. The switches between the rails are "
            "oversubscribed or faulty."
        )
        yield warning("slow_cross_rail", message)
    for trial in trials:
        best = max(trial.routes, key=lambda route: route.rate)
        if best.rate > FAST_LINK_FACTOR * trial.typical:
            message = (
                f"{_name(best.sender, pairwise)} reaches {_name(best.receiver, pairwise)} at "
                f"{_rate_in(best, trial)}. Either those two have a shorter path than the rest, "
                "such as a shared switch, or most links are slow."
            )
            yield warning("slow_fabric", message)


def _rate_in(route: Route, trial: Trial) -> str:
    context = f" in {trial.name}" if trial.name else ""
    return f"{both_units(route.rate)}{context}, and {_comparison(trial)}"


def _name(end: End, pairwise: Pairwise) -> str:
    host = pairwise.ends[end.node]
    if end.local_rank is None:
        return host
    return f"{host} ({pairwise.adapters[end.node][end.local_rank]})"
