"""Deciding which ends of the links in a pairwise test are at fault.

An end is a node or, where nodes have several adapters, one local rank of a node. A route between
two ends is bad if its test failed, or if it is slow beside the other routes of the same test.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median, median_high
from typing import NamedTuple

from trainbench.network.links import typical_bandwidth
from trainbench.network.spec import FailureStatus

WIDESPREAD_SHARE = 0.25  # if more than this share of the routes is bad, the topology is the cause
FALSE_ALARM_RATE = 0.01  # how often bad routes that fall at random may get any end blamed


class End(NamedTuple):
    node: int
    local_rank: int | None = None  # None for the whole node


class Route(NamedTuple):
    sender: End
    receiver: End
    rate: float  # the median of the repeats
    best_rate: float
    failure: FailureStatus | None = None


class Trial:
    """Routes that were all measured in the same way, so that their rates can be compared."""

    def __init__(self, name: str, routes: list[Route], slow_fraction: float, both_ways: bool):
        """At least one route must have finished. `both_ways` says that they have no direction."""
        self.name, self.routes, self.both_ways = name, routes, both_ways
        self.slow_fraction = slow_fraction
        self.typical = typical_bandwidth(route.rate for route in routes if not route.failure)
        self.bad = {route for route in routes if route.best_rate < slow_fraction * self.typical}


class Blame(NamedTuple):
    """The evidence against one end in one trial."""

    end: End
    trial: Trial
    bad: list[Route]
    bad_pairs: int
    pairs: int
    # Set if every route is bad in a direction: "sends", "receives" or "runs", with its median rate.
    rates: dict[str, float]
    bad_elsewhere: float = 0  # the share of bad pairs among those without this end

    @property
    def severity(self) -> float:
        """The share of the typical rate that is lost, averaged over all pairs of this end."""
        lost = 1 - median(route.rate for route in self.bad) / self.trial.typical
        return lost * self.bad_pairs / self.pairs


def blame(trials: Sequence[Trial]) -> list[Blame]:
    """The ends at fault, worst first. An end appears once for each trial that shows it."""
    found = []
    for trial in trials:
        always_bad = list(_always_bad(trial))
        cleared = {route for evidence in always_bad for route in evidence.bad}
        blamed = {evidence.end for evidence in always_bad}
        often_bad = _often_bad(trial, cleared, FALSE_ALARM_RATE / len(trials))
        found += [*always_bad, *(each for each in often_bad if each.end not in blamed)]
    return sorted(found, key=lambda evidence: -evidence.severity)


def _always_bad(trial: Trial) -> Iterator[Blame]:
    """The ends that have several routes in one direction, all of them bad."""
    sends, receives = ("runs", "runs") if trial.both_ways else ("sends", "receives")
    by_direction: defaultdict[tuple[End, str], list[Route]] = defaultdict(list)
    for route in trial.routes:
        by_direction[route.sender, sends].append(route)
        by_direction[route.receiver, receives].append(route)
    all_bad = {
        key: routes
        for key, routes in by_direction.items()
        if len(routes) > 1 and trial.bad.issuperset(routes)
    }
    others = set(trial.routes).difference(*all_bad.values())
    # If links between racks are slow, so are all links of a node that had no partner in its own
    # rack. Such a node is blamed only if it is clearly slower than the other slow links.
    bad_rates = [route.rate for route in others & trial.bad]
    is_topology = len(bad_rates) > WIDESPREAD_SHARE * len(others)
    blame_below = trial.slow_fraction * median_high(bad_rates) if is_topology else math.inf
    rates: defaultdict[End, dict[str, float]] = defaultdict(dict)
    for (end, verb), routes in sorted(all_bad.items()):
        if (rate := median(route.rate for route in routes)) < blame_below:
            rates[end][verb] = rate
    for end, by_verb in rates.items():
        bad = [route for verb in by_verb for route in all_bad[end, verb]]
        pairs = len(set(map(_pair, bad)))
        yield Blame(end, trial, bad, pairs, pairs, by_verb)


def _often_bad(trial: Trial, cleared: set[Route], false_alarm_rate: float) -> Iterator[Blame]:
    """The ends that are in more of the bad pairs than chance explains, by Fisher's exact test.

    The two directions of a pair count once, since they seldom fail independently.
    """
    routes_of: defaultdict[End, list[Route]] = defaultdict(list)
    remaining = [route for route in trial.routes if route not in cleared]
    for route in remaining:
        routes_of[route.sender].append(route)
        routes_of[route.receiver].append(route)
    all_pairs, all_bad = len(set(map(_pair, remaining))), len(set(map(_pair, trial.bad - cleared)))
    for end, routes in routes_of.items():
        if not (bad := [route for route in routes if route in trial.bad]):
            continue
        pairs, bad_pairs = len(set(map(_pair, routes))), len(set(map(_pair, bad)))
        chance = _chance_of_at_least(bad_pairs, pairs, all_bad, all_pairs)
        # A single bad pair cannot say which of its two ends is at fault.
        if bad_pairs > 1 and chance * len(routes_of) < false_alarm_rate:
            elsewhere = (all_bad - bad_pairs) / (all_pairs - pairs)
            yield Blame(end, trial, bad, bad_pairs, pairs, {}, elsewhere)


def _pair(route: Route) -> frozenset[End]:
    return frozenset((route.sender, route.receiver))


def _chance_of_at_least(bad: int, drawn: int, all_bad: int, total: int) -> float:
    """The chance of this many bad pairs or more, among `drawn` pairs taken at random."""
    ways = sum(
        math.comb(all_bad, count) * math.comb(total - all_bad, drawn - count)
        for count in range(bad, drawn + 1)
    )
    return ways / math.comb(total, drawn)
