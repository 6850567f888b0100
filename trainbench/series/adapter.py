"""How each kind of benchmark is run and judged: a built-in workload, or a wrapped command.

The driver and the nodes both use it. Modules that only one of them needs are imported lazily.
"""

import hashlib
import importlib.util
import os
import re
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from trainbench.config.benchmark import BuiltIn, Wrapped
from trainbench.config.schema import Config
from trainbench.config.units import size_text
from trainbench.core.files import sha256_of
from trainbench.core.findings import Finding
from trainbench.launch.protocol import SCRATCH
from trainbench.rules.mllog import Log
from trainbench.rules.result import Run
from trainbench.series.plan import Plan, code_digest

if TYPE_CHECKING:
    from trainbench.series.command import Launch
    from trainbench.training.spec import RankSteps


class LogChecks:
    """Checks of a series' logs beyond the scorer's. The logs of our own loop need none."""

    def checked(self, run: Run) -> Run:
        return run

    def findings(self) -> Iterator[Finding]:
        return iter(())


class BenchmarkAdapter(ABC):
    # Whether the ranks are forks of the node's agent that run our training loop. Then the agent
    # needs torch and runs inside the job's container, and the steps can be checked and profiled.
    runs_our_loop: ClassVar[bool]
    may_write_user_files: ClassVar[bool]  # whether a file taken for an input may be an output
    logs_planned_seed: ClassVar[bool]  # whether every log is certain to state its run's seed

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def check_config(self) -> None:
        """Refuse, before the queue, a config whose runs are known to fail or to be invalid."""

    @abstractmethod
    def describe(self) -> str:
        """How the benchmark is run, for the heading of a series."""

    def memory_estimate(self, parameters: int | None) -> str | None:
        """A line for a dry run. `parameters` is the model's size according to an RCP table."""
        return None

    def resume_advice(self) -> str:
        return ""

    def provenance(self) -> dict[str, object]:
        """What an RCP table records of its reference runs, besides their recipe."""
        return {}

    def preload(self) -> Sequence[str]:
        """The modules that each agent imports once, before it forks."""
        return []

    def default_variables(self, for_torch: dict[str, str]) -> dict[str, str]:
        """The ranks' environment before the user's own variables are added."""
        return for_torch

    @abstractmethod
    def software(self) -> dict[str, str]:
        """On a node: the versions and hashes of the software that the time depends on."""

    def uses_gpus(self) -> bool:
        """On a node: whether its GPUs count as part of the system."""
        return self.config.device == "cuda"

    def user_files(self) -> dict[str, Path]:
        """On a node: where each of the user's files is, by its name."""
        benchmark = self.config.benchmark
        return {benchmark.file_name(path): path for path in benchmark.pinned_files}

    def command_line(self) -> str:
        """The user's command, if the benchmark has one."""
        return ""

    def files_on_every_node(self) -> Sequence[str]:
        """The files that must be on all nodes if they are on one."""
        return []

    @abstractmethod
    def run(self, plan: Plan, launch: "Launch") -> list["RankSteps"]:
        """Make one timed run on nodes that are ready for it, and return any step times."""

    def log_checks(self, logs: Mapping[str, Log], abandoned: Mapping[str, list[Log]]) -> LogChecks:
        """`abandoned` has the logs of the failed attempts at each run."""
        return LogChecks()


