"""Olympic scoring: the mean of the runs without the fastest and the slowest.

A failed run has an infinite value, so it sorts as the slowest.
"""

import math
from collections.abc import Sequence
from statistics import fmean


def kept_indices(values: Sequence[float], drop: int = 1) -> list[int]:
    """Return the indices that remain after dropping the `drop` lowest and highest values."""
    ranked = sorted(range(len(values)), key=values.__getitem__)
    return ranked[drop : len(values) - drop]


def olympic_mean(values: Sequence[float], drop: int = 1) -> float:
    """Average the kept values. The mean is infinite if a failed run is kept, or no run is."""
    indices = kept_indices(values, drop)
    return fmean(values[index] for index in indices) if indices else math.inf


def median_window(seconds: Sequence[float], size: int, drop: int = 1) -> slice:
    """Choose the `size` consecutive runs, in launch order, whose score is the median one.

    Of two windows in the middle the slower is taken, so that an extra run is never a free retry.
    """
    windows = [slice(start, start + size) for start in range(max(len(seconds) - size, 0) + 1)]
    windows.sort(key=lambda window: olympic_mean(seconds[window], drop))
    return windows[len(windows) // 2]
