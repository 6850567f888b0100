"""Node classification in a heterogeneous graph, with relational graph attention."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from torch import nn
from torch.nn.functional import cross_entropy, leaky_relu

from trainbench.core.extras import needing
from trainbench.workloads.base import Batch, Splits, Workload
from trainbench.workloads.igbh import Graph, Neighbourhoods, ends_of, open_graph

with needing("rgat"):
    from torch_geometric.nn import GATConv

Relation = Annotated[str, Field(pattern=r"^[a-z]+__[a-z]+(_[a-z]+)*__[a-z]+$")]


class Rgat(Workload):
    read_ahead: ClassVar[bool] = True

    relations: list[Relation]  # as sender__name__receiver
    labelled: str  # the kind of node that is classified
    features: PositiveInt
    hidden: PositiveInt
    heads: PositiveInt
    classes: PositiveInt
    fanouts: list[PositiveInt] = Field(min_length=1)  # per layer, from the classified node outward
    dropout: float = Field(ge=0, lt=1)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.hidden % self.heads:
            raise ValueError("hidden must be a multiple of the heads")
        ends = [ends_of(relation) for relation in self.relations]
        if deaf := {self.labelled, *(sender for sender, _ in ends)} - {to for _, to in ends}:
            raise ValueError(f"no relation leads to {min(deaf)}")
        return self

    def model(self) -> nn.Module:
        return RelationalAttention(self)

    def compiled_parts(self, model: nn.Module) -> list[nn.Module]:
        return []  # every batch has other shapes

    def synthetic(self, size: int) -> Batch:
        random, degree = np.random.default_rng(0), 2
        rows = random.random((size, self.features)).astype(np.float16)
        edges = np.arange(size + 1) * degree, random.integers(size, size=size * degree)
        kinds = (ends_of(relation)[1] for relation in self.relations)
        graph = Graph(dict.fromkeys(kinds, rows), dict.fromkeys(self.relations, edges))
        nodes = np.arange(size)
        return Neighbourhoods(graph, self.labelled, nodes, nodes % self.classes, self.fanouts)[
            nodes
        ]

    def open(self, folder: Path) -> Splits:
        return open_graph(folder, self.relations, self.labelled, self.features, self.fanouts)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return cross_entropy(model(batch), batch["labels"])

    def evaluate(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        hits: torch.Tensor = model(batch).argmax(dim=1) == batch["labels"]
        return hits.float()


class RelationalAttention(nn.Module):
    """In each layer, a node gets the sum of one attention for each relation that leads to it."""

    def __init__(self, shape: Rgat) -> None:
        super().__init__()
        self.labelled = shape.labelled
        widths = [shape.features] + [shape.hidden] * (len(shape.fanouts) - 1)
        self.layers = nn.ModuleList(_layer(shape, width) for width in widths)
        self.dropout = nn.Dropout(shape.dropout)
        self.classifier = nn.Linear(shape.hidden, shape.classes)

    def forward(self, batch: Batch) -> torch.Tensor:
        states = {
            name.removeprefix("features/"): rows
            for name, rows in batch.items()
            if name.startswith("features/")
        }
        for number, layer in enumerate(self.layers):
            if number:
                states = {kind: self.dropout(leaky_relu(rows)) for kind, rows in states.items()}
            sums: Batch = {}
            for relation, attention in layer.named_children():
                if (edges := batch.get(f"{number}/{relation}")) is not None:
                    sender, receiver = ends_of(relation)
                    receivers = states[receiver][: len(batch[f"{number}/{receiver}"])]
                    # Only those that send along this relation are worth projecting.
                    senders, places = edges[0].unique(return_inverse=True)
                    pair = states[sender][senders], receivers
                    message = attention(pair, torch.stack([places, edges[1]]))
                    sums[receiver] = sums[receiver] + message if receiver in sums else message
            states = sums
        logits: torch.Tensor = self.classifier(states[self.labelled])
        return logits.float()


def _layer(shape: Rgat, width: int) -> nn.Module:
    per_head = shape.hidden // shape.heads
    return nn.ModuleDict(
        {
            name: GATConv(width, per_head, shape.heads, add_self_loops=False)
            for name in shape.relations
        }
    )
