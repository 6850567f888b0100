"""Which published results ran on the hardware most like one's own."""

import math
from collections.abc import Sequence
from difflib import SequenceMatcher

from trainbench.compare.sides import Side
from trainbench.rules.system import gpu_model


def nearest_first(ours: Side, others: Sequence[Side]) -> list[Side]:
    """By the accelerator's model, then by how many there are, then by the rest of its name."""
    model = _model_of(ours)

    def distance(other: Side) -> tuple[float, ...]:
        own, its = (side.facts.get("gpu", "").lower() for side in (ours, other))
        return (
            round(1 - SequenceMatcher(None, model, _model_of(other)).ratio(), 2),
            abs(math.log(count_of(other) / count_of(ours))),
            1 - SequenceMatcher(None, own, its).ratio(),
        )

    return sorted(others, key=distance)


def count_of(side: Side) -> int:
    counts = (side.facts.get(name, "").strip() for name in ("nodes", "procs_per_node"))
    return math.prod(max(int(count), 1) if count.isdecimal() else 1 for count in counts)


def _model_of(side: Side) -> str:
    return gpu_model(side.facts.get("gpu", ""))
