"""RCP tables: merging runs, whole evaluations and false alarms."""

import json
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rcp_tables import point_of, seeded, table_of

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.rules import rcp
from trainbench.rules.rcp import Rules, false_alarm_rate
from trainbench.rules.rcp_table import (
    RcpTable,
    describe_merge,
    merge,
    require_same_recipe,
)
from trainbench.tracking.rcps import shipped_tables

BUNDLED = [found for found in shipped_tables(benchmark="") if found.origin == "bundled"]


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 20), min_size=3, unique=True), min_size=1, max_size=5))
def test_every_run_counts_once_however_the_tables_overlap(series):
    left = right = None
    for first, last in zip(series, reversed(series), strict=True):
        left, right = merge(left, seeded(first)), merge(right, seeded(last))
    (point,) = (table := merge(left, right)).points
    assert sorted(point.seeds) == sorted(set().union(*series))
    assert point.counts == [100 + seed for seed in point.seeds]
    assert [seed for part in point.series for seed in part["seeds"]] == point.seeds
    assert all(merge(table, seeded(seeds)).digest == table.digest for seeds in series)


def test_runs_without_seeds_are_taken_only_where_none_can_count_twice():
    six, seven = table_of(point_of([5] * 6)), table_of(point_of([5] * 6 + [6]))
    assert merge(six, seven) == merge(seven, six) == seven
    with pytest.raises(BadInput, match="cannot be told from the table's 7"):
        merge(seven, table_of(point_of([4] * 6)))


def test_runs_of_another_model_do_not_displace_a_table():
    small, large = (seeded(range(6)).replace(model_parameters=size) for size in (10, 20))
    with pytest.raises(BadInput, match="a model of 10 parameters"):
        merge(small, large)
    assert merge(small, large, replace=True) == large
    assert merge(table_of(point_of([5] * 6, batch_size=4)), large).batch_sizes == [4, 8]


@pytest.mark.parametrize(("seeds", "is_warned"), [(range(1, 20, 2), False), (range(60, 66), True)])
def test_new_runs_that_disagree_with_the_table_are_pointed_out(seeds, is_warned):
    old, new = seeded(range(0, 20, 2)), seeded(seeds)
    assert (
        "luck does not explain" in " ".join(describe_merge(old, new, merge(old, new)))
    ) == is_warned


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("benchmark.optimizer.lr=1e-3", "optimizer.lr is 0.001 and was 0.002"),
        ("benchmark.optimizer.name=adam", "optimizer.name is adam and was adamw"),
        ("benchmark.deepspeed.precision=bf16", "precision is bf16 and was fp32"),
    ],
)
def test_the_recipe_of_a_table_from_an_earlier_release_is_understood(override, difference):
    plan = json.loads((Path(__file__).parents[1] / "stored/format_1/series/plan.json").read_text())
    point = RcpTable.model_validate(plan["rcp"]["table"]).points[0]
    require_same_recipe(point, compose(["benchmark.deepspeed.zero=3"]).benchmark.recipe())
    with pytest.raises(BadInput, match=difference):
        require_same_recipe(point, compose([override]).benchmark.recipe())


@pytest.mark.parametrize("runs", [3, 5, 10])
@pytest.mark.parametrize("counts", [[1000] * 30, [1000] * 27 + [1100] * 3, [900] + [1000] * 29])
def test_one_evaluation_earlier_passes_with_no_gain_and_more_fails(counts, runs):
    table, rules = table_of(point_of(counts, interval=100)), Rules(runs=runs)
    check = rcp.check(table, 8, [900] * runs, rules)
    assert (check.status, check.factor) == ("pass", pytest.approx(check.reference_mean / 900))
    assert rcp.check(table, 8, [800] * (runs - 1) + [900], rules).status == "fail"
    # A table that does not record its interval is judged as it always was.
    assert rcp.check(table_of(point_of(counts)), 8, [900] * runs, rules).status == "fail"


def test_the_interval_is_interpolated_and_leaves_a_wide_point_alone():
    table = table_of(point_of([1000] * 6, 100, batch_size=8), point_of([2000] * 6, 300, 16))
    assert rcp.check(table, 12, [1500] * 3, Rules(runs=3)).limit == 1300
    wide = [600, 800, 1000, 1000, 1200, 1400]
    limits = {
        rcp.check(table_of(point_of(wide, interval)), 8, [1000] * 3, Rules(runs=3)).limit
        for interval in (0, 100)
    }
    assert len(limits) == 1


@pytest.mark.parametrize(
    ("runs", "size", "deviation", "interval"),
    [(3, 6, 0.4, 0), (3, 6, 0.4, 1), (3, 6, 3, 1), (5, 10, 1, 1), (10, 20, 3, 1), (10, 20, 1, 0)],
)
def test_the_false_alarm_rate_agrees_with_a_simulation(runs, size, deviation, interval):
    """Tables and series come from one known distribution, in units of an evaluation."""
    random, rules = np.random.default_rng(1), Rules(runs=runs)
    estimated, true = [], []
    for number in range(1000):
        mean = random.uniform(50, 51)
        point = point_of(np.ceil(random.normal(mean, deviation, size)).tolist(), interval)
        limit = rcp.lowest_acceptable_mean(rcp.reference_of(point, drop=1), runs)
        series = np.sort(np.ceil(random.normal(mean, deviation, (200, runs))))
        true.append(np.mean(series[:, 1:-1].mean(axis=1) < limit - 1e-9))
        if number < 60:
            estimated.append(false_alarm_rate(point, rules, limit))
    # A small table leaves room for a larger deviation than the true one, so the estimate errs high.
    assert 0.7 * fmean(true) <= fmean(estimated) <= fmean(true) + 0.01
    assert not interval or fmean(true) < rcp.SIGNIFICANCE


def test_equal_counts_are_no_proof_that_no_series_fails():
    few, many = (false_alarm_rate(point_of([1000] * n), Rules(runs=10), 1000) for n in (6, 40))
    assert few > 0.03 and many < few / 3


@pytest.mark.parametrize("found", BUNDLED, ids=lambda found: found.table.benchmark)
def test_a_bundled_table_is_large_and_rarely_fails_an_honest_series(found):
    rules = Rules(runs=compose([f"benchmark={found.table.benchmark}"]).benchmark.runs)
    for point in found.table.points:
        assert len(set(point.seeds)) == len(point.counts) >= 20
        limit = rcp.lowest_acceptable_mean(rcp.reference_of(point, rules.drop), rules.runs)
        assert false_alarm_rate(point, rules, limit) < 0.02
