"""Readers of tokenised text.

A batch has `tokens`. It may also have `labels`; otherwise each token's label is the next token.
"""

import struct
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

# The header of Megatron's .idx file: magic, version, token type, sequences, documents.
INDEX_HEADER = struct.Struct("<9sQBQQ")
INDEX_MAGIC = b"MMIDIDX\0\0"
TOKEN_TYPES = {1: "u1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# Mixtral's C4 has the same file names as Llama 3's, and its tokens all lie below this.
SMALL_VOCABULARY = 2**15
PROBED_TOKENS = 2**16  # how many of a file's first tokens are checked against that limit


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


@dataclass
class Indexed:
    """Megatron's indexed files, cut into samples that ignore documents and overlap by a token."""

    prefixes: list[Path]
    sequence: int
    vocabulary: int
    separator: int | None = None  # what follows this token is left out of the loss
    first: int | None = None  # if set, only this many sequences from the start are used

    def __post_init__(self) -> None:
        self.streams = [_read_tokens(prefix) for prefix in self.prefixes]
        for prefix, stream in zip(self.prefixes, self.streams, strict=True):
            if stream[:PROBED_TOKENS].max() < SMALL_VOCABULARY < self.vocabulary / 2:
                raise BadInput(
                    f"{prefix}.bin starts with tokens below {SMALL_VOCABULARY:,} only, and the "
                    f"model has {self.vocabulary:,}. It was made with another tokenizer."
                )
        counts = [(len(stream) - 1) // self.sequence for stream in self.streams]
        self.starts = np.cumsum([0, *counts])
        if self.first and self.first > self.starts[-1]:
            raise BadInput(
                f"{self.prefixes[0]}.bin has {self.starts[-1]:,} sequences, and "
                f"eval_sequences is {self.first:,}."
            )

    def __len__(self) -> int:
        return self.first or int(self.starts[-1])

    def __getitem__(self, indices: Indices) -> Batch:
        files = np.searchsorted(self.starts, indices, side="right") - 1
        offsets = (indices - self.starts[files]) * self.sequence
        pieces = zip(files, offsets, strict=True)
        rows = np.stack([self.streams[file][at : at + self.sequence + 1] for file, at in pieces])
        if rows.max() >= self.vocabulary:
            raise BadInput(
                f"{self.prefixes[0].parent} has the token {rows.max()}, and the model has "
                f"{self.vocabulary:,}. It was made with another tokenizer."
            )
        both = torch.from_numpy(rows.astype(np.int64))
        tokens, labels = both[:, :-1].contiguous(), both[:, 1:].clone()
        if self.separator is not None:
            labels[tokens == self.separator] = IGNORED
        return {"tokens": tokens, "labels": labels}


def _read_tokens(prefix: Path) -> NDArray[Any]:
    """The .bin file's tokens. Of the index, only its header and last entry are read."""
    index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    try:
        with index.open("rb") as file:
            magic, version, code, count, _ = INDEX_HEADER.unpack(file.read(INDEX_HEADER.size))
            if (magic, version) != (INDEX_MAGIC, 1) or code not in TOKEN_TYPES or not count:
                raise BadInput(f"{index} is not a Megatron index of tokens.")
            file.seek(INDEX_HEADER.size + 4 * (count - 1))
            (last_length,) = struct.unpack("<i", file.read(4))
            file.seek(INDEX_HEADER.size + 4 * count + 8 * (count - 1))
            (last_start,) = struct.unpack("<q", file.read(8))
        found = data.stat().st_size
    except FileNotFoundError as error:
        raise BadInput(f"{error.filename} does not exist.") from error
    except struct.error as error:
        raise BadInput(f"{index} is cut short. Download it again.") from error
    kind = np.dtype(TOKEN_TYPES[code])
    if found != (size := last_start + last_length * kind.itemsize):
        raise BadInput(
            f"{data} has {found:,} bytes, and its index says {size:,}. Download both again."
        )
    return np.asarray(np.memmap(data, dtype=kind, mode="r"))
