"""Finds shifts, slow creep and outliers in a sequence of positive measurements.

Everything works on logarithms, so a change is a ratio. Outliers are set aside first. The rest is
cut into level or sloping stretches by optimal partitioning: the least squared error, plus a
penalty for each stretch and each slope. The noise is estimated from the measurements themselves.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import fmean, median
from typing import NamedTuple

MIN_RESULTS = 8  # fewer say too little about the noise
MIN_LEVEL, MIN_SLOPE = 3, 12  # the fewest results in a level stretch, and in a sloping one
OUTLIER_DEVIATIONS = 4
MIN_NOISE = 0.002  # so that a very steady benchmark does not report every ripple
MIN_CHANGE = 0.01  # a smaller shift or creep is not reported
# A stretch costs this many times log(results), in variances of the noise. A slope costs a share.
PENALTY, SLOPE_SHARE = 4.0, 0.75
MAX_CORRELATION = 0.7
# A shift may lie at any place whose squared error is within this many variances of the least.
PLAUSIBLE_VARIANCES = 6
MEDIAN_ABSOLUTE_NORMAL = 0.6745


class Step(NamedTuple):
    """A shift. Each index is that of the first measurement after it."""

    first: int
    earliest: int
    latest: int
    before: float
    after: float


class Slope(NamedTuple):
    """A creep from the measurement `first` to `last`."""

    first: int
    last: int
    before: float
    after: float


class Analysis(NamedTuple):
    steps: list[Step]
    slopes: list[Slope]
    outliers: list[int]
    fitted: dict[int, float]  # the level at each measurement that is no outlier
    noise: float | None  # the relative standard deviation, or None if there are too few results


class Stretch(NamedTuple):
    start: int
    end: int  # exclusive
    is_sloping: bool


class Fits:
    """Least-squares fits to any stretch of the values, each in constant time."""

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values
        self._sums = [0, *accumulate(values)]
        self._squares = [0, *accumulate(value * value for value in values)]
        self._moments = [0, *accumulate(index * value for index, value in enumerate(values))]

    def errors(self, start: int, end: int) -> tuple[float, float]:
        """The squared errors of a level and of a sloping line."""
        count, total = end - start, self._sums[end] - self._sums[start]
        level = self._squares[end] - self._squares[start] - total * total / count
        return level, level - self._slope(start, end) ** 2 * _spread(count)

    def _slope(self, start: int, end: int) -> float:
        total, middle = self._sums[end] - self._sums[start], (start + end - 1) / 2
        return (self._moments[end] - self._moments[start] - middle * total) / _spread(end - start)

    def line(self, stretch: Stretch) -> list[float]:
        start, end, is_sloping = stretch
        mean, middle = fmean(self.values[start:end]), (start + end - 1) / 2
        slope = self._slope(start, end) if is_sloping else 0
        return [mean + slope * (index - middle) for index in range(start, end)]

    def best_partition(self, penalty: float) -> list[Stretch]:
        best: dict[int, tuple[float, list[Stretch]]] = {0: (0, [])}  # by the number of values
        for end in range(MIN_LEVEL, len(self.values) + 1):
            choices = []
            for start, (cost, _) in best.items():
                if end - start >= MIN_LEVEL:
                    level, sloping = self.errors(start, end)
                    choices.append((cost + level, start, False))
                    if end - start >= MIN_SLOPE:
                        choices.append((cost + sloping + SLOPE_SHARE * penalty, start, True))
            cost, start, is_sloping = min(choices)
            best[end] = cost + penalty, [*best[start][1], Stretch(start, end, is_sloping)]
        return best[len(self.values)][1]

    def plausible_cuts(self, left: Stretch, right: Stretch, noise: float) -> list[int]:
        """The places at which two neighbouring stretches might just as well meet."""
        errors = {
            cut: self.errors(left.start, cut)[left.is_sloping]
            + self.errors(cut, right.end)[right.is_sloping]
            for cut in range(left.start + MIN_LEVEL, right.end - MIN_LEVEL + 1)
        }
        limit = errors[right.start] + PLAUSIBLE_VARIANCES * noise**2
        return [cut for cut, error in errors.items() if error <= limit]


def _spread(count: int) -> float:
    """The sum of squared distances from the middle, for so many consecutive indices."""
    return count * (count * count - 1) / 12


def analyse(measurements: Sequence[float]) -> Analysis:
    if len(measurements) < MIN_RESULTS:
        return Analysis([], [], [], {}, None)
    logs = [math.log(value) for value in measurements]
    outliers = _outliers(logs)
    kept = [index for index in range(len(logs)) if index not in outliers]
    fits = Fits([logs[index] for index in kept])
    # The noise is less certain in a short history, which therefore needs more evidence.
    penalty = PENALTY * math.log(len(kept)) * (1 + MIN_RESULTS / len(kept))
    stretches = fits.best_partition(penalty * _noise_between_neighbours(fits.values) ** 2)
    noise, inflation = _noise_around(fits, stretches)
    stretches = fits.best_partition(penalty * inflation * noise**2)
    levels = [math.exp(value) for stretch in stretches for value in fits.line(stretch)]
    steps = []
    for left, right in pairwise(stretches):
        before, after = levels[right.start - 1], levels[right.start]
        # Where a creep begins or ends, the two lines meet only to within the noise.
        least = 2 * noise if left.is_sloping or right.is_sloping else 0
        if abs(math.log(after / before)) >= max(MIN_CHANGE, least):
            cuts = fits.plausible_cuts(left, right, noise)
            steps.append(Step(kept[right.start], kept[cuts[0]], kept[cuts[-1]], before, after))
    slopes = [
        Slope(kept[start], kept[end - 1], levels[start], levels[end - 1])
        for start, end, _ in stretches
        if abs(math.log(levels[end - 1] / levels[start])) >= MIN_CHANGE
    ]
    return Analysis(steps, slopes, outliers, dict(zip(kept, levels, strict=True)), noise)


def _outliers(logs: Sequence[float]) -> list[int]:
    """The values far from the median of their five nearest, which follows a shift exactly."""
    limit, width = OUTLIER_DEVIATIONS * _noise_between_neighbours(logs), 2 * MIN_LEVEL - 1
    starts = (min(max(index - width // 2, 0), len(logs) - width) for index in range(len(logs)))
    medians = [median(logs[start : start + width]) for start in starts]
    return [index for index, value in enumerate(logs) if abs(value - medians[index]) > limit]


def _noise_between_neighbours(logs: Sequence[float]) -> float:
    """The standard deviation by the differences of neighbours, without the few at a shift."""
    gaps = [abs(after - before) / math.sqrt(2) for before, after in pairwise(logs)]
    rough = max(median(gaps) / MEDIAN_ABSOLUTE_NORMAL, MIN_NOISE)
    usual = [gap**2 for gap in gaps if gap <= OUTLIER_DEVIATIONS * rough]
    return max(math.sqrt(fmean(usual)), MIN_NOISE)


def _noise_around(fits: Fits, stretches: Sequence[Stretch]) -> tuple[float, float]:
    """The residuals' standard deviation, and the factor by which they make a mean less certain.

    The factor is above 1 if one night resembles the next, as when a cluster is busy for a week.
    """
    fitted = (value for stretch in stretches for value in fits.line(stretch))
    residuals = [value - level for value, level in zip(fits.values, fitted, strict=True)]
    freedom = len(residuals) - sum(2 + stretch.is_sloping for stretch in stretches) + 1
    squares = max(sum(residual**2 for residual in residuals), freedom * MIN_NOISE**2)
    correlation = sum(one * other for one, other in pairwise(residuals)) / squares
    correlation = min(max(correlation, 0), MAX_CORRELATION)
    return math.sqrt(squares / freedom), (1 + correlation) / (1 - correlation)
