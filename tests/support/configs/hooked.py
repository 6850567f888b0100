"""Workloads that use the optional parts of the interface."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import nn

from trainbench.workloads import Splits, Workload

SAMPLES = 200


@dataclass
class Points:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, indices):
        index = torch.from_numpy(indices)
        return {"index": index, "x": index[:, None] / SAMPLES, "y": 1 + index % 2 / 1024}

    def drawn(self, indices, seed):
        batch = self[indices]
        return batch | {"x": batch["x"] + (seed + batch["index"][:, None]) % 7 / 100}


class Line(nn.Module):
    """Rank r holds the offset of the samples that it is given when they come in order."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 1)
        self.offsets = [nn.Parameter(torch.zeros(2 // dist.get_world_size()))]

    def forward(self, batch):
        (own,), ranks = self.offsets, dist.get_world_size()
        share = own / ranks + (own - own / ranks).detach()
        offset = share[batch["index"] % 8 // 4 % len(own)] if self.training else 0
        return self.linear(batch["x"])[:, 0].float() + offset


class Hooked(Workload):
    exact: ClassVar = ("y",)
    in_order: ClassVar = True
    read_ahead: ClassVar = True
    sharded: bool

    def model(self):
        return Line()

    def sharded_parameters(self, model):
        return model.offsets if self.sharded else []

    def hyperparameters(self):
        return {"points": SAMPLES}

    def synthetic(self, size):
        return Points()[torch.arange(size).numpy()]

    def open(self, folder):
        return Splits(Points(), Points())

    def loss(self, model, batch):
        return self.evaluate(model, batch).mean()

    def evaluate(self, model, batch):
        assert batch["y"].dtype == torch.float32
        return (model(batch) - batch["y"]) ** 2
