"""Predicting step time and time to train on more nodes and at other bandwidths.

A model of the step time is fitted to the measured points:

    step = compute + input + stragglers + communication - communication overlapped by compute
    communication = latency x hops + slowdown x bytes sent / busbw

A prediction keeps the settings and the collectives of one measured point, its reference point.
"""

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

PRIOR_WEIGHT = 0.02  # so small that a prior decides only what the measured points leave open
DEFAULT_MAX_NODES = 1024  # powers of two up to this are always predicted
BANDWIDTH_FACTORS = (1, 2, 4)  # times the measured bandwidth, unless others are asked for
# The relative uncertainty: its minimum, and what each doubling beyond the measured range adds.
MIN_UNCERTAINTY, UNCERTAINTY_PER_DOUBLING = 0.05, 0.10
UNCERTAINTY_PER_BATCH_DOUBLING = 0.20

Curve = Sequence[tuple[int, float]]  # the samples needed to converge, by global batch size


class Size(NamedTuple):
    """What a step time is predicted for."""

    ranks: int
    batch_size: int
    bandwidth: float


class LinearFit(NamedTuple):
    fixed: float
    slope: float

    def at(self, amount: float) -> float:
        return self.fixed + self.slope * amount


class StepModel(Frozen):
    points: list[str]  # the names of the points that it was fitted to
    compute: LinearFit  # compute and input, as a function of the samples per rank
    evaluation: LinearFit  # as a function of 1 / ranks
    latency_seconds: float  # per hop
    slowdown: float  # how much longer the bytes take than the bus bandwidth allows
    overlap: float  # the share of communication that compute can hide
    straggling: float  # the share of compute that is added in waiting for the slowest rank
    residual: float = 0  # the largest relative error at a fitted point

    def calibrated_to(self, point: ScalePoint) -> "StepModel":
        """This model with its compute scaled to match a point exactly, to predict near it."""
        factor = _compute_and_input(point) / self.compute.at(_samples_per_rank(point))
        return self.replace(compute=LinearFit(*(factor * term for term in self.compute)))

    def step(self, reference: ScalePoint, size: Size, *, optimistic: bool | None = None) -> float:
        """The step time. `optimistic` picks the best or worst case of each uncertain term."""
        assert reference.profile
        compute = self.compute.at(size.batch_size / size.ranks)
        # The slowest of many ranks is slower than the slowest of few, unless one bad rank is the
        # only cause, which is the optimistic case.
        growth = math.sqrt(math.log(size.ranks) / math.log(max(reference.ranks, 2)))
        waiting = compute * self.straggling * (min(growth, 1) if optimistic else growth)
        hops, sent = network_load(reference, size, optimistic)
        communication = self.latency_seconds * hops + self.slowdown * sent / size.bandwidth
        return compute + waiting + communication - min(self.overlap * communication, compute)


def size_of(point: ScalePoint) -> Size:
    return Size(point.ranks, point.global_batch_size or 0, point.busbw_bytes_per_s or math.inf)


def _samples_per_rank(point: ScalePoint) -> float:
    return size_of(point).batch_size / point.ranks


def network_load(
    reference: ScalePoint, size: Size, optimistic: bool | None = None
) -> tuple[float, float]:
    """The hops of a step's collectives, and the bytes through each rank's link."""
    profile = _profile(reference)
    batch_ratio = size.batch_size / size.ranks / _samples_per_rank(reference)
    extra_steps = math.ceil(profile.accumulation * batch_ratio) - profile.accumulation
    hops = sent = 0.0
    for traffic in profile.traffic:
        calls = traffic.calls + extra_steps * traffic.repeated_calls
        hops += calls * _hops(traffic, size.ranks, reference, optimistic)
        if traffic.collective == "all_to_all":  # it carries activations, which grow with the batch
            amount = traffic.bytes * batch_ratio
        else:  # the others carry weights or their gradients
            amount = traffic.bytes + extra_steps * traffic.repeated_bytes
        if size.ranks > 1:
            sent += amount * bus_factor(traffic.collective, size.ranks)
    return hops, sent


def _hops(traffic: Traffic, ranks: int, reference: ScalePoint, optimistic: bool | None) -> float:
    """The hops of one call. Up to the measured size it is a ring, and beyond it may be a tree."""
    passes = 2 if traffic.collective == "all_reduce" else 1
    is_tree = (reference.backend == "nccl" and passes == 2) if optimistic is None else optimistic
    if is_tree and ranks > reference.ranks:
        return passes * (reference.ranks - 1) * math.log(ranks) / math.log(reference.ranks)
    return passes * (ranks - 1)


