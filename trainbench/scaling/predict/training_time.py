"""From a step time to the time to train: the samples needed to converge, and the evaluations."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from statistics import fmean, linear_regression
from typing import NamedTuple

from trainbench.core.statistics import Estimate
from trainbench.scaling.predict.setup import Curve, Measurement, Setup

# The relative uncertainty that each doubling of the batch beyond the known curve adds.
UNCERTAINTY_PER_BATCH_DOUBLING = 0.20


class LinearFit(NamedTuple):
    fixed: float
    slope: float

    def at(self, amount: float) -> float:
        return self.fixed + self.slope * amount


class Training(NamedTuple):
    """What it takes to train a model, apart from the time of a step."""

    curve: Curve = ()
    evaluation: LinearFit = LinearFit(0, 0)  # its seconds, as a function of 1 / ranks
    evaluation_interval: int = 1  # in samples
    fixed_samples: float | None = None  # a budget, which replaces the curve

    def samples(self, batch_size: int) -> float | None:
        return self.fixed_samples or samples_at(self.curve, batch_size)

    def is_beyond_curve(self, batch_size: int) -> bool:
        return not self.fixed_samples and bool(self.curve) and batch_size > self.curve[-1][0]

    def evaluation_per_step(self, setup: Setup) -> float:
        steps = math.ceil(self.evaluation_interval / setup.global_batch)
        return self.evaluation.at(1 / setup.ranks) / steps

    def seconds(self, setup: Setup, step: Estimate) -> Estimate | None:
        """The time to train, or None if the samples needed at this batch size are not known."""
        if not (samples := self.samples(setup.global_batch)):
            return None
        assert step.low and step.high
        widening = 1.0
        if self.is_beyond_curve(setup.global_batch):
            doublings = math.log2(setup.global_batch / self.curve[-1][0])
            widening = math.exp(UNCERTAINTY_PER_BATCH_DOUBLING * doublings)
        value, low, high = (
            (seconds + self.evaluation_per_step(setup)) * samples / setup.global_batch
            for seconds in (step.value, step.low, step.high)
        )
        return Estimate(value=value, low=low / widening, high=high * widening)


def training_of(reference: Measurement, of_its_model: Sequence[Measurement]) -> Training:
    """Use the RCP curve, scaled to the reference job's samples, or else the measured samples."""
    if expected := samples_at(reference.curve, reference.case.setup.global_batch):
        factor = (reference.samples or expected) / expected
        curve = [(size, samples * factor) for size, samples in reference.curve]
    else:
        own = {one.case.setup.global_batch: one.samples for one in (*of_its_model, reference)}
        curve = sorted((size, samples) for size, samples in own.items() if samples)
        curve = curve or list(reference.curve)
    if not reference.evaluation_interval:
        return Training(curve)
    evaluated = [one for one in of_its_model if one.evaluation_interval]
    shares = [1 / one.case.setup.ranks for one in evaluated]
    evaluation = _line(shares, [one.evaluation_seconds for one in evaluated])
    return Training(curve, evaluation, reference.evaluation_interval)


def _line(amounts: Sequence[float], seconds: Sequence[float]) -> LinearFit:
    """A line with no negative term. With only one amount, it goes through the origin."""
    if len(set(amounts)) > 1:
        slope, fixed = linear_regression(amounts, seconds)
        if slope < 0:
            return LinearFit(fmean(seconds), 0)
        if fixed >= 0:
            return LinearFit(fixed, slope)
    return LinearFit(0, sum(seconds) / sum(amounts))


def samples_at(curve: Curve, batch_size: int) -> float | None:
    """Interpolate as the RCP rules do. Beyond the last point, extrapolate, but never downwards."""
    if not curve:
        return None
    if batch_size <= curve[0][0]:
        return curve[0][1]
    if len(curve) == 1:
        return None
    index = min(bisect_left([size for size, _ in curve], batch_size), len(curve) - 1)
    (low_batch, low_samples), (high_batch, high_samples) = curve[index - 1], curve[index]
    found = low_samples + (high_samples - low_samples) * (batch_size - low_batch) / (
        high_batch - low_batch
    )
    return max(found, high_samples, batch_size) if batch_size > high_batch else found


def last_worthwhile(seconds_by_nodes: Mapping[int, float], worth: float) -> int:
    """The size beyond which doubling the nodes speeds training up by less than `worth`."""
    return min(seconds_by_nodes, key=lambda n: seconds_by_nodes[n] * worth ** math.log2(n))
