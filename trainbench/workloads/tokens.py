"""Reading a flat file of tokens.

A batch has `tokens`. It may also have `labels`; otherwise each token's label is the next token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from trainbench.core.errors import BadInput
from trainbench.workloads.base import Batch, Indices, Splits

IGNORED = -100  # a label that the loss leaves out


@dataclass
class Sequences:
    rows: NDArray[Any]
    count: int
    row_of: Callable[[Indices], Indices]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: Indices) -> Batch:
        return {"tokens": torch.from_numpy(self.rows[self.row_of(indices)].astype(np.int64))}


def token_splits(path: Path, token_type: DTypeLike, sequence: int, held_out: int) -> Splits:
    """Cut a file of tokens into sequences, and hold out evenly spaced ones for evaluation."""
    tokens = np.memmap(path, dtype=token_type, mode="r")
    count = len(tokens) // sequence
    if (stride := count // held_out) < 2:
        raise BadInput(
            f"The data has {count} sequences, and eval_sequences would hold out over half of "
            "them. Lower it, or use more data."
        )
    rows = np.asarray(tokens[: count * sequence]).reshape(count, sequence)
    # Hold out every stride-th sequence. The loss on one stretch would vary far more with the seed.
    return Splits(
        Sequences(rows, count - held_out, lambda i: i + np.minimum(i // (stride - 1), held_out)),
        Sequences(rows, held_out, lambda i: i * stride + stride - 1),
    )