def fit(points: Sequence[ScalePoint]) -> StepModel:
    """Fit the model. Every point needs a profile, and at least one needs several ranks."""
    is_one_node = all(point.nodes == 1 for point in points)
    networked = [point for point in points if point.ranks > 1 and (point.nodes > 1 or is_one_node)]
    widest = max(networked, key=lambda point: point.ranks)
    communication, exposed, rows = [], [], []
    for point in networked:
        seconds = _profile_scale(point) * _profile(point).communication
        communication.append(seconds)
        exposed.append(_profile_scale(point) * _profile(point).parts()["communication"])
        hops, sent = network_load(point, size_of(point))
        rows.append(([hops, sent / size_of(point).bandwidth], seconds, 1 / point.step_seconds))
    # The priors: a hop takes as long as in the smallest all-reduce, and bytes flow at the busbw.
    hop_seconds = (widest.latency_seconds or 0) / (2 * (widest.ranks - 1))
    rows += [([1, 0], hop_seconds, PRIOR_WEIGHT / (hop_seconds or 1)), ([0, 1], 1, PRIOR_WEIGHT)]
    latency, slowdown = _least_squares(rows)
    parts = _profile(widest).parts()
    model = StepModel(
        points=[point.name for point in points],
        compute=_fit_linear((_samples_per_rank(p), _compute_and_input(p)) for p in points),
        evaluation=_fit_linear((1 / point.ranks, _profile(point).evaluation) for point in points),
        latency_seconds=latency,
        slowdown=slowdown,
        overlap=1 - sum(exposed) / sum(communication) if any(communication) else 0,
        straggling=parts["stragglers"] / (parts["compute"] + parts["input"]),
    )
    errors = (abs(model.step(point, size_of(point)) / point.step_seconds - 1) for point in points)
    return model.replace(residual=max(errors))


def _profile(point: ScalePoint) -> Profile:
    assert point.profile
    return point.profile


def _profile_scale(point: ScalePoint) -> float:
    """The profile gives the proportions of a step, and the scored runs, if any, give its length."""
    return point.step_seconds / _profile(point).step


def _compute_and_input(point: ScalePoint) -> float:
    parts = _profile(point).parts()
    return _profile_scale(point) * (parts["compute"] + parts["input"])


def _fit_linear(observed: Iterable[tuple[float, float]]) -> LinearFit:
    """Fit a line to (amount, seconds). With only one amount, the line goes through the origin."""
    rows = [([1, amount], seconds, 1 / seconds) for amount, seconds in observed]
    return LinearFit(*_least_squares([*rows, ([1, 0], 0, PRIOR_WEIGHT * rows[0][2])]))


def _least_squares(rows: Sequence[tuple[Sequence[float], float, float]]) -> list[float]:
    """Weighted non-negative least squares. A row is (terms, observed value, weight)."""
    import numpy as np
    from scipy.optimize import nnls

    terms = np.array([np.multiply(terms, weight) for terms, _, weight in rows])
    norms = np.linalg.norm(terms, axis=0)
    found = nnls(terms / norms, [outcome * weight for _, outcome, weight in rows])[0]
    return [float(value) for value in found / norms]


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
    """The predictions from one measured point at one bus bandwidth."""

    line: str  # as in ScalePoint: it names the points that differ only in size
    like: str = ""  # the name of the reference point, from which this is extrapolated
    busbw_bytes_per_s: float
    at_measured_bandwidth: bool
    model: StepModel
    predictions: list[Prediction]
    pays_up_to_nodes: int
    judged_by: str  # "time to train" or "throughput"


def forecasts(points: Sequence[ScalePoint], scale: Scale) -> Iterator[Forecast | Finding]:
    """The forecasts from the largest point of each combination of settings, or why it has none."""
    usable = [point for point in points if point.samples_per_s and point.profile]
    widest = {}
    for point in sorted(usable, key=lambda point: point.ranks):
        settings = (item for item in point.values.items() if item[0] not in SIZE_AXES)
        widest[point.line, *settings] = point
    for reference in sorted(widest.values(), key=usable.index):
        fitted = [point for point in usable if point.recipe == reference.recipe]
        if reason := _why_unpredictable(reference, scale):
            yield Finding(
                level="note", code="no_prediction", message=reason, file=reference.line or None
            )
            continue
        model = fit(fitted)
        measured = reference.busbw_bytes_per_s if reference.nodes > 1 else None
        bandwidths = scale.bandwidths or [factor * (measured or 0) for factor in BANDWIDTH_FACTORS]
        node_counts = {2**power for power in range(DEFAULT_MAX_NODES.bit_length())} | {
            *scale.predict
        }
        has_intra_node_point = any(point.nodes == 1 and point.ranks > 1 for point in fitted)
        if reference.ranks > reference.nodes and not has_intra_node_point:
            node_counts.discard(1)  # the links inside a node were not measured
        for bandwidth in dict.fromkeys([measured, *bandwidths] if measured else bandwidths):
            found = [
                _predict(model, reference, fitted, count, bandwidth)
                for count in sorted(node_counts)
            ]
            yield _forecast(reference, bandwidth, bandwidth == measured, model, found, scale.worth)


