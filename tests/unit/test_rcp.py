"""The RCP check against the official checker, and the verdicts built on it."""

import io
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlperf_logging.rcp_checker import rcp_checker

from trainbench.rules import official, rcp
from trainbench.rules.judge import judge
from trainbench.rules.rcp import Rules
from trainbench.rules.rcp_table import RcpPoint, RcpTable
from trainbench.rules.result import Run

# The official checker has no run count for dlrm, so it cannot open those tables itself.
OFFICIAL = [key for key in official.table_files() if key[1] != "dlrm"]


def table_with(points):
    return RcpTable(
        benchmark="b",
        subject="s",
        points=[RcpPoint(batch_size=size, counts=counts) for size, counts in points.items()],
    )


def runs_with(counts, batch_size=32):
    return [
        Run(log=f"{i}", converged=True, seconds=10 + i, samples=count, global_batch_size=batch_size)
        for i, count in enumerate(counts)
    ]


def official_record(checker, batch_size):
    """The record that the official check_directory compares with, and whether it lies above."""
    if record := checker._find_rcp(batch_size, "pruned_rcps"):
        return record, False
    low = checker._find_top_min_rcp(batch_size, "pruned_rcps")
    high = checker._find_bottom_max_rcp(batch_size, "pruned_rcps")
    if low and high:
        return checker._create_interp_rcp(batch_size, low, high)[1], False
    return high, True


def assert_agrees(checker, table, rules, batch_size):
    record, below_table = official_record(checker, batch_size)
    if record is None:
        assert rcp.check(table, batch_size, [1] * rules.runs, rules).status == "missing"
        return
    limit, mean = record["Min Epochs"] - rules.rcp_allowance, record["RCP Mean"]
    for count in (limit * 0.9999, limit * 1.0001, (limit + mean) / 2 * 1.0001, mean * 1.1):
        counts = [count] * rules.runs
        passed, factor = checker._eval_submission_record(record, list(counts), "")
        ours = rcp.check(table, batch_size, counts, rules)
        assert ours.limit == pytest.approx(limit, rel=1e-10)
        assert ours.status == ("pass" if passed else "missing" if below_table else "fail")
        assert ours.factor == pytest.approx(factor if passed else 1, rel=1e-12)


@pytest.mark.parametrize(("ruleset", "benchmark"), OFFICIAL)
def test_agrees_with_the_official_checker_on_its_tables(ruleset, benchmark):
    checker = rcp_checker.RCP_Checker("training", ruleset, benchmark, verbose=False)
    table = official.table_of(ruleset, benchmark)
    sizes = table.batch_sizes
    for batch_size in {*sizes, *(size * 5 // 4 + 1 for size in sizes), max(sizes[0] // 2, 1)}:
        assert_agrees(checker, table, official.rules_of(benchmark), batch_size)


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["deepseekv3_671b", "retinanet", "llama31_8b"]))
def test_agrees_with_the_official_checker_on_random_tables(data, benchmark):
    rules = official.rules_of(benchmark)
    unit = data.draw(st.sampled_from([0.05, 1, 12288]))
    noise = st.lists(st.integers(0, 6), min_size=2 * rules.runs, max_size=2 * rules.runs + 5)
    levels = data.draw(
        st.dictionaries(st.integers(2, 64), st.integers(20, 60), min_size=1, max_size=7)
    )
    points = {
        size: [(level + n) * unit for n in data.draw(noise)] for size, level in levels.items()
    }
    records = {
        f"r{size}": {"Benchmark": benchmark, "BS": size, "Hyperparams": {}, "Epochs to converge": c}
        for size, c in points.items()
    }
    file = io.StringIO(json.dumps(records))
    checker = rcp_checker.RCP_Checker("training", "6.0.0", benchmark, False, file)
    for batch_size in {*points, data.draw(st.integers(1, 70))}:
        assert_agrees(checker, table_with(points), rules, batch_size)


def test_pruning_follows_the_checker_and_says_where_the_envelope_differs():
    table = table_with({size: [mean] * 6 for size, mean in {1: 10, 2: 20, 3: 31, 4: 32}.items()})
    points = rcp.references(table, drop=1)
    assert [point.batch_size for point in rcp.prune(points)] == [1, 2, 4]
    assert [point.batch_size for point in rcp.lower_envelope(points)] == [1, 4]

    result = judge(runs_with([18] * 3, batch_size=2), Rules(runs=3), table, benchmark="b")
    assert result.rcp.status == "fail"
    assert "status pass" in next(f.message for f in result.findings if f.code == "rcp_envelope")


TABLE = table_with({32: [95, 105] * 10, 64: [115, 125] * 10})


def test_runs_that_converge_too_fast_are_refused():
    result = judge(runs_with([90] * 10), Rules(runs=10), TABLE, benchmark="b")
    assert (result.verdict, result.rcp.status) == ("invalid", "fail")
    assert "1 honest series in 20" in result.findings[0].message


def test_slightly_fast_runs_have_their_score_normalised():
    result = judge(runs_with([98] * 10), Rules(runs=10), TABLE, benchmark="b")
    assert result.verdict == "valid"
    assert result.score_seconds == pytest.approx(14.5 * 100 / 98)


@pytest.mark.parametrize(
    ("table", "batch_size", "count", "verdict"),
    [
        (None, 32, 100, "provisional"),
        (TABLE, 128, 200, "provisional"),
        (TABLE, 16, 80, "provisional"),
        (TABLE, 16, 100, "valid"),
        (TABLE, 48, 110, "valid"),
        (TABLE, 48, 100, "invalid"),
    ],
)
def test_batch_sizes_off_the_table(table, batch_size, count, verdict):
    result = judge(runs_with([count] * 10, batch_size), Rules(runs=10), table, benchmark="b")
    assert result.verdict == verdict


def test_the_open_division_has_no_rcp():
    result = judge(runs_with([1] * 10), Rules(runs=10, rcp_applies=False), TABLE, benchmark="b")
    assert (result.verdict, result.rcp.status, result.rcp.factor) == ("valid", "not_applicable", 1)


def test_a_run_that_did_not_converge_is_the_slowest_in_samples_too():
    check = rcp.check(TABLE, 32, [90, 100, 110, 120, math.inf], Rules(runs=5))
    assert check.mean == 110
