"""A random graph with the size and the mean degrees of a real one, for R-GAT's synthetic batches.

Its arrays are computed from the index that is asked for, so billions of edges take no memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainbench.workloads.base import Indices
from trainbench.workloads.synthetic import LARGE_PRIME

PAPERS = 269_346_174
# IGBH-Full, and the verbs of WordNet 3.0.
NODES = {
    "paper": PAPERS,
    "author": 277_220_883,
    "institute": 26_918,
    "fos": 712_960,
    "journal": 49_052,
    "conference": 4547,
    "verb": 13_767,
}
# By the relation's name. A reversed relation, whose name starts with rev_, has as many.
EDGES = {
    "cites": 2 * (3_996_442_004 + PAPERS),  # the reference adds loops and the reverse direction
    "written_by": 716_761_549,
    "affiliated_to": 48_521_486,
    "topic": 1_050_280_600,
    "published": PAPERS // 2,  # assumed
    "venue": PAPERS // 20,  # assumed
    "itself": 13_767,
    "hypernym": 13_239,
    "hyponym": 13_239,
    "entailment": 408,
    "cause": 220,
    "see_also": 535,
    "group": 1750,
    "antonym": 1016,
}
AT_MOST_ONE_SENDER = {"itself", "hypernym", "rev_published", "rev_venue"}
# For a user's own graph, of which nothing is known.
OTHER_NODES, OTHER_DEGREE = 1_000_000, 5
PERIOD = 4096  # degrees and features repeat after this many nodes


@dataclass
class Computed:
    """Stands in for an array that is only ever indexed."""

    values_at: Callable[[Indices], Any]
    length: int = 0

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, indices: Indices) -> Any:
        return self.values_at(indices)

    def take(self, indices: Indices, axis: int) -> Any:
        return self.values_at(indices)


def node_count(kind: str) -> int:
    return NODES.get(kind, OTHER_NODES)


def random_features(kinds: list[str], width: int, random: np.random.Generator) -> dict[str, Any]:
    rows = (random.standard_normal((PERIOD, width), np.float32) / width**0.5).astype(np.float16)
    return {kind: Computed(lambda nodes: rows[nodes % PERIOD], node_count(kind)) for kind in kinds}


def random_edges(relation: str, random: np.random.Generator) -> tuple[Any, Any]:
    """Where each receiver's senders start, and the senders."""
    sender, name, receiver = relation.split("__")
    edges = EDGES.get(name.removeprefix("rev_")) if receiver in NODES else None
    mean = edges / NODES[receiver] if edges else OTHER_DEGREE
    if name in AT_MOST_ONE_SENDER:
        degrees = (random.random(PERIOD) < mean).astype(np.int64)
    else:  # a few nodes have many edges, and most have fewer than the mean
        degrees = random.geometric(1 / (1 + mean), PERIOD) - 1
    starts = np.concatenate([[0], degrees.cumsum()])
    count, offset = node_count(sender), int(random.integers(2**31))

    def senders(positions: Indices) -> Indices:
        if name == "itself":
            return positions
        return (positions + offset) % count * LARGE_PRIME % count

    return Computed(lambda at: at // PERIOD * starts[-1] + starts[at % PERIOD]), Computed(senders)