class BuiltInAdapter(BenchmarkAdapter):
    runs_our_loop, may_write_user_files, logs_planned_seed = True, False, True

    def check_config(self) -> None:
        from trainbench.config.built_in import check_built_in
        from trainbench.config.closed_division import check_closed_division

        check_built_in(self.config)
        check_closed_division(self.config)

    def describe(self) -> str:
        config, benchmark = self.config, self.config.built_in
        micro, accumulation = config.batches()
        steps = f" x {accumulation} accumulation steps" if accumulation > 1 else ""
        emulated = "emulated " if (benchmark.precision, config.device) == ("fp8", "cpu") else ""
        return (
            f"ZeRO-{benchmark.deepspeed.zero} in {emulated}{benchmark.precision}, global batch "
            f"{benchmark.global_batch_size} = {config.replicas} {config.replica_name} "
            f"x {micro}{steps}"
        )

    def memory_estimate(self, parameters: int | None) -> str | None:
        from trainbench.config.memory import estimate

        found = estimate(self.config, parameters)
        if found is None:
            return "Memory: set benchmark.parameters to the model's size for an estimate."
        sizes = found._asdict().items()
        parts = ", ".join(f"{name} {size_text(size)}" for name, size in sizes if size)
        unknown = "activations and " if found.activations is None else ""
        total = size_text(found.total)
        return f"Memory: about {total} a rank ({parts}), without {unknown}the libraries' own."

    def resume_advice(self) -> str:
        if self.config.benchmark.user_files:
            return "It uses your code as it was; to run changed code, start anew with another out=."
        return ""

    def provenance(self) -> dict[str, object]:
        return {"zero": self.config.built_in.deepspeed.zero}

    def preload(self) -> Sequence[str]:
        from trainbench.network.spec import COLLECTIVES_MODULE
        from trainbench.training.spec import PRELOAD

        return [COLLECTIVES_MODULE, *PRELOAD, self._workload_module()]

    def software(self) -> dict[str, str]:
        from trainbench.launch.hardware import library_versions

        software = {"code": code_digest()} | library_versions()
        with suppress(ImportError, ValueError):
            module = importlib.util.find_spec(self._workload_module())
            if module and module.origin:
                software["workload"] = sha256_of(Path(module.origin))[:16]
        return software

    def run(self, plan: Plan, launch: "Launch") -> list["RankSteps"]:
        from trainbench.training.spec import TRAIN, RankSteps, TrainSpec

        assert plan.data
        spec = TrainSpec(config=plan.config, data=plan.data)
        task = launch.task.replace(function=TRAIN, argument=spec)
        ranks = launch.pool.nodes().run(*launch.pool.prepare_ranks(task, launch.recorder))
        return [RankSteps.model_validate(rank) for rank in ranks]

    def _workload_module(self) -> str:
        return self.config.built_in.workload_class.rpartition(".")[0]


class WrappedAdapter(BenchmarkAdapter):
    runs_our_loop, may_write_user_files, logs_planned_seed = False, True, False

    def __init__(self, config: Config, benchmark: Wrapped) -> None:
        super().__init__(config)
        self._benchmark, self._command = benchmark, benchmark.command

    def check_config(self) -> None:
        from trainbench.config.wrapped import check_wrapped

        check_wrapped(self.config, self._benchmark)

    def describe(self) -> str:
        return f"per {self._command.per}: {self.command_line()}"

    def command_line(self) -> str:
        return shlex.join(self._command.run)

    def default_variables(self, for_torch: dict[str, str]) -> dict[str, str]:
        return {"PYTHONUNBUFFERED": "1"}

    def software(self) -> dict[str, str]:
        """Python packages and scripts on the PATH, such as torchrun, are the node's software."""
        from trainbench.series.python_environments import package_versions

        if not self._benchmark.user_files:
            return {}  # the attempts of a plan of format 1 recorded none
        software = {}
        # The packages in a container cannot be seen from outside.
        if not getattr(self.config.launcher, "container", None):
            software = package_versions(self._benchmark.user_files, self.command_line())
        for word in re.findall(r"[\w.-]+", " ".join(self._command.run)):
            if program := shutil.which(word):
                with suppress(OSError), Path(program).open("rb") as file:
                    # The first line is left out, because it differs between installations.
                    if file.readline(256).startswith(b"#!"):
                        software[word] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        return software

    def uses_gpus(self) -> bool:
        """A command sees whatever GPUs its nodes have."""
        from trainbench.launch.hardware import count_gpus

        return super().uses_gpus() or count_gpus() > 0

    def user_files(self) -> dict[str, Path]:
        paths, workdir = super().user_files(), self._command.workdir
        # A script may exist only on the nodes, where planning could not see it.
        for word in self._command.run:
            if word.endswith((".py", ".sh", ".sub")) and workdir / word not in paths.values():
                paths[word] = workdir / word
        if not workdir.is_dir():  # the command then starts among the plan's Python files
            return {name: Path(os.environ[SCRATCH], name) for name in paths}
        return paths

    def files_on_every_node(self) -> Sequence[str]:
        return self._command.run

    def run(self, plan: Plan, launch: "Launch") -> list["RankSteps"]:
        from trainbench.series.command import run_command

        run_command(self._benchmark, launch)
        return []

    def log_checks(self, logs: Mapping[str, Log], abandoned: Mapping[str, list[Log]]) -> LogChecks:
        from trainbench.series.wrapped_logs import WrappedLogChecks

        return WrappedLogChecks(self._benchmark, logs, abandoned)


def adapter_of(config: Config) -> BenchmarkAdapter:
    if isinstance(config.benchmark, BuiltIn):
        return BuiltInAdapter(config)
    return WrappedAdapter(config, config.benchmark)
