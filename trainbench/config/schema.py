"""The whole config of a series."""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from trainbench.config.benchmark import MAX_RUNS, Benchmark, BuiltIn
from trainbench.config.launcher import Launcher, Text
from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen

MAX_NODES = 65_536
MAX_PROCS_PER_NODE = 256
CPU_PROCS_PER_NODE = 2


class Batches(NamedTuple):
    micro: int
    accumulation: int


class Config(Frozen):
    benchmark: Benchmark
    launcher: Launcher
    nodes: int = Field(default=1, ge=1, le=MAX_NODES)
    procs_per_node: int | None = Field(default=None, ge=1, le=MAX_PROCS_PER_NODE)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    runs: int | None = Field(default=None, ge=1, le=MAX_RUNS)
    seed: int | None = Field(default=None, ge=0)
    out: Path | None = None
    rcp: Text | None = None
    tracking: bool = True
    experiment: Text = Field(default="trainbench", min_length=1, max_length=200)

    @property
    def built_in(self) -> BuiltIn:
        assert isinstance(self.benchmark, BuiltIn)
        return self.benchmark

    @property
    def local_ranks(self) -> int:
        return self.procs_per_node or CPU_PROCS_PER_NODE

    @property
    def ranks(self) -> int:
        return self.nodes * self.local_ranks

    @property
    def backend(self) -> str:
        return "nccl" if self.device == "cuda" else "gloo"

    @property
    def replicas(self) -> int:
        """Ranks that share a layer's tensors also share their samples."""
        settings = self.built_in.deepspeed
        for key in ("tensor_parallel", "expert_parallel"):
            if self.ranks % (size := getattr(settings, key)):
                raise BadInput(
                    f"benchmark.deepspeed.{key} is {size}, so the number of ranks must be a "
                    f"multiple of that, and it is {self.ranks}. Change it, nodes or procs_per_node."
                )
        return self.ranks // settings.tensor_parallel

    def placed(self, gpus: int) -> "Config":
        """With the device and the number of ranks settled, for nodes with so many GPUs."""
        if self.device == "cpu" or (self.device == "auto" and not gpus):
            return self.replace(device="cpu", procs_per_node=self.local_ranks)
        procs = self.procs_per_node or max(gpus, 1)
        if procs > gpus:
            raise BadInput(
                f"{procs} ranks per node need as many GPUs, and a node has {gpus}. "
                "Lower procs_per_node, or pass device=cpu."
            )
        return self.replace(device="cuda", procs_per_node=procs)

    def memory_advice(self) -> str:
        """The settings that make a rank need less memory."""
        micro, stage = self.batches().micro, self.built_in.deepspeed.zero
        ways = [f"lower benchmark.deepspeed.max_micro_batch below {micro}"] * (micro > 1)
        ways += [f"raise benchmark.deepspeed.zero above {stage}"] * (stage < 3 and self.ranks > 1)
        ways += ["set benchmark.deepspeed.recompute"] * (not self.built_in.deepspeed.recompute)
        ways += ["set benchmark.deepspeed.offload"] * (not self.built_in.deepspeed.offload)
        return f"To need less, {', or '.join([*ways, 'use more nodes with ZeRO'])}."

    def batches(self) -> Batches:
        """How the global batch is split on each rank."""
        size, settings = self.built_in.global_batch_size, self.built_in.deepspeed
        parts = self.replicas * (settings.accumulation or 1)
        if size % parts:
            below = size // parts * parts
            nearest = f"{below} or {below + parts}" if below else parts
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
