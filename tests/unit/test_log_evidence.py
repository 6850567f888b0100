"""What logs and answers show by themselves, wherever a program keeps its files and settings."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import ROOT

from trainbench.compare.compared_result import Side
from trainbench.compare.convergence import convergence_findings
from trainbench.compare.run_details import RunDetails
from trainbench.config.benchmark import Target
from trainbench.config.inference import Accuracy
from trainbench.config.script_text import names_in, reads_any_variable, variables_among
from trainbench.config.variables import may_change_the_work, possible_settings
from trainbench.inference.loadgen.accuracy import Answers, check_accuracy
from trainbench.inference.loadgen.compliance import check_timed_caching
from trainbench.inference.loadgen.protocol import ServiceTime
from trainbench.rules.judge import judge
from trainbench.rules.mllog import Event, Log
from trainbench.rules.rcp import Rules
from trainbench.rules.result import Run
from trainbench.rules.run import Evaluation
from trainbench.series.head_start import head_starts
from trainbench.series.logged_settings import settings_findings, shared_settings
from trainbench.series.node import hashed_variables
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
        (line(0, 5, "tracked_stats", {"loss": 5}, step=9), "9 steps before run_start"),
        (line(0, 5, "tracked_stats", {"global_step": 9}), "9 steps before run_start"),
        (line(0, 5, "epoch_stop", epoch_num=1), "1 epochs before run_start"),
        (line(0, 5, "warmup_loss", 5, step=9), None),
        (line(0, 5, "graph_captured", step=3), None),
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
    result = judge(runs, Rules(runs=3, rcp_applies=False), None, benchmark="b")
    return Side("x", result, details=RunDetails(curves=curves))


def starting_at(side, *starts):
    return replace(side, details=side.details.replace(starts=starts))


def doubts(a, b):
    findings = convergence_findings(a.details, b.details, a.result, b.result)
    return " ".join(found.message for found in findings)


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


def test_sides_must_start_from_a_like_quality_at_any_batch_size():
    draw = random.Random(0)
    a, b = starting_at(side(draw), 6.9, 7, 7.1), side(draw, batch=8)
    assert "At 0 samples" in doubts(a, starting_at(b, 5, 5, 5))
    assert not doubts(a, starting_at(b, 7.2, 7, 7.1))


FRESH = [80, 8, 4, 2.7, 1.9]


def signs(*runs, skip=0):
    curves = {
        str(index): [Evaluation(100 * i, quality, 0) for i, quality in enumerate(run)][skip:]
        for index, run in enumerate(runs)
    }
    return " ".join(head_starts(curves, TARGET))


def test_runs_of_a_series_must_start_from_a_like_quality():
    assert "1 already has 2.6" in signs(FRESH, [2.6, 1.9], [2.6, 1.9])
    assert "2 already has 4" in signs(FRESH, FRESH, FRESH[2:])
    assert "at 100 samples" in signs(FRESH, [3, 2.5, 1.9], [3, 2.5, 1.9], skip=1)
    assert "before any training" in signs([1.8, 1.7])
    assert not signs(FRESH, [30, 7, 1.9], [31, 7, 1.9])  # the luck of the initial weights
    assert not signs([0, *FRESH], [0, 9, 1.9])  # a placeholder


@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("noise", [0.02, 0.1, 0.2])
def test_honest_series_are_seldom_doubted(noise, skip):
    draw = random.Random(2)

    def run():
        losses = [20 * draw.lognormvariate(0, noise)]
        while not TARGET.is_met_by(losses[-1]):
            losses.append(0.8 * losses[-1] * draw.lognormvariate(0, noise / 2))
        return losses

    assert sum(bool(signs(run(), run(), run(), skip=skip)) for _ in range(300)) <= 3


def logging(**settings):
    return Log([Event(key, value, {}, 0) for key, value in settings.items()])


def test_logged_settings_leave_out_labels_measurements_and_the_size_of_the_job():
    others = ["seed", "git_commit", "init_time", "world_size", "micro_batch_size", "hostname"]
    log = logging(
        train_samples=1e4, args={"lora_rank": 4, "out_dir": "a"}, **dict.fromkeys(others, 1)
    )
    assert shared_settings([log, log]) == {"args.lora_rank": "4", "train_samples": "10000"}


@pytest.mark.parametrize(
    ("depths", "seconds", "is_found"),
    [("442", [2, 2, 1], True), ("442", [2, 2, 2], False), ("123", [2, 2, 1], False)],
)
def test_a_logged_setting_that_changes_with_the_pace_is_reported(depths, seconds, is_found):
    logs = {str(index): logging(depth=depth) for index, depth in enumerate(depths)}
    runs = [Run(log=name, seconds=time) for name, time in zip(logs, seconds, strict=True)]
    assert bool(list(settings_findings(logs, runs))) == is_found


@pytest.mark.parametrize(
    "name",
    [
        "CI",
        "CI_FAST",
        "GITHUB_ACTIONS",
        "CKPT_DIR",
        "CHECKPOINT_PATH",
        "TORCH_MODEL",
        "DS_SIZE",
        "CUDA_GRAPHS",
        "TASK_ID",
        "NET_VERSION",
        "SAMPLES_PER_NODE",
        "RAY_SAMPLES",
    ],
)
def test_a_variable_that_the_code_names_counts_whatever_it_looks_like(name):
    assert variables_among([name, "RANK"], f'environ["{name}"], environ["RANK"]') == {name}
    assert may_change_the_work(name)


@pytest.mark.parametrize(
    ("code", "is_named", "reads_any"),
    [
        ('{k: v for k, v in os.environ.items() if k.startswith("APP_")}', True, False),
        ('os.getenv(f"APP_{key.upper()}")', True, False),
        ('class S(BaseSettings):\n  model_config = dict(env_prefix="app_")', True, False),
        ("for name in ${!APP_*}; do", True, False),
        ('os.getenv(key.upper()) for key in ["app_task_id"]', True, True),
        ("for key, value in os.environ.items():", False, True),
        ("class Settings(BaseSettings):", False, True),
        ('os.environ.get("SEED", 0), os.environ["RANK"], os.environ.copy()', False, False),
        ("#!/usr/bin/env python", False, False),
    ],
)
def test_code_may_read_variables_by_a_prefix_or_all_of_them(code, is_named, reads_any):
    assert bool(variables_among(["APP_TASK_ID"], code)) == is_named
    assert reads_any_variable(code) == reads_any


@pytest.mark.parametrize("path", ['os.path.join(gettempdir(), "net.pt")', 'folder / "net.pt"'])
@pytest.mark.parametrize(
    "save", ["torch.save(net.state_dict(), p)", 'dump(net, open(p, "wb"))', ""]
)
def test_a_checkpoint_is_known_to_be_saved_through_a_variable(path, save):
    _, written = names_in(f"p = {path}\ntorch.load(p)\n{save}", is_python=True)
    assert ("net.pt" in written) == bool(save)


@pytest.mark.parametrize(
    "code",
    [
        'Path.home() / ".config" / "net" / "a.json"',
        "os.path.join(os.path.expanduser('~'), '.config/net', 'a.json')",
    ],
)
def test_a_path_that_is_joined_to_the_home_folder_is_named(code):
    assert "~/.config/net/a.json" in names_in(code, is_python=True)[0]


def test_a_name_with_a_sum_in_it_is_a_pattern():
    _, written = names_in('torch.save(net, f"epoch_{epoch + 1:03}.pt")', is_python=True)
    assert "epoch_*.pt" in written


def test_the_details_of_a_diverged_run_are_stored_and_read_back():
    details = RunDetails(curves=[[Evaluation(100, math.nan, 5)]])
    ((point,),) = RunDetails.model_validate_json(details.model_dump_json()).curves
    assert point.samples == 100 and math.isnan(point.quality)
    assert (
        RunDetails.load(ROOT / "tests/stored/mlflow_1/run_details.json").curves[0][0].quality == 0.5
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


@pytest.mark.parametrize("folder", ["/scratch/{job}/c4", "/tmp/job{job}", "/data/v2/c4_2024"])
def test_a_path_has_one_hash_in_every_slurm_job(monkeypatch, folder):
    hashes = []
    for job in ("2", "4"):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("DATA_DIR", folder.format(job=job))
        hashes.append(hashed_variables(["DATA_DIR"]))
    assert hashes[0] == hashes[1] != {}
