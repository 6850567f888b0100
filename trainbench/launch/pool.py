"""The nodes of a job: started when first needed, checked once, and replaced after a failure."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from trainbench.config.identity import differences
from trainbench.config.launcher import Resources
from trainbench.core.errors import BadInput
from trainbench.launch.launcher import Launcher, launcher_of
from trainbench.launch.link import Poll
from trainbench.launch.nodes import Failure, Listener, Nodes, TcpFallback
from trainbench.launch.protocol import Binding, Rendezvous, Setup, Task
from trainbench.launch.system import MIXED, System

if TYPE_CHECKING:
    from trainbench.launch.topology import Survey
    from trainbench.launch.transport import TransportWatch

HEARTBEATS_PER_TIMEOUT = 5
MAX_HEARTBEAT_S = 5


class NodePool:
    """Runs an agent on each node. Agents get the user's Python `sources`, and import `preload`."""

    nodes_type: ClassVar[type[Nodes]] = Nodes

    def __init__(
        self,
        resources: Resources,
        sources: Mapping[str, str] | None = None,
        preload: Sequence[str] = (),
    ) -> None:
        self.resources, self._sources, self._preload = resources, dict(sources or {}), preload
        self.poll: Poll = lambda: None
        self._nodes: Nodes | None = None
        self._surveys: list[Survey] = []
        self._transport: TransportWatch | None = None  # of the ranks that ran last
        self.passed_network_check = False
        self.job_folder: Path | None = None  # where to save the stacks of ranks that are stuck

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def launcher(self) -> Launcher:
        return launcher_of(self.resources)

    def nodes(self) -> Nodes:
        """Start the agents if need be. This returns at once, while they are still importing."""
        if self._nodes is None:
            setup = self.setup()
            link = self.launcher.connect(setup.env)
            self._nodes = self.nodes_type(link, setup, self.resources.launcher, lambda: self.poll())
        self._nodes.job_folder = self.job_folder
        return self._nodes

    def close(self) -> None:
        """End the agents. The pool starts new ones if it is used again."""
        nodes, self._nodes = self._nodes, None
        self._forget_nodes()
        if nodes:
            nodes.close()

    def switch_to(self, resources: Resources) -> None:
        """Change the resources. The agents are kept if at most the node count has fallen."""
        before, old_setup = self.resources, self.setup().replace(nodes=resources.nodes)
        self.resources = resources
        self._forget_nodes()
        same_setup = self.setup() == old_setup and resources.launcher == before.launcher
        if self._nodes and same_setup and resources.nodes <= before.nodes:
            self._nodes.members = list(range(resources.nodes))
        else:
            self.close()

    def on_ranks(self, function: str, argument: Any, listener: Listener | None = None) -> list[Any]:
        """Call `module:function` on every rank, with torchrun's variables set."""
        port = self.nodes().call("trainbench.launch.rendezvous:free_port")[0]
        task = Task(
            function=function,
            argument=argument,
            processes=self.resources.local_ranks,
            prefix=self.resources.launcher.bind,
            rendezvous=Rendezvous(address=self.address(), port=port),
        )
        return self.nodes().run(*self.prepare_ranks(task, listener or (lambda *_: None)))

    def prepare_ranks(
        self, task: Task, listener: Listener, *, binds: bool = True
    ) -> tuple[Task, Listener]:
        """Add binding and the check of NCCL's transport to a task of ranks and to its listener."""
        from trainbench.launch import nccl
        from trainbench.launch.transport import TransportWatch

        surveys, self.nodes().has_bound_ranks = self.surveys(), False
        if binds:
            task = self.with_bindings(task)
        if self.resources.nodes == 1:
            return task, listener
        users = surveys[0].nccl_settings
        ours = {} if surveys[0].command_sets_up_nccl_log else nccl.debug_variables(users)
        log = nccl.OUR_LOG if ours else users.get("NCCL_DEBUG_FILE")
        self._transport = TransportWatch(
            self.nodes().hosts(), surveys, task.processes, listener, hides_info=bool(ours)
        )
        return task.replace(env=task.env | ours, nccl_log=log), self._transport

    def with_bindings(self, task: Task) -> Task:
        """Bind each rank to the cores near its GPU, unless `launcher.bind` does the binding."""
        if self.resources.device != "cuda" or self.resources.launcher.bind:
            return task
        return task.replace(bindings=_bindings(self.surveys()))

    def shell(
        self, lines: list[str], env: dict[str, str] | None = None, listener: Listener | None = None
    ) -> None:
        """Run the user's shell lines once on every node."""
        if lines:
            task = Task(command=["bash", "-ec", "\n".join(lines)], env=env or {})
            self.nodes().run(task, listener)

    @contextmanager
    def between_hooks(
        self, env: dict[str, str] | None = None, listener: Listener | None = None
    ) -> Iterator[None]:
        """Run `launcher.before_run` and `launcher.after_run` around a measurement."""
        nodes, settings = self.nodes(), self.resources.launcher
        self.shell(settings.before_run, env, listener)
        try:
            yield
        except (Failure, TcpFallback):
            with suppress(Failure):
                if nodes.last_task_ended_everywhere:
                    self.shell(settings.after_run, env, listener)
            raise
        self.shell(settings.after_run, env, listener)

    def surveys(self) -> list["Survey"]:
        """What each node reports about itself. Nodes that do not fit the job are refused."""
        if not self._surveys:
            self.survey_again()
        return self._surveys

    def survey_again(self) -> None:
        surveys = self._ask_for_surveys()
        hosts, ranks = self.nodes().hosts(), self.resources.local_ranks
        for host, survey in zip(hosts, surveys, strict=True):
            if self.resources.device == "cuda" and survey.gpus < ranks:
                raise BadInput(
                    f"Node {host} shows {survey.gpus} GPUs, and each of its {ranks} ranks needs "
                    "one. Lower procs_per_node."
                )
            if self.resources.uses_cpus_by_default and "unused_gpu" in survey.details:
                raise BadInput(
                    f"Node {host} has GPUs that Slurm did not offer, so the job would measure its "
                    "CPUs. Pass device=cuda procs_per_node=N, or device=cpu if that is meant."
                )
            if changes := differences(survey.system.software, surveys[0].system.software):
                raise BadInput(
                    f"Nodes {host} and {hosts[0]} run different software: "
                    f"{'; '.join(map(str, changes))}. Install the same versions on all."
                )
        self._surveys = surveys

    def system(self) -> System:
        """The system of all nodes together. Where their hardware differs, each kind is counted.

        Its inventory has the binding and the transport of the ranks that ran last.
        """
        from trainbench.launch import node_report

        surveys, nodes = self.surveys(), self.nodes()
        hosts, systems = nodes.hosts(), [survey.system for survey in surveys]
        facts = [node_report.facts_of(survey, is_bound=nodes.has_bound_ranks) for survey in surveys]
        # A job on one node does not use the adapters, so their faults are not reported.
        findings = node_report.adapter_findings(surveys, hosts) if len(hosts) > 1 else []
        if nodes.has_bound_ranks:
            findings += node_report.binding_findings(surveys, hosts)
        if watch := self._transport:
            facts = [watch.by_node[node].facts() | others for node, others in enumerate(facts)]
            findings += watch.findings()
        return systems[0].replace(
            hardware=_counted([system.hardware for system in systems]),
            settings=_counted([system.settings for system in systems]),
            inventory=node_report.grouped(facts, hosts),
            findings=findings,
        )

    def has_used_tcp(self) -> bool:
        """Whether NCCL chose TCP for the ranks that ran last."""
        nodes = self._transport.by_node.values() if self._transport else []
        return any(node.is_tcp for node in nodes)

    def known_hardware(self) -> dict[str, str]:
        """The first node's hardware, if the nodes have already been surveyed."""
        return self._surveys[0].system.hardware if self._surveys else {}

    def address(self) -> str:
        from trainbench.launch.rendezvous import rendezvous_address  # psutil is slow to import

        interfaces = [survey.interfaces for survey in self.surveys()]
        return rendezvous_address(interfaces, self.resources.launcher.interface)

    def environment(self) -> dict[str, str]:
        """The variables that every process on the nodes gets, on top of those it inherits."""
        env, settings = self._default_variables(), self.resources.launcher
        if settings.interface:
            env |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], settings.interface)
        for name, value in self._configured_variables().items():
            if value is not None or name in os.environ:
                env[name] = os.environ[name] if value is None else value
        return env

    def setup(self) -> Setup:
        settings = self.resources.launcher
        timeout_s = min(settings.silence_s, settings.stall_s)
        return Setup(
            nodes=self.resources.nodes,
            ranks_per_node=self.resources.local_ranks,
            env=self.environment(),
            sources=self._sources,
            preload=["trainbench.launch.survey", *self._modules()],
            heartbeat_s=min(timeout_s / HEARTBEATS_PER_TIMEOUT, MAX_HEARTBEAT_S),
            # A local agent sees its pipe close when the driver dies. A remote one needs a timeout.
            driver_timeout_s=None if self.launcher.is_local else 2 * settings.silence_s,
        )

    def _modules(self) -> Sequence[str]:
        return self._preload

    def _default_variables(self) -> dict[str, str]:
        env = {
            "DS_ACCELERATOR": self.resources.device,
            # Looking for GPUs through CUDA would leave the agent unable to fork.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "DO_NOT_TRACK": "1",
        }
        if self.resources.device == "cpu":
            return env | {"CUDA_VISIBLE_DEVICES": ""}
        # CUDA would put the fastest GPU first, while the survey and the meter count as NVML does.
        return env | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def _configured_variables(self) -> dict[str, str | None]:
        return self.resources.launcher.env

    def _ask_for_surveys(self) -> list["Survey"]:
        from trainbench.launch.topology import Survey

        answers = self.nodes().call("trainbench.launch.survey:survey", self.resources.resources)
        return [Survey.model_validate(answer) for answer in answers]

    def _forget_nodes(self) -> None:
        """Drop what is known about the present nodes."""
        self._surveys, self._transport = [], None
        self.passed_network_check = False


def _bindings(surveys: Sequence["Survey"]) -> list[list[Binding]]:
    by_node = [
        [
            Binding(placement.cpus, numa)
            for placement in survey.placements
            if placement.cpus and (numa := placement.gpu.slot.numa) is not None
        ]
        for survey in surveys
    ]
    return by_node[:1] if all(node == by_node[0] for node in by_node) else by_node


def _counted(nodes: list[dict[str, str]]) -> dict[str, str]:
    facts = {}
    for key in dict.fromkeys(key for node in nodes for key in node):
        kinds = sorted(Counter(node.get(key, "none") for node in nodes).items())
        counted = MIXED.join(f"{count} x {kind}" for kind, count in kinds)
        facts[key] = counted if len(kinds) > 1 else kinds[0][0]
    return facts
