"""The regression gate passes only what the runs show."""

import random
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.gate_trials import pass_rate, series
from support.submissions import write_set

from trainbench import api
from trainbench.compare.compared_result import Side
from trainbench.compare.comparison import Comparison
from trainbench.compare.document import comparison_document
from trainbench.compare.gate import gated
from trainbench.compare.pair import pair_of
from trainbench.core.findings import warning
from trainbench.inference.result import load_result
from trainbench.report.terminal import show
from trainbench.rules.judge import judge
from trainbench.rules.rcp import Rules
from trainbench.rules.rcp_table import RcpPoint, RcpTable
from trainbench.rules.result import Run

STORED = Path(__file__).parents[1] / "stored"
STEADY = [100, 101, 100.5]
TIMES = st.lists(st.floats(50, 200), min_size=3, max_size=7)


def side(times, *, samples=None, scored=None, batch=8, reference=None, findings=()):
    """A time of None is a run that did not converge. `reference` is the RCP table's mean."""
    runs = [
        Run(log=f"r{index}", converged=bool(time), seconds=time, samples=count)
        for index, (time, count) in enumerate(zip(times, samples or [1000] * 9, strict=False))
    ]
    runs = [run.replace(global_batch_size=batch) for run in runs]
    table = None
    if reference:
        point = RcpPoint(batch_size=batch, counts=[reference * n for n in (0.7, 1, 1, 1, 1.3)])
        table = RcpTable(benchmark="b", subject="s", points=[point])
    rules = Rules(runs=scored or len(runs), rcp_applies=bool(table))
    return Side("side", judge(runs, rules, table, benchmark="b", findings=findings))


def decide(a, b, tolerance=0.03):
    return gated(pair_of(a, b), tolerance).gate


def shown(a, b):
    pair = gated(pair_of(a, b), 0.03)
    return comparison_document(Comparison(pairs=[pair], tolerance=0.03, outcome=pair.gate.outcome))


@pytest.mark.parametrize(("runs", "trials"), [(3, 2000), (5, 500), (10, 200)])
@pytest.mark.parametrize("case", [{}, {"luck": 0}, {"luck": 0, "counts": False}], ids=str)
def test_honest_pairs_pass_19_times_in_20(runs, trials, case):
    assert pass_rate(trials, runs, **case) >= 0.95


@pytest.mark.parametrize("case", [{}, {"luck": 0}, {"luck": 0, "counts": False}], ids=str)
def test_three_noisy_runs_pass_at_most_once_in_20(case):
    assert pass_rate(500, 3, noise=0.2, **case) <= 0.05


@pytest.mark.parametrize("runs", [3, 5, 10])
def test_a_tenth_slower_is_caught(runs):
    assert pass_rate(200, runs, slower=1.1) < 0.01


def test_a_dropped_outlier_hides_nothing_and_far_worse_convergence_is_caught():
    assert pass_rate(200, 10, slower=1.1, stall=True) < 0.05
    assert pass_rate(200, 10, samples=1.3) < 0.05


def test_the_bound_holds_19_times_in_20():
    draw = random.Random(1)
    pairs = (pair_of(series(draw, 3), series(draw, 3, slower=1.04)) for _ in range(2000))
    assert 0.935 < sum(gated(pair, 0.03).system.high > 1.04 for pair in pairs) / 2000 < 0.965


@given(TIMES, TIMES, st.floats(0, 0.49))
def test_a_pass_states_its_intervals_end_which_is_at_most_twice_the_tolerance(a, b, tolerance):
    pair = gated(pair_of(side(a), side(b)), tolerance)
    if pair.gate.outcome == "pass":
        assert pair.gate.largest_slowdown == pair.system.high - 1 < 2 * tolerance + 1e-8
    else:
        assert pair.gate.largest_slowdown is None


@given(TIMES, TIMES, st.floats(0, 0.49))
def test_a_far_worse_time_to_train_never_passes_at_equal_speed_per_sample(a, b, tolerance):
    for worse in ([1.5 * max(a) * time / min(b) for time in b], [2.5 * time for time in a]):
        assert decide(side(a, samples=a), side(worse, samples=worse), tolerance).outcome != "pass"


def test_a_wide_interval_is_inconclusive_unless_b_is_clearly_faster():
    assert decide(side([100, 120, 85]), side([75, 110, 92])).outcome == "inconclusive"
    assert decide(side([100, 120, 85]), side([38, 55, 46])).outcome == "pass"
    fewer_samples = side([38, 55, 46], samples=[460] * 3)
    assert decide(side([100, 120, 85]), fewer_samples).outcome == "pass"


def test_a_tolerance_of_zero_passes_only_what_is_surely_no_slower():
    assert decide(side(STEADY), side(STEADY), 0).outcome == "inconclusive"
    assert decide(side(STEADY), side([90, 91, 90]), 0).outcome == "pass"


@pytest.mark.parametrize("times", [[100, 101, None], [None, None, *STEADY, *STEADY]])
def test_a_run_that_stopped_converging_never_passes(times):
    b = side(times, scored=3)
    assert b.result.verdict == "valid"
    assert decide(side(STEADY), b).outcome == "regression"
    assert decide(side([100, 101, None]), b).outcome == "inconclusive"


def test_a_failed_run_cannot_turn_a_slow_system_into_bad_luck():
    pair = pair_of(side([100, 101, 100, 101, 100]), side([100, 101, 100, 140, None]))
    assert (pair.system.value, pair.convergence.value) == pytest.approx((341 / 301, 1))
    assert [one.code for one in pair.findings] == ["failed_run"]


