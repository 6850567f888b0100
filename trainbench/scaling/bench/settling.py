"""Decides from lists of step times when the warm-up is over, and how many steps to time."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median

# Takes this many training steps and returns their times, which are the same on every rank. So all
# ranks make the same decisions here, and stop together.
TakeSteps = Callable[[int], list[float]]

MIN_BLOCK_STEPS, MAX_BLOCK_STEPS, BLOCK_S = 2, 50, 0.05
MAX_BLOCKS = 12
WARM_UP_TOLERANCE = 0.03  # the warm-up ends when two blocks in a row agree this well
DRIFT_TOLERANCE = 0.05  # timed steps are discarded if their speed changes by more
MAX_WINDOWS = 3
MIN_STEPS_FOR_NOISE = 5
NOISE_ERRORS = 3  # a change within this many standard errors is put down to noise
# With normal noise, the median of n steps has a standard error of this factor times the median
# change from step to step, divided by sqrt(n).
ERROR_PER_CHANGE = 1.31
USUAL_STEPS, FEWEST_STEPS, MOST_STEPS, LONGEST_WINDOW_S = 20, 5, 200, 10


def warm_up(take_steps: TakeSteps) -> list[float]:
    """Take blocks of steps until two in a row are equally fast, and return the last block."""
    take_steps(1)  # the first step allocates the optimiser's state, and may compile the model
    block = take_steps(MIN_BLOCK_STEPS)
    history = list(block)
    for _ in range(MAX_BLOCKS):
        steps = min(max(math.ceil(BLOCK_S / median(block)), MIN_BLOCK_STEPS), MAX_BLOCK_STEPS)
        previous, block = block, take_steps(steps)
        history += block
        if _agree(previous, block, WARM_UP_TOLERANCE, _noise(history)):
            break
    return block


def steady_window(
    take_steps: TakeSteps, steps: int, before: list[float]
) -> tuple[list[float], bool]:
    """Time `steps` steps, and say whether their speed was steady.

    If it is still changing, they count as warm-up and more are timed. `before` is the warm-up's
    last block, which may have been a plateau on the way down.
    """
    history = list(before)
    for _ in range(MAX_WINDOWS):
        window = take_steps(steps)
        history += window
        if is_settled := is_steady(window, before, history):
            break
        before = window[len(window) // 2 :]
    return window, is_settled


def is_steady(
    window: list[float], before: Sequence[float] = (), history: Sequence[float] = ()
) -> bool:
    """Whether the last third of the steps is as fast as the first third, and as those `before`.

    The noise is judged by the steps of `history`, or else by those of the window.
    """
    third, noise = math.ceil(len(window) / 3), _noise(history or window)
    earlier = [part for part in (window[:third], before) if part]
    return all(_agree(part, window[-third:], DRIFT_TOLERANCE, noise) for part in earlier)


def default_steps(step_s: float, shortest_s: float) -> int:
    """Twenty steps, but more if they would take under `shortest_s`, and fewer if they are slow."""
    steps = min(max(USUAL_STEPS, shortest_s / step_s), LONGEST_WINDOW_S / step_s, MOST_STEPS)
    return max(round(steps), FEWEST_STEPS)


def _noise(seconds: Sequence[float]) -> float:
    """The usual change from one step to the next, as a fraction, with any steady trend removed."""
    if len(seconds) < MIN_STEPS_FOR_NOISE:
        return 0
    changes = [math.log(second / first) for first, second in pairwise(seconds)]
    trend = median(changes)
    return median(abs(change - trend) for change in changes)


def _agree(
    earlier: Sequence[float], later: Sequence[float], tolerance: float, noise: float
) -> bool:
    """Compare medians, so that one slow step is not taken for a trend."""
    error = ERROR_PER_CHANGE * noise * math.sqrt(1 / len(earlier) + 1 / len(later))
    return abs(math.log(median(earlier) / median(later))) <= max(tolerance, NOISE_ERRORS * error)
