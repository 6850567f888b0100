"""Predicted time to train on more nodes and at other bandwidths."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from trainbench.config.scale import Scale
from trainbench.core.findings import Finding
from trainbench.core.models import Frozen
from trainbench.core.statistics import Estimate, around
from trainbench.scaling.point import SIZE_AXES, Measured
from trainbench.scaling.step_model import Size, StepModel, fit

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


def forecasts(points: Sequence[Measured], scale: Scale) -> Iterator[Forecast | Finding]:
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


def _obstacle(like: Measured, scale: Scale) -> str | None:
    assert like.profile
    if like.ranks == 1:
        return "A prediction needs a point with more than one rank."
    if any(traffic.ranks != like.ranks for traffic in like.profile.traffic):
        return "The model knows only collectives of all ranks, and this step has smaller groups."
    if like.nodes == 1 and not scale.bandwidths:
        return "No link between nodes was measured. To predict anyway, set scale.bandwidths."
    return None


def _forecast(
    like: Measured,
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
    model: StepModel, like: Measured, alike: Sequence[Measured], nodes: int, bandwidth: float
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


def _curve(like: Measured, alike: Sequence[Measured]) -> Curve:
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
