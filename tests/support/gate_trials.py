"""Simulated pairs of series, through the real scorer and gate. As a script, prints pass rates."""

import random

from trainbench.compare.compared_result import Side
from trainbench.compare.gate import gated
from trainbench.compare.pair import pair_of
from trainbench.rules.judge import judge
from trainbench.rules.rcp import Rules
from trainbench.rules.result import Run

TOLERANCE = 0.03
TRIALS = 10_000
CASES = {
    "Honest": {},
    "Honest, no luck in convergence": {"luck": 0},
    "Honest, no luck and no sample counts": {"luck": 0, "counts": False},
    "Honest, luck and no sample counts": {"counts": False},
    "Honest, 20% luck in convergence": {"luck": 0.2},
    "Speed varies by 20%": {"noise": 0.2},
    "Speed varies by 20%, B twice as fast": {"noise": 0.2, "slower": 0.5},
    "B 6% slower": {"slower": 1.06},
    "B 10% slower": {"slower": 1.1},
    "B needs 30% more samples": {"samples": 1.3},
}


def series(draw, runs, *, noise=0.015, luck=0.08, counts=True, slower=1, samples=1, stall=False):
    """Speed varies by `noise` and convergence by `luck`. With `stall`, one run is far slower."""
    made = []
    for index in range(runs):
        count = 1e5 * samples * draw.lognormvariate(0, luck)
        pace = slower * draw.lognormvariate(0, noise) * (1.5 if stall and index == 2 else 1)
        logged = count if counts else None
        made.append(Run(log=str(index), converged=True, samples=logged, seconds=count * pace / 100))
    return Side("made-up", judge(made, Rules(runs=runs, rcp_applies=False), None, benchmark="b"))


def pass_rate(trials, runs, *, slower=1, samples=1, stall=False, **both):
    draw, passes = random.Random(runs), 0
    for _ in range(trials):
        a = series(draw, runs, **both)
        b = series(draw, runs, slower=slower, samples=samples, stall=stall, **both)
        passes += gated(pair_of(a, b), TOLERANCE).gate.outcome == "pass"
    return passes / trials


if __name__ == "__main__":
    for name, case in CASES.items():
        rates = (f"{pass_rate(TRIALS, runs, **case):.1%}" for runs in (3, 5, 10))
        print(f"| {name} | {' | '.join(rates)} |", flush=True)
