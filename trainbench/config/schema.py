"""The whole config of a series."""

from typing import NamedTuple

from pydantic import Field

from trainbench.config.benchmark import MAX_RUNS, Benchmark, BuiltIn
from trainbench.config.launcher import JobConfig, Text
from trainbench.core.errors import BadInput


class Batches(NamedTuple):
    micro: int
    accumulation: int


class Config(JobConfig):
    benchmark: Benchmark
    runs: int | None = Field(
        None, ge=1, le=MAX_RUNS, description="How many runs to make, if not `benchmark.runs`."
    )
    seed: int | None = Field(None, ge=0, description="Makes the runs' seeds repeatable.")
    rcp: Text | None = Field(
        None, description="The RCP table's version, hash or `.json` file, if not the newest."
    )

    @property
    def built_in(self) -> BuiltIn:
        assert isinstance(self.benchmark, BuiltIn)
        return self.benchmark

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
