import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlperf_logging.result_summarizer.result_summarizer import _compute_olympic_average

from trainbench.rules.judge import judge
from trainbench.rules.rcp import Rules
from trainbench.rules.result import Run
from trainbench.rules.scoring import median_window, olympic_mean
from trainbench.series.document import runs_table

TIMES = st.floats(0.001, 1e6)


def judged(seconds, runs, **options):
    """A negative time stands for a run that stopped then without converging."""
    logged = [Run(log=f"r{i}", converged=s > 0, seconds=abs(s)) for i, s in enumerate(seconds)]
    return judge(logged, Rules(runs=runs, rcp_applies=False), None, benchmark="b", **options)


@given(st.lists(TIMES, min_size=3, max_size=12), st.integers(0, 1))
def test_olympic_mean_equals_the_official_one(seconds, failed):
    expected = _compute_olympic_average(list(seconds), failed, 1)
    assert olympic_mean(seconds + [math.inf] * failed) == pytest.approx(expected)


@given(st.lists(TIMES | st.just(math.inf), min_size=5, max_size=15))
def test_the_median_window_is_never_in_the_better_half(seconds):
    scores = [olympic_mean(seconds[start : start + 5]) for start in range(len(seconds) - 4)]
    chosen = olympic_mean(seconds[median_window(seconds, 5)])
    assert sum(score <= chosen for score in scores) > len(scores) / 2
    assert sum(score >= chosen for score in scores) >= len(scores) / 2


def test_fastest_and_slowest_are_dropped():
    result = judged([3, 1, 9, 2, 4], runs=5)
    assert (result.verdict, result.score_seconds) == ("valid", 3)
    assert [run.counted for run in result.runs] == [True, False, False, True, True]


def test_one_failure_counts_as_the_slowest_however_early_it_stopped():
    result = judged([3, -0.1, 9, 2, 6], runs=5)
    assert (result.verdict, result.score_seconds) == ("valid", 6)


def test_two_failures_leave_no_score():
    result = judged([3, -1, -1, 2, 4], runs=5)
    assert (result.verdict, result.raw_score_seconds) == ("invalid", None)
    assert not any(run.counted for run in result.runs)


def test_extra_runs_take_the_median_window():
    result = judged([1, 2, 3, 40, 50], runs=3)
    assert result.score_seconds == 3
    assert [run.log for run in result.runs if run.counted] == ["r2"]


@pytest.mark.parametrize(("seconds", "score"), [([], None), ([1, 2], None), ([1, 2, 9], 2)])
def test_too_few_runs_are_provisional(seconds, score):
    result = judged(seconds, runs=5)
    assert (result.verdict, result.score_seconds) == ("provisional", score)


def test_stopping_before_the_planned_extra_runs_cannot_pick_a_window():
    assert judged([1, 2, 3], runs=3, planned=5).verdict == "provisional"


def test_a_failed_run_outside_the_median_window_is_named():
    result = judged([-1, -1, 3, 3, 3, 3, 3], runs=3)
    named = [finding.file for finding in result.findings if finding.code == "failed_run"]
    assert (result.verdict, result.score_seconds, named) == ("valid", 3, ["r0", "r1"])


@given(st.lists(st.sampled_from([1, 2, 3]), min_size=3, max_size=6))
def test_one_fastest_and_one_slowest_run_are_labelled_even_among_ties(seconds):
    remarks = [row["Note"] for row in runs_table(judged(seconds, runs=len(seconds))).rows]
    assert sorted(filter(None, remarks)) == ["dropped: fastest", "dropped: slowest"]
    assert seconds[remarks.index("dropped: fastest")] == min(seconds)
    assert seconds[remarks.index("dropped: slowest")] == max(seconds)
