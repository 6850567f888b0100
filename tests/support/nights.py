"""Simulated nightly series. As a script, prints the error rates of `history` and a pooled gate."""

import math
import random

from trainbench.compare.gate import gated
from trainbench.compare.pair import pair_of, time_per_sample_of
from trainbench.compare.pooling import pooled
from trainbench.compare.shifts import analyse

from .gate_trials import TOLERANCE, series

NIGHTS, TRIALS = 60, 100


def nights(draw, paces, *, between=0.01, memory=0.0, spikes=0.0, runs=3):
    """A series for each pace. Speed varies by 1.5% between runs, and convergence by 8%.

    Whole nights vary by `between`, with the correlation `memory` from one to the next. A share
    `spikes` of the nights is 30% slower.
    """
    night = draw.gauss(0, between)
    for pace in paces:
        night = memory * night + math.sqrt(1 - memory**2) * draw.gauss(0, between)
        spike = 1.3 if draw.random() < spikes else 1
        yield series(draw, runs, slower=pace * math.exp(night) * spike)


def analysed(draw, paces, **noise):
    return analyse([time_per_sample_of(side.result) for side in nights(draw, paces, **noise)])


def history_rates(trials, **noise):
    """How often a 5% shift is found, on its day, within a day, and in the stated range of days.

    The last rate is how often a history without a shift is said to have one, or to creep.
    """
    draw, counts = random.Random(0), [0] * 5
    for _ in range(trials):
        day = draw.randrange(5, NIGHTS - 4)
        steps = analysed(draw, [1] * day + [1.05] * (NIGHTS - day), **noise).steps
        step = min(steps, key=lambda step: abs(step.first - day), default=None)
        error = abs(step.first - day) if step else math.inf
        in_range = bool(step) and step.earliest <= day <= step.latest
        steady = analysed(draw, [1] * NIGHTS, **noise)
        hits = bool(step), error == 0, error <= 1, in_range, bool(steady.steps or steady.slopes)
        counts = [count + hit for count, hit in zip(counts, hits, strict=True)]
    return [count / trials for count in counts]


def gate_rates(trials, count, slower=1, **noise):
    """How often B passes, is called a regression, and has the true ratio in its 95% interval."""
    draw, counts = random.Random(count), [0] * 3
    for _ in range(trials):
        *earlier, b = nights(draw, [1] * count + [slower], **noise)
        pairs = [pair_of(a, b) for a in earlier]
        pair = pooled(pairs, pair_of(b, b)) if count > 1 else pairs[0]
        outcome = gated(pair, TOLERANCE).gate.outcome
        covers = pair.system.low <= slower <= pair.system.high
        hits = outcome == "pass", outcome == "regression", covers
        counts = [total + hit for total, hit in zip(counts, hits, strict=True)]
    return [total / trials for total in counts]


if __name__ == "__main__":
    for noise in ({"between": 0}, {}, {"spikes": 0.05}, {"memory": 0.5}, {"between": 0.02}):
        print(noise, *(f"{rate:.1%}" for rate in history_rates(TRIALS, **noise)), flush=True)
    for count in (1, 5):
        for slower in (1, 1.1):
            print(count, slower, *(f"{rate:.1%}" for rate in gate_rates(TRIALS, count, slower)))
