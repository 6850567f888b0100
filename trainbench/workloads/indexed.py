"""Megatron's indexed files of tokens, read in the order of its GPTDataset.

Megatron shuffles a file's documents, joins them, cuts the result into samples that overlap by one
token, and shuffles the samples. Several files take turns. The order needs only the lengths of the
documents, so it is worked out from the .idx files without reading a token.
"""

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainbench.core.errors import BadInput
from trainbench.workloads.base import Batch, Indices
from trainbench.workloads.tokens import IGNORED

# The header of an .idx file: magic, version, token type, documents, and a count that is not needed.
# Each document's length in tokens follows it, and then each document's offset in bytes.
INDEX_HEADER = struct.Struct("<9sQBQQ")
INDEX_MAGIC = b"MMIDIDX\0\0"
TOKEN_TYPES = {1: "u1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# Mixtral's C4 has the same file names as Llama 3's, and its tokens all lie below this.
SMALL_VOCABULARY = 2**15
PROBED_TOKENS = 2**16  # how many of a file's first tokens are checked against that limit


class IndexedFile:
    """A .bin file of tokens, and the .idx file that says where its documents are."""

    def __init__(self, prefix: Path) -> None:
        index, self.path = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
        try:
            with index.open("rb") as file:
                magic, version, code, count, _ = INDEX_HEADER.unpack(file.read(INDEX_HEADER.size))
            if (magic, version) != (INDEX_MAGIC, 1) or code not in TOKEN_TYPES or not count:
                raise BadInput(f"{index} is not a Megatron index of tokens.")
            self.lengths = np.asarray(np.memmap(index, "<i4", "r", INDEX_HEADER.size, count))
            after_lengths = INDEX_HEADER.size + self.lengths.nbytes
            self.offsets = np.asarray(np.memmap(index, "<i8", "r", after_lengths, count))
            found = self.path.stat().st_size
        except OSError as error:
            raise BadInput(f"Cannot read {error.filename}: {error.strerror}.") from error
        except (struct.error, ValueError) as error:
            raise BadInput(f"{index} is cut short. Download it again.") from error
        self.kind = np.dtype(TOKEN_TYPES[code])
        size = int(self.offsets[-1]) + int(self.lengths[-1]) * self.kind.itemsize
        if found != size:
            raise BadInput(
                f"{self.path} has {found:,} bytes, and its index says {size:,}. "
                "Download both again."
            )
        self.tokens = size // self.kind.itemsize

    def sequences(self, length: int) -> int:
        """How many samples the file gives. Each also needs the token after it, as a label."""
        return max(self.tokens - 1, 0) // length

    def require_sequences(self, length: int, wanted: int) -> None:
        if (found := self.sequences(length)) < wanted:
            raise BadInput(
                f"{self.path} has {found:,} sequences of {length:,} tokens, and needs {wanted:,}."
            )

    def check_tokenizer(self, vocabulary: int) -> None:
        largest = np.fromfile(self.path, self.kind, PROBED_TOKENS).max(initial=0)
        if largest < SMALL_VOCABULARY < vocabulary / 2:
            raise BadInput(
                f"{self.path} starts with tokens below {SMALL_VOCABULARY:,} only, and the model "
                f"has {vocabulary:,}. It was made with another tokenizer."
            )
        self.refuse_token(largest, vocabulary)

    def refuse_token(self, largest: int, vocabulary: int) -> None:
        if largest >= vocabulary:
            raise BadInput(
                f"{self.path} has the token {largest}, and the model has {vocabulary:,}. "
                "It was made with another tokenizer."
            )

    def read(self, documents: NDArray[Any], skip: int, count: int) -> NDArray[Any]:
        """`count` tokens of the joined documents, from token `skip` of the first one."""
        parts, width = [], self.kind.itemsize
        # Unlike a page fault in a mapped file, a read lets other threads run while it waits.
        with self.path.open("rb", buffering=0) as file:
            for document in documents:
                taken = min(int(self.lengths[document]) - skip, count)
                start = int(self.offsets[document]) + skip * width
                parts.append(os.pread(file.fileno(), taken * width, start))
                skip, count = 0, count - taken
        return np.frombuffer(b"".join(parts), self.kind)


class Shard:
    """One file's samples, in the order that Megatron gives them for one epoch and this seed."""

    def __init__(self, file: IndexedFile, sequence: int, seed: int | None) -> None:
        self.file, self.sequence = file, sequence
        self.documents = np.arange(len(file.lengths), dtype=np.int32)
        self.samples = np.arange(file.sequences(sequence), dtype=np.int32)
        if seed is not None:
            random = np.random.RandomState(seed)
            random.shuffle(self.documents)
            random.shuffle(self.samples)
        lengths = file.lengths[self.documents]
        ends = np.cumsum(lengths, dtype=np.int64)
        # This also brings the offsets into the page cache, which all ranks of a node share.
        if ends[-1] != file.tokens or file.offsets.max() != file.offsets[-1]:
            raise BadInput(f"The index of {file.path} is damaged. Download both again.")
        # For each cut: the place in `documents` of the document that it is in, and how far in.
        cuts = np.arange(len(self.samples) + 1) * sequence
        self.places = np.searchsorted(ends, cuts, side="right")
        self.skips = cuts - ends[self.places] + lengths[self.places]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> NDArray[Any]:
        cut = self.samples[index]
        documents = self.documents[self.places[cut] : self.places[cut + 1] + 1]
        return self.file.read(documents, int(self.skips[cut]), self.sequence + 1)


class Indexed:
    """The samples of several files, which take turns for as long as each lasts.

    Without a seed nothing is shuffled. The label that follows a `separator` is left out of the
    loss. A file with fewer samples than `at_least` is refused.
    """

    def __init__(
        self,
        prefixes: Sequence[Path],
        sequence: int,
        vocabulary: int,
        *,
        separator: int | None = None,
        seed: int | None = None,
        at_least: int = 1,
    ) -> None:
        self.vocabulary, self.separator = vocabulary, separator
        files = [IndexedFile(prefix) for prefix in prefixes]
        for file in files:
            file.require_sequences(sequence, at_least)
        self.shards = [Shard(file, sequence, seed) for file in files]
        counts = [len(shard) for shard in self.shards]
        turns = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
        order = np.argsort(turns, kind="stable")
        self.shard_of = np.repeat(np.arange(len(counts), dtype=np.int32), counts)[order]
        self.turn_of = turns[order]

    def __len__(self) -> int:
        return len(self.turn_of)

    def __getitem__(self, indices: Indices) -> Batch:
        both = torch.from_numpy(np.stack([self._row(index) for index in indices]).astype(np.int64))
        tokens, labels = both[:, :-1].contiguous(), both[:, 1:].clone()
        if self.separator is not None:
            labels[tokens == self.separator] = IGNORED
        return {"tokens": tokens, "labels": labels}

    def _row(self, index: int) -> NDArray[Any]:
        shard = self.shards[self.shard_of[index]]
        row: NDArray[Any] = shard[self.turn_of[index]]
        shard.file.refuse_token(row.max(), self.vocabulary)
        return row


@dataclass(frozen=True)
class Subset:
    """The first `count` samples or, if they are drawn, as many that the seed picks from all."""

    samples: Indexed
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: Indices) -> Batch:
        return self.samples[indices]

    def drawn(self, indices: Indices, seed: int) -> Batch:
        picked = np.random.default_rng(seed).choice(len(self.samples), self.count, replace=False)
        return self.samples[picked[indices]]
