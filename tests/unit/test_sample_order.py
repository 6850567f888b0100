"""The order in which training visits its samples."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainbench.training.order import BLOCK, global_batches, shuffled


@given(st.integers(1, 3000), st.integers(0, 2**30), st.integers(0, 5))
def test_each_epoch_is_a_permutation(size, seed, epoch):
    assert sorted(shuffled(np.arange(size), size, seed, epoch)) == list(range(size))


def test_the_order_is_well_mixed_and_follows_seed_and_epoch():
    orders = [shuffled(np.arange(50_000), 50_000, *key) for key in [(1, 0), (1, 1), (2, 0)]]
    correlations = np.corrcoef([np.arange(50_000), np.roll(orders[0], 1), *orders])
    assert np.abs(correlations - np.eye(5)).max() < 4 / math.sqrt(50_000)


@pytest.mark.parametrize("size", [1, 50, 2 * BLOCK + 3])
def test_the_stock_order_is_numpys_permutation_in_each_epoch(size):
    epochs = global_batches(size, size, 7, stock_random=True)
    for epoch in range(2):
        assert (next(epochs) == np.random.default_rng([7, epoch]).permutation(size)).all()
    stored = next(global_batches(size, size, 7, in_order=True, stock_random=True))
    assert (stored == np.arange(size)).all()


@given(st.integers(1, 200), st.integers(1, 64), st.booleans())
def test_the_order_does_not_depend_on_the_batch_size(size, batch_size, is_stock):
    batches, singles = (global_batches(size, n, 7, stock_random=is_stock) for n in (batch_size, 1))
    taken = np.concatenate([next(batches) for _ in range(3)])
    assert list(taken) == [next(singles)[0] for _ in taken]
