"""The warm-up, the interval and the search of `bench`, on simulated step times."""

import math
from itertools import count, islice, product
from random import Random
from statistics import fmean

import pytest

from trainbench.core.statistics import mean_with_interval
from trainbench.scaling.bench import settling
from trainbench.scaling.bench.search import Knob, search


def step_times(random, level=lambda step: 1, noise=0.02, correlation=0.0, spikes=0.0):
    """Steps of 0.1 s times `level`, with AR(1) noise and `spikes` that take twice as long."""
    error = random.gauss(0, noise)
    for step in count():
        error = correlation * error + random.gauss(0, noise * math.sqrt(1 - correlation**2))
        yield 0.1 * level(step) * (1 + error) * (1 + (random.random() < spikes))


def launch(times, steps=20):
    def take(count):
        return list(islice(times, count))

    return settling.steady_window(take, steps, settling.warm_up(take))


@pytest.mark.parametrize(
    "level",
    [
        lambda step: 50 if step == 0 else 1,
        lambda step: 1 + 3 * 0.7**step,
        lambda step: 1 + 0.5 * 0.9**step,
        lambda step: 2 if step < 8 else 1,
        lambda step: 1.5 if step < 18 else 1,
    ],
    ids=["compiles", "decays", "decays slowly", "short plateau", "long plateau"],
)
def test_the_timed_steps_leave_out_a_slow_start(level):
    launches = [launch(step_times(Random(seed), level, noise=0.01)) for seed in range(40)]
    assert all(is_settled for _, is_settled in launches)
    assert fmean(fmean(window) for window, _ in launches) == pytest.approx(0.1, rel=0.025)


@pytest.mark.parametrize("steps", [5, 20])
@pytest.mark.parametrize("growth", [0.98, 1.02])
def test_steps_that_never_settle_are_reported(growth, steps):
    times = (step_times(Random(seed), lambda step: growth**step, 0.003) for seed in range(20))
    assert not any(launch(one, steps)[1] for one in times)


@pytest.mark.parametrize("steps", [1, 4, 20])
@pytest.mark.parametrize("noise", [0.01, 0.2])
def test_noise_is_rarely_taken_for_drift(noise, steps):
    times = (step_times(Random(seed), noise=noise, spikes=0.03) for seed in range(200))
    assert sum(not launch(one, steps)[1] for one in times) <= 6


@pytest.mark.parametrize(
    ("correlation", "between_launches", "spikes"), [(0, 0, 0), (0.9, 0, 0), (0.7, 0.03, 0.02)]
)
def test_the_interval_covers_the_true_step_time(correlation, between_launches, spikes):
    random, covered, jobs = Random(1), 0, 500

    def mean_of_a_launch():
        offset = random.gauss(1, between_launches)
        return fmean(launch(step_times(random, lambda _: offset, 0.04, correlation, spikes))[0])

    for _ in range(jobs):
        found = mean_with_interval([mean_of_a_launch() for _ in range(3)])
        covered += found.low <= 0.1 * (1 + spikes) <= found.high
    assert 0.92 <= covered / jobs <= 0.98


def test_one_launch_has_no_interval():
    assert mean_with_interval([0.1]).low is None


MICRO = Knob("micro", [1, 2, 4, 8, 16])
KNOBS = [
    Knob("zero", [3, 2, 1, 0], frees_memory=True),
    Knob("recompute", [True, False], frees_memory=True),
    Knob("overlap", [False, True], applies=lambda settings: settings["zero"] > 0),
    Knob("compile", [True, False], frees_memory=True),
]
START = {"micro": 1, "zero": 2, "recompute": False, "overlap": True, "compile": False}
GRID = [
    dict(zip(START, values, strict=True))
    for values in product(MICRO.values, *(knob.values for knob in KNOBS))
]


def landscape(random):
    """The step time of a made-up model and cluster. The settings compete for memory."""
    per_pass, network = random.uniform(0, 1.5), random.uniform(0, 0.4)
    cache_penalty, compile_factor = random.choice([0, 0, 0.1]), random.uniform(0.7, 1.1)
    overlap_factor = random.uniform(0.3, 1.1)
    state, per_sample = random.uniform(0.1, 3), random.uniform(0.01, 0.4)

    def seconds(micro, zero, recompute, overlap, compile):
        activations = per_sample * micro * (0.2 if recompute else 1) * (0.8 if compile else 1)
        if state * [1, 0.4, 0.27, 0.13][zero] + activations > 1:
            return "oom"
        compute = (1 + per_pass / micro + cache_penalty * micro / 8) * (1.3 if recompute else 1)
        traffic = [1, 1, 0.5 + 8 / micro, 24 / micro][zero] * network / 4
        traffic *= overlap_factor if overlap and zero else 1
        return compute * (compile_factor if compile else 1) + traffic

    return lambda settings: seconds(**settings)


@pytest.mark.parametrize(
    ("noise", "share_within_3_percent"), [(0, 0.97), (0.015, 0.97), (0.03, 0.9)]
)
def test_the_search_comes_close_to_the_best_of_the_grid(noise, share_within_3_percent):
    random, excesses, trials = Random(2), [], []
    for _ in range(150):
        seconds = landscape(random)

        def trial(settings, number, seconds=seconds):
            trials.append(settings)
            found = seconds(settings)
            return found if found == "oom" else found * random.gauss(1, noise)

        best = min(found for found in map(seconds, GRID) if found != "oom")
        excesses.append(seconds(search(MICRO, KNOBS, START, trial)) / best - 1)
    assert fmean(excess <= 0.03 for excess in excesses) >= share_within_3_percent
    assert fmean(excesses) < 0.01
    assert len(trials) / len(excesses) < len(GRID) / 3  # and a grid makes three launches at each


def test_the_search_goes_around_settings_that_fail_and_says_if_nothing_fits():
    def without_recompute(settings, number):
        if settings["recompute"]:
            return math.inf
        return 1 / settings["micro"] if settings["zero"] == 3 and settings["micro"] < 4 else "oom"

    found = search(MICRO, KNOBS, START, without_recompute)
    assert (found["micro"], found["zero"], found["recompute"]) == (2, 3, False)
    assert search(MICRO, KNOBS, START, lambda *_: "oom") is None
