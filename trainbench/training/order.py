"""The order of the training samples, which depends only on the seed."""

from collections.abc import Iterator
from itertools import count

import numpy as np
from numpy.typing import NDArray

BLOCK = 8192  # how many indices are shuffled at a time
FEISTEL_ROUNDS = 6
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def shuffled(positions: NDArray[np.int64], size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """The sample indices at these positions of one epoch's permutation of range(size).

    A Feistel network permutes the numbers below the next power of four. Results of `size` or more
    go through it again until they are in range (cycle walking), which keeps it a permutation.
    """
    half_bits = ((size - 1).bit_length() + 1) // 2 or 1
    mask = (1 << half_bits) - 1
    keys = np.random.SeedSequence([seed, epoch]).generate_state(FEISTEL_ROUNDS, np.uint64)
    values, out_of_range = positions.astype(np.uint64), np.arange(len(positions))
    while len(out_of_range):
        left, right = values[out_of_range] >> half_bits, values[out_of_range] & mask
        for key in keys:
            mixed = (right + key) * HASH_MULTIPLIER
            mixed = (mixed ^ (mixed >> 29)) * HASH_MULTIPLIER
            left, right = right, left ^ (mixed >> (64 - half_bits))
        values[out_of_range] = (left << half_bits) | right
        out_of_range = out_of_range[values[out_of_range] >= size]
    return values.astype(np.int64)


def stock_permutation(size: int, seed: int, epoch: int) -> NDArray[np.integer]:
    """One epoch's whole permutation of range(size), from NumPy's generator."""
    indices: NDArray[np.integer] = np.arange(size, dtype=np.int32 if size < 2**31 else np.int64)
    np.random.default_rng([seed, epoch]).shuffle(indices)
    return indices


def global_batches(
    size: int, batch_size: int, seed: int, *, in_order: bool = False, stock_random: bool = False
) -> Iterator[NDArray[np.int64]]:
    """Sample indices of each step. The batch at the end of an epoch is filled from the next.

    Shuffling needs constant memory. `stock_random` gives that up, for MLPerf's closed division,
    which allows only stock random number generators.
    """
    pending = np.empty(0, dtype=np.int64)
    for epoch in count():
        whole = stock_permutation(size, seed, epoch) if stock_random and not in_order else None
        for start in range(0, size, BLOCK):
            block = np.arange(start, min(start + BLOCK, size))
            if whole is not None:
                block = whole[block].astype(np.int64)
            elif not in_order:
                block = shuffled(block, size, seed, epoch)
            pending = np.concatenate([pending, block])
            while len(pending) >= batch_size:
                yield pending[:batch_size]
                pending = pending[batch_size:]