def test_runs_outside_the_median_window_narrow_the_interval():
    few, many = [100, 104, 96], [100, 104, 96] * 3
    assert decide(side(few), side(few)).outcome == "inconclusive"
    assert decide(side(many, scored=3), side(many, scored=3)).outcome == "pass"


def test_luck_in_convergence_is_told_from_the_speed_of_the_system():
    draw = random.Random(1)
    pair = pair_of(series(draw, 10), series(draw, 10, slower=1.1, samples=0.8))
    assert pair.system.low < 1.1 < pair.system.high and pair.ratio.value < 1
    assert pair.convergence.low < 0.8 < pair.convergence.high
    assert pair.system.value * pair.convergence.value == pytest.approx(pair.ratio.value)
    assert gated(pair, 0.03).gate.outcome == "regression"


def test_at_another_batch_size_convergence_is_not_luck_and_time_to_train_is_gated():
    smaller = side([80, 81, 80], samples=[600] * 3, batch=4)
    larger = side([100, 110, 120], samples=[1500, 1650, 1800], batch=16)
    assert decide(side(STEADY), smaller).outcome == "pass"
    assert decide(side(STEADY), larger).outcome == "inconclusive"


def test_equal_times_under_different_rcp_tables_pass_and_the_tables_are_named():
    a, b = side(STEADY, reference=1000), side(STEADY, reference=1200)
    assert b.result.score_seconds == pytest.approx(1.2 * a.result.score_seconds)
    pair = gated(pair_of(a, b), 0.03)
    assert (pair.ratio.value, pair.gate.outcome) == (1, "pass")
    assert all(one.result.rcp.table[:12] in pair.findings[0].message for one in (a, b))
    too_fast = side(STEADY, reference=3000)
    assert (too_fast.result.verdict, decide(a, too_fast).outcome) == ("invalid", "inconclusive")


def test_a_pass_is_green_only_without_warnings_and_says_how_much_slower_b_may_be():
    clean = shown(side(STEADY), side(STEADY))
    assert clean.headline == ("pass", "valid")
    assert "B's time per sample is at most 0.8% worse" in clean.summary
    warned = side(STEADY, findings=[warning("throttled", "It ran hot.")])
    for sides in ((warned, side(STEADY)), (side(STEADY), warned)):
        document = shown(*sides)
        assert document.headline.tone == "warning" and "It ran hot." in str(document.findings)
    a, b = [97, 100, 103], [105, 108, 111]
    assert shown(side(a, samples=a), side(b, samples=b)).headline.verdict == "pass with warnings"
    mixed = side(STEADY, findings=[warning("system_changed", "The driver changed.")])
    assert decide(mixed, side(STEADY)).outcome == "inconclusive"


def test_the_labels_say_which_way_a_ratio_points(capsys):
    show(shown(side(STEADY), side([1.84 * time for time in STEADY])))
    lines = capsys.readouterr().out.splitlines()
    (line,) = (line for line in lines if "time per sample, B over A" in line)
    assert " 1.840 (" in line and line.endswith("B is slower")


def test_a_copy_of_the_baseline_does_not_pass_and_nothing_is_left_out_in_silence(tmp_path):
    shutil.copytree(write_set(tmp_path / "a"), tmp_path / "b" / "set")
    shutil.copytree(STORED / "study_1/net", tmp_path / "b" / "sweep")
    found = api.compare(tmp_path / "a", tmp_path / "b", tolerance=0.03, ruleset="5.1")
    assert (found.outcome, found.exit_code) == ("inconclusive", 1)
    assert "hold the same runs" in found.pairs[0].gate.reason
    assert [finding.file for finding in found.findings] == [str(tmp_path / "b" / "sweep")]


def inference_repeats(parent, rates, **config):
    for index, rate in enumerate(rates):
        folder = shutil.copytree(STORED / "inference_1", parent / str(index))
        result = load_result(folder)
        result.replace(
            metric=result.metric.replace(value=rate),
            final=result.final.replace(name=str(folder)),
            config=result.config.replace(**config if index else {}),
        ).save(folder / "result.json")
    return parent


def test_inference_passes_only_with_repeats(tmp_path):
    a = inference_repeats(tmp_path / "a", [100, 100, 100])
    same = inference_repeats(tmp_path / "same", [100, 100, 100])
    slow = inference_repeats(tmp_path / "slow", [80, 81, 80])
    once = api.compare(a / "0", same / "0", tolerance=0.03)
    assert (once.outcome, once.largest_slowdown) == ("inconclusive", None)
    repeated = api.compare(a, same, tolerance=0.03)
    # Equal rates still leave open where in the search's last step the true ones lie.
    assert repeated.outcome == "pass" and 0.03 < repeated.largest_slowdown < 0.04
    assert api.compare(a, slow, tolerance=0.03).outcome == "regression"
    assert api.compare(a / "0", slow / "0", tolerance=0.03).outcome == "regression"
    assert api.compare(a, shutil.copytree(a, tmp_path / "copy"), tolerance=0.03).outcome != "pass"
    with pytest.raises(api.BadInput, match=r"not repeats of one benchmark.*duration_s"):
        api.compare(a, inference_repeats(tmp_path / "axis", [100, 100], duration_s=9))
    with pytest.raises(api.BadInput, match="one is of training and one of inference"):
        api.compare(a, STORED / "format_1/series")
