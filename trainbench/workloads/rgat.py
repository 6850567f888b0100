"""Node classification in a heterogeneous graph, with relational graph attention (R-GAT).

The graph is stored in the compressed sparse column layout that the R-GAT reference uses for IGBH.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from torch import nn
from torch.nn.functional import cross_entropy, leaky_relu

from trainbench.core.errors import BadInput
from trainbench.core.importing import needing
from trainbench.data.arrays import (
    Array,
    check_shape,
    mapped_bytes,
    mapped_npy,
    problems_of,
    reading,
    view_as,
    zip_offsets,
)
from trainbench.workloads.base import Batch, Indices, Splits, Workload
from trainbench.workloads.graph_features import fetched_rows, spans_nodes
from trainbench.workloads.synthetic_graph import Computed, node_count, random_edges, random_features

with needing("rgat"):
    from torch_geometric.nn import GATConv

Relation = Annotated[str, Field(pattern=r"^[a-z]+__[a-z]+(_[a-z]+)*__[a-z]+$")]


class Rgat(Workload):
    read_ahead: ClassVar[bool] = True

    relations: list[Relation] = Field(description="The edge types, as sender__name__receiver.")
    labelled: str = Field(description="The node type that is classified.")
    features: PositiveInt = Field(description="The size of a node's features.")
    hidden: PositiveInt = Field(description="The hidden size.")
    heads: PositiveInt = Field(description="The number of attention heads.")
    classes: PositiveInt = Field(description="The number of classes.")
    fanouts: list[PositiveInt] = Field(
        min_length=1, description="Neighbours sampled per layer, from the labelled node outward."
    )
    dropout: float = Field(ge=0, lt=1, description="The dropout between layers.")
    resample_eval: bool = Field(False, description="Whether each evaluation draws new neighbours.")
    stock_random: bool = Field(
        False, description="Whether NumPy's generator picks the neighbours, or a faster hash."
    )
    _graph: "Graph"  # the one that batches come from: a synthetic one, until the data is opened

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.hidden % self.heads:
            raise ValueError("hidden must be a multiple of the heads")
        ends = [node_types_of(relation) for relation in self.relations]
        if unreached := {self.labelled, *(sender for sender, _ in ends)} - {to for _, to in ends}:
            raise ValueError(f"no relation leads to {min(unreached)}")
        return self

    @property
    def random_evaluation(self) -> bool:  # type: ignore[override]
        return self.resample_eval

    @property
    def kinds(self) -> list[str]:
        """The types of node."""
        return list(dict.fromkeys(end for name in self.relations for end in node_types_of(name)))

    def model(self) -> nn.Module:
        return RelationalAttention(self)

    def compiled_parts(self, model: nn.Module) -> list[nn.Module]:
        return []  # the shapes change with every batch

    def synthetic(self, size: int) -> Batch:
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        features = random_features(self.kinds, self.features, random)
        graph = Graph(features, {name: random_edges(name, random) for name in self.relations})
        self._graph = graph
        count = node_count(self.labelled)
        nodes = random.choice(count, size, replace=size > count)
        labels: Any = Computed(lambda nodes: nodes % self.classes)
        return self._neighbourhoods(nodes, labels)[np.arange(size)]

    def open(self, folder: Path) -> Splits:
        features = {kind: self._features(folder, kind) for kind in self.kinds}
        edges = {}
        for relation in self.relations:
            starts, senders = self._edges(folder, relation)
            # The list of starts ends at the last node that has an edge.
            missing = len(features[node_types_of(relation)[1]]) + 1 - len(starts)
            edges[relation] = np.pad(starts, (0, missing), "edge") if missing else starts, senders
        self._graph = Graph(features, edges)
        nodes, labels = _mapped_tensor(folder / TRAIN_NODES), self._labels(folder)
        train = self._neighbourhoods(nodes, labels)
        return Splits(train, replace(train, nodes=_mapped_tensor(folder / EVAL_NODES)))

    def file_problems(self, folder: Path) -> Iterable[str]:
        problems = problems_of(
            *(partial(self._features, folder, kind) for kind in self.kinds),
            *(partial(self._edges, folder, relation) for relation in self.relations),
            *(partial(_mapped_tensor, folder / name) for name in (TRAIN_NODES, EVAL_NODES)),
            partial(self._labels, folder),
        )
        return dict.fromkeys(problems)  # a bad file of features fails several of these checks

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return cross_entropy(self._logits(model, batch), batch["labels"])

    def evaluate(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return (self._logits(model, batch).argmax(dim=1) == batch["labels"]).float()

    def _logits(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """On several machines a batch has ids in place of features, which are fetched here."""
        weight, features = next(model.parameters()), {}
        for kind in self.kinds:
            if (ids := batch.get(f"ids/{kind}")) is None:
                continue
            if weight.is_meta:  # the weightless copy, whose FLOPs are counted, runs on one rank
                rows = torch.zeros(len(ids), self.features)
            else:
                rows = fetched_rows(self._graph.features[kind], ids).to(weight.dtype)
            features[f"features/{kind}"] = rows
        logits: torch.Tensor = model(batch | features)
        return logits

    def _neighbourhoods(self, nodes: Array, labels: Array) -> "Neighbourhoods":
        draw = _stock_draws if self.stock_random else _hashed_draws
        return Neighbourhoods(self._graph, self.labelled, nodes, labels, self.fanouts, draw)

    def _features(self, folder: Path, kind: str) -> Array:
        rows = _mapped_tensor(path := folder / kind / "node_feat_fp16.pt")
        check_shape(path, rows.shape, (len(rows), self.features))
        return rows

    def _edges(self, folder: Path, relation: str) -> tuple[Array, Array]:
        path = folder / "CSC" / relation
        starts, senders = _mapped_tensor(path / "indptr.pt"), _mapped_tensor(path / "indices.pt")
        receivers = len(self._features(folder, node_types_of(relation)[1]))
        if len(starts) > receivers + 1 or starts[-1] != len(senders):
            raise BadInput(f"{path} does not fit the graph. Compress it again, with --layout=CSC.")
        return starts, senders

    def _labels(self, folder: Path) -> Array:
        """In the largest IGBH sets this file has raw float32 values, although it is named .npy."""
        path, nodes = folder / self.labelled / LABELS, len(self._features(folder, self.labelled))
        content = mapped_bytes(path)
        labels = content.view(np.float32) if len(content) == 4 * nodes else mapped_npy(path)
        check_shape(path, labels.shape, (nodes,))
        return labels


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
                    sender, receiver = node_types_of(relation)
                    receivers = states[receiver][: len(batch[f"{number}/{receiver}"])]
                    # Project only the nodes that send along this relation.
                    senders, sender_positions = edges[0].unique(return_inverse=True)
                    pair = states[sender][senders], receivers
                    message = attention(pair, torch.stack([sender_positions, edges[1]]))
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


LABELS, TRAIN_NODES, EVAL_NODES = "node_label_2K.npy", "train_idx.pt", "val_idx.pt"
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
STOCK_DRAWS = 2**14  # for each relation, layer and step
Draw = Callable[[Indices, int], Indices]  # gives each node 48 random bits, from its id and a key


def node_types_of(relation: str) -> tuple[str, str]:
    """The kinds of node that send and receive along `sender__name__receiver`."""
    sender, _, receiver = relation.split("__")
    return sender, receiver


@dataclass(frozen=True)
class Graph:
    features: dict[str, Array]
    edges: dict[str, tuple[Array, Array]]  # where each receiver's senders start, and the senders


@dataclass(frozen=True)
class Neighbourhoods:
    """Samples the neighbourhoods of nodes.

    A batch has the edges of each layer and the features of the outermost nodes, or only their ids
    in a job on several machines. Each kind's nodes are numbered so that a layer's receivers come
    first among its senders. The neighbours drawn for a node depend on the seed, but never on the
    other nodes of the batch.
    """

    graph: Graph
    kind: str
    nodes: Array
    labels: Array
    fanouts: list[int]
    draw: Draw

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, indices: Indices) -> Batch:
        return self.drawn(indices, 0)

    def drawn(self, indices: Indices, seed: int) -> Batch:
        nodes = {self.kind: self.nodes[indices].astype(np.int64)}
        arrays = {"labels": self.labels[nodes[self.kind]].astype(np.int64)}
        random = np.random.default_rng(seed)
        for layer, fanout in zip(count(len(self.fanouts) - 1, -1), self.fanouts):
            # Only the length of these arrays matters: it gives the number of receivers without
            # a sync with the device.
            arrays |= {f"{layer}/{kind}": np.empty(len(ids), bool) for kind, ids in nodes.items()}
            nodes, edges = self._hop(nodes, fanout, random)
            arrays |= {f"{layer}/{relation}": pairs for relation, pairs in edges.items()}
        for kind, ids in nodes.items():
            if spans_nodes():
                arrays[f"ids/{kind}"] = ids
            else:
                arrays[f"features/{kind}"] = self.graph.features[kind].take(ids, axis=0)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _hop(
        self, nodes: dict[str, Indices], fanout: int, random: np.random.Generator
    ) -> tuple[dict[str, Indices], dict[str, Indices]]:
        found: dict[str, dict[str, Indices]] = {kind: {} for kind in nodes}
        for relation, (starts, senders) in self.graph.edges.items():
            sender, receiver = node_types_of(relation)
            if receiver in nodes:
                key = random.bit_generator.random_raw()
                pairs = _sampled(starts, senders, nodes[receiver], fanout, self.draw, key)
                found.setdefault(sender, {})[relation] = pairs
        expanded, edges = {}, {}
        for kind, by_relation in found.items():
            pairs = np.concatenate([np.empty((2, 0), np.int64), *by_relation.values()], axis=1)
            expanded[kind], pairs[0] = _renumber(nodes.get(kind, pairs[0, :0]), pairs[0])
            start = 0
            for relation, part in by_relation.items():
                edges[relation] = pairs[:, start : start + part.shape[1]]
                start += part.shape[1]
        return expanded, edges


def _sampled(
    starts: Array, senders: Array, receivers: Indices, fanout: int, draw: Draw, key: int
) -> Indices:
    """Sample each receiver's edges. Row 0 has sender ids, and row 1 positions in `receivers`.

    Systematic sampling: evenly spaced neighbours from a random start. No edge is drawn twice,
    and each of a node's edges is as likely as any other.
    """
    first = starts[receivers]
    degrees = starts[receivers + 1] - first
    counts = np.minimum(degrees, fanout)
    receiver = np.arange(len(receivers)).repeat(counts)  # one entry per sampled edge
    positions = np.arange(len(receiver)) - (counts.cumsum() - counts)[receiver]
    if degrees.max(initial=0) > fanout:
        degree = degrees[receiver]
        start = draw(receivers, key)[receiver] % degree
        positions = (positions * degree + start) // counts[receiver]
    return np.array([senders[first[receiver] + positions], receiver])


def _stock_draws(ids: Indices, key: int) -> Indices:
    """A node's number is looked up by its id, so that it is the same in any batch."""
    return np.random.default_rng(key).integers(2**48, size=STOCK_DRAWS)[ids % STOCK_DRAWS]


