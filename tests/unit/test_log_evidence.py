"""What logs and answers show by themselves, wherever a program keeps its files and settings."""

import math
import random
from types import SimpleNamespace

import pytest

from trainbench.compare.compared_result import Side
from trainbench.compare.convergence import convergence_findings
from trainbench.config.benchmark import Target
from trainbench.config.inference import Accuracy
from trainbench.config.variables import possible_settings
from trainbench.inference.loadgen.accuracy import Answers, check_accuracy
from trainbench.inference.loadgen.compliance import check_timed_caching
from trainbench.inference.loadgen.protocol import ServiceTime
from trainbench.rules.judge import judge
from trainbench.rules.mllog import Event, Log
from trainbench.rules.rcp import Rules
from trainbench.rules.result import Run
from trainbench.rules.run import Evaluation
from trainbench.series.timestamps import ARRIVAL_KEY, EXITED_KEY, timing_of

LAUNCH = 1_800_000_000_000
TARGET = Target(value=2, direction="min")


def line(rank, second, key, value=None, **metadata):
    at = LAUNCH + 1000 * second
    arrival = Event(ARRIVAL_KEY, None, {"process": rank, "launched_ms": LAUNCH}, at)
    return [Event(key, value, metadata, at), arrival]


def evaluation(rank, second, loss, samples):
    return line(rank, second, "eval_accuracy", loss, samples_count=samples)


def timed(before=(), after=(), target=TARGET):
    """Rank 0 trains on 200 samples, from second 10 to second 20."""
    run = line(0, 10, "run_start") + line(0, 12, "train_loss", 4, samples_count=50)
    run += evaluation(0, 20, 1.9, 200) + line(0, 20, "run_stop", status="success")
    return timing_of(Log([*before, *run, *after]), target)


@pytest.mark.parametrize(
    ("after", "target", "seconds"),
    [
        (evaluation(1, 30, 3, 100) + evaluation(1, 40, 1.9, 200), TARGET, 30),
        (evaluation(1, 30, 3, 200) + evaluation(1, 50, 1.9, 300), TARGET, 40),
        (evaluation(1, 30, 3, 100) + evaluation(1, 40, 1.9, 200), None, 30),
        (line(1, 35, "train_loss", 3, samples_count=150), TARGET, 25),
        # These come after the work is done: a test of the final model, saving, further training.
        (evaluation(1, 20, 1.9, 200) + evaluation(1, 60, 1.8, 200), TARGET, 10),
        (line(1, 60, "saved", samples_count=200), TARGET, 10),
        (evaluation(0, 60, 1.5, 400), TARGET, 10),
    ],
)
def test_a_run_lasts_until_its_last_rank_is_done(after, target, seconds):
    assert timed(after=after, target=target).seconds == seconds


@pytest.mark.parametrize(
    ("before", "problem"),
    [
        (line(0, 5, "train_loss", 5, samples_count=40), "40 samples before run_start"),
        (line(0, 5, "block_stop", samples_count=40), "40 samples before run_start"),
        (line(0, 5, "train_loss", 5, step=3), "3 steps before run_start"),
        (evaluation(1, 5, 4, 40), "40 samples before run_start"),
        (line(0, 5, "train_loss", 5, samples_count=100), None),  # a warm-up: the count starts over
        (line(0, 5, "block_start", samples_count=200), None),
        (evaluation(0, 5, 9, 0), None),
        (line(1, 11, "block_stop", samples_count=40), None),  # it only overtook run_start
    ],
)
def test_training_before_run_start_contradicts_the_clock(before, problem):
    found = timed(before).problem
    assert found == (problem and f"it had trained on {problem}")


@pytest.mark.parametrize(("second", "idle"), [(1, 1), (14, 1), (19, None)])
def test_a_rank_must_stay_for_half_of_the_run(second, idle):
    assert timed(after=[Event(EXITED_KEY, second, {"process": 1}, LAUNCH)]).idle_process == idle


