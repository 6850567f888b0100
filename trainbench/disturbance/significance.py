"""Whether a slow-down is large enough to matter, and too consistent to be chance."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

FALSE_ALARMS = 0.005  # for one test, shared among all the candidates that it could have picked
MIN_LOST_S = 0.3  # in all runs together; a shorter loss cannot be measured well


def is_above_zero(values: Sequence[float], candidates: int) -> bool:
    """Student's one-sided test, with Bonferroni's correction."""
    count = len(values)
    return count > 1 and _passes(fmean(values), variance(values) / count, count - 1, candidates)


def is_above(high: Sequence[float], low: Sequence[float], candidates: int) -> bool:
    """The same for two samples, whose variance is pooled."""
    if (freedom := len(high) + len(low) - 2) < 1:
        return False
    squares = sum(variance(side) * (len(side) - 1) for side in (high, low) if len(side) > 1)
    squared_error = squares / freedom * (1 / len(high) + 1 / len(low))
    return _passes(fmean(high) - fmean(low), squared_error, freedom, candidates)


def _passes(difference: float, squared_error: float, freedom: int, candidates: int) -> bool:
    from scipy.special import stdtrit  # slow to import, and only a large slow-down gets here

    limit = float(stdtrit(freedom, 1 - FALSE_ALARMS / candidates))
    return difference > limit * math.sqrt(squared_error)
