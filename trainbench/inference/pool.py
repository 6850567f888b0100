"""The node of an inference benchmark: runs each test there, and starts the user's server."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainbench.config.inference import DatasetSettings, Inference, System
from trainbench.config.launcher import Resources
from trainbench.core.errors import BadInput, InfrastructureError, TrainbenchError
from trainbench.core.files import write_atomically
from trainbench.core.redaction import redact, secrets_in
from trainbench.inference import dataset
from trainbench.inference.loadgen.protocol import PROGRESS, LoadTest, Outcome
from trainbench.inference.result import SERVER_LOG, SYSTEM_LOG
from trainbench.inference.systems import server
from trainbench.launch.nodes import TimeLimit
from trainbench.launch.pool import NodePool
from trainbench.launch.protocol import Setup, Task

HARNESS = "trainbench.inference.loadgen.harness"
DEFAULT_URL = f"http://127.0.0.1:{server.PORT}/v1"
NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
FREEZE_MARGIN_S = 5  # a test counts as frozen if it is silent this long beyond system.timeout_s
MAX_LOG_BYTES = 2**26


class InferencePool(NodePool):
    def __init__(
        self,
        resources: Resources,
        sources: Mapping[str, str],
        configs: Sequence[Inference],
        folder: Path,
    ) -> None:
        systems = [config.system for config in configs]
        targets = [system.target for system in systems]
        targets += [config.dataset.target for config in configs if config.dataset]
        modules = dict.fromkeys(target.rpartition(".")[0] for target in targets)
        super().__init__(resources, sources, [HARNESS, *modules])
        self.folder = folder  # for the logs of the system and its server
        self._may_use_gpus = configs[0].device != "cpu"
        systems += [system.as_reference() for system in systems]
        names = filter(None, (system.options.get("api_key_env") for system in systems))
        self._api_keys = {
            name: os.environ[name] for name in map(str, names) if os.environ.get(name)
        }

    def environment(self) -> dict[str, str]:
        env = super().environment() | self._api_keys
        if self._may_use_gpus and env.get("CUDA_VISIBLE_DEVICES") == "":
            del env["CUDA_VISIBLE_DEVICES"]  # a server may see GPUs that our torch cannot use
        return NO_TELEMETRY | env

    def setup(self) -> Setup:
        return super().setup().replace(ranks_per_node=1)

    def describe(self) -> dict[str, str]:
        return {"host": self.nodes().hosts()[0], **self.nodes().call(f"{HARNESS}:describe")[0]}

    def read_dataset(self, settings: DatasetSettings) -> dataset.Contents:
        contents = self.nodes().call(f"{dataset.__name__}:read", settings)[0]
        return dataset.Contents.model_validate(contents)

    def score(self, request: dataset.Scoring) -> dict[str, float]:
        return dict(self.nodes().call(f"{dataset.__name__}:score", request)[0])

    def run(self, test: LoadTest, progress: Callable[[int], None]) -> Outcome:
        last_progress, timeout_s = float("inf"), test.system.timeout_s + FREEZE_MARGIN_S
        task = Task(function=f"{HARNESS}:run", argument=test, prefix=self.resources.launcher.bind)
        with (self.folder / SYSTEM_LOG).open("a", encoding="utf-8") as log:

            def listen(_: int, line: str) -> None:
                nonlocal last_progress
                before, mark, count = line.rpartition(PROGRESS)
                if mark and count.isdigit():
                    last_progress, line = time.monotonic(), before
                    progress(int(count))
                if line and log.tell() < MAX_LOG_BYTES:
                    print(self._masked(line), file=log, flush=True)

            try:
                (value,) = self.nodes().run(
                    task, listen, lambda: time.monotonic() > last_progress + timeout_s
                )
            except TimeLimit as error:
                raise InfrastructureError(
                    f"The test's process froze for {timeout_s:g} s (system.timeout_s)."
                ) from error
            except InfrastructureError as error:
                lines = (line for line in str(error).split("\n") if PROGRESS not in line)
                message = "\n".join(lines).replace(f"{HARNESS}:run".capitalize(), "The test")
                raise InfrastructureError(self._masked(message)) from None
        return Outcome.model_validate(self._raise_if_failed(value))

    @contextmanager
    def serving(self, system: System) -> Iterator[System]:
        """Run the system's server, if it has a command for one, and yield the system to test."""
        if not system.serve:
            yield system
            return
        url = system.options.get("url") or DEFAULT_URL
        if server.PORT in url and not any(server.PORT in word for word in system.serve):
            raise BadInput(
                f"Write {server.PORT} where system.serve takes its port, or set system.url."
            )
        request = server.Start(
            command=system.serve, url=url, limit_s=self.resources.launcher.start_s
        )
        started = self.nodes().call(f"{server.__name__}:start", request)[0]
        running = server.Running.model_validate(self._raise_if_failed(started))
        try:
            yield System.model_validate(system.model_dump() | {"url": running.url})
        finally:
            poll, self.poll = self.poll, lambda: None  # stop it gracefully, even after Ctrl-C
            with suppress(TrainbenchError):
                printed = self.nodes().call(f"{server.__name__}:stop", running)[0]
                write_atomically(self.folder / SERVER_LOG, self._masked(printed))
            self.poll = poll

    def _raise_if_failed(self, value: Any) -> Any:
        """The node returns a failure as its message, in place of a result."""
        if isinstance(value, str):
            raise InfrastructureError(self._masked(value))
        return value

    def _masked(self, text: str) -> str:
        return redact(text, [*self._api_keys.values(), *secrets_in(os.environ)])
