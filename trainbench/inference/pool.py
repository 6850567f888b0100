"""The node of an inference benchmark: runs each test there, and starts the user's server."""

import os
import secrets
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
from trainbench.inference import dataset, speculation
from trainbench.inference.loadgen.protocol import PROGRESS, LoadTest, Outcome
from trainbench.inference.result import SERVER_LOG, SYSTEM_LOG
from trainbench.inference.systems import server
from trainbench.launch.nodes import TimeLimit
from trainbench.launch.pool import NodePool
from trainbench.launch.protocol import Rendezvous, Setup, Task
from trainbench.launch.rendezvous import LOOPBACK, rendezvous_address

HARNESS = "trainbench.inference.loadgen.harness"
SUT_NODE, LOADGEN_NODE = 0, -1  # they are the same node unless the system is served remotely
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
        self._is_remote = configs[0].remote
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

    @contextmanager
    def _only(self, node: int) -> Iterator[None]:
        nodes = self.nodes()
        everyone, nodes.members = nodes.members, [nodes.members[node]]
        try:
            yield
        finally:
            nodes.members = everyone

    def _call(self, function: str, argument: Any = None, node: int = SUT_NODE) -> Any:
        with self._only(node):
            return self.nodes().call(function, argument)[0]

    def _sut_address(self) -> str:
        interfaces = self.nodes().call("trainbench.launch.rendezvous:interfaces")
        return rendezvous_address(interfaces, self.resources.launcher.interface)

    def describe(self) -> dict[str, str]:
        hosts = self.nodes().hosts()
        others = {"loadgen_host": hosts[LOADGEN_NODE]} if len(hosts) > 1 else {}
        return {"host": hosts[SUT_NODE], **others, **self._call(f"{HARNESS}:describe")}

    def read_dataset(self, settings: DatasetSettings) -> dataset.Contents:
        return dataset.Contents.model_validate(self._call(f"{dataset.__name__}:read", settings))

    def score(self, request: dataset.Scoring) -> dict[str, float]:
        return dict(self._call(f"{dataset.__name__}:score", request))

    def score_groups(self, groups: list[dataset.Scoring]) -> list[dict[str, float]]:
        return list(self._call(f"{dataset.__name__}:score_groups", dataset.Groups(groups=groups)))

    def find_speculation(self, system: System) -> str | None:
        found = self._call(f"{speculation.__name__}:evidence", system)
        return str(found) if found else None

    def run(self, test: LoadTest, progress: Callable[[int], None]) -> Outcome:
        test = test.replace(measure_energy=test.measure_energy and not self._is_remote)
        task = Task(function=f"{HARNESS}:run", argument=test, prefix=self.resources.launcher.bind)
        if not self._is_remote or test.system.is_server:
            with self._only(LOADGEN_NODE):
                return self._run(task, progress)
        port = self._call("trainbench.launch.rendezvous:free_port")
        task = task.replace(
            argument=test.replace(remote_key=secrets.token_hex()),
            processes=2 // self.resources.nodes,
            rendezvous=Rendezvous(address=self._sut_address(), port=port),
        )
        return self._run(task, progress)

    def _run(self, task: Task, progress: Callable[[int], None]) -> Outcome:
        last_progress, timeout_s = float("inf"), task.argument.system.timeout_s + FREEZE_MARGIN_S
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
                values = self.nodes().run(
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
        *_, outcome = map(self._raise_if_failed, values)
        return Outcome.model_validate(outcome)

    @contextmanager
    def serving(self, system: System) -> Iterator[System]:
        """Run the system's server, if it has a command for one, and yield the system to test."""
        if not system.serve:
            yield system
            return
        has_host = any(server.HOST in word for word in system.serve)
        url = system.options.get("url") or (
            f"http://{server.HOST if has_host else LOOPBACK}:{server.PORT}/v1"
        )
        if server.PORT in url and not any(server.PORT in word for word in system.serve):
            raise BadInput(
                f"Write {server.PORT} where system.serve takes its port, or set system.url."
            )
        host = self._sut_address() if self.resources.nodes > 1 else LOOPBACK
        limit_s = self.resources.launcher.start_s
        request = server.Start(command=system.serve, url=url, host=host, limit_s=limit_s)
        started = self._call(f"{server.__name__}:start", request)
        running = server.Running.model_validate(self._raise_if_failed(started))
        try:
            yield System.model_validate(system.model_dump() | {"url": running.url})
        finally:
            poll, self.poll = self.poll, lambda: None  # stop it gracefully, even after Ctrl-C
            with suppress(TrainbenchError):
                printed = self._call(f"{server.__name__}:stop", running)
                write_atomically(self.folder / SERVER_LOG, self._masked(printed))
            self.poll = poll

    def _raise_if_failed(self, value: Any) -> Any:
        """The node returns a failure as its message, in place of a result."""
        if isinstance(value, str):
            raise InfrastructureError(self._masked(value))
        return value

    def _masked(self, text: str) -> str:
        return redact(text, [*self._api_keys.values(), *secrets_in(os.environ)])
