"""The predictions of `scale`: each study's widest point on other node counts and bandwidths."""

from collections.abc import Iterator, Sequence

from trainbench.config.study import Scale
from trainbench.core.findings import Finding, note
from trainbench.core.statistics import Estimate
from trainbench.scaling.point import SIZE_AXES, ScalePoint
from trainbench.scaling.predict.advice import (
    compare_fabrics,
    default_nodes,
    measure_next,
    misfit_findings,
    modelled_points,
)
from trainbench.scaling.predict.describe import measurement_of
from trainbench.scaling.predict.fit import Fit, fit
from trainbench.scaling.predict.model import parts_of, work_of
from trainbench.scaling.predict.setup import Case, Measurement
from trainbench.scaling.predict.stored import Forecast, Prediction, StepModel, is_informative
from trainbench.scaling.predict.training_time import (
    LinearFit,
    Training,
    last_worthwhile,
    training_of,
)

STORED_NODES = [2**power for power in range(11)]  # scale.json always has these, up to 1,024
BANDWIDTH_FACTORS = (1, 2, 4)  # times the measured bandwidth, unless others are asked for
MAX_FITS = 12  # each takes a fraction of a second, and a study may have a thousand points


def forecasts(points: Sequence[ScalePoint], scale: Scale) -> Iterator[Forecast | Finding]:
    """The forecasts from the largest point of each combination of settings, or why it has none."""
    usable = [point for point in points if point.samples_per_s and point.profile]
    measured = {id(point): one for point in usable if (one := measurement_of(point))}
    widest = {}
    for point in sorted(usable, key=lambda point: point.ranks):
        settings = (item for item in point.values.items() if item[0] not in SIZE_AXES)
        widest[point.line, *settings] = point
    fits: dict[str, Fit] = {}
    for point in sorted(widest.values(), key=usable.index):
        reference = measured.get(id(point))
        reason = _why_unpredictable(point, reference, scale)
        if not reason and point.recipe not in fits and len(fits) == MAX_FITS:
            reason = f"Only {MAX_FITS} settings are predicted here. Use `trainbench predict`."
        if reason:
            yield note("no_prediction", reason, point.line or None)
            continue
        assert reference
        if point.recipe not in fits:
            same = (measured.get(id(other)) for other in usable if other.recipe == point.recipe)
            found = fits[point.recipe] = fit(list(filter(None, same)))
            yield from misfit_findings(found)
            target = _case_at(found, reference, max(_shown_nodes(found, scale)))
            if not target.setup.problem() and (sentence := compare_fabrics(found, target.setup)):
                yield note("fabrics", sentence)
        yield from _forecasts(point, reference, fits[point.recipe], scale)


def _why_unpredictable(point: ScalePoint, measured: Measurement | None, scale: Scale) -> str | None:
    if point.ranks == 1:
        return "A prediction needs a point with more than one rank."
    if not measured:
        return (
            "This step has collectives of smaller groups, which are known only for language models."
        )
    if not (measured.case.network.bytes_per_s or scale.bandwidths):
        return "No link between nodes was measured. To predict anyway, set scale.bandwidths."
    return None


def _shown_nodes(found: Fit, scale: Scale) -> list[int]:
    return sorted(scale.predict) or default_nodes(found.measurements)


def _case_at(found: Fit, reference: Measurement, nodes: int) -> Case:
    setup, network = reference.case
    batch_size = setup.global_batch * (nodes / setup.nodes if reference.weak else 1)
    largest_micro_batch = max(one.case.setup.micro_batch for one in found.measurements)
    return Case(setup.replace(micro_batch=largest_micro_batch).resized(nodes, batch_size), network)


def _forecasts(
    point: ScalePoint, reference: Measurement, found: Fit, scale: Scale
) -> Iterator[Forecast]:
    training, shown = training_of(reference, found.measurements), _shown_nodes(found, scale)
    sizes = [_case_at(found, reference, nodes) for nodes in sorted({*STORED_NODES, *shown})]
    sizes = [case for case in sizes if not case.setup.problem()]
    measured = reference.case.network.bytes_per_s
    bandwidths = scale.bandwidths or [factor * (measured or 0) for factor in BANDWIDTH_FACTORS]
    summary = _summary(found, reference, training)
    for bandwidth in dict.fromkeys([measured, *bandwidths] if measured else bandwidths):
        cases = [Case(setup, network._replace(bytes_per_s=bandwidth)) for setup, network in sizes]
        steps = found.predict(cases)
        predictions = [_prediction(*pair, training) for pair in zip(cases, steps, strict=True)]
        judged_by = "time to train"
        times = {each.nodes: each.seconds.value for each in predictions if each.seconds}
        if len(times) <= 2:
            judged_by = "throughput"
            times = {each.nodes: 1 / each.samples_per_s for each in predictions}
        unknown = [
            case
            for case, step in zip(cases, steps, strict=True)
            if case.setup.nodes in shown and not is_informative(step)
        ]
        yield Forecast(
            line=point.line,
            like=point.name,
            busbw_bytes_per_s=bandwidth,
            at_measured_bandwidth=bandwidth == measured,
            model=summary,
            predictions=predictions,
            pays_up_to_nodes=last_worthwhile(times, scale.worth),
            judged_by=judged_by,
            shown_nodes=shown,
            measure_next=measure_next(found, unknown[-1]) if unknown else None,
        )


def _prediction(case: Case, step: Estimate, training: Training) -> Prediction:
    setup = case.setup
    return Prediction(
        nodes=setup.nodes,
        ranks=setup.ranks,
        global_batch_size=setup.global_batch,
        step_seconds=step,
        samples_per_s=setup.global_batch / (step.value + training.evaluation_per_step(setup)),
        samples=training.samples(setup.global_batch),
        seconds=training.seconds(setup, step),
        beyond_rcp=training.is_beyond_curve(setup.global_batch),
    )


def _summary(found: Fit, reference: Measurement, training: Training) -> StepModel:
    setup, network = reference.case
    cluster, modelled = found.cluster_for(setup), modelled_points(found)
    doubled = setup.replace(micro_batch=2 * setup.micro_batch, global_batch=2 * setup.global_batch)
    work = work_of([reference.case, Case(doubled)])
    once, twice = parts_of(work, cluster._replace(jitter=0)).compute
    stated_latency = (network.latency_seconds or 0) * cluster.latency_factor
    return StepModel(
        points=[point.name for point in modelled],
        compute=LinearFit(2 * once - twice, (twice - once) * setup.ranks / setup.global_batch),
        evaluation=training.evaluation,
        latency_seconds=stated_latency or cluster.between_latency_seconds,
        slowdown=1 / cluster.bandwidth_share,
        overlap=cluster.overlap * work.hideable[0],
        straggling=cluster.jitter * work.slowest_deviations[0],
        residual=max(abs(one.model_seconds / one.measured_seconds - 1) for one in modelled),
        parameters=found.parameters(),
        modelled=modelled,
    )
