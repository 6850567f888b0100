"""One cycle of an acceptance: every check in turn, from single devices to the whole cluster."""

from collections.abc import Sequence
from datetime import UTC, datetime

from trainbench.core.findings import warning
from trainbench.health import figures
from trainbench.health.cluster_checks import ClusterChecks
from trainbench.health.fleet import Fleet, on_nodes
from trainbench.health.judging import Expected, Tally
from trainbench.health.node_checks import NodeChecks
from trainbench.health.plan import LARGE_MODEL_BYTES, AcceptPlan
from trainbench.health.result import Cycle, Training, Typical
from trainbench.scaling.bench.memory import bytes_per_rank

# A burn-in holds these figures to those of its first cycle. The others depend on other users.
STEADY_FIGURES = ("matmul", "memory", "host_copy", "in_node")


class CycleRun:
    def __init__(self, plan: AcceptPlan, fleet: Fleet, at_first: Sequence[Typical]) -> None:
        """`at_first` has the figures of the first cycle, if this is a later one."""
        self._plan, self._fleet, self._at_first = plan, fleet, at_first
        self._pool, self._journal = fleet.pool, fleet.journal
        self._tally = Tally(self._tolerance, self._expected)
        self._nodes = NodeChecks(plan, fleet, self._tally)
        self._cluster = ClusterChecks(plan, fleet, self._tally, self._nodes.node)
        self._summaries: dict[str, str | None] = {}
        self._training: Training | None = None
        self._system: dict[str, str] = {}

    def run(self) -> Cycle:
        started, fleet = datetime.now(UTC), self._fleet
        self._stage("the start")
        fleet.start()
        self._nodes.run_hook("before_run")
        self._stage("doctor's checks")
        if self._nodes.survey():
            self._check()
        self._nodes.run_hook("after_run")
        readings, typical = self._tally.readings(), list(self._tally.typical.values())
        unapplied = figures.unapplied(self._plan.site_entries, typical)
        return Cycle(
            started=started,
            seconds=self._journal.seconds,
            rounds=fleet.rounds,
            kinds={host: self._nodes.node(host).kind for host in fleet.alive if host in readings},
            readings={
                host: readings[host] for host in self._journal.progress.hosts if readings[host]
            },
            typical=typical,
            training=self._training,
            checks={name: text for name, text in self._summaries.items() if text},
            system=self._system,
            findings=[*unapplied, *self._tally.findings(), *fleet.findings],
        )

    def _check(self) -> None:
        nodes, cluster, summaries = self._nodes, self._cluster, self._summaries
        self._choose_model()
        nodes.read_counters()
        doctors = cluster.run_doctor()
        summaries |= doctors or {}
        self._stage("the timing of the devices")
        nodes.time_devices()
        self._stage("the search for silent data corruption")
        summaries["corruption"] = nodes.look_for_corruption()
        self._stage("the timing of the storage")
        nodes.time_storage()
        if doctors:
            self._stage("the pairwise sweep")
            cluster.time_links()
            self._stage("the collectives of all nodes")
            summaries["collectives"] = cluster.time_collectives()
            self._stage("the short training")
            self._training = cluster.train()
            self._add_costs()
        else:
            message = "Links, collectives and training were not timed, as doctor's checks failed."
            self._fleet.findings.append(warning("not_checked", message))
        self._stage("the reading of the error counters")
        summaries["error counters"] = nodes.compare_counters()

    def _stage(self, name: str) -> None:
        self._pool.poll()
        self._journal.update(stage=name)

    def _choose_model(self) -> None:
        config, larger = self._plan.config, self._plan.larger_model
        self._pool.use(self._fleet.alive)
        self._system = self._pool.system().facts
        if larger and (bytes_per_rank(config, self._pool.surveys()) or 0) >= LARGE_MODEL_BYTES:
            model = on_nodes(config.replace(benchmark=larger), self._pool.config.nodes).benchmark
            self._pool.resources = self._pool.config.replace(benchmark=model)

    def _add_costs(self) -> None:
        faults = self._journal.progress.faults
        if self._training and any(fault.share and not fault.slowdown for fault in faults):
            from trainbench.health.cost import with_slowdowns  # SciPy is slow to import

            kind = self._nodes.node(self._pool.nodes().hosts()[0]).kind
            typical = {
                one.figure: one.value for one in self._tally.typical.values() if one.kind == kind
            }
            job, system = on_nodes(self._pool.config, self._plan.config.nodes), self._pool.system()
            self._journal.update(
                faults=with_slowdowns(faults, self._training, job, system, typical)
            )

    def _tolerance(self, figure: str) -> float:
        return figures.tolerance_of(figure, self._plan.config.device, self._plan.options.tolerance)

    def _expected(self, kind: str, figure: str) -> Expected | None:
        """The strictest of what the tables, the adapters and the first cycle lead one to expect."""
        found, own_floor = [], 1 - self._tolerance(figure)
        if entry := figures.entry_for(self._plan.expected, kind, figure):
            floor = figures.PUBLISHED_FLOOR if entry.is_published else own_floor
            found.append(Expected(entry.value, floor * entry.value, entry.source))
        elif figure in ("send", "receive") and (rate := self._adapters_rate()):
            found.append(Expected(rate, figures.PUBLISHED_FLOOR * rate, figures.ADAPTER_SOURCE))
        found += [
            Expected(one.value, own_floor * one.value, "the first cycle of this burn-in")
            for one in self._at_first
            if (one.kind, one.figure) == (kind, figure) and figure in STEADY_FIGURES
        ]
        return max(found, key=lambda one: one.floor, default=None)

    def _adapters_rate(self) -> float:
        """What a node of the last sweep should carry, by the RDMA adapters that its GPUs use."""
        if self._pool.has_used_tcp():
            return 0
        rates = sorted(
            sum(one.gbit_per_s for one in survey.adapters if one.name in used)
            for survey in self._pool.surveys()
            for used in [{placement.adapter for placement in survey.placements}]
        )
        return figures.ADAPTER_EFFICIENCY * rates[len(rates) // 2] * 1e9 / 8
