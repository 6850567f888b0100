"""Click prediction with DLRM and the low-rank cross network of DCN V2."""

from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from trainbench.core.extras import needing
from trainbench.workloads.base import Batch, Splits, Workload
from trainbench.workloads.criteo import open_clicks
from trainbench.workloads.tables import ShardedTables

with needing("dlrm"):
    from torchmetrics.functional.classification import binary_auroc


class Dlrm(Workload):
    in_order: ClassVar[bool] = True

    days: int = Field(ge=2)
    dense_features: PositiveInt
    table_rows: list[PositiveInt] = Field(min_length=1)
    ids_per_table: list[PositiveInt]
    bottom: list[PositiveInt] = Field(min_length=1)  # the last is also the tables' width
    cross_layers: PositiveInt
    cross_rank: PositiveInt
    top: list[PositiveInt] = Field(min_length=1)

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        if len(self.table_rows) != len(self.ids_per_table):
            raise ValueError("table_rows and ids_per_table must be equally long")
        return self

    @property
    def crossed(self) -> int:
        return (len(self.table_rows) + 1) * self.bottom[-1]

    def model(self) -> nn.Module:
        return CrossNetwork(self)

    def sharded_parameters(self, model: Any) -> list[nn.Parameter]:
        return [model.tables.weight]

    def compiled_parts(self, model: Any) -> list[nn.Module]:
        return [model.bottom, *model.crosses, model.top]

    def flops_per_sample(self) -> float:
        stacks = [self.dense_features, *self.bottom], [self.crossed, *self.top, 1]
        weights = sum(a * b for widths in stacks for a, b in pairwise(widths))
        weights += self.cross_layers * 2 * self.crossed * self.cross_rank
        return 6 * weights - 2 * self.dense_features * self.bottom[0]  # inputs need no gradient

    def synthetic(self, size: int) -> Batch:
        return {
            "dense": torch.rand(size, self.dense_features),
            "labels": torch.randint(2, (size,), dtype=torch.int32),
            "ids": torch.randint(2**31 - 1, (size, sum(self.ids_per_table)), dtype=torch.int32),
        }

    def open(self, folder: Path) -> Splits:
        return open_clicks(folder, self.days, self.dense_features, self.ids_per_table)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        logits = model(batch["dense"], batch["ids"])
        return binary_cross_entropy_with_logits(logits, batch["labels"].float())

    def evaluate(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return torch.stack([model(batch["dense"], batch["ids"]), batch["labels"].float()], dim=1)

    def quality(self, rows: torch.Tensor) -> float:
        if not rows.isfinite().all():
            return torch.nan
        logits, labels = rows.to("cuda" if torch.cuda.is_initialized() else "cpu").T
        return binary_auroc(logits.sigmoid(), labels.long()).item()


class CrossNetwork(nn.Module):
    def __init__(self, shape: Dlrm) -> None:
        super().__init__()
        self.tables = ShardedTables(shape.table_rows, shape.ids_per_table, shape.bottom[-1])
        self.bottom = _perceptron([shape.dense_features, *shape.bottom])
        self.crosses = nn.ModuleList(
            _low_rank(shape.crossed, shape.cross_rank) for _ in range(shape.cross_layers)
        )
        self.top = _perceptron([shape.crossed, *shape.top]).append(nn.Linear(shape.top[-1], 1))

    def forward(self, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(dense)
        crossed = features = torch.cat([dense, self.tables(ids).flatten(1).to(dense)], dim=1)
        for cross in self.crosses:
            crossed = features * cross(crossed) + crossed
        logits: torch.Tensor = self.top(crossed)
        return logits.squeeze(1).float()


def _perceptron(widths: list[int]) -> nn.Sequential:
    return nn.Sequential(
        *(part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU()))
    )


def _low_rank(width: int, rank: int) -> nn.Sequential:
    down, up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width)
    nn.init.xavier_normal_(down.weight)
    nn.init.xavier_normal_(up.weight)
    nn.init.zeros_(up.bias)
    return nn.Sequential(down, up)
