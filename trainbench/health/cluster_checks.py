"""The checks in which nodes work together: `doctor`'s, the links, collectives and training."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median_high

from trainbench.config.study import Net, Sweep
from trainbench.config.units import both_units
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error, has_error, note, warning
from trainbench.health.doctor import Check, check_nodes
from trainbench.health.fleet import Fleet
from trainbench.health.judging import Device, Tally
from trainbench.health.plan import AcceptPlan
from trainbench.health.result import Fault, Training
from trainbench.launch.nodes import Failure
from trainbench.network.diagnosis import diagnose
from trainbench.network.fabric import fabric_of
from trainbench.network.links import Pairwise, schedule, typical_bandwidth
from trainbench.network.probe import pairwise, shortfall, sweep
from trainbench.network.spec import Row, bus_bandwidth
from trainbench.scaling.bench.launching import launch_once
from trainbench.scaling.bench.plan import Measurement
from trainbench.scaling.bench.point import performance_of
from trainbench.scaling.bench.spec import LaunchSpec

MIN_PARTNERS = 3
BEYOND_DOUBT = 0.25  # a link below this share of the typical one needs no second sweep
COLLECTIVES = {"cpu": (2**21, 4), "cuda": (2**30, 20)}  # the message size and the iterations
STEPS = {"cpu": 5, "cuda": 50}
# These findings say that slow links may be how the network was built.
TOPOLOGY_CODES = {"slow_groups", "slow_fabric"}


class ClusterChecks:
    def __init__(
        self, plan: AcceptPlan, fleet: Fleet, tally: Tally, node: Callable[[str], Device]
    ) -> None:
        self._plan, self._fleet, self._tally, self._node = plan, fleet, tally, node
        self._pool, self._device = fleet.pool, plan.config.device

    def run_doctor(self) -> dict[str, str] | None:
        """What each of `doctor`'s checks says, or None if the nodes cannot work together at all."""

        def run() -> list[Check]:
            # The adapters have already been judged, node by node.
            found = [one for one in check_nodes(self._pool, None) if one.name != "adapters"]
            if failed := next((one for one in found if one.exit_code), None):
                kind = BadInput if failed.exit_code == BadInput.exit_code else Failure
                raise kind(failed.text)
            return found

        if not (found := self._fleet.together("doctor's all-reduce", self._fleet.alive, run)):
            return None
        self._fleet.findings += [finding for check in found for finding in check.findings]
        return {check.name: check.text for check in found}

    def time_links(self) -> None:
        """Sweep the pairs of nodes that have the same GPUs, as others may have other adapters."""
        if self._plan.config.nodes == 1:
            self._fleet.findings.append(note("not_checked", "One node has no network to check."))
            return
        groups = defaultdict(list)
        for host in self._fleet.alive:
            groups[self._node(host).kind if self._device == "cuda" else ""].append(host)
        for kind, hosts in groups.items():
            self._time_links_among(hosts, f"the pairwise sweep of {kind or 'all nodes'}")

    def _time_links_among(self, hosts: list[str], name: str) -> None:
        fleet = self._fleet
        net = Net(pair_rounds=max(math.ceil(math.log2(len(hosts))), MIN_PARTNERS))
        if self._device == "cpu":
            net = net.replace(pair_size=COLLECTIVES["cpu"][0] // self._plan.config.local_ranks)

        def measure(hosts: list[str]) -> Pairwise | None:
            if found := fleet.together(name, hosts, lambda: pairwise(self._pool, net), fewest=2):
                fleet.rounds += len(schedule(len(found.ends), 1, net.pair_rounds, False))
                self._add_rates(found)
            return found

        if not (first := measure(hosts)):
            return
        typical = typical_bandwidth(link.bytes_per_s for link in first.links)
        shares = (link.best_bytes_per_s / typical for link in first.links)
        is_doubtful = any(BEYOND_DOUBT < share < net.slow for share in shares)
        second = measure(hosts) if is_doubtful or self._tally.is_below_expected("send") else None
        found = _best_of(first, second) if second else first
        self._blame_nodes(found, net.slow)
        healthy = [host for host in hosts if host in fleet.healthy]
        # A faulty node can slow the transfers that run at the same time as its own.
        is_suspect = healthy != hosts and has_error(self._other_findings(found, net.slow))
        if is_suspect and (without_faulty := measure(healthy)):
            found = _best_of(without_faulty, found)
        fleet.findings += self._other_findings(found, net.slow)

    def _add_rates(self, found: Pairwise) -> None:
        sent, received = defaultdict(list), defaultdict(list)
        along_rails = [link for link in found.links if not link.rail_shift]
        typical = typical_bandwidth(link.bytes_per_s for link in along_rails)
        for link in along_rails:
            # As in the diagnosis, one good repeat clears a link, but does not raise the standard.
            rate = max(link.bytes_per_s, min(link.best_bytes_per_s, typical))
            sent[link.sender].append(rate)
            received[link.receiver].append(rate)
        for figure, rates in (("send", sent), ("receive", received)):
            values = {self._node(found.ends[end]): median_high(rates[end]) for end in rates}
            self._tally.add(figure, values)

    def _blame_nodes(self, found: Pairwise, slow: float) -> None:
        diagnosis, readings, faults = diagnose(found, slow), self._tally.readings(), []
        for host in diagnosis.suspects:
            own = [one for one in diagnosis.findings if one.message.startswith(f"{host} ")]
            figure = min(("send", "receive"), key=lambda name: readings[host][name].share)
            evidence = " ".join(f"In the pairwise sweep, {one.message}" for one in own)
            share = readings[host][figure].share
            faults.append(
                Fault(host=host, code="slow_link", evidence=evidence, figure=figure, share=share)
            )
        self._fleet.journal.add(faults)

    def _other_findings(self, found: Pairwise, slow: float) -> list[Finding]:
        """Judge the links between healthy nodes. A faulty node explains its own slow links."""
        healthy = set(self._fleet.healthy)
        ends = {end for end, host in enumerate(found.ends) if host in healthy}
        links = [link for link in found.links if {link.sender, link.receiver} <= ends]
        others = diagnose(found._replace(links=links), slow).findings
        single_links = sum(one.code == "slow_link" for one in others)
        is_topology = single_links > len(ends) or any(one.code in TOPOLOGY_CODES for one in others)
        failing = ["slow_rail"] if is_topology else ["slow_rail", "slow_link"]
        return [one.replace(level="error") if one.code in failing else one for one in others]

    def time_collectives(self) -> str | None:
        """Time collectives on all healthy nodes, and return a summary."""
        if self._plan.config.nodes == 1:
            if self._plan.config.launcher.min_busbw:
                message = "launcher.min_busbw was not applied, as it needs at least two nodes."
                self._fleet.findings.append(warning("not_checked", message))
            return None
        size, iterations = COLLECTIVES[self._device]
        names = ["all_reduce", "all_gather", "reduce_scatter"]
        settings = Sweep.model_validate(
            {"collectives": names, "sizes": [size], "iterations": iterations}
        )

        def run() -> list[Row]:
            rows = sweep(self._pool, settings)
            if wrong := sum(row.wrong or 0 for row in rows):
                raise Failure(f"The collectives gave {wrong:,} wrong values.")
            return rows

        required = self._plan.config.launcher.min_busbw or 0
        for _ in range(2):  # one busy moment must not fail the cluster
            name, hosts = "the collectives of all nodes", self._fleet.healthy
            rows = self._fleet.together(name, hosts, run, fewest=2) or []
            if not rows:
                return None
            fabric = fabric_of(rows, self._plan.config.backend)
            whole = Device("all nodes", self._node(hosts[0]).kind)
            self._tally.add("all_reduce", {whole: bus_bandwidth(rows) or 0})
            is_short = (fabric.busbw or 0) < required
            if not (is_short or self._tally.is_below_expected("all_reduce")):
                break
        if is_short:
            self._fleet.findings.append(error("slow_cluster", f"{shortfall(fabric, required)}."))
        rates = (f"{row.collective} {both_units(row.busbw_bytes_per_s)}" for row in rows)
        return f"busbw on {rows[0].ranks:,} ranks: {', '.join(rates)}"

    def train(self) -> Training | None:
        """Time training steps on the healthy nodes of the commonest kind."""
        by_kind = defaultdict(list)
        for host in self._fleet.healthy:
            by_kind[self._node(host).kind].append(host)

        def run() -> Measurement:
            spec = LaunchSpec(config=self._pool.config, steps=STEPS[self._device])
            found = launch_once(self._pool, spec, None)
            if not (found.launch and found.launch.is_loss_finite):
                raise Failure(found.message or "The loss is not finite.")
            return found

        hosts: Sequence[str] = max(by_kind.values(), key=len, default=[])
        found = self._fleet.together("the short training", hosts, run)
        if not (found and found.launch):
            return None
        config, seconds = self._pool.config, found.launch.step_seconds
        performance = performance_of([found.launch], config, found.system, seconds)
        if reasons := {why for node in found.power for why in node.throttled_by} - {"power_cap"}:
            message = f"GPUs were slowed down in training, by: {', '.join(sorted(reasons))}."
            self._fleet.findings.append(warning("throttled", message))
        devices = config.ranks if self._device == "cuda" else config.nodes
        tokens = performance.tokens_per_s
        return Training(
            model=config.benchmark.name,
            nodes=config.nodes,
            step_seconds=seconds,
            tokens_per_s_per_device=tokens / devices if tokens else None,
            utilisation=performance.utilisation,
        )


def _best_of(first: Pairwise, second: Pairwise) -> Pairwise:
    """The second sweep, in which a link is slow only if it was slow in the first one too."""

    def key(found: Pairwise, sender: int, receiver: int, shift: int) -> tuple[str, str, int]:
        return found.ends[sender], found.ends[receiver], shift

    earlier = {key(first, one.sender, one.receiver, one.rail_shift): one for one in first.links}
    links = []
    for link in second.links:
        other = earlier.get(key(second, link.sender, link.receiver, link.rail_shift), link)
        best = max(link.best_bytes_per_s, other.best_bytes_per_s)
        by_rank = list(map(max, link.by_rank, other.by_rank))
        links.append(link.replace(best_bytes_per_s=best, by_rank=by_rank))
    return second._replace(links=links)
