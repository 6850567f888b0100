"""Training steps and evaluations whose outcome does not depend on the number of ranks."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.launch.heartbeat import Heartbeat
from trainbench.training.deepspeed_internals import full_shape, inner_optimizer
from trainbench.training.engine import build_engine, model_context, optimizer_for
from trainbench.training.order import global_batches
from trainbench.training.precision import DTYPES, convert_to_fp8, tune_gpu_kernels
from trainbench.training.torch_internals import OneDnnLinear
from trainbench.workloads import Batch, Indices, Samples, Workload


class Trainer:
    """One rank's model, optimiser and DeepSpeed engine.

    A replica is a group of tensor- or sequence-parallel ranks, which all get the same samples.
    """

    def __init__(
        self, workload: Workload, config: Config, device: torch.device, folder: Path | None = None
    ) -> None:
        """`folder` is the data set's. Without it, a pretrained model gets random weights."""
        self.workload, self.device = workload, device
        self.rank, self.ranks = dist.get_rank(), config.ranks
        self.micro, self.accumulation = config.batches()
        self.micro_step = 0  # the index of the micro-batch in progress, for the profiler
        self.after_forward: Callable[[], None] = lambda: None
        self._has_checked_batch = False
        self.precision = DTYPES[config.built_in.deepspeed.dtype]
        self.uses_tf32 = tune_gpu_kernels(self.precision, device, workload.steady_shapes)
        self.replicas, self.ranks_per_replica = config.replicas, config.ranks // config.replicas
        self.replica = self.rank // self.ranks_per_replica
        with model_context(config):
            model = workload.model_on(device, self.precision)
        if config.built_in.deepspeed.recompute:
            workload.recompute(model)
        if config.sequence_parallel > 1:
            workload.split_sequences(model, config.sequence_parallel)
        if folder:
            workload.load(model, folder)
        if config.built_in.precision == "fp8":
            convert_to_fp8(workload.compiled_parts(model), device)
        sharded = workload.sharded_parameters(model)
        self.shard_optimizers = [_shard_optimizer(workload, sharded, config)] if sharded else []
        settings = config.built_in.deepspeed
        is_model_parallel = settings.expert_parallel > 1 or self.ranks_per_replica > 1
        is_sharded = settings.zero == 3 or bool(sharded)
        self.forward_has_collectives = self.ranks > 1 and (is_model_parallel or is_sharded)
        sharded_count = torch.tensor(sum(map(torch.numel, sharded)), device=device)
        dist.all_reduce(sharded_count)
        shared_count = sum(full_shape(parameter).numel() for parameter in model.parameters())
        self.parameters = int(sharded_count) + shared_count
        self.compiled = config.built_in.compile
        if self.compiled:
            for part in workload.compiled_parts(model):
                part.compile(dynamic=False)
        self.engine = build_engine(model, config)
        is_plain_cpu = device.type == "cpu" and self.precision == torch.float32
        if is_plain_cpu and workload.steady_shapes and not self.compiled:
            _use_fastest_cpu_matmuls(self.engine.module)
        self.heartbeat = Heartbeat()

    def warm_up(self) -> None:
        """Take every code path once on synthetic data, leaving model and optimiser as they were."""
        buffers = [(buffer, buffer.clone()) for buffer in self.engine.module.buffers()]
        batch = self.workload.synthetic(self.micro)
        # With no gradient and no learning rate the weights do not change, under any ZeRO stage.
        self.train_on([batch] * self.accumulation, lr=0.0, weight=0.0)
        self._gather(self._evaluate([batch]))
        for optimizer in (inner_optimizer(self.engine), *self.shard_optimizers):
            for state in optimizer.state.values():
                for tensor in state.values():
                    tensor.zero_()
        for buffer, initial in buffers:
            buffer.copy_(initial)

    def read(self, samples: Samples, indices: Indices, seed: int = 0) -> list[Batch]:
        """This rank's micro-batches of a global batch."""
        share = indices.reshape(self.replicas, self.accumulation, self.micro)[self.replica]
        batches = [read_batch(samples, micro_batch, seed) for micro_batch in share]
        if not self._has_checked_batch:
            self._has_checked_batch = True
            check_size(batches[0], self.micro, lambda n: read_batch(samples, share[0][:n], seed))
        return batches

    def train_on(self, batches: list[Batch], lr: float, weight: float = 1.0) -> torch.Tensor:
        """Take one optimiser step. The mean loss is left on the device, to avoid a sync."""
        for optimizer in (self.engine.optimizer, *self.shard_optimizers):
            for group in optimizer.param_groups:
                group["lr"] = lr
        total = torch.zeros((), device=self.device)
        for index, batch in enumerate(batches):
            self.micro_step = index
            loss = self.workload.loss(self.engine, self._to_device(batch))
            self.after_forward()
            self.engine.backward(loss if weight == 1 else loss * weight)
            self.engine.step()
            total += loss.detach()
            self.heartbeat()
        for optimizer in self.shard_optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.workload.after_step(self.engine.module)
        return total / self.accumulation

    def quality(self, samples: Samples, seed: int = 0) -> float:
        """Evaluate the model. A metric can be slow, so rank 0 computes it and others get NaN."""
        # ZeRO-3 needs every rank in every forward pass, so all take equal shares. The last share
        # is padded with repeated samples, which are dropped before the metric is computed.
        share = math.ceil(len(samples) / self.replicas)
        # Pad to whole micro-batches where a new shape would be compiled or tuned during the run.
        # On a GPU, cuDNN and flex attention do that even for a model that is not compiled.
        if self.compiled or (self.device.type == "cuda" and self.workload.steady_shapes):
            share = math.ceil(share / self.micro) * self.micro
        indices = np.arange(self.replica * share, (self.replica + 1) * share) % len(samples)
        is_random = self.workload.random_evaluation
        parts = (indices[start : start + self.micro] for start in range(0, share, self.micro))
        rows = self._evaluate(
            read_batch(samples, part, seed) if is_random else samples[part] for part in parts
        )
        if len(rows) != share:
            raise ValueError(f"evaluate() gave {len(rows)} rows for {share} samples")
        rows = self._gather(rows)[: len(samples)]
        return self.workload.quality(rows.cpu()) if self.rank == 0 else math.nan

    def mean_over_ranks(self, value: torch.Tensor) -> float:
        dist.all_reduce(value)
        return value.item() / self.ranks

    @torch.no_grad()
    def _evaluate(self, batches: Iterable[Batch]) -> torch.Tensor:
        self.engine.eval()
        rows = []
        for batch in batches:
            rows.append(
                torch.atleast_1d(self.workload.evaluate(self.engine, self._to_device(batch)))
            )
            self.heartbeat()
        self.engine.train()
        return torch.cat(rows).double()

    def _gather(self, rows: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(rows) for _ in range(self.ranks)]
        dist.all_gather(parts, rows)
        return torch.cat(parts[:: self.ranks_per_replica])

    def _to_device(self, batch: Batch) -> Batch:
        moved = {}
        for name, tensor in batch.items():
            is_cast = tensor.is_floating_point() and name not in self.workload.exact
            dtype = self.precision if is_cast else tensor.dtype
            is_plain = tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()
            if is_plain and self.device.type == "cuda":
                tensor = tensor.pin_memory()  # a copy from pageable memory can make the host wait
            moved[name] = tensor.to(self.device, dtype, non_blocking=True)
        return moved


