"""How often a series with the reference's own recipe would fail the RCP check by luck.

A run is taken to reach the target after a normally distributed number of samples, which is rounded
up to a whole evaluation. A point's runs are a small sample and leave the mean and the deviation
uncertain, so each simulated series draws both from their posterior distribution. Resampling the
runs would not do: it never gives a count below the lowest that the point happens to hold.
"""

from itertools import pairwise
from statistics import fmean, median_low, pstdev

from trainbench.rules.rcp import Rules
from trainbench.rules.rcp_table import RcpPoint

SIMULATED_SERIES = 20_000
GRID = 60  # candidates for the deviation, and for the mean at each of them


def false_alarm_rate(point: RcpPoint, rules: Rules, limit: float) -> float:
    """The chance that the mean of `rules.runs` new runs lies below `limit`."""
    import numpy as np
    from scipy.special import ndtr

    # Everything below is measured in evaluations from the median run.
    origin, step = median_low(point.counts), _step_of(point)
    counts = [round((count - origin) / step) for count in point.counts]
    values, repeats = np.unique(counts, return_counts=True)

    # The usual uninformative prior: flat in the mean and in the logarithm of the deviation.
    spread = max(pstdev(counts), 0.25)
    deviations = np.geomspace(spread / 4, spread * 6, GRID)[:, None]
    widths = 4 * deviations / len(counts) ** 0.5 + 0.5
    means = fmean(counts) - 0.5 + widths * np.linspace(-1, 1, GRID)
    log_weights = np.log(widths) + np.zeros_like(means)
    for value, times in zip(values, repeats, strict=True):
        chance = ndtr((value - means) / deviations) - ndtr((value - 1 - means) / deviations)
        log_weights += times * np.log(np.maximum(chance, 1e-300))
    weights = np.exp(log_weights - log_weights.max()).ravel()

    random = np.random.default_rng(0)  # so that a table always shows the same figure
    drawn = random.choice(weights.size, (SIMULATED_SERIES, 1), p=weights / weights.sum())
    noise = random.standard_normal((SIMULATED_SERIES, rules.runs))
    runs = np.ceil(means.ravel()[drawn] + deviations.ravel()[drawn // GRID] * noise)
    olympic_means = np.sort(runs)[:, rules.drop : rules.runs - rules.drop].mean(axis=1)
    return float(np.mean(olympic_means < (limit - origin) / step - 1e-9))


def _step_of(point: RcpPoint) -> float:
    """The evaluation interval. If none is recorded, the smallest gap between counts stands in."""
    gaps = [high - low for low, high in pairwise(sorted(set(point.counts)))]
    step = point.eval_interval or min(gaps, default=point.counts[0] / 100)
    return max(step, pstdev(point.counts) / 100)  # a finer one would only cost precision
