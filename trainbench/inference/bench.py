"""The node on which the tests run, through any of the launchers."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trainbench.config.compose import compose
from trainbench.config.inference import Inference, System
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput, InfrastructureError, TrainbenchError
from trainbench.core.files import write_atomically
from trainbench.core.redaction import redact, secrets_in
from trainbench.inference.loadgen.protocol import PROGRESS, LoadTest, Outcome
from trainbench.inference.plan import SERVER_LOG, SYSTEM_LOG, Benchmark
from trainbench.inference.systems import server
from trainbench.launch.launchers import launcher_of
from trainbench.launch.nodes import TimeLimit
from trainbench.launch.protocol import Setup, Task
from trainbench.series.pool import NodePool

RUNNER = "trainbench.inference.loadgen.harness"
OWN_URL = f"http://127.0.0.1:{server.PORT}/v1"
NO_CALLS_HOME = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
SILENCE_S = 5  # beyond system.timeout_s
MAX_LOG_BYTES = 2**26


def allocation_of(config: Inference) -> Config:
    """One node, in the terms in which launchers are asked for it."""
    base = compose([])
    allocation = base.replace(
        benchmark=base.benchmark.replace(name="infer"),
        launcher=config.launcher,
        device=config.device,
    )
    gpus = launcher_of(allocation).count_gpus(allocation, ask=True)
    if config.device == "cuda" and not gpus and config.launcher.kind == "local":
        raise BadInput("device is cuda, and this machine has no GPU that torch can use.")
    if config.device == "cpu" or (config.device == "auto" and not gpus):
        return allocation.replace(device="cpu", procs_per_node=1)
    return allocation.replace(device="cuda", procs_per_node=max(gpus, 1))


class Bench(NodePool):
    def __init__(self, benchmark: Benchmark, allocation: Config) -> None:
        super().__init__(allocation, benchmark.plan.sources)
        self._folder, self._system = benchmark.folder, benchmark.plan.config.system
        self._may_use_gpus = benchmark.plan.config.device != "cpu"
        systems = [self._system, self._system.as_reference()]
        names = filter(None, (system.options.get("api_key_env") for system in systems))
        self._keys = {name: os.environ[name] for name in map(str, names) if os.environ.get(name)}

    def environment(self) -> dict[str, str]:
        env = super().environment() | self._keys
        if self._may_use_gpus and env.get("CUDA_VISIBLE_DEVICES") == "":
            del env["CUDA_VISIBLE_DEVICES"]  # a server may see GPUs that our torch cannot use
        return NO_CALLS_HOME | env

    def _setup(self) -> Setup:
        preload = [RUNNER, self._system.target.rpartition(".")[0]]
        return super()._setup().replace(preload=preload, ranks_per_node=1)

    def describe(self) -> dict[str, str]:
        return {"host": self.nodes().hosts()[0], **self.nodes().call(f"{RUNNER}:describe")[0]}

    def run(self, trial: LoadTest, progress: Callable[[int], None]) -> Outcome:
        heard, patience = float("inf"), trial.system.timeout_s + SILENCE_S
        task = Task(function=f"{RUNNER}:run", argument=trial, prefix=self.config.launcher.bind)
        with (self._folder / SYSTEM_LOG).open("a", encoding="utf-8") as log:

            def listen(_: int, line: str) -> None:
                nonlocal heard
                before, mark, count = line.rpartition(PROGRESS)
                if mark and count.isdigit():
                    heard, line = time.monotonic(), before
                    progress(int(count))
                if line and log.tell() < MAX_LOG_BYTES:
                    print(self._masked(line), file=log, flush=True)

            try:
                (value,) = self.nodes().run(
                    task, listen, lambda: time.monotonic() > heard + patience
                )
            except TimeLimit as error:
                raise InfrastructureError(
                    f"The test's process froze for {patience:g} s (system.timeout_s)."
                ) from error
            except InfrastructureError as error:
                said = (line for line in str(error).split("\n") if PROGRESS not in line)
                message = "\n".join(said).replace(f"{RUNNER}:run".capitalize(), "The test")
                raise InfrastructureError(self._masked(message)) from None
        return Outcome.model_validate(self._checked(value))

    @contextmanager
    def serving(self, system: System) -> Iterator[System]:
        """The system, with its server running if it has a command for one."""
        if not system.serve:
            yield system
            return
        url = system.options.get("url") or OWN_URL
        if server.PORT in url and not any(server.PORT in word for word in system.serve):
            raise BadInput(
                f"Write {server.PORT} where system.serve takes its port, or set system.url."
            )
        order = server.Start(command=system.serve, url=url, limit_s=self.config.launcher.start_s)
        started = self.nodes().call(f"{server.__name__}:start", order)[0]
        running = server.Running.model_validate(self._checked(started))
        try:
            yield System.model_validate(system.model_dump() | {"url": running.url})
        finally:
            self.poll = lambda: None  # even after Ctrl-C, the server is asked nicely
            with suppress(TrainbenchError):
                printed = self.nodes().call(f"{server.__name__}:stop", running)[0]
                write_atomically(self._folder / SERVER_LOG, self._masked(printed))

    def _checked(self, value: Any) -> Any:
        if isinstance(value, str):
            raise InfrastructureError(self._masked(value))
        return value

    def _masked(self, text: str) -> str:
        return redact(text, [*self._keys.values(), *secrets_in(os.environ)])
