"""Holds a short run's evaluations against the published ones, and extends its pace to a whole run.

A pace is the time between two evaluations, divided by the published time for the same samples.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from trainbench.config.published import Published
from trainbench.core.models import Frozen
from trainbench.reproduce.logs import timed_evaluations
from trainbench.rules.mllog import Log

# Paces that differ by less are one steady pace, which their mean estimates better than the last.
PACE_TOLERANCE = 0.025
QUALITY_TOLERANCE = 0.1  # only a spike of the loss takes a published run further from its set


class Stretch(Frozen):
    """The run from run_start to one of its evaluations."""

    samples: float
    seconds: float
    published_seconds: float
    quality: float | None  # None if it is not a finite number
    published_quality: float

    @property
    def has_published_quality(self) -> bool:
        if self.quality is None:
            return False
        limit = QUALITY_TOLERANCE * abs(self.published_quality)
        return abs(self.quality - self.published_quality) <= limit


def stretches_of(log: Log, published: Published) -> list[Stretch]:
    return [
        Stretch(
            samples=samples,
            seconds=seconds,
            published_seconds=published.seconds_at(samples),
            quality=quality if math.isfinite(quality) else None,
            published_quality=published.quality_at(samples),
        )
        for samples, seconds, quality in timed_evaluations(log)
    ]


def paces_of(stretches: Sequence[Stretch]) -> list[float]:
    times = [(0.0, 0.0), *((each.seconds, each.published_seconds) for each in stretches)]
    return [(b[0] - a[0]) / (b[1] - a[1]) for a, b in pairwise(times)]


def has_just_changed(paces: Sequence[float]) -> bool:
    """Whether the last pace is new, so that it is not yet known to last."""
    return len(paces) > 1 and len(_steady_end(paces)) == 1


def is_in_doubt(stretches: Sequence[Stretch]) -> bool:
    """Whether it takes another evaluation to tell a stall or a spike from a lasting fault."""
    last = stretches[-1]
    is_off = last.quality is not None and not last.has_published_quality
    return is_off or has_just_changed(paces_of(stretches))


def projected_slowdown(stretches: Sequence[Stretch], published_seconds: float) -> float:
    """The slowdown of a run that goes on at its last steady pace, to this published time."""
    paces, last = paces_of(stretches), stretches[-1]
    pace = fmean(_steady_end(paces))
    if has_just_changed(paces):  # a gain is believed only when it has been seen twice
        pace = max(pace, last.seconds / last.published_seconds)
    rest = max(published_seconds - last.published_seconds, 0)
    return (last.seconds + pace * rest) / (last.published_seconds + rest)


def _steady_end(paces: Sequence[float]) -> Sequence[float]:
    """The last pace, and those just before it that agree with it."""
    others = (index for index, pace in enumerate(paces) if abs(pace - paces[-1]) > PACE_TOLERANCE)
    return paces[max(others, default=-1) + 1 :]