def _hashed_draws(ids: Indices, key: int) -> Indices:
    hashed = (ids.astype(np.uint64) + np.uint64(key)) * HASH_MULTIPLIER
    hashed = (hashed ^ (hashed >> 29)) * HASH_MULTIPLIER
    return np.asarray(hashed >> 16, np.int64)


def _renumber(known: Indices, ids: Indices) -> tuple[Indices, Indices]:
    """The known nodes followed by the new ones among `ids`, and where each id is in that list."""
    both = np.concatenate([known, ids])
    _, first, inverse = np.unique(both, return_index=True, return_inverse=True)
    is_new = first >= len(known)
    positions = np.where(is_new, len(known) - 1 + is_new.cumsum(), first)
    return np.concatenate([known, both[first[is_new]]]), positions[inverse[len(known) :]]


def _mapped_tensor(path: Path) -> Array:
    """A tensor that torch.save wrote, or the same in a .npy file of that name."""
    if path.with_suffix(".npy").exists() and not path.exists():
        return mapped_npy(path.with_suffix(".npy"))
    # torch.load(mmap=True) maps a file as writable, which Linux refuses if it exceeds the memory.
    with reading(path):
        offsets = {name.partition("/")[2]: at for name, at in zip_offsets(path).items()}
        tensor = torch.load(path, map_location="meta", weights_only=True)
        if not isinstance(tensor, torch.Tensor) or not tensor.is_contiguous():
            raise ValueError("it is not a single contiguous tensor")
        start = offsets["data/0"] + int(tensor.storage_offset()) * tensor.itemsize
        dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
        return view_as(mapped_bytes(path), dtype, tensor.shape, start)
