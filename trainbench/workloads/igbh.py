"""A graph in the layout that the R-GAT reference compresses IGBH into, and sampling from it."""

from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import torch

from trainbench.core.errors import BadInput
from trainbench.data.arrays import (
    Array,
    check_shape,
    content_of,
    mapped,
    reading,
    viewed,
    zip_offsets,
)
from trainbench.workloads.base import Batch, Indices, Splits

LABELS = "node_label_2K.npy"
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def ends_of(relation: str) -> tuple[str, str]:
    """The kinds of node that send and receive along `sender__name__receiver`."""
    sender, _, receiver = relation.split("__")
    return sender, receiver


@dataclass(frozen=True)
class Graph:
    features: dict[str, Array]
    edges: dict[str, tuple[Array, Array]]  # where each receiver's senders start, and the senders


@dataclass(frozen=True)
class Neighbourhoods:
    """A batch has, for each layer, the edges that it needs, and the features of the outermost.

    Each kind's nodes are numbered so that a layer's receivers come first among its senders. What
    is drawn for a node depends on the seed, but never on the other nodes of the batch.
    """

    graph: Graph
    kind: str
    nodes: Array
    labels: Array
    fanouts: list[int]

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, indices: Indices) -> Batch:
        return self.drawn(indices, 0)

    def drawn(self, indices: Indices, seed: int) -> Batch:
        nodes = {self.kind: self.nodes[indices].astype(np.int64)}
        arrays = {"labels": self.labels[nodes[self.kind]].astype(np.int64)}
        random = np.random.default_rng(seed)
        for layer, fanout in zip(count(len(self.fanouts) - 1, -1), self.fanouts):
            # Its length, which is known without asking the device, is the number of receivers.
            arrays |= {f"{layer}/{kind}": np.empty(len(ids), bool) for kind, ids in nodes.items()}
            nodes, edges = self._hop(nodes, fanout, random)
            arrays |= {f"{layer}/{relation}": pairs for relation, pairs in edges.items()}
        for kind, ids in nodes.items():
            arrays[f"features/{kind}"] = self.graph.features[kind].take(ids, axis=0)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _hop(
        self, nodes: dict[str, Indices], fanout: int, random: np.random.Generator
    ) -> tuple[dict[str, Indices], dict[str, Indices]]:
        found: dict[str, dict[str, Indices]] = {kind: {} for kind in nodes}
        for relation, (starts, senders) in self.graph.edges.items():
            sender, receiver = ends_of(relation)
            if receiver in nodes:
                pairs = _sampled(
                    starts, senders, nodes[receiver], fanout, random.bit_generator.random_raw()
                )
                found.setdefault(sender, {})[relation] = pairs
        wider, edges = {}, {}
        for kind, by_relation in found.items():
            pairs = np.concatenate([np.empty((2, 0), np.int64), *by_relation.values()], axis=1)
            wider[kind], pairs[0] = _numbered(nodes.get(kind, pairs[0, :0]), pairs[0])
            start = 0
            for relation, part in by_relation.items():
                edges[relation] = pairs[:, start : (start := start + part.shape[1])]
        return wider, edges


def _sampled(starts: Array, senders: Array, receivers: Indices, most: int, key: int) -> Indices:
    """Rows of sender ids and of positions in `receivers`.

    Systematic sampling: evenly spaced neighbours from a random start. No edge is drawn twice,
    and each of a node's edges is as likely as any other.
    """
    first = starts[receivers]
    degrees = starts[receivers + 1] - first
    counts = np.minimum(degrees, most)
    owners = np.arange(len(receivers)).repeat(counts)
    places = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    if degrees.max(initial=0) > most:
        mixed = (receivers.astype(np.uint64) + np.uint64(key)) * GOLDEN
        mixed = (mixed ^ (mixed >> 29)) * GOLDEN
        spans = degrees[owners]
        places = (places * spans + (mixed >> 16).astype(np.int64)[owners] % spans) // counts[owners]
    return np.array([senders[first[owners] + places], owners])


def _numbered(known: Indices, ids: Indices) -> tuple[Indices, Indices]:
    """The known nodes followed by the new ones among `ids`, and where each id is in that list."""
    both = np.concatenate([known, ids])
    _, first, inverse = np.unique(both, return_index=True, return_inverse=True)
    is_new = first >= len(known)
    places = np.where(is_new, len(known) - 1 + is_new.cumsum(), first)
    return np.concatenate([known, both[first[is_new]]]), places[inverse[len(known) :]]


def open_graph(
    folder: Path, relations: list[str], kind: str, width: int, fanouts: list[int]
) -> Splits:
    kinds = dict.fromkeys(end for relation in relations for end in ends_of(relation))
    features = {name: _array(folder / name / "node_feat_fp16.pt") for name in kinds}
    for name, rows in features.items():
        check_shape(folder / name / "node_feat_fp16.pt", rows.shape, (len(rows), width))
    edges = {
        relation: _edges(folder / "CSC" / relation, len(features[ends_of(relation)[1]]))
        for relation in relations
    }
    labels = _labels(folder / kind / LABELS, len(features[kind]))
    graph = Graph(features, edges)
    train = Neighbourhoods(graph, kind, _array(folder / "train_idx.pt"), labels, fanouts)
    return Splits(train, replace(train, nodes=_array(folder / "val_idx.pt")))


def _edges(folder: Path, receivers: int) -> tuple[Array, Array]:
    starts, senders = _array(folder / "indptr.pt"), _array(folder / "indices.pt")
    if len(starts) > receivers + 1 or starts[-1] != len(senders):
        raise BadInput(f"{folder} does not fit the graph. Compress it again, with --layout=CSC.")
    if missing := receivers + 1 - len(starts):  # the list ends at the last node that has an edge
        starts = np.pad(starts, (0, missing), mode="edge")
    return starts, senders


def _labels(path: Path, nodes: int) -> Array:
    """The largest IGBH sets have bare floats in this file, whatever its name says."""
    content = content_of(path)
    labels = content.view(np.float32) if len(content) == 4 * nodes else mapped(path)
    check_shape(path, labels.shape, (nodes,))
    return labels


def _array(path: Path) -> Array:
    """A tensor that torch.save wrote, or the same in a .npy file of that name."""
    if path.with_suffix(".npy").exists() and not path.exists():
        return mapped(path.with_suffix(".npy"))
    # Torch's own mapping is a writable one, which Linux refuses for files larger than its memory.
    with reading(path):
        offsets = {name.partition("/")[2]: at for name, at in zip_offsets(path).items()}
        tensor = torch.load(path, map_location="meta", weights_only=True)
        if not isinstance(tensor, torch.Tensor) or not tensor.is_contiguous():
            raise ValueError("it does not hold one contiguous tensor")
        start = offsets["data/0"] + int(tensor.storage_offset()) * tensor.itemsize
        dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
        return viewed(content_of(path), dtype, tensor.shape, start)
