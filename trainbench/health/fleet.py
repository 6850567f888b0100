"""The nodes of an acceptance: which of them still work, and how to run a check on those.

A check that fails never ends the acceptance. The nodes that cause it are found and given up.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, islice
from pathlib import Path
from typing import Any, TypeVar, cast

from trainbench.config.launcher import Resources
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.findings import Finding, error, warning
from trainbench.core.ranges import hostlist
from trainbench.health.result import Fault, Progress
from trainbench.health.spec import DEVICES_MODULE
from trainbench.launch.nodes import Failure, Nodes, TcpFallback
from trainbench.launch.pool import NodePool
from trainbench.launch.protocol import Task
from trainbench.launch.surviving_nodes import Outcome, SurvivingNodes
from trainbench.launch.topology import Survey
from trainbench.series.pool import TrainingPool

PROGRESS_FILE = "progress.json"
MAX_PAIRS_TRIED = 3  # in the search for two nodes that work together
PROBES_PER_DOUBLING = 4  # enough to find about three faulty nodes among any number
MAX_QUOTED_CHARACTERS = 300
CHECK_ERRORS = (Failure, TcpFallback, BadInput)

Result = TypeVar("Result")


def on_nodes(config: Config, nodes: int) -> Config:
    """The config for this many nodes, with the same work for each rank."""
    size = config.built_in.global_batch_size // config.nodes * nodes
    return config.replace(nodes=nodes, benchmark=config.built_in.replace(global_batch_size=size))


class AcceptancePool(TrainingPool):
    """A pool whose tasks can run on any of its nodes, and which outlives the loss of some."""

    nodes_type = SurvivingNodes

    def __init__(self, allocation: Callable[[], Config], sources: Mapping[str, str]) -> None:
        """`allocation` gives the nodes to start agents on, which shrink as nodes are given up."""
        super().__init__(allocation(), sources)
        self._allocation = allocation
        self.surveyed: dict[str, Survey] = {}

    def nodes(self) -> Nodes:
        if self._nodes is None:
            self.resources = self._allocation()
        return super().nodes()

    @property
    def agents(self) -> SurvivingNodes:
        return cast(SurvivingNodes, self.nodes())

    def use(self, hosts: Sequence[str]) -> None:
        """Run the next tasks on just these hosts."""
        self.agents.hosts()  # they may have been started again
        numbers = {host: node for node, host in self.agents.names.items()}
        if missing := set(hosts) - numbers.keys():
            raise InfrastructureError(f"The job no longer has {hostlist(missing)}.")
        self.agents.members = [numbers[host] for host in hosts]
        self.resources = on_nodes(self.config, len(hosts))
        self._forget_nodes()

    def switch_to(self, resources: Resources) -> None:
        """Keep the hosts that `use` has chosen, where another pool would take the first ones."""

    def survey_again(self) -> None:
        NodePool.survey_again(self)

    def _ask_for_surveys(self) -> list[Survey]:
        return [self.surveyed[host] for host in self.nodes().hosts()]

    def _modules(self) -> Sequence[str]:
        return [*super()._modules(), DEVICES_MODULE, "trainbench.scaling.bench.timing"]


class Journal:
    """Keeps `progress.json` up to date, so that a fault is on record as soon as it is found."""

    def __init__(self, folder: Path) -> None:
        self._file, self._started = folder / PROGRESS_FILE, time.monotonic()
        self.progress = Progress.load(self._file) if self._file.exists() else Progress()

    @property
    def seconds(self) -> float:
        """The time since this journal was opened, which is at the start of a cycle."""
        return time.monotonic() - self._started

    def update(self, **changes: Any) -> None:
        self.progress = self.progress.replace(**changes)
        self.progress.save(self._file)

    def add(self, faults: Sequence[Fault], *, gives_up: bool = False) -> None:
        """Record faults. Of those that a burn-in finds again and again, the first is kept."""
        progress = self.progress
        known = {(one.host, one.code, one.figure): one for one in progress.faults}
        when = {"cycle": progress.cycles, "after_seconds": progress.seconds + self.seconds}
        for one in faults:
            known.setdefault((one.host, one.code, one.figure), one.replace(**when))
        given_up = [*progress.given_up, *(one.host for one in faults if gives_up)]
        if faults:
            self.update(faults=list(known.values()), given_up=list(dict.fromkeys(given_up)))

    def lose(self, reasons: Mapping[str, str]) -> None:
        """Give up hosts. Each reason continues a sentence, as "was silent for 30 s" does."""
        stage = self.progress.stage or "the start"
        lost = [
            Fault(host=host, code="node_lost", evidence=f"During {stage}, it {quoted(reason)}.")
            for host, reason in reasons.items()
            if host not in self.progress.given_up
        ]
        self.add(lost, gives_up=True)


class Fleet:
    """The nodes during one cycle."""

    def __init__(self, pool: AcceptancePool, journal: Journal) -> None:
        self.pool, self.journal = pool, journal
        self.findings: list[Finding] = []  # those that are no single node's fault
        self.rounds = 0
        self._started: list[str] = []

    def start(self) -> None:
        """Wait for the agents, and give up the nodes that do not start."""
        journal, agents = self.journal, self.pool.agents
        agents.hosts()
        self._started = [host for _, host in sorted(agents.names.items())]
        absent = sorted(set(journal.progress.remaining_hosts) - set(self._started))
        nameless = [how for node, how in agents.lost.items() if node not in agents.names]
        known = {*journal.progress.hosts, *self._started}
        journal.update(hosts=sorted(known, key=lambda host: (len(host), host)))  # n2 before n10
        if nameless and absent:
            journal.lose(dict.fromkeys(absent, nameless[0]))
        elif nameless and not journal.progress.cycles:
            message = f"A node {quoted(nameless[0])}, before it had told its name."
            self.findings.append(error("node_lost", message))
        elif absent:
            message = f"After a restart, the job had other nodes in place of {hostlist(absent)}."
            self.findings.append(warning("not_checked", message))
        self._note_losses()

    @property
    def alive(self) -> list[str]:
        given_up = set(self.journal.progress.given_up)
        return [host for host in self._started if host not in given_up]

    @property
    def healthy(self) -> list[str]:
        faulty = {fault.host for fault in self.journal.progress.faults}
        return [host for host in self._started if host not in faulty]

    def _note_losses(self) -> None:
        names, lost = self.pool.agents.names, self.pool.agents.lost
        self.journal.lose({names[node]: how for node, how in lost.items() if node in names})

    def _living(self, hosts: Sequence[str]) -> list[str]:
        alive = set(self.alive)
        return [host for host in hosts if host in alive]

    def outcomes(self, hosts: Sequence[str], task: Task) -> dict[str, Outcome]:
        """Run a task once on each of the hosts that still work. None waits for another."""
        if not (hosts := self._living(hosts)):
            return {}
        self.pool.use(hosts)
        found = self.pool.agents.run_apart(task)
        self._note_losses()
        return {self.pool.agents.names[node]: found[node] for node in sorted(found)}

    def apart(
        self,
        name: str,
        turns: Sequence[Sequence[str]],
        run: Callable[[list[str]], dict[str, Outcome]],
    ) -> dict[str, list[Any]]:
        """The values of a check that each node makes alone, for one group of hosts at a time.

        A node is given up if the check hangs or fails twice there, unless it does so on all nodes.
        """
        found: dict[str, Outcome] = {}
        for hosts in filter(None, map(self._living, turns)):
            self.rounds += 1
            first = run(hosts)
            failed = self._living([host for host, outcome in first.items() if outcome.code])
            found |= first | (run(failed) if failed else {})
            if recovered := [host for host in failed if not found[host].problem]:
                problem = quoted(first[recovered[0]].problem)
                message = f"On {hostlist(recovered)}, {name} {problem}, and worked when repeated."
                self.findings.append(warning("check_repeated", message))
        alive = set(self.alive)
        problems = {host: one for host, one in found.items() if one.problem and host in alive}
        if problems and len(problems) == len(alive):
            first_problem = next(iter(problems.values()))
            message = f"On every node, {name} {quoted(first_problem.problem)}."
            if first_problem.code == BadInput.exit_code:
                raise BadInput(message)
            self.findings.append(error("check_failed", message))
        else:
            faults = [
                Fault(host=host, code="check_failed", evidence=f"There, {name} {quoted(problem)}.")
                for host, (_, problem, _) in problems.items()
            ]
            self.journal.add(faults, gives_up=True)
        return {host: one.values for host, one in found.items() if host in alive and one.values}

    def together(
        self, name: str, hosts: Sequence[str], check: Callable[[], Result], fewest: int = 1
    ) -> Result | None:
        """Make a check in which the nodes depend on each other, on those with which it works."""
        failures: list[Exception] = []
        while len(hosts := self._living(hosts)) >= fewest:
            try:
                result = self._attempt(hosts, check)
            except CHECK_ERRORS as failure:
                failures = [*failures, failure] if self._all_answer(hosts) else []
            else:
                if failures:
                    message = f"{_capital(name)} worked only when repeated: {quoted(failures[0])}."
                    self.findings.append(warning("check_repeated", message))
                return result
            if len(failures) < 2:
                continue
            evidence = (
                f"{_capital(name)} fails with it and works without it: {quoted(failures[1])}."
            )
            faults = [
                Fault(host=host, code="check_failed", evidence=evidence)
                for host in culprits(hosts, lambda some: self._works(some, check))
            ]
            self.journal.add(faults, gives_up=True)
            if self._living(hosts) == hosts:
                if isinstance(failures[1], BadInput):
                    raise failures[1]
                message = f"{_capital(name)} failed twice: {quoted(failures[1])}."
                self.findings.append(error("check_failed", message))
                return None
            failures = []
        self.findings.append(warning("not_checked", f"Too few working nodes are left for {name}."))
        return None

    def _attempt(self, hosts: Sequence[str], check: Callable[[], Result]) -> Result:
        self.rounds += 1
        self.pool.use(hosts)
        return check()

    def _all_answer(self, hosts: Sequence[str]) -> bool:
        """Ask every node, since the ranks of a failed task often blame the wrong one."""
        self._note_losses()
        answers = self.outcomes(hosts, Task(function="os:getpid"))
        self.journal.lose({host: "stopped answering" for host in answers if answers[host].problem})
        return len(self._living(hosts)) == len(hosts)

    def _works(self, hosts: Sequence[str], check: Callable[[], object]) -> bool:
        while hosts := self._living(hosts):
            try:
                self._attempt(hosts, check)
            except CHECK_ERRORS:
                if self._all_answer(hosts):
                    return False
            else:
                break
        return True


def culprits(hosts: Sequence[str], works: Callable[[Sequence[str]], bool]) -> Iterator[str]:
    """The hosts with which a check fails, found by halving in a logarithmic number of tries.

    Every try includes two hosts that work together, so that a lone suspect has somebody to talk to.
    """
    disjoint = zip(hosts[::2], hosts[1::2], strict=False)
    pairs = disjoint if len(hosts) >= 2 * MAX_PAIRS_TRIED else combinations(hosts, 2)
    tried = islice(pairs, MAX_PAIRS_TRIED if len(hosts) >= 2 * MAX_PAIRS_TRIED else None)
    if len(hosts) < 3 or not (good := next(filter(works, tried), None)):
        return
    groups = [[host for host in hosts if host not in good]]
    for _ in range(PROBES_PER_DOUBLING * math.ceil(math.log2(len(hosts)))):
        if not groups:
            return
        if works([*good, *(group := groups.pop())]):
            continue
        if len(group) == 1:
            yield group[0]
        else:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]


def quoted(problem: object) -> str:
    """A message on one line, short enough to end another sentence."""
    text = " ".join(str(problem).split()).rstrip(".")
    return text if len(text) <= MAX_QUOTED_CHARACTERS else f"{text[:MAX_QUOTED_CHARACTERS]} [cut]"


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
