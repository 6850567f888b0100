"""The whole config of a series."""

from typing import NamedTuple

from pydantic import Field

from trainbench.config.benchmark import MAX_RUNS, Benchmark, BuiltIn
from trainbench.config.launcher import JobConfig, OneLine, Text
from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen

UNNAMED_ORG = "trainbench"  # what built-in workloads log if no submitter is named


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
    def replicas(self) -> int:
        """The data-parallel size: the number of ranks divided by the tensor-parallel size."""
        settings = self.built_in.deepspeed
        for key in ("tensor_parallel", "expert_parallel"):
            if self.ranks % (size := getattr(settings, key)):
                raise BadInput(
                    f"benchmark.deepspeed.{key} is {size}, so the number of ranks must be a "
                    f"multiple of that, and it is {self.ranks}. Change it, nodes or procs_per_node."
                )
        return self.ranks // settings.tensor_parallel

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
            who = "ranks" if self.replicas == self.ranks else "tensor-parallel groups"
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
