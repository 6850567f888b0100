"""Predicted time to train on more nodes and at other bandwidths."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from trainbench.config.study import Scale
from trainbench.core.findings import Finding
from trainbench.core.models import Frozen
from trainbench.core.statistics import Estimate, around
from trainbench.network.spec import bus_factor
from trainbench.scaling.point import SIZE_AXES, ScalePoint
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

    def through(self, point: ScalePoint) -> "StepModel":
        """With the compute line scaled to meet a point, for use near it."""
        factor = _own(point) / self.compute.at(size_of(point).batch_size / point.ranks)
        return self.replace(compute=Line(*(factor * term for term in self.compute)))

    def step(self, like: ScalePoint, size: Size, *, hopeful: bool | None = None) -> float:
        """With the traffic of the point `like`. Hopeful or not takes every doubt one way."""
        assert like.profile
        own = self.compute.at(size.batch_size / size.ranks)
        # The slowest of many ranks is slower than the slowest of few, unless one alone is to blame.
        growth = math.sqrt(math.log(size.ranks) / math.log(max(like.ranks, 2)))
        waiting = own * self.straggling * (min(growth, 1) if hopeful else growth)
        hops, sent = load_of(like, size, hopeful)
        talking = self.latency_seconds * hops + self.slowdown * sent / size.bandwidth
        return own + waiting + talking - min(self.overlap * talking, own)


def size_of(point: ScalePoint) -> Size:
    return Size(point.ranks, point.global_batch_size or 0, point.busbw_bytes_per_s or math.inf)


def load_of(like: ScalePoint, size: Size, hopeful: bool | None = None) -> tuple[float, float]:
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


def _hops(traffic: Traffic, ranks: int, like: ScalePoint, hopeful: bool | None) -> float:
    """As many as a ring has where it was measured. Beyond, they grow as in a ring or a tree."""
    passes = 2 if traffic.collective == "all_reduce" else 1
    is_tree = (like.backend == "nccl" and passes == 2) if hopeful is None else hopeful
    if is_tree and ranks > like.ranks:
        return passes * (like.ranks - 1) * math.log(ranks) / math.log(like.ranks)
    return passes * (ranks - 1)


def fit(points: Sequence[ScalePoint]) -> StepModel:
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


def _profile(point: ScalePoint) -> Profile:
    assert point.profile
    return point.profile


def _stretch(point: ScalePoint) -> float:
    return point.step_seconds / _profile(point).step


def _own(point: ScalePoint) -> float:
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


AT_LEAST_NODES = 1024
FASTER = (1, 2, 4)  # times the measured bandwidth, unless others are asked for
# Relative doubt: at the least, and for each doubling away from what was measured.
DOUBT, PER_DOUBLING, PER_BATCH_DOUBLING = 0.05, 0.10, 0.20

Curve = Sequence[tuple[int, float]]


class Prediction(Frozen):
    nodes: int
    ranks: int
    global_batch_size: int
    step_seconds: Estimate
    samples_per_s: float
    samples: float | None  # None where nothing is known of convergence at this batch size
    seconds: Estimate | None
    beyond_rcp: bool  # the batch is larger than any whose convergence is known


class Forecast(Frozen):
    """Of one line at one bus bandwidth. Nothing in it was measured."""

    line: str
    like: str = ""  # the point whose settings it keeps
    busbw_bytes_per_s: float
    at_measured_bandwidth: bool
    model: StepModel
    predictions: list[Prediction]
    pays_up_to_nodes: int
    judged_by: str  # "time to train" or "throughput"


def forecasts(points: Sequence[ScalePoint], scale: Scale) -> Iterator[Forecast | Finding]:
    usable = [point for point in points if point.samples_per_s and point.profile]
    widest = {}
    for point in sorted(usable, key=lambda point: point.ranks):
        settings = (item for item in point.values.items() if item[0] not in SIZE_AXES)
        widest[point.line, *settings] = point
    for like in sorted(widest.values(), key=usable.index):
        line = like.line
        alike = [point for point in usable if point.recipe == like.recipe]
        if reason := _obstacle(like, scale):
            yield Finding(level="note", code="no_prediction", message=reason, file=line or None)
            continue
        model, own = fit(alike), like.busbw_bytes_per_s if like.nodes > 1 else None
        asked = scale.bandwidths or [times * (own or 0) for times in FASTER]
        counts = {2**power for power in range(AT_LEAST_NODES.bit_length())} | {*scale.predict}
        if like.ranks > like.nodes and all(one.nodes > 1 or one.ranks == 1 for one in alike):
            counts.discard(1)  # nothing is known of the links inside a node
        for bandwidth in dict.fromkeys([own, *asked] if own else asked):
            found = [_predict(model, like, alike, count, bandwidth) for count in sorted(counts)]
            yield _forecast(like, bandwidth, bandwidth == own, model, found, scale.worth)


def _obstacle(like: ScalePoint, scale: Scale) -> str | None:
    assert like.profile
    if like.ranks == 1:
        return "A prediction needs a point with more than one rank."
    if any(traffic.ranks != like.ranks for traffic in like.profile.traffic):
        return "The model knows only collectives of all ranks, and this step has smaller groups."
    if like.nodes == 1 and not scale.bandwidths:
        return "No link between nodes was measured. To predict anyway, set scale.bandwidths."
    return None


def _forecast(
    like: ScalePoint,
    bandwidth: float,
    measured: bool,
    model: StepModel,
    found: list[Prediction],
    worth: float,
) -> Forecast:
    times = {one.nodes: one.seconds.value for one in found if one.seconds}
    judged_by = "time to train" if len(times) > 2 else "throughput"
    times = times if len(times) > 2 else {one.nodes: 1 / one.samples_per_s for one in found}
    return Forecast(
        line=like.line,
        like=like.name,
        busbw_bytes_per_s=bandwidth,
        at_measured_bandwidth=measured,
        model=model,
        predictions=found,
        # From there on, no larger size buys `worth` for each doubling that it takes.
        pays_up_to_nodes=min(times, key=lambda nodes: times[nodes] * worth ** math.log2(nodes)),
        judged_by=judged_by,
    )


def _predict(
    model: StepModel, like: ScalePoint, alike: Sequence[ScalePoint], nodes: int, bandwidth: float
) -> Prediction:
    assert like.profile and like.global_batch_size
    ranks = nodes * like.ranks // like.nodes
    share = like.global_batch_size / (like.ranks if like.weak else ranks)
    batch_size = ranks * math.ceil(share)
    if nodes == 1:  # the fabric has no part in it
        inside = (one.busbw_bytes_per_s for one in alike if one.nodes == 1)
        size = Size(ranks, batch_size, next(filter(None, inside), math.inf))
    else:
        size = Size(ranks, batch_size, bandwidth)
    near = min((like, *alike), key=lambda one: abs(math.log(one.ranks / ranks)))
    step, best, worst = (
        model.through(near).step(like, size, hopeful=way) for way in (None, True, False)
    )
    rates = [one.busbw_bytes_per_s or 0 for one in alike if one.nodes > 1] or [bandwidth]
    away = _doublings(ranks, [one.ranks for one in alike]) + _doublings(bandwidth, rates) * (
        nodes > 1
    )
    noise = math.log(around(1, like.repeats).high or 1)
    doubt = math.hypot(DOUBT, model.residual, noise, PER_DOUBLING * away)
    apart = math.ceil(like.profile.evaluation_interval / batch_size)
    evaluating = model.evaluation.at(1 / ranks) / apart
    curve = _curve(like, alike)
    samples = samples_at(curve, batch_size)
    seconds, beyond = None, _doublings(batch_size, [size for size, _ in curve] or [batch_size])
    if samples:
        time, least, most = (
            (one + evaluating) * samples / batch_size for one in (step, best, worst)
        )
        seconds = _range(time, least, most, math.hypot(doubt, PER_BATCH_DOUBLING * beyond))
    return Prediction(
        nodes=nodes,
        ranks=ranks,
        global_batch_size=batch_size,
        step_seconds=_range(step, best, worst, doubt),
        samples_per_s=batch_size / (step + evaluating),
        samples=samples,
        seconds=seconds,
        beyond_rcp=bool(curve) and batch_size > curve[-1][0],
    )


def _range(value: float, best: float, worst: float, doubt: float) -> Estimate:
    return Estimate(value=value, low=best / math.exp(doubt), high=worst * math.exp(doubt))


def _doublings(value: float, known: Sequence[float]) -> float:
    return max(math.log2(value / max(known)), math.log2(min(known) / value), 0)


def _curve(like: ScalePoint, alike: Sequence[ScalePoint]) -> Curve:
    """The RCP curve, moved to where the runs converged. Without one, the study's own points."""
    assert like.global_batch_size
    if expected := samples_at(like.convergence, like.global_batch_size):
        factor = (like.samples or expected) / expected
        return [(size, samples * factor) for size, samples in like.convergence]
    own = {one.global_batch_size: one.samples for one in (*alike, like)}
    return sorted((size, samples) for size, samples in own.items() if size and samples)


def samples_at(curve: Curve, batch_size: int) -> float | None:
    """Interpolated as in the rules. Above the last point its line goes on, but never down."""
    if not curve or batch_size <= curve[0][0]:
        return curve[0][1] if curve else None
    if len(curve) == 1:
        return None
    index = min(bisect_left([size for size, _ in curve], batch_size), len(curve) - 1)
    (low, fewer), (high, more) = curve[index - 1], curve[index]
    found = fewer + (more - fewer) * (batch_size - low) / (high - low)
    return max(found, more, batch_size) if batch_size > high else found
