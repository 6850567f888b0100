"""The statistics of `history` and of a pooled baseline, on simulated nights."""

import random

import pytest
from support.nights import gate_rates, history_rates

from trainbench.compare.shifts import analyse


def noisy(levels, seed=0):
    draw = random.Random(seed)
    return [level * draw.lognormvariate(0, 0.01) for level in levels]


def test_a_shift_of_five_percent_is_found_on_its_day_and_none_is_invented():
    found, on_the_day, _, in_range, invented = history_rates(30)
    assert found == 1 and on_the_day >= 0.8 and in_range >= 0.95 and invented <= 0.04


def test_several_shifts_are_told_from_outliers():
    values = noisy([1] * 20 + [1.1] * 15 + [1.02] * 25)
    for index in (0, 8, 44, 45, 59):
        values[index] *= 1.4
    found = analyse(values)
    assert [step.first for step in found.steps] == [20, 35] and not found.slopes
    assert [step.after / step.before for step in found.steps] == pytest.approx([1.1, 0.927], 0.01)
    assert found.outliers == [0, 8, 44, 45, 59]


def test_the_latest_results_are_outliers_until_three_agree():
    assert analyse(noisy([1] * 30 + [1.2] * 2)).outliers == [30, 31]
    assert [step.first for step in analyse(noisy([1] * 30 + [1.2] * 3)).steps] == [30]


def test_slow_creep_is_not_blamed_on_one_day():
    results = [analyse(noisy([1.0015**night for night in range(60)], seed)) for seed in range(20)]
    assert sum(not found.steps and len(found.slopes) == 1 for found in results) >= 18
    assert results[0].slopes[0].after / results[0].slopes[0].before == pytest.approx(1.093, 0.015)


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 30])
def test_equal_and_wild_values_are_handled_at_any_length(count):
    assert not analyse([2.5] * count).steps
    for seed in range(20):
        draw = random.Random(seed)
        found = analyse([draw.choice([1e-9, 1, 1, 1, 1e9]) for _ in range(count)])
        assert (found.noise is None) == (count < 8)


def test_a_pooled_interval_covers_the_variation_between_nights_and_a_single_one_does_not():
    assert gate_rates(100, 5, between=0.04)[2] >= 0.9
    assert gate_rates(100, 1, between=0.04)[2] <= 0.7
