"""The published results in a checkout of an MLPerf results repository, and their hardware."""

import math
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from trainbench.audit import audit
from trainbench.audit.tree import system_description_of
from trainbench.config.published import Published
from trainbench.core.errors import BadInput
from trainbench.core.findings import gravest
from trainbench.reproduce.logs import hyperparameters_in, median_evaluations
from trainbench.rules import official
from trainbench.rules.mllog import Log, open_log, read_log
from trainbench.rules.result import Result
from trainbench.rules.system import gpu_model

# NVIDIA's run.sub logs the image, job, node count, hosts, cluster and config's name in this line.
LAUNCH_LINE = re.compile(rb"(?m)^:::DLPAL (\S+) .* (\S+)\s*$")
HEAD_BYTES = 2**16
# The fields of a system description that are kept, with their names in a series' facts.
FACT_OF_FIELD = {
    "accelerator_model_name": "gpu",
    "accelerator_memory_capacity": "gpu_memory",
    "other_software_stack.nvidia_kernel_driver": "gpu_driver",
    "host_processor_model_name": "cpu",
    "host_memory_capacity": "memory",
    "operating_system": "os",
    "other_software_stack.kernel_version": "kernel",
    "host_networking": "network",
    "host_storage_type": "storage",
    "cooling": "cooling",
    "framework": "framework",
    "hw_notes": "notes",
}

# Each vendor's generations of GPUs, the oldest first. Any other model counts as older than these.
NVIDIA_GENERATIONS = [["A100"], ["H100", "H200", "GH200"], ["B200", "B300", "GB200", "GB300"]]
AMD_GENERATIONS = [["MI250", "MI250X"], ["MI300X", "MI325X"], ["MI350X", "MI355X"]]
FP4_GENERATION = 2  # the first of each vendor's that computes in FP4


class Hardware(NamedTuple):
    gpu: str  # the model, such as H100
    nodes: int
    gpus_per_node: int

    def __str__(self) -> str:
        return f"{self.nodes} x {self.gpus_per_node} {self.gpu}"

    @property
    def is_amd(self) -> bool:
        return self.gpu.startswith("MI")

    @property
    def lineage(self) -> tuple[int, int]:
        """The GPU's generation, and its position among all its vendor's models."""
        generations = AMD_GENERATIONS if self.is_amd else NVIDIA_GENERATIONS
        models = [(number, gpu) for number, gpus in enumerate(generations) for gpu in gpus]
        places = {gpu: (number, position) for position, (number, gpu) in enumerate(models)}
        return places.get(self.gpu, (-1, -1))

    @property
    def lacks_fp4(self) -> bool:
        return 0 <= self.lineage[0] < FP4_GENERATION

    def has_room_for(self, other: "Hardware") -> bool:
        return self.nodes >= other.nodes and self.gpus_per_node >= other.gpus_per_node

    def distance_to(self, other: "Hardware") -> tuple[float, ...]:
        """A sort key: what can run here comes first, then the nearest GPU, then the size."""
        # Models of one family begin alike, as GB200 and GB300 do.
        shared_start = len(os.path.commonprefix([self.gpu, other.gpu]))  # noqa: RUF071
        generations_apart, models_apart = (
            abs(ours - theirs) for ours, theirs in zip(self.lineage, other.lineage, strict=True)
        )
        ratio = (self.nodes * self.gpus_per_node) / (other.nodes * other.gpus_per_node)
        return (
            self.is_amd != other.is_amd,
            not self.has_room_for(other),
            self.gpu != other.gpu,
            generations_apart,
            -shared_start,
            models_apart,
            abs(math.log(ratio)),
            self.gpus_per_node != other.gpus_per_node,
        )


@dataclass
class PublishedResult:
    folder: Path  # SUBMITTER/results/SYSTEM/BENCHMARK
    ruleset: str
    hardware: Hardware

    @property
    def submitter(self) -> Path:
        return self.folder.parents[2]

    @property
    def system(self) -> str:
        return self.folder.parent.name

    @property
    def name(self) -> str:
        return f"{self.submitter.name}/{self.system}"

    @cached_property
    def result(self) -> Result:
        return audit(self.folder, self.ruleset)[0]

    @cached_property
    def logs(self) -> list[Log]:
        """The logs of the runs that converged."""
        if not self.result.score_seconds:
            raise BadInput(f"its logs give no score: {gravest(self.result.findings)}")
        keys = official.ruled_keys() | {"eval_accuracy"}
        runs = (run for run in self.result.runs if run.converged and run.compliant)
        return [read_log(self.folder / run.log, keys) for run in runs]

    @cached_property
    def launch(self) -> tuple[str, str] | None:
        """The image and the config's name, if the first log states them."""
        with open_log(self.folder / self.result.runs[0].log) as file:
            found = LAUNCH_LINE.search(file.read(HEAD_BYTES))
        if not found:
            return None
        return found[1].decode(errors="replace"), found[2].decode(errors="replace")

    def summary(self, env: dict[str, str]) -> Published:
        description = system_description_of(self.folder)
        facts = {fact: description.get(field, "").strip() for field, fact in FACT_OF_FIELD.items()}
        facts["image"] = self.launch[0] if self.launch else ""
        evaluations = [each for each in median_evaluations(self.logs) if math.isfinite(each[2])]
        if not evaluations:
            raise BadInput(f"The logs of {self.name} have no evaluation with a sample count.")
        return Published(
            name=self.name,
            score_seconds=round(self.result.score_seconds or 0, 3),
            samples=fmean(run.samples or 0 for run in self.result.runs if run.counted),
            evaluations=evaluations,
            system={fact: text for fact, text in facts.items() if text},
            logged=hyperparameters_in(self.logs[0]),
            env=env,
        )


def results_in(checkout: Path, benchmark: str, ruleset: str) -> list[PublishedResult]:
    """The results of a benchmark whose system description states its GPUs."""
    found = []
    for folder in sorted(checkout.glob(f"*/results/*/{benchmark}")):
        system = system_description_of(folder)
        counts = [
            system.get(key, "").strip() for key in ("number_of_nodes", "accelerators_per_node")
        ]
        if all(count.isdecimal() and int(count) for count in counts):
            gpu = gpu_model(system.get("accelerator_model_name", ""))
            found.append(PublishedResult(folder, ruleset, Hardware(gpu, *map(int, counts))))
    return found


def ruleset_of(checkout: Path) -> str:
    """The only round that has all the checkout's benchmarks. Logs do not name their round."""
    benchmarks = {folder.name for folder in checkout.glob("*/results/*/*")}
    rounds = [set(found) for found in map(official.rulesets_with, benchmarks) if found]
    possible = sorted(set(official.rulesets()).intersection(*rounds))
    if len(possible) != 1:
        raise BadInput(
            f"The benchmarks in {checkout} do not show which MLPerf round it holds. Say which, "
            f"such as --ruleset {(possible or official.rulesets())[-1]}."
        )
    return possible[0]