def _use_fastest_cpu_matmuls(model: torch.nn.Module) -> None:
    """Use oneDNN for fp32 on AMD processors, where MKL leaves AVX-512 unused.

    The choice depends on the processor and not on a timing, so that all runs on it round alike.
    """
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if has_avx512 and "AuthenticAMD" in Path("/proc/cpuinfo").read_text():
        for module in model.modules():
            if type(module) is torch.nn.Linear and module.weight.requires_grad:
                module.__class__ = OneDnnLinear


def _shard_optimizer(
    workload: Workload, sharded: list[torch.nn.Parameter], config: Config
) -> torch.optim.Optimizer:
    benchmark = config.built_in
    if benchmark.optimizer.clip or benchmark.deepspeed.precision == "fp16":
        raise BadInput(
            "This workload shards parameters itself. It needs benchmark.optimizer.clip=0 and "
            "fp32 or bf16."
        )
    if benchmark.save and type(workload).sharded_state is Workload.sharded_state:
        raise BadInput(
            "This workload shards parameters itself, so benchmark.save needs its sharded_state()."
        )
    return optimizer_for(sharded, benchmark.optimizer, fused=False)  # the gradients are sparse


def read_batch(samples: Samples, indices: Indices, seed: int = 0) -> Batch:
    """A training batch. The seed decides its random parts, such as augmentation, if it has any."""
    read_augmented = getattr(samples, "drawn", None)
    batch: Batch = read_augmented(indices, seed) if read_augmented else samples[indices]
    return batch


def check_size(batch: Batch, size: int, batch_of: Callable[[int], Batch]) -> None:
    """Refuse a batch that does not depend on the number of samples that it is counted as."""
    # One row may be all the samples, packed and padded to a fixed length.
    if size == 1 or any(part.shape[:1] in ((size,), (1,)) for part in batch.values()):
        return
    shapes, of_half = (
        {name: tuple(part.shape) for name, part in one.items()}
        for one in (batch, batch_of(size // 2))
    )
    if shapes == of_half:
        raise BadInput(
            f"The workload gives the same shapes for {size:,} samples as for {size // 2:,}: "
            f"{shapes}. A batch must hold every sample that is asked for."
        )


def feed(
    trainer: Trainer, samples: Samples, batch_size: int, seed: int, *, stock_random: bool = False
) -> Iterator[list[Batch]]:
    """This rank's micro-batches for each step, without end."""
    workload = trainer.workload
    order = global_batches(
        len(samples), batch_size, seed, in_order=workload.in_order, stock_random=stock_random
    )
    steps = (
        trainer.read(samples, indices, seed << 32 | step) for step, indices in enumerate(order)
    )
    return _prefetch(steps) if workload.read_ahead else steps


def _prefetch(steps: Iterator[list[Batch]]) -> Iterator[list[Batch]]:
    """Read each step's batches in a thread while the step before it trains."""
    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(steps.__next__)
        while True:
            ready, pending = pending, thread.submit(steps.__next__)
            yield ready.result()
