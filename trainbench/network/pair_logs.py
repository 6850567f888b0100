"""Gathers nccl-tests runs on pairs of nodes into matrices of links, as a pairwise test gives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median, mode
from typing import NamedTuple

from trainbench.network.fabric import proven_rate
from trainbench.network.links import Pairwise
from trainbench.network.result import NetPoint
from trainbench.network.spec import FailureStatus, Link, Row
from trainbench.report.text import plural

HostPair = tuple[str, str]


class PairTest(NamedTuple):
    """One test of nccl-tests on exactly two hosts."""

    hosts: HostPair  # in alphabetical order
    collective: str
    ranks: int
    rows: Sequence[Row]
    failure: FailureStatus | None

    @property
    def kind(self) -> str:
        """Only tests of the same kind have rates that can be compared."""
        return f"{self.collective} on {plural(self.ranks // 2, 'rank')} per node"


def pairwise_of(tests: Sequence[PairTest]) -> Iterator[Pairwise]:
    """The links of each cluster of at least three hosts."""
    for hosts in _clusters({test.hosts for test in tests}):
        index = {host: number for number, host in enumerate(hosts)}
        by_kind: defaultdict[str, list[PairTest]] = defaultdict(list)
        for test in sorted(tests, key=lambda test: (test.ranks, test.collective)):
            if test.hosts[0] in index:
                by_kind[test.kind].append(test)
        links = [link for same_kind in by_kind.values() for link in _links(same_kind, index)]
        if len(hosts) > 2 and links:
            yield Pairwise(hosts, links)


def _clusters(pairs: set[HostPair]) -> list[list[str]]:
    """Group the hosts that pairs connect, so that two clusters in one folder are judged apart.

    Pairs that share no host with any other, as in a single round of tests, form one cluster.
    """
    connected: dict[str, set[str]] = {}
    for first, second in pairs:
        if second not in connected.get(first, ()):
            merged = connected.get(first, {first}) | connected.get(second, {second})
            connected |= dict.fromkeys(merged, merged)
    distinct = sorted(sorted(hosts) for host, hosts in connected.items() if host == min(hosts))
    in_lone_pairs = sorted(host for hosts in distinct if len(hosts) == 2 for host in hosts)
    return [*(hosts for hosts in distinct if len(hosts) > 2), in_lone_pairs]


def _links(tests: Sequence[PairTest], index: dict[str, int]) -> Iterator[Link]:
    """A link each way for every pair, at the largest size that most of the tests ended with."""
    last_sizes = [max(row.bytes for row in test.rows) for test in tests if test.rows]
    size = mode(last_sizes) if last_sizes else None
    repeats: defaultdict[HostPair, list[PairTest]] = defaultdict(list)
    for test in tests:
        repeats[test.hosts].append(test)
    if len(repeats) < 2:  # one pair has nothing to be compared with
        return
    for hosts, runs in repeats.items():
        rates = [proven_rate(row) for run in runs for row in run.rows if row.bytes == size]
        failure = runs[0].failure if all(run.failure for run in runs) else None
        if not (rates or failure):
            continue
        for sender, receiver in (hosts, hosts[::-1]):
            yield Link(
                sender=index[sender],
                receiver=index[receiver],
                bytes_per_s=median(rates or [0]),
                best_bytes_per_s=max(rates, default=0),
                test=runs[0].kind,
                failure=failure,
            )


def matrix_points(pairwise: Pairwise) -> Iterator[NetPoint]:
    """A point without rows for each kind of test, which holds its matrix."""
    hosts = list(pairwise.ends)
    for kind in dict.fromkeys(link.test for link in pairwise.links):
        yield NetPoint(
            name=f"Pairs of {hosts[0]} to {hosts[-1]}, {kind}",
            nodes=len(hosts),
            ranks=0,
            backend="nccl-tests",
            hosts=hosts,
            busbw_bytes_per_s=None,
            ends=hosts,
            links=[link for link in pairwise.links if link.test == kind],
        )
