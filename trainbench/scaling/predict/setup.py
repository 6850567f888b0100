"""What a step time depends on: the model, its parallel layout, the nodes and their fabric."""

import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from trainbench.core.models import Frozen
from trainbench.scaling.profile import Traffic

Precision = Literal["fp32", "bf16", "fp16", "fp8"]
Curve = Sequence[tuple[int, float]]  # the samples needed to converge, by global batch size


def memory_in(text: str) -> float | None:
    """The bytes of memory that a text such as "H100 80GB" names. GPU makers' GB are GiB."""
    found = re.search(r"\b(\d+) ?Gi?B\b", text, re.IGNORECASE)
    return int(found[1]) * 2**30 if found else None


class Shape(Frozen):
    """A decoder-only transformer."""

    hidden: int
    ffn: int
    gated: bool = True  # the MLP has three matrices instead of two
    layers: int
    heads: int
    kv_heads: int
    head_dim: int | None = None  # by default hidden / heads
    vocab: int
    tied: bool = False
    seq_len: int
    expert_layers: int = 0  # how many of the layers have experts instead of one MLP
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    other_parameters: int = 0  # what the real model has beyond these, such as shared experts

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim if self.head_dim else self.hidden

    @property
    def kv_width(self) -> int:
        return self.query_width * self.kv_heads // self.heads

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated else 2

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The layers' matrices apart from the experts: the size of each kind, and how many."""
        return [
            (self.hidden * self.query_width, 2 * self.layers),
            (self.hidden * self.kv_width, 2 * self.layers),
            (self.hidden * self.ffn, self.mlp_matrices * (self.layers - self.expert_layers)),
        ]

    @property
    def matrix_parameters(self) -> int:
        return sum(size * count for size, count in self.matrices) + self.other_parameters

    @property
    def expert_parameters(self) -> int:
        return self.expert_layers * self.experts * self.mlp_matrices * self.hidden * self.expert_ffn

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden * (1 if self.tied else 2)

    @property
    def norm_parameters(self) -> int:
        return (2 * self.layers + 1) * self.hidden

    @property
    def parameters(self) -> int:
        layers = self.matrix_parameters + self.expert_parameters + self.norm_parameters
        return layers + self.embedding_parameters

    def with_parameters(self, count: int | None) -> "Shape":
        """Account for the real model's size, where that is known."""
        # Other architectures may have less than these sizes suggest, but never empty layers.
        missing = max(count - self.parameters, 1 - self.matrix_parameters) if count else 0
        return self.replace(other_parameters=self.other_parameters + missing)


class Recording(Frozen):
    """The collectives that the profiler saw in a step, and the size of that step."""

    traffic: list[Traffic]
    accumulation: int
    samples_per_rank: float


