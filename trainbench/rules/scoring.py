"""Olympic scoring. A failed run is an infinite value, so it sorts as the slowest."""

import math
from collections.abc import Sequence
from statistics import fmean


def kept(values: Sequence[float], drop: int = 1) -> list[int]:
    """Indices of the values that remain with `drop` removed from each end."""
    ranked = sorted(range(len(values)), key=values.__getitem__)
    return ranked[drop : len(values) - drop]


def olympic_mean(values: Sequence[float], drop: int = 1) -> float:
    """Infinite if more than `drop` values are, or if none remains."""
    indices = kept(values, drop)
    return fmean(values[index] for index in indices) if indices else math.inf


def median_window(seconds: Sequence[float], size: int, drop: int = 1) -> slice:
    """The `size` consecutive runs that stand for a longer series, given in launch order.

    An even number of windows has two in the middle. The slower is taken, so that an extra run
    can never be a free second try.
    """
    windows = [slice(start, start + size) for start in range(max(len(seconds) - size, 0) + 1)]
    windows.sort(key=lambda window: olympic_mean(seconds[window], drop))
    return windows[len(windows) // 2]
