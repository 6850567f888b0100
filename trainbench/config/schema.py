"""The whole config of a series."""

import math
from typing import NamedTuple

from pydantic import Field

from trainbench.config.benchmark import MAX_RUNS, Benchmark, BuiltIn
from trainbench.config.launcher import JobConfig, OneLine, Text
from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen

UNNAMED_ORG = "trainbench"  # what built-in workloads log if no submitter is named
OUT_OF_MEMORY = "A rank ran out of memory."  # the driver knows an OOM by this sentence
YOURS = "your setting"  # the origin of a value from an override or from the user's own file
# The workloads whose sequences are split unasked, when the ranks outnumber a batch's samples.
SPLITTABLE = tuple(
    f"trainbench.workloads.{name}"
    for name in ("llama.Llama", "lora.Lora", "gpt_oss.GptOss", "deepseek.DeepSeek")
)


class Batches(NamedTuple):
    micro: int
    accumulation: int


class Submission(Frozen):
    org: OneLine | None = Field(None, description="The submitter, as `submission_org` logs it.")
    platform: OneLine | None = Field(
        None, description="The system's name, as `submission_platform` logs it."
    )

    def variables(self) -> dict[str, str]:
        """The variables from which submitters' implementations take these two values."""
        named = {"MLPERF_SUBMISSION_ORG": self.org, "MLPERF_SUBMISSION_PLATFORM": self.platform}
        return {name: value for name, value in named.items() if value}


class Config(JobConfig):
    benchmark: Benchmark
    runs: int | None = Field(
        None, ge=1, le=MAX_RUNS, description="How many runs to make, if not `benchmark.runs`."
    )
    seed: int | None = Field(None, ge=0, description="Makes the runs' seeds repeatable.")
    rcp: Text | None = Field(
        None, description="The RCP table's version, hash or `.json` file, if not the newest."
    )
    submission: Submission = Field(default_factory=Submission)
    # Where an official benchmark's values came from, by their keys under `benchmark`.
    origins: dict[str, str] = Field(default_factory=dict)

    @property
    def built_in(self) -> BuiltIn:
        assert isinstance(self.benchmark, BuiltIn)
        return self.benchmark

    def labels(self) -> dict[str, str]:
        """What a built-in workload logs about who ran it, on what, and from which exported file."""
        size = f"{self.nodes}x{self.local_ranks} {self.device}"
        return {
            "submission_org": self.submission.org or UNNAMED_ORG,
            "submission_platform": self.submission.platform or size,
            "config_filename": f"{self.benchmark.name}.yaml",
        }

    @property
    def zero_ranks(self) -> int:
        """The ranks that ZeRO shards and averages over: one of each tensor-parallel group."""
        for key, size in self.built_in.deepspeed.parallel_sizes().items():
            if self.ranks % size:
                raise BadInput(
                    f"benchmark.deepspeed.{key} is {size}, so the number of ranks must be a "
                    f"multiple of that, and it is {self.ranks}. Change it, nodes or procs_per_node."
                )
        return self.ranks // self.built_in.deepspeed.tensor_parallel

    @property
    def sequence_parallel(self) -> int:
        """The ranks that share a sequence: by default the fewest that give every rank work."""
        benchmark, settings = self.built_in, self.built_in.deepspeed
        if settings.sequence_parallel:
            return settings.sequence_parallel
        samples = benchmark.global_batch_size // (settings.accumulation or 1)
        can_split = benchmark.workload_class in SPLITTABLE and settings.tensor_parallel == 1
        if not (can_split and 0 < samples < self.ranks):
            return 1
        size = self.ranks // math.gcd(self.ranks, samples)
        parts = (benchmark.workload.get(key) for key in ("heads", "sequence"))
        return size if all(isinstance(part, int) and part % size == 0 for part in parts) else 1

    @property
    def replicas(self) -> int:
        """The data-parallel size: how many ranks, or groups of ranks, have their own samples."""
        return self.zero_ranks // self.sequence_parallel

    @property
    def replica_name(self) -> str:
        """What messages call the replicas."""
        if self.sequence_parallel > 1:
            return f"sequence-parallel groups of {self.sequence_parallel}"
        return "ranks" if self.replicas == self.ranks else "tensor-parallel groups"

    def memory_advice(self) -> str:
        """The settings that make a rank need less memory."""
        micro, settings, remedies = self.batches().micro, self.built_in.deepspeed, []
        if micro > 1:
            remedies.append(f"lower benchmark.deepspeed.max_micro_batch below {micro}")
        if settings.zero < 3 and self.ranks > 1:
            remedies.append(f"raise benchmark.deepspeed.zero above {settings.zero}")
        unused = [key for key in ("recompute", "offload") if not getattr(settings, key)]
        remedies += [f"set benchmark.deepspeed.{key}" for key in unused]
        return f"To need less, {', or '.join([*remedies, 'use more nodes with ZeRO'])}."

    def batches(self) -> Batches:
        """How the global batch is split on each rank."""
        size, settings = self.built_in.global_batch_size, self.built_in.deepspeed
        parts = self.replicas * (settings.accumulation or 1)
        if size % parts:
            lower = size // parts * parts
            nearest = f"{lower} or {lower + parts}" if lower else parts
            steps = (
                f" x {settings.accumulation} accumulation steps" if settings.accumulation else ""
            )
            who = self.replica_name
            raise BadInput(
                f"The global batch size {size} does not divide among {self.replicas} {who}{steps}. "
                f"Change nodes or procs_per_node, or set benchmark.global_batch_size to {nearest}."
            )
        share, limit = size // parts, settings.max_micro_batch or size
        if settings.accumulation and share > limit:
            raise BadInput(
                f"{settings.accumulation} accumulation steps give a micro-batch of {share}, above "
                f"the limit of {limit}. Set only one of the two, and the other is derived."
            )
        micro = next(n for n in range(min(share, limit), 0, -1) if share % n == 0)
        return Batches(micro, size // self.replicas // micro)
