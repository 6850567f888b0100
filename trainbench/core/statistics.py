"""Confidence intervals for ratios of times."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from pydantic import Field

from trainbench.core.models import Frozen

CONFIDENCE = 0.95
MIN_RUNS_TO_TRIM = 5  # with this many runs or more, the fastest and the slowest are trimmed


class Estimate(Frozen):
    value: float
    low: float | None = None
    high: float | None = None

    def times(self, factor: float) -> "Estimate":
        low, high = (None if end is None else end * factor for end in (self.low, self.high))
        return Estimate(value=self.value * factor, low=low, high=high)


class Ratio(Estimate):
    """A ratio of two scores, whose interval can be computed at any confidence.

    The interval lies around `centre`, the ratio of the runs' geometric means. That varies less
    than `value`, since the score of three runs is only their median.
    """

    confidence: float = CONFIDENCE
    centre: float = Field(default=1, exclude=True)
    log_error: float | None = Field(default=None, exclude=True)  # the standard error of log(centre)
    freedom: float = Field(default=1, exclude=True)  # the degrees of freedom

    def at(self, confidence: float) -> "Ratio":
        if self.log_error is None:
            return self
        margin = _margin_factor(self.log_error, self.freedom, confidence)
        low, high = min(self.centre / margin, self.value), max(self.centre * margin, self.value)
        return self.replace(low=low, high=high, confidence=confidence)


def ratio_of(value: float, a: Sequence[float], b: Sequence[float], factor: float = 1) -> Ratio:
    """`value`, with Welch's interval for the ratio of b to a, which is multiplied by `factor`."""
    if min(len(a), len(b)) < 2:
        return Ratio(value=value, centre=value)
    logs = [sorted(map(math.log, sample)) for sample in (a, b)]
    means = [fmean(side if len(side) < MIN_RUNS_TO_TRIM else side[1:-1]) for side in logs]
    errors = list(map(_squared_error, logs))
    total, summed_df = (sum(column) for column in zip(*errors, strict=True))
    # Welch's own degrees of freedom (1947). Satterthwaite's are too few at three runs a side.
    freedom = (
        total**2 / sum(squared**2 / (df + 2) for squared, df in errors) - 2 if total else summed_df
    )
    centre = factor * math.exp(means[1] - means[0])
    found = Ratio(value=value, centre=centre, log_error=math.sqrt(total), freedom=freedom)
    return found.at(CONFIDENCE)


def around(value: float, *samples: Sequence[float]) -> Estimate:
    """Put Welch's interval around `value`, a product or ratio of the samples' averages."""
    if any(len(sample) < 2 for sample in samples):
        return Estimate(value=value)
    errors = [_squared_error(sorted(map(math.log, sample))) for sample in samples]
    if not (total := sum(squared for squared, _ in errors)):
        return Estimate(value=value, low=value, high=value)
    freedom = total**2 / sum(squared**2 / df for squared, df in errors)
    margin = _margin_factor(math.sqrt(total), freedom, CONFIDENCE)
    return Estimate(value=value, low=value / margin, high=value * margin)


def mean_with_interval(sample: Sequence[float]) -> Estimate:
    """The mean of independent times, with Student's interval. No time is trimmed as an outlier."""
    value = fmean(sample)
    if len(sample) < 2:
        return Estimate(value=value)
    log_error = math.sqrt(variance(map(math.log, sample)) / len(sample))
    margin = _margin_factor(log_error, len(sample) - 1, CONFIDENCE)
    return Estimate(value=value, low=value / margin, high=value * margin)


def geometric_mean(ratios: Sequence[Estimate]) -> Estimate:
    """The geometric mean of independent ratios, whose interval widths add in quadrature."""
    value = math.exp(fmean(math.log(ratio.value) for ratio in ratios))
    ends = [(ratio.low, ratio.high) for ratio in ratios if ratio.low and ratio.high]
    if len(ends) < len(ratios):
        return Estimate(value=value)
    centre = math.exp(fmean(math.log(low * high) / 2 for low, high in ends))
    margin = math.exp(math.hypot(*(math.log(high / low) / 2 for low, high in ends)) / len(ends))
    return Estimate(value=value, low=min(centre / margin, value), high=max(centre * margin, value))


def _margin_factor(log_error: float, freedom: float, confidence: float) -> float:
    """The factor from an interval's centre to either end."""
    from scipy.special import stdtrit

    return math.exp(stdtrit(freedom, (1 + confidence) / 2) * log_error)


def _squared_error(ordered: list[float]) -> tuple[float, int]:
    """The mean's squared standard error and degrees of freedom, by Yuen's method if trimmed."""
    count = len(ordered)
    if count < MIN_RUNS_TO_TRIM:
        return variance(ordered) / count, count - 1
    winsorised, kept = [ordered[1], *ordered[1:-1], ordered[-2]], count - 2
    return variance(winsorised) * (count - 1) / (kept * (kept - 1)), kept - 1
