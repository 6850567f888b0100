"""The checks that each node makes on its own: survey, counters, speed, corruption and storage."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trainbench.config.identity import differences
from trainbench.core.findings import Finding, error, note, warning
from trainbench.core.ranges import hostlist
from trainbench.health import spec
from trainbench.health.fleet import Fleet, on_nodes
from trainbench.health.judging import Device, Tally, corruption
from trainbench.health.plan import AcceptPlan
from trainbench.health.result import Fault
from trainbench.health.spec import Counters, DeviceReport, DeviceSpec, StorageReport, StorageSpec
from trainbench.launch.node_report import adapter_problems
from trainbench.launch.protocol import Rendezvous, Task
from trainbench.launch.rendezvous import LOOPBACK
from trainbench.launch.surviving_nodes import Outcome
from trainbench.launch.system import MIXED
from trainbench.launch.topology import Survey
from trainbench.report.text import plural

MAX_ROUNDS = 4  # a device is named only if it is slow in this many rounds in a row
# The file that each node reads, and for how long. All nodes together write no more than the limit.
STORAGE = {"cpu": (2**25, 0.15), "cuda": (2**30, 3)}
MAX_STORAGE_BYTES, MIN_FILE_BYTES = 2**36, 2**25
MAX_LISTED = 5


class NodeChecks:
    def __init__(self, plan: AcceptPlan, fleet: Fleet, tally: Tally) -> None:
        self._plan, self._fleet, self._tally = plan, fleet, tally
        self._pool, self._journal = fleet.pool, fleet.journal
        self._on_gpus = plan.config.device == "cuda"
        self._counters_before: dict[str, Counters] = {}

    def _on_each(self, name: str, task: Task, *, is_timed: bool = False) -> dict[str, Any]:
        turns = self._turns() if is_timed else [self._fleet.alive]
        found = self._fleet.apart(name, turns, partial(self._fleet.outcomes, task=task))
        return {host: values[0] for host, values in found.items()}

    def _turns(self) -> list[list[str]]:
        """The groups of hosts that can be timed at once.

        That is all of them, except where containers or virtual hosts share a machine's cores.
        """
        turns, earlier = defaultdict(list), Counter[str]()
        for host in self._fleet.alive:
            counters = None if self._on_gpus else self._counters_before.get(host)
            machine = (counters.machine if counters else "") or host
            turns[earlier[machine]].append(host)
            earlier[machine] += 1
        return list(turns.values())

    def _on_devices(
        self, function: str, hosts: list[str], figures: Sequence[str] = ()
    ) -> dict[str, Outcome]:
        ports = self._fleet.outcomes(hosts, Task(function="trainbench.launch.rendezvous:free_port"))
        alive = set(self._fleet.alive)
        free = {host: one.values[0] for host, one in ports.items() if one.values and host in alive}
        if not free:
            return ports
        self._pool.use(list(free))
        config = self._pool.config
        task = Task(
            function=function,
            argument=DeviceSpec(
                config=on_nodes(config, 1), ports=list(free.values()), figures=list(figures)
            ),
            processes=config.local_ranks,
            prefix=config.launcher.bind,
            rendezvous=Rendezvous(address=LOOPBACK, port=0),
        )
        return ports | self._fleet.outcomes(list(free), self._pool.with_bindings(task))

    def node(self, host: str) -> Device:
        config, hardware = self._plan.config, self._pool.surveyed[host].system.hardware
        if self._on_gpus:
            return Device(host, f"{config.local_ranks} x {hardware['gpu']}")
        ranks = "1 rank" if config.local_ranks == 1 else f"{config.local_ranks} ranks"
        return Device(host, f"{ranks} on {hardware['cpu']}")

    def _device(self, host: str, local_rank: int) -> Device:
        """A rank's GPU or, since the ranks of a CPU node share its cores, that node."""
        node = self.node(host)
        if not self._on_gpus:
            return node
        gpu = self._pool.surveyed[host].placements[local_rank].gpu
        kind = f"{self._plan.config.local_ranks} x {gpu.name}" if MIXED in node.kind else node.kind
        return Device(host, kind, gpu.index)

    def run_hook(self, key: str) -> None:
        if lines := getattr(self._plan.config.launcher, key):
            self._on_each(f"launcher.{key}", Task(command=["bash", "-ec", "\n".join(lines)]))

    def survey(self) -> bool:
        """Give up the nodes that lack a GPU or run other software. Return whether any is left."""
        config = self._pool.config
        task = Task(function="trainbench.series.node:survey", argument=config)
        answers = self._on_each("the survey", task)
        surveys = {host: Survey.model_validate(answer) for host, answer in answers.items()}
        if not surveys:
            return False
        self._pool.surveyed = surveys
        software = Counter(tuple(one.system.software.items()) for one in surveys.values())
        usual, unfit = dict(software.most_common(1)[0][0]), []
        for host, one in surveys.items():
            if self._on_gpus and one.gpus < config.local_ranks:
                evidence = f"It shows {one.gpus} of its {config.local_ranks} GPUs."
                unfit.append(Fault(host=host, code="gpu_missing", evidence=evidence))
            elif changes := differences(one.system.software, usual):
                evidence = f"Its software differs from the others': {'; '.join(map(str, changes))}."
                unfit.append(Fault(host=host, code="software", evidence=evidence))
        self._journal.add(unfit, gives_up=True)
        self._check_adapters()
        return bool(self._fleet.alive)

    def _check_adapters(self) -> None:
        by_kind = defaultdict(list)
        for host in self._fleet.alive:
            by_kind[self.node(host).kind].append(host)
        # Only a job on several nodes of GPUs needs its adapters.
        matters = self._on_gpus and self._plan.config.nodes > 1
        for hosts in by_kind.values():
            surveys = [self._pool.surveyed[host] for host in hosts]
            for (code, text), affected in adapter_problems(surveys, hosts).items():
                if matters and affected != self._fleet.alive:
                    evidence = f"There, {text}."
                    self._journal.add(
                        [Fault(host=h, code=code, evidence=evidence) for h in affected]
                    )
                else:
                    finding = error if matters else warning
                    self._fleet.findings.append(finding(code, f"On {hostlist(affected)}, {text}."))

    def _counters(self) -> dict[str, Counters]:
        found = self._on_each("reading the error counters", Task(function=spec.READ_COUNTERS))
        return {host: Counters.model_validate(answer) for host, answer in found.items()}

    def read_counters(self) -> None:
        self._counters_before = self._counters()

    def compare_counters(self) -> str:
        """Judge what has risen since `read_counters`, and return a summary."""
        after, faults, minor = self._counters(), [], []
        for host, now in after.items():
            before = self._counters_before.get(host, now)
            lasting = [f"{name} ({count:,})" for name, count in now.lasting.items()]
            if serious := lasting + _risen(before.serious, now.serious):
                evidence = f"It has had {_listed(serious)}."
                faults.append(Fault(host=host, code="hardware_errors", evidence=evidence))
            if risen := _risen(before.minor, now.minor):
                minor.append(f"{host} had {_listed(risen)}")
        self._journal.add(faults)
        if minor:
            message = f"During the checks, {_listed(minor, '; ')}."
            self._fleet.findings.append(warning("hardware_errors", message))
        if unreadable := sorted({name for now in after.values() for name in now.unreadable}):
            message = f"These counters cannot be read on some nodes: {', '.join(unreadable)}."
            self._fleet.findings.append(note("not_checked", message))
        return f"read on {plural(len(after), 'node')}; {len(faults):,} with serious errors"

    def _until_sure(self, figures: list[str], measure: Callable[[list[str]], None]) -> None:
        """Measure all nodes, and again in each figure that is low somewhere, then name the slow."""
        doubted = figures
        for _ in range(MAX_ROUNDS):
            measure(doubted)
            named = {(fault.host, fault.figure) for fault in self._journal.progress.faults}
            doubted = [
                figure
                for figure in doubted
                if self._tally.is_in_doubt(
                    figure, [host for host in self._fleet.alive if (host, figure) not in named]
                )
            ]
            if not doubted:
                return
        alive = set(self._fleet.alive)
        faults = (fault for figure in doubted for fault in self._tally.faults(figure))
        self._journal.add([fault for fault in faults if fault.host in alive])

    def time_devices(self) -> None:
        figures = ["matmul", "memory", *["host_copy"] * self._on_gpus]
        self._until_sure(figures + ["in_node"] * (self._plan.config.local_ranks > 1), self._time)

    def _time(self, figures: list[str]) -> None:
        run = partial(self._on_devices, spec.MEASURE_DEVICES, figures=figures)
        values = {figure: defaultdict[Device, float](float) for figure in figures}
        for host, answers in self._fleet.apart("timing the devices", self._turns(), run).items():
            reports = [DeviceReport.model_validate(answer) for answer in answers]
            for rank, report in enumerate(reports):
                for figure, value in report.values.items():
                    if figure == "in_node":  # all ranks have the same value
                        values[figure][self.node(host)] = value
                    else:
                        values[figure][self._device(host, rank)] += value
            if wrong := reports[0].wrong:
                evidence = f"An all-reduce among its own devices gave {wrong:,} wrong values."
                self._journal.add([Fault(host=host, code="corruption", evidence=evidence)])
        for figure in figures:
            self._tally.add(figure, values[figure])

    def look_for_corruption(self) -> str:
        """Compare the devices' results of the same training steps, and return a summary."""
        run = partial(self._on_devices, spec.FINGERPRINTS)
        runs = defaultdict[Device, list[str]](list)
        for host, ranks in self._fleet.apart("seeded training", [self._fleet.alive], run).items():
            for rank, fingerprints in enumerate(ranks):
                runs[self._device(host, rank)] += fingerprints
        found = list(corruption(runs))
        self._journal.add([one for one in found if isinstance(one, Fault)])
        self._fleet.findings += [one for one in found if isinstance(one, Finding)]
        if not runs:
            return "not checked"
        agreement = "not all results agree" if found else "each kind's results agree in every bit"
        summary = f"{plural(len(runs), 'device')} trained the same steps, and {agreement}"
        peers = Counter(device.kind for device in runs)
        alone = hostlist(device.host for device in runs if peers[device.kind] == 1)
        return f"{summary}; with no peer, {alone} could only repeat itself" if alone else summary

    def time_storage(self) -> None:
        size, seconds = STORAGE[self._plan.config.device]
        size = max(min(size, MAX_STORAGE_BYTES // self._plan.config.nodes), MIN_FILE_BYTES)
        argument = StorageSpec(folder=self._plan.options.storage, size=size, seconds=seconds)
        task, obstacles = Task(function=spec.READ_STORAGE, argument=argument), dict[str, str]()

        def measure(_: list[str]) -> None:
            answers = self._on_each("reading from storage", task, is_timed=True)
            reports = {host: StorageReport.model_validate(one) for host, one in answers.items()}
            obstacles.update({host: one.obstacle for host, one in reports.items() if one.obstacle})
            rates = {self.node(h): one.bytes_per_s for h, one in reports.items() if one.bytes_per_s}
            self._tally.add("storage", rates)

        self._until_sure(["storage"], measure)
        if 0 < 2 * len(obstacles) < len(self._fleet.alive):  # such as a missing mount
            faults = [
                Fault(host=host, code="storage_unusable", evidence=f"Only there, {obstacle}.")
                for host, obstacle in obstacles.items()
            ]
            self._journal.add(faults)
        elif obstacles:
            message = (
                f"Storage was not timed on {hostlist(obstacles)}, because "
                f"{next(iter(obstacles.values()))}. Set storage= to a writable folder on the "
                "data's file system."
            )
            self._fleet.findings.append(warning("not_checked", message))


def _risen(before: dict[str, int], after: dict[str, int]) -> list[str]:
    rises = {name: count - before.get(name, 0) for name, count in after.items()}
    return [f"{name} ({rise:,} new)" for name, rise in rises.items() if rise > 0]


def _listed(items: list[str], separator: str = ", ") -> str:
    more = f"{separator}and {len(items) - MAX_LISTED:,} more" if len(items) > MAX_LISTED else ""
    return separator.join(items[:MAX_LISTED]) + more
