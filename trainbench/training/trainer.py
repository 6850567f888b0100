"""Steps and evaluations whose outcome does not depend on the number of ranks."""

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.distributed as dist

from trainbench.config.schema import Config
from trainbench.launch.pulse import Pulse
from trainbench.training.engine import build_engine
from trainbench.workloads import Batch, Indices, Samples, Workload

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Trainer:
    def __init__(self, workload: Workload, config: Config, device: torch.device) -> None:
        self.workload, self.device = workload, device
        self.rank, self.ranks = dist.get_rank(), config.ranks
        self.micro, self.accumulation = config.batches()
        self.precision = PRECISIONS[config.built_in.deepspeed.precision]
        model = workload.model()
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        self.compiled = config.built_in.compile
        if self.compiled:
            for part in workload.compiled_parts(model):
                part.compile(dynamic=False)
        self.engine = build_engine(model, config)
        self.pulse = Pulse()

    def warm_up(self) -> None:
        """Take every code path once on synthetic data, leaving model and optimiser as they were."""
        buffers = [(buffer, buffer.clone()) for buffer in self.engine.module.buffers()]
        batch = self.workload.synthetic(self.micro)
        # With no gradient and no learning rate the weights stay, under every ZeRO stage.
        self._step([batch] * self.accumulation, lr=0.0, weight=0.0)
        self._gathered(self._evaluated([batch]))
        for state in self.engine.basic_optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()
        for buffer, initial in buffers:
            buffer.copy_(initial)

    def step(self, samples: Samples, indices: Indices, lr: float) -> torch.Tensor:
        """Train on this rank's share of a global batch. The loss stays on the device."""
        share = indices.reshape(self.ranks, self.accumulation, self.micro)[self.rank]
        return self._step((samples[micro_batch] for micro_batch in share), lr)

    def quality(self, samples: Samples) -> float:
        # ZeRO-3 needs every rank in every forward pass, so all take equal shares. The samples
        # that fill the last share up are cut off again before the metric sees them.
        share = math.ceil(len(samples) / self.ranks)
        if self.compiled:  # another batch size would be compiled on the clock
            share = math.ceil(share / self.micro) * self.micro
        indices = np.arange(self.rank * share, (self.rank + 1) * share) % len(samples)
        starts = range(0, share, self.micro)
        rows = self._evaluated(samples[indices[start : start + self.micro]] for start in starts)
        if len(rows) != share:
            raise ValueError(f"evaluate() gave {len(rows)} rows for {share} samples")
        return self.workload.quality(self._gathered(rows)[: len(samples)].cpu())

    def mean_over_ranks(self, value: torch.Tensor) -> float:
        dist.all_reduce(value)
        return value.item() / self.ranks

    def _step(self, batches: Iterable[Batch], lr: float, weight: float = 1.0) -> torch.Tensor:
        for group in self.engine.optimizer.param_groups:
            group["lr"] = lr
        total = torch.zeros((), device=self.device)
        for batch in batches:
            loss = self.workload.loss(self.engine, self._moved(batch))
            self.engine.backward(loss if weight == 1 else loss * weight)
            self.engine.step()
            total += loss.detach()
            self.pulse()
        return total / self.accumulation

    @torch.no_grad()
    def _evaluated(self, batches: Iterable[Batch]) -> torch.Tensor:
        self.engine.eval()
        rows = []
        for batch in batches:
            rows.append(torch.atleast_1d(self.workload.evaluate(self.engine, self._moved(batch))))
            self.pulse()
        self.engine.train()
        return torch.cat(rows).double()

    def _gathered(self, rows: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(rows) for _ in range(self.ranks)]
        dist.all_gather(parts, rows)
        return torch.cat(parts)

    def _moved(self, batch: Batch) -> Batch:
        return {
            name: tensor.to(
                self.device,
                self.precision if tensor.is_floating_point() else tensor.dtype,
                non_blocking=True,
            )
            for name, tensor in batch.items()
        }
