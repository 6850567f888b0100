"""The nodes of a series: started when needed, checked once, and replaced after a failure."""

import base64
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from trainbench.config.benchmark import Wrapped
from trainbench.config.identity import differences
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.core.importing import TARGET
from trainbench.data.cache import Prepared
from trainbench.data.node import Chunk, locate
from trainbench.launch.launchers import launcher_of
from trainbench.launch.link import Poll
from trainbench.launch.network import meeting_address
from trainbench.launch.nodes import Listener, Nodes
from trainbench.launch.protocol import Rendezvous, Setup, Task
from trainbench.network import spec
from trainbench.series.attempt import MIXED, System
from trainbench.series.node import Survey
from trainbench.training import spec as training

CHUNK_BYTES = 2**22
MAX_SENT_BYTES = 2**33
BEATS_PER_LIMIT = 5
LONGEST_BEAT_S = 5


class NodePool:
    def __init__(self, config: Config, sources: Mapping[str, str], *, trains: bool = True) -> None:
        self.config, self._sources = config, dict(sources)
        self.poll: Poll = lambda: None
        self.passed_gate = self.has_run = False
        self._nodes: Nodes | None = None
        self._surveys: list[Survey] = []
        self._has_data = False
        self._wraps = isinstance(config.benchmark, Wrapped)
        self._has_workload = trains and not self._wraps

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        nodes, self._nodes = self._nodes, None
        self._forget()
        if nodes:
            nodes.close()

    def turn_to(self, config: Config) -> None:
        """Take up another config. The agents stay if some of them can serve it as they are."""
        before, agents = self.config, self._setup().replace(nodes=config.nodes)
        self.config = config
        self._forget()
        alike = self._setup() == agents and config.launcher == before.launcher
        if self._nodes and alike and config.nodes <= before.nodes:
            self._nodes.in_use = config.nodes
        else:
            self.close()

    def on_ranks(self, function: str, argument: Any, listener: Listener | None = None) -> list[Any]:
        """What `module:function` returns on each rank. This is for work that is not scored."""
        port = self.nodes().call("trainbench.launch.network:free_port")[0]
        task = Task(
            function=function,
            argument=argument,
            processes=self.config.local_ranks,
            prefix=self.config.launcher.bind,
            rendezvous=Rendezvous(address=self.address(), port=port),
        )
        return self.nodes().run(task, listener)

    def nodes(self) -> Nodes:
        """Returns while the agents are still importing, so the driver can work meanwhile."""
        if self._nodes is None:
            setup = self._setup()
            link = launcher_of(self.config).connect(self.config, setup.env)
            self._nodes = Nodes(link, setup, self.config.launcher, self._poll)
        return self._nodes

    def surveys(self) -> list[Survey]:
        """One per node, once the nodes are found alike and the config fit to run on them."""
        if not self._surveys:
            self.survey_again()
        return self._surveys

    def survey_again(self) -> None:
        """Before each run: a script may have been edited since the last, or a power cap lowered."""
        nodes = self.nodes()
        answers = nodes.call("trainbench.series.node:survey", self.config)
        surveys = [Survey.model_validate(answer) for answer in answers]
        if self._surveys and not self._wraps:  # the agents keep the code that they have imported
            software = self._surveys[0].system.software
            surveys = [s.replace(system=s.system.replace(software=software)) for s in surveys]
        self._compare(nodes.hosts(), surveys)
        if self._has_workload and not self._surveys:
            nodes.call(training.CHECK, self.config)
        self._surveys = surveys

    def user_files(self) -> dict[str, str]:
        """The fingerprints of those that every node has. One without the folder has only some."""
        hosts, found = self.nodes().hosts(), [survey.files for survey in self.surveys()]
        benchmark = self.config.benchmark
        started = benchmark.command.run if isinstance(benchmark, Wrapped) else []
        for host, files in zip(hosts, found, strict=True):
            for name, ours, theirs in differences(files, found[0]):
                if (ours and theirs) or name in started:
                    raise BadInput(
                        f"Nodes {host} and {hosts[0]} run different software: {name} differs."
                    )
        return {name: one for name, one in found[0].items() if all(name in node for node in found)}

    def system(self) -> System:
        """Of all the nodes together. Where their hardware differs, each kind is counted."""
        systems = [survey.system for survey in self.surveys()]
        hardware = _counted([system.hardware for system in systems])
        return systems[0].replace(
            hardware=hardware, settings=_counted([s.settings for s in systems])
        )

    def known_hardware(self) -> dict[str, str]:
        """Of the first node, without asking again."""
        return self._surveys[0].system.hardware if self._surveys else {}

    def address(self) -> str:
        interfaces = [survey.interfaces for survey in self.surveys()]
        return meeting_address(interfaces, self.config.launcher.interface)

    def provide(self, data: Prepared) -> None:
        """See that every node has the data, sending it to those that share no file system."""
        if self._has_data:
            return
        if self._lacking(data) and locate(data).is_dir():
            self._send(data)
        if problem := self._lacking(data):
            raise BadInput(
                f"The data set is not usable {problem}. Run `trainbench data fetch` there, or set "
                "TRAINBENCH_DATA to a folder that all nodes share."
            )
        self._has_data = True

    def environment(self) -> dict[str, str]:
        """What every process on the nodes gets, beside what it inherits there."""
        launcher, benchmark = self.config.launcher, self.config.benchmark
        env = {"PYTHONUNBUFFERED": "1"} if self._wraps else training.environment_of(self.config)
        if launcher.interface:
            env |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], launcher.interface)
        stated = launcher.env | (benchmark.command.env if isinstance(benchmark, Wrapped) else {})
        for name, value in stated.items():
            if value is not None or name in os.environ:
                env[name] = os.environ[name] if value is None else value
        return env

    def _forget(self) -> None:
        self._surveys, self._has_data, self.passed_gate = [], False, False

    def _poll(self) -> None:
        self.poll()

    def _setup(self) -> Setup:
        launcher = self.config.launcher
        env, preload = self.environment(), ["trainbench.series.node"]
        if not self._wraps:
            preload.append(spec.SWEEP.partition(":")[0])
        if self._has_workload:
            preload += [*training.PRELOAD, self.config.built_in.workload[TARGET].rpartition(".")[0]]
        return Setup(
            nodes=self.config.nodes,
            ranks_per_node=self.config.local_ranks,
            env=env,
            sources=self._sources,
            preload=preload,
            beat_s=min(min(launcher.silence_s, launcher.stall_s) / BEATS_PER_LIMIT, LONGEST_BEAT_S),
            # A local agent sees its pipe close. A remote one that is cut off can only count.
            patience_s=None if launcher.kind == "local" else 2 * launcher.silence_s,
        )

    def _compare(self, hosts: list[str], surveys: list[Survey]) -> None:
        for host, survey in zip(hosts, surveys, strict=True):
            if self.config.device == "cuda" and survey.gpus < self.config.local_ranks:
                raise BadInput(
                    f"Node {host} shows {survey.gpus} GPUs, and each of its "
                    f"{self.config.local_ranks} ranks needs one. Lower procs_per_node."
                )
            if changes := differences(survey.system.software, surveys[0].system.software):
                raise BadInput(
                    f"Nodes {host} and {hosts[0]} run different software: "
                    f"{'; '.join(map(str, changes))}. Install the same versions on all."
                )

    def _lacking(self, data: Prepared) -> str | None:
        problems = self.nodes().call("trainbench.data.node:problem_with", data)
        named = zip(self.nodes().hosts(), problems, strict=True)
        return next((f"on node {host}: {problem}" for host, problem in named if problem), None)

    def _send(self, data: Prepared) -> None:
        if sum(file.size for file in data.files.values()) > MAX_SENT_BYTES:
            return
        for name, expected in data.files.items():
            if not (locate(data) / name).is_file():
                return
            with (locate(data) / name).open("rb") as file:
                for offset in range(0, max(expected.size, 1), CHUNK_BYTES):
                    text = base64.b64encode(file.read(CHUNK_BYTES)).decode()
                    chunk = Chunk(data=data, name=name, offset=offset, base64=text)
                    self.nodes().call("trainbench.data.node:receive", chunk)
        self.nodes().call("trainbench.data.node:accept", data)


def _counted(nodes: list[dict[str, str]]) -> dict[str, str]:
    facts = {}
    for key in dict.fromkeys(key for node in nodes for key in node):
        kinds = sorted(Counter(node.get(key, "none") for node in nodes).items())
        counted = MIXED.join(f"{count} x {kind}" for kind, count in kinds)
        facts[key] = counted if len(kinds) > 1 else kinds[0][0]
    return facts
