"""Judges devices against their peers and against what their hardware should give."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from trainbench.core.findings import Finding, error, note, warning
from trainbench.core.ranges import hostlist
from trainbench.health.figures import FIGURES, value_text
from trainbench.health.result import Fault, Reading, Typical
from trainbench.network.links import typical_bandwidth as upper_quartile

Value = TypeVar("Value")


class Device(NamedTuple):
    """What is compared with others of its kind: one GPU, or a whole node."""

    host: str
    kind: str
    gpu: int | None = None

    @property
    def owner(self) -> str:
        """The start of a sentence about something that it has."""
        return "Its" if self.gpu is None else f"GPU {self.gpu}'s"


class Expected(NamedTuple):
    value: float
    floor: float  # a kind of node is too slow below this
    source: str


class Tally:
    """The best that each device has done in the rounds so far.

    A device is compared with the upper quartile of its peers in the same round, so a moment that
    slows all of them blames none. Noise only ever slows a device, so one good round clears it.
    """

    def __init__(
        self,
        tolerance: Callable[[str], float],  # by figure
        expected: Callable[[str, str], Expected | None],  # by kind and figure
    ) -> None:
        self._tolerance, self._expected = tolerance, expected
        self._best: defaultdict[str, dict[Device, Reading]] = defaultdict(dict)
        self._rounds = Counter[str]()
        self.typical: dict[tuple[str, str], Typical] = {}

    def add(self, figure: str, values: Mapping[Device, float]) -> None:
        self._rounds[figure] += 1
        for kind, peers in _by_kind(values).items():
            typical, best = upper_quartile(peers.values()), self._best[figure]
            for device, value in peers.items():
                if device not in best or value / typical > best[device].share:
                    best[device] = Reading(value=value, share=value / typical, gpu=device.gpu)
            if (kind, figure) not in self.typical or typical > self.typical[kind, figure].value:
                expected = self._expected(kind, figure)
                self.typical[kind, figure] = Typical(
                    kind=kind,
                    figure=figure,
                    value=typical,
                    peers=len(peers),
                    expected=expected.value if expected else None,
                    source=expected.source if expected else None,
                    is_too_slow=bool(expected and typical < expected.floor),
                )

    def _slow(self, figure: str) -> dict[Device, Reading]:
        limit = 1 - self._tolerance(figure)
        return {device: one for device, one in self._best[figure].items() if one.share < limit}

    def is_below_expected(self, figure: str) -> bool:
        return any(one.is_too_slow for one in self.typical.values() if one.figure == figure)

    def is_in_doubt(self, figure: str, hosts: Sequence[str]) -> bool:
        """Whether one of these hosts, or a whole kind of node, has been slow in every round."""
        slow = {device.host for device in self._slow(figure)}
        return not slow.isdisjoint(hosts) or self.is_below_expected(figure)

    def faults(self, figure: str) -> Iterator[Fault]:
        """The slowest device of each node that has been slow in every round."""
        worst = sorted(self._slow(figure).items(), key=lambda item: -item[1].share)
        for device, one in {device.host: (device, one) for device, one in worst}.values():
            evidence = (
                f"{device.owner} {FIGURES[figure].title} is {value_text(figure, one.value)}, "
                f"{one.share:.0%} of its peers', in the best of {self._rounds[figure]} rounds."
            )
            code = FIGURES[figure].code
            yield Fault(
                host=device.host, code=code, evidence=evidence, figure=figure, share=one.share
            )

    def readings(self) -> dict[str, dict[str, Reading]]:
        """By host and figure. Where a node has several devices, the slowest stands for it."""
        found: defaultdict[str, dict[str, Reading]] = defaultdict(dict)
        for figure, best in self._best.items():
            for device, one in sorted(best.items(), key=lambda item: -item[1].share):
                found[device.host][figure] = one
        return found

    def findings(self) -> Iterator[Finding]:
        """Kinds of node that are slow as a whole, and figures that nothing could be set against."""
        unjudged = defaultdict(list)
        for (kind, figure), one in self.typical.items():
            if one.expected and one.is_too_slow:
                hosts = hostlist(peer.host for peer in self._best[figure] if peer.kind == kind)
                message = (
                    f"The {FIGURES[figure].title} is low everywhere on {hosts or 'the cluster'} "
                    f"({kind}): {value_text(figure, one.value)}, which is "
                    f"{one.value / one.expected:.0%} of the {value_text(figure, one.expected)} "
                    f"expected from {one.source}. Look for a cause that these nodes share."
                )
                yield error("slow_cluster", message)
            elif one.peers == 1 and not one.expected and figure != "all_reduce":
                unjudged[kind].append(FIGURES[figure].title)
            elif figure == "matmul" and not one.expected:
                message = (
                    f'No table has the matmul rate of "{kind}", so a slowdown of all these nodes '
                    "would go unnoticed. Set expected= to a table or an earlier acceptance."
                )
                yield note("not_judged", message)
        for kind, titles in unjudged.items():
            message = (
                f"The only node with {kind} is not fully judged: it has no peer and no expected "
                f"value for its {', '.join(titles)}, so these were only measured."
            )
            yield warning("not_judged", message)


def _by_kind(values: Mapping[Device, Value]) -> dict[str, dict[Device, Value]]:
    by_kind: defaultdict[str, dict[Device, Value]] = defaultdict(dict)
    for device, value in values.items():
        by_kind[device.kind][device] = value
    return by_kind


def corruption(fingerprints: Mapping[Device, Sequence[str]]) -> Iterator[Fault | Finding]:
    """Name the devices whose training differs from that of most others of their kind.

    Each device has trained more than once, so one that differs from itself is outvoted even where
    there are only two. A single wrong run is enough, because corruption is often rare.
    """
    for kind, peers in _by_kind(fingerprints).items():
        votes = Counter(run for runs in peers.values() for run in runs).most_common(2)
        if len(votes) == 1:
            continue
        (right, most), (_, second) = votes
        if most == second:
            hosts_by_result = defaultdict(list)
            for device, runs in peers.items():
                hosts_by_result[tuple(runs)].append(device.host)
            groups = " against ".join(map(hostlist, list(hosts_by_result.values())[:4]))
            message = (
                f"The same seeded training steps gave different results on {kind} ({groups}), and "
                "no result is the most common. Some device computes wrongly. To find which, run "
                "the acceptance with more nodes of this kind."
            )
            yield error("corruption", message)
            continue
        agreeing = sum(set(runs) == {right} for runs in peers.values())
        for device, runs in peers.items():
            if wrong := sum(run != right for run in runs):
                evidence = (
                    f"{device.owner} result of the same seeded training steps differs from that of "
                    f"{agreeing:,} of its {len(peers) - 1:,} peers, in {wrong} of {len(runs)} runs."
                )
                yield Fault(host=device.host, code="corruption", evidence=evidence)