class Setup(Frozen):
    """One training job, without its fabric."""

    model: str
    shape: Shape | None = None  # None for a workload that is not a language model
    parameters: int | None = None  # of such a workload, if every rank trains all of them
    gpu: str
    gpu_memory_bytes: float | None = None
    on_cpu: bool = False  # and so with gloo instead of NCCL
    deepspeed: bool = False  # other frameworks are taken to send what Megatron and FSDP send
    precision: Precision = "bf16"
    nodes: int
    gpus_per_node: int
    tp: int = 1
    sp: int = 1  # Ulysses sequence parallelism
    ep: int = 1
    zero: int = 0
    recompute: bool = False
    overlap: bool = True  # the framework tries to communicate during compute
    bucket_bytes: float | None = None  # by default the framework's own
    variant: str = ""  # other settings that change the speed of compute, such as compile=true
    micro_batch: int
    global_batch: int
    recording: Recording | None = None  # if given, it replaces the assumed collectives

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def replicas(self) -> int:
        """The groups of ranks that get different samples."""
        return self.ranks // (self.tp * self.sp)

    @property
    def accumulation(self) -> int:
        return math.ceil(self.global_batch / (self.replicas * self.micro_batch))

    @property
    def value_bytes(self) -> int:
        """FP8 is used only inside matmuls, so its weights and activations are 16-bit too."""
        return 4 if self.precision == "fp32" else 2

    @property
    def layout(self) -> str:
        """The parallel layout and the micro-batch, as the overrides that ask for them."""
        groups = {"tp": self.tp, "sp": self.sp, "ep": self.ep}
        words = [f"{name}={size}" for name, size in groups.items() if size > 1]
        words += [f"zero={self.zero}", f"micro_batch={self.micro_batch}"]
        return " ".join([*words, *["recompute=true"] * self.recompute, self.variant]).strip()

    def resized(self, nodes: int, global_batch: float) -> "Setup":
        """This job at another size. The batch is rounded up until it divides among the replicas.

        The micro-batch shrinks if it must, and never grows, since memory might not allow that.
        """
        replicas = max(nodes * self.gpus_per_node // (self.tp * self.sp), 1)
        share = math.ceil(global_batch / replicas)
        micro = next(
            size for size in range(min(self.micro_batch, share), 0, -1) if not share % size
        )
        return self.replace(nodes=nodes, micro_batch=micro, global_batch=share * replicas)

    def problem(self) -> str | None:
        """Why the ranks cannot be grouped, or the heads split among them, if they cannot."""
        if (problem := self.grouping_problem()) or not self.shape:
            return problem
        if self.shape.heads % (self.tp * self.sp):
            return f"{self.shape.heads} heads do not divide by tp x sp = {self.tp * self.sp}"
        if self.shape.kv_heads % self.tp:
            return f"{self.shape.kv_heads} KV heads do not divide by tp = {self.tp}"
        return None

    def grouping_problem(self) -> str | None:
        """Why no framework could run this, not even one that pads or replicates heads."""
        if self.shape and self.ep > 1 and not self.shape.experts:
            return f"{self.model} has no experts, so ep must be 1"
        if not self.shape and (self.tp, self.sp, self.ep) != (1, 1, 1):
            return "tp, sp and ep are modelled only for language models"
        if self.ranks % (self.tp * self.sp):
            return f"{self.ranks} GPUs do not divide into groups of tp x sp = {self.tp * self.sp}"
        if self.ranks // self.tp % self.ep:
            return f"{self.ranks // self.tp} data-parallel ranks do not divide by ep = {self.ep}"
        if self.shape and self.shape.heads < self.tp * self.sp:
            return f"{self.shape.heads} heads are too few for tp x sp = {self.tp * self.sp}"
        if self.shape and self.shape.experts % self.ep:
            return f"{self.shape.experts} experts do not divide by ep = {self.ep}"
        return None


class Network(NamedTuple):
    """Links as a sweep measures them. The model uses a fitted value for what is None."""

    bytes_per_s: float | None = None  # between nodes, of all adapters of one node together
    latency_seconds: float | None = None  # of one hop

    def or_else(self, other: "Network") -> "Network":
        """This network, with what it does not state taken from another."""
        return Network(*(own or fallback for own, fallback in zip(self, other, strict=True)))


class Case(NamedTuple):
    """A job on a fabric: what a step time is measured or predicted for."""

    setup: Setup
    network: Network = Network()


class Measurement(NamedTuple):
    name: str
    case: Case
    seconds: float
    log_error: float | None = None  # the standard error of log(seconds), if it was timed repeatedly
    table: str = ""  # the file that it is a row of
    # The profiler's split of the step. Communication counts in full, even if compute hides it.
    compute_seconds: float | None = None
    communication_seconds: float | None = None
    straggling: float | None = None  # the wait for the slowest rank, as a share of compute
    inside: Network = Network()  # the links inside a node, where a sweep has measured them
    weak: bool = False  # it is from a study whose global batch grew with the ranks
    samples: float | None = None  # that its runs needed to converge
    curve: Curve = ()  # of the RCP table
    evaluation_seconds: float = 0  # of one evaluation
    evaluation_interval: int = 0  # the samples between evaluations