def side(draw, start=6.0, batch=32, noise=0.05):
    """Three runs whose loss falls by 1 in 100 samples, until it meets the target."""
    curves = []
    for _ in range(3):
        curves.append(curve := [])
        while not (curve and TARGET.is_met_by(curve[-1].quality)):
            steps = len(curve) + 1
            curve.append(Evaluation(100 * steps, start - steps + draw.gauss(0, noise), 0))
    runs = [
        Run(log=str(i), converged=True, seconds=1, samples=c[-1].samples, global_batch_size=batch)
        for i, c in enumerate(curves)
    ]
    return Side(
        "x", judge(runs, Rules(runs=3, rcp_applies=False), None, benchmark="b"), curves=curves
    )


def doubts(a, b):
    return " ".join(found.message for found in convergence_findings(a, b, a.result, b.result))


def test_a_side_that_began_partly_trained_is_doubted():
    draw = random.Random(0)
    assert "at most 100 samples" in doubts(side(draw), side(draw, start=2.5))
    assert "at most 100 samples" in doubts(side(draw), side(draw, start=2.5, batch=64))
    assert "After 100 samples" in doubts(side(draw), side(draw, start=5))
    assert not doubts(side(draw), side(draw, start=4, batch=8))
    assert not doubts(side(draw, noise=0), side(draw, start=6.01, noise=0))


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.5])
def test_honest_sides_are_seldom_doubted(noise):
    draw = random.Random(1)
    assert (
        sum(bool(doubts(side(draw, noise=noise), side(draw, noise=noise))) for _ in range(200)) <= 4
    )


def test_only_what_a_program_may_take_for_a_setting_is_kept_of_the_environment():
    settings = ["APP_LAYERS", "layers", "MODEL_NAME", "DATA_DIR", "LORA_TARGET_MODULES", "MAX_TIME"]
    others = ["SLURM_JOB_ID", "OLDPWD", "SSH_AUTH_SOCK", "BUILD_NUMBER", "GIT_COMMIT", "_LMFILES_"]
    others += ["NCCL_ALGO", "OMP_NUM_THREADS", "LOADEDMODULES", "RUN_NAME", "https_proxy", "NNODES"]
    environment = dict.fromkeys([*settings, *others], "2") | {"TRACE": "0123456789abcdef0123"}
    assert possible_settings(environment) == settings


@pytest.mark.parametrize(
    ("values", "labels", "found"),
    [
        ([""] * 10, [None] * 10, [("error", "accuracy")]),
        ([None] * 6 + list("abcd"), [None] * 10, [("error", "accuracy")]),
        ([[math.nan]] * 10, [None] * 10, [("error", "accuracy")]),
        (["yes"] * 10, [None] * 10, [("warning", "constant_answers")]),
        (["yes"] * 10, ["yes", "no"] * 5, [("warning", "constant_answers")]),
        (["yes"] * 10, ["yes"] * 10, []),
        (["yes", "no"] * 5, [None] * 10, []),
    ],
)
def test_agreeing_with_a_reference_that_has_the_same_fault_is_not_accuracy(values, labels, found):
    answers = Answers(data="d", values=values, tokens=[0] * len(values))
    _, findings = check_accuracy(answers, answers, labels, Accuracy())
    assert [(finding.level, finding.code) for finding in findings] == found


@pytest.mark.parametrize(
    ("alone", "loaded", "is_cached"),
    [(0.01, 0.0001, True), (0.01, 0.006, False), (0.001, 0, False)],
)
def test_a_cache_that_fills_late_shows_in_the_timed_run(alone, loaded, is_cached):
    repeats, timed_run = (
        SimpleNamespace(service_times=[ServiceTime(1, seconds, seconds, 0)] * 16)
        for seconds in (alone, loaded)
    )
    assert bool(check_timed_caching(timed_run, repeats)) == is_cached
