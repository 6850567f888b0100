"""A workload of one's own: guess a byte from the few before it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from trainbench.workloads import Batch, Indices, Splits, Workload

HELD_OUT = 2001


@dataclass
class Windows:
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Indices) -> Batch:
        return {"window": torch.from_numpy(self.rows[indices].astype(np.int64))}


class NextByte(Workload):
    context: int
    hidden: int

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Embedding(256, 16),
            nn.Flatten(),
            nn.Linear(16 * self.context, self.hidden),
            nn.GELU(),
            nn.Linear(self.hidden, 256),
        )

    def synthetic(self, size: int) -> Batch:
        return {"window": torch.randint(256, (size, self.context + 1))}

    def open(self, folder: Path) -> Splits:
        tokens = np.memmap(folder / "tokens.bin", dtype=np.uint8, mode="r")
        width = self.context + 1
        rows = tokens[: len(tokens) // width * width].reshape(-1, width)
        return Splits(train=Windows(rows[:-HELD_OUT]), eval=Windows(rows[-HELD_OUT:]))

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        window = batch["window"]
        return nn.functional.cross_entropy(model(window[:, :-1]), window[:, -1])

    def evaluate(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        window = batch["window"]
        return model(window[:, :-1]).argmax(dim=1) == window[:, -1]
