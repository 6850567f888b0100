"""A step's time on any number of nodes, at any bandwidth, fitted to measured points.

step = compute + input + stragglers + communication - what compute hides of it
communication = latency x hops + slowdown x bytes on the wire / bus bandwidth
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainbench.core.models import Frozen
from trainbench.network.spec import bus_factor
from trainbench.scaling.point import Measured
from trainbench.scaling.profile import Profile, Traffic

HINT = 0.02  # the weight of what is assumed: it decides only what the points leave open


class Size(NamedTuple):
    ranks: int
    batch_size: int
    bandwidth: float


class Line(NamedTuple):
    fixed: float
    slope: float

    def at(self, amount: float) -> float:
        return self.fixed + self.slope * amount


class StepModel(Frozen):
    points: list[str]  # what it was fitted to
    compute: Line  # and input, by the samples of a rank
    evaluation: Line  # by 1 / ranks
    latency_seconds: float  # of a hop
    slowdown: float  # how much longer the bytes take than the bus bandwidth allows
    overlap: float  # the share of communication that compute can hide
    straggling: float  # the share of compute that is added in waiting for the slowest rank
    residual: float = 0  # the largest relative error at a fitted point

    def through(self, point: Measured) -> "StepModel":
        """With the compute line scaled to meet a point, for use near it."""
        factor = _own(point) / self.compute.at(size_of(point).batch_size / point.ranks)
        return self.replace(compute=Line(*(factor * term for term in self.compute)))

    def step(self, like: Measured, size: Size, *, hopeful: bool | None = None) -> float:
        """With the traffic of the point `like`. Hopeful or not takes every doubt one way."""
        assert like.profile
        own = self.compute.at(size.batch_size / size.ranks)
        # The slowest of many ranks is slower than the slowest of few, unless one alone is to blame.
        growth = math.sqrt(math.log(size.ranks) / math.log(max(like.ranks, 2)))
        waiting = own * self.straggling * (min(growth, 1) if hopeful else growth)
        hops, sent = load_of(like, size, hopeful)
        talking = self.latency_seconds * hops + self.slowdown * sent / size.bandwidth
        return own + waiting + talking - min(self.overlap * talking, own)


def size_of(point: Measured) -> Size:
    return Size(point.ranks, point.global_batch_size or 0, point.busbw_bytes_per_s or math.inf)


def load_of(like: Measured, size: Size, hopeful: bool | None = None) -> tuple[float, float]:
    """The hops of a step's collectives, and the bytes through each rank's link."""
    assert like.profile and like.global_batch_size
    shrink = size.batch_size / size.ranks / (like.global_batch_size / like.ranks)
    more = math.ceil(like.profile.accumulation * shrink) - like.profile.accumulation
    hops = sent = 0.0
    for one in like.profile.traffic:
        beyond = _hops(one, size.ranks, like, hopeful)
        hops += (one.calls + more * one.repeated_calls) * beyond
        # All-to-all carries activations. The others carry weights or their gradients.
        amount = one.bytes + more * one.repeated_bytes
        amount = one.bytes * shrink if one.collective == "all_to_all" else amount
        sent += amount * bus_factor(one.collective, size.ranks) * (size.ranks > 1)
    return hops, sent


def _hops(traffic: Traffic, ranks: int, like: Measured, hopeful: bool | None) -> float:
    """As many as a ring has where it was measured. Beyond, they grow as in a ring or a tree."""
    passes = 2 if traffic.collective == "all_reduce" else 1
    is_tree = (like.backend == "nccl" and passes == 2) if hopeful is None else hopeful
    if is_tree and ranks > like.ranks:
        return passes * (like.ranks - 1) * math.log(ranks) / math.log(like.ranks)
    return passes * (ranks - 1)


def fit(points: Sequence[Measured]) -> StepModel:
    """The points need profiles, and one of them more than one rank."""
    most = max(point.nodes for point in points)
    linked = [one for one in points if one.ranks > 1 and (one.nodes > 1 or most == 1)]
    widest = max(linked, key=lambda point: point.ranks)
    # The profile gives the proportions of a step, and the scored runs, if any, its length.
    talking = [_stretch(one) * _profile(one).communication for one in linked]
    exposed = [_stretch(one) * _profile(one).parts()["communication"] for one in linked]
    rows = []
    for point, seconds in zip(linked, talking, strict=True):
        hops, sent = load_of(point, size_of(point))
        rows.append(([hops, sent / size_of(point).bandwidth], seconds, 1 / point.step_seconds))
    hop = (widest.latency_seconds or 0) / (2 * (widest.ranks - 1))
    latency, slowdown = _solved([*rows, ([1, 0], hop, HINT / (hop or 1)), ([0, 1], 1, HINT)])
    parts = _profile(widest).parts()
    model = StepModel(
        points=[point.name for point in points],
        compute=_line((size_of(one).batch_size / one.ranks, _own(one)) for one in points),
        evaluation=_line((1 / one.ranks, _profile(one).evaluation) for one in points),
        latency_seconds=latency,
        slowdown=slowdown,
        overlap=1 - sum(exposed) / sum(talking) if any(talking) else 0,
        straggling=parts["stragglers"] / (parts["compute"] + parts["input"]),
    )
    errors = (abs(model.step(one, size_of(one)) / one.step_seconds - 1) for one in points)
    return model.replace(residual=max(errors))


def _profile(point: Measured) -> Profile:
    assert point.profile
    return point.profile


def _stretch(point: Measured) -> float:
    return point.step_seconds / _profile(point).step


def _own(point: Measured) -> float:
    parts = _profile(point).parts()
    return _stretch(point) * (parts["compute"] + parts["input"])


def _line(observed: Iterable[tuple[float, float]]) -> Line:
    """From one amount alone, the time is taken to be in proportion."""
    rows = [([1, amount], seconds, 1 / seconds) for amount, seconds in observed]
    return Line(*_solved([*rows, ([1, 0], 0, HINT * rows[0][2])]))


def _solved(rows: Sequence[tuple[Sequence[float], float, float]]) -> list[float]:
    """Non-negative least squares. A row has its terms, its outcome and its weight."""
    import numpy as np
    from scipy.optimize import nnls

    terms = np.array([np.multiply(terms, weight) for terms, _, weight in rows])
    norms = np.linalg.norm(terms, axis=0)
    found = nnls(terms / norms, [outcome * weight for _, outcome, weight in rows])[0]
    return [float(value) for value in found / norms]