def _why_unpredictable(reference: ScalePoint, scale: Scale) -> str | None:
    if reference.ranks == 1:
        return "A prediction needs a point with more than one rank."
    if any(traffic.ranks != reference.ranks for traffic in _profile(reference).traffic):
        return "The model knows only collectives of all ranks, and this step has smaller groups."
    if reference.nodes == 1 and not scale.bandwidths:
        return "No link between nodes was measured. To predict anyway, set scale.bandwidths."
    return None


def _forecast(
    reference: ScalePoint,
    bandwidth: float,
    is_measured: bool,
    model: StepModel,
    predictions: list[Prediction],
    worth: float,
) -> Forecast:
    judged_by = "time to train"
    times = {each.nodes: each.seconds.value for each in predictions if each.seconds}
    if len(times) <= 2:
        judged_by = "throughput"
        times = {each.nodes: 1 / each.samples_per_s for each in predictions}
    return Forecast(
        line=reference.line,
        like=reference.name,
        busbw_bytes_per_s=bandwidth,
        at_measured_bandwidth=is_measured,
        model=model,
        predictions=predictions,
        # Beyond this size, doubling the nodes speeds training up by less than the factor `worth`.
        pays_up_to_nodes=min(times, key=lambda nodes: times[nodes] * worth ** math.log2(nodes)),
        judged_by=judged_by,
    )


def _predict(
    model: StepModel,
    reference: ScalePoint,
    fitted: Sequence[ScalePoint],
    nodes: int,
    bandwidth: float,
) -> Prediction:
    assert reference.profile and reference.global_batch_size
    ranks = nodes * reference.ranks // reference.nodes
    batch_per_rank = reference.global_batch_size / (reference.ranks if reference.weak else ranks)
    batch_size = ranks * math.ceil(batch_per_rank)
    size = Size(ranks, batch_size, bandwidth)
    doublings_away = _doublings_outside(ranks, [point.ranks for point in fitted])
    if nodes == 1:  # only the links inside the node matter
        intra_node = (point.busbw_bytes_per_s for point in fitted if point.nodes == 1)
        size = Size(ranks, batch_size, next(filter(None, intra_node), math.inf))
    elif measured := [point.busbw_bytes_per_s or 0 for point in fitted if point.nodes > 1]:
        doublings_away += _doublings_outside(bandwidth, measured)
    nearest = min((reference, *fitted), key=lambda point: abs(math.log(point.ranks / ranks)))
    step, best, worst = (
        model.calibrated_to(nearest).step(reference, size, optimistic=case)
        for case in (None, True, False)
    )
    noise = math.log(around(1, reference.repeats).high or 1)
    uncertainty = math.hypot(
        MIN_UNCERTAINTY, model.residual, noise, UNCERTAINTY_PER_DOUBLING * doublings_away
    )
    steps_per_evaluation = math.ceil(reference.profile.evaluation_interval / batch_size)
    evaluating = model.evaluation.at(1 / ranks) / steps_per_evaluation
    curve = _convergence_curve(reference, fitted)
    seconds = None
    if samples := samples_at(curve, batch_size):
        time, shortest, longest = (
            (case + evaluating) * samples / batch_size for case in (step, best, worst)
        )
        doublings = _doublings_outside(batch_size, [known for known, _ in curve])
        beyond_curve = UNCERTAINTY_PER_BATCH_DOUBLING * doublings
        seconds = _interval(time, shortest, longest, math.hypot(uncertainty, beyond_curve))
    return Prediction(
        nodes=nodes,
        ranks=ranks,
        global_batch_size=batch_size,
        step_seconds=_interval(step, best, worst, uncertainty),
        samples_per_s=batch_size / (step + evaluating),
        samples=samples,
        seconds=seconds,
        beyond_rcp=bool(curve) and batch_size > curve[-1][0],
    )


def _interval(value: float, best: float, worst: float, uncertainty: float) -> Estimate:
    factor = math.exp(uncertainty)
    return Estimate(value=value, low=best / factor, high=worst * factor)


def _doublings_outside(value: float, known: Sequence[float]) -> float:
    """How many doublings the value lies outside the range of the known values."""
    return max(math.log2(value / max(known)), math.log2(min(known) / value), 0)


def _convergence_curve(reference: ScalePoint, fitted: Sequence[ScalePoint]) -> Curve:
    """The RCP curve, scaled to the samples that the runs needed, or else the study's own points."""
    assert reference.global_batch_size
    if expected := samples_at(reference.convergence, reference.global_batch_size):
        factor = (reference.samples or expected) / expected
        return [(size, samples * factor) for size, samples in reference.convergence]
    own = {point.global_batch_size: point.samples for point in (*fitted, reference)}
    return sorted((size, samples) for size, samples in own.items() if size and samples)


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
