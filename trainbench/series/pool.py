"""The nodes of a training job, which also get its data and check its workload."""

import base64
import os
from collections.abc import Mapping, Sequence
from typing import cast

from trainbench.config.identity import differences
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.data.cache import Prepared
from trainbench.data.node import Chunk, locate
from trainbench.launch.launcher import Launcher
from trainbench.launch.pool import NodePool
from trainbench.launch.system import System
from trainbench.launch.topology import Survey
from trainbench.series.adapter import BenchmarkAdapter, adapter_of
from trainbench.series.published_settings import unused_variable_findings
from trainbench.training import spec as training

CHUNK_BYTES = 2**22
MAX_SENT_BYTES = 2**33


class TrainingPool(NodePool):
    def __init__(self, config: Config, sources: Mapping[str, str]) -> None:
        super().__init__(config, sources)
        self.has_run = False  # whether this process has started a timed run
        self._has_data = False

    @property
    def config(self) -> Config:
        return cast(Config, self.resources)

    @property
    def adapter(self) -> BenchmarkAdapter:
        return adapter_of(self.config)

    @property
    def launcher(self) -> Launcher:
        # A wrapped command's container needs no trainbench, so its agents stay outside it.
        launcher = super().launcher
        return launcher if self.adapter.runs_our_loop else launcher.outside_container()

    def survey_again(self) -> None:
        """Survey before each run, since a script may have been edited or a power cap lowered."""
        is_first = not self._surveys
        super().survey_again()
        if is_first and self.adapter.runs_our_loop:
            try:
                self.nodes().call(training.CHECK, self.config)
            except BaseException:
                self._forget_nodes()
                raise

    def system(self) -> System:
        found = super().system()
        unused = unused_variable_findings(self.config, os.environ)
        return found.replace(findings=[*found.findings, *unused])

    def user_files(self) -> dict[str, str]:
        """The fingerprints of the user's files that all nodes have. They must not differ."""
        hosts, found = self.nodes().hosts(), [survey.files for survey in self.surveys()]
        required = self.adapter.files_on_every_node()
        for host, files in zip(hosts, found, strict=True):
            for name, here, on_first in differences(files, found[0]):
                if (here and on_first) or name in required:
                    raise BadInput(
                        f"Nodes {host} and {hosts[0]} run different software: {name} differs."
                    )
        return {
            name: fingerprint
            for name, fingerprint in found[0].items()
            if all(name in node for node in found)
        }

    def provide(self, data: Prepared) -> None:
        """Make sure that every node has the data, by sending it where no file system is shared."""
        if self._has_data:
            return
        if self._data_problem(data) and locate(data).is_dir():
            self._send(data)
        if problem := self._data_problem(data):
            raise BadInput(
                f"The data set is not usable {problem}. Run `trainbench data fetch` there, or set "
                "TRAINBENCH_DATA to a folder that all nodes share."
            )
        self.check_files(data)
        self._has_data = True

    def check_files(self, data: Prepared) -> None:
        """Let the workload check files that the user has supplied. Fetched files are pinned."""
        if data.supplied and self.adapter.runs_our_loop:
            spec = training.TrainSpec(config=self.config, data=data)
            self.nodes().call(training.CHECK_FILES, spec)

    def _modules(self) -> Sequence[str]:
        return ["trainbench.series.node", "trainbench.series.file_watch", *self.adapter.preload()]

    def _default_variables(self) -> dict[str, str]:
        return self.adapter.default_variables(super()._default_variables())

    def _configured_variables(self) -> dict[str, str | None]:
        return self.config.launcher.env | self.config.benchmark.env

    def _ask_for_surveys(self) -> list[Survey]:
        answers = self.nodes().call("trainbench.series.node:survey", self.config)
        surveys = [Survey.model_validate(answer) for answer in answers]
        if self._surveys and self.adapter.runs_our_loop:  # agents keep the code they imported
            software = self._surveys[0].system.software
            return [
                survey.replace(system=survey.system.replace(software=software))
                for survey in surveys
            ]
        return surveys

    def _forget_nodes(self) -> None:
        super()._forget_nodes()
        self._has_data = False

    def _data_problem(self, data: Prepared) -> str | None:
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
