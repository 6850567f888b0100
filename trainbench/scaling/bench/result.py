"""The result of `bench` (`bench.json`): its points, their ranking, and the findings."""

from collections.abc import Iterator, Sequence
from typing import Literal

from trainbench.config.bench import Procedure
from trainbench.core.command_line import without
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error, note, warning
from trainbench.core.statistics import ratio_of
from trainbench.report.text import plural
from trainbench.rules.performance import throttling
from trainbench.scaling.bench.plan import (
    BenchPlan,
    Measurement,
    Measurements,
    PlannedPoint,
    as_text,
    values_of,
    with_settings,
)
from trainbench.scaling.bench.point import BenchPoint, with_figures
from trainbench.scaling.bench.search import Settings
from trainbench.scaling.plan import name_of
from trainbench.scaling.result import StudyResult


class BenchResult(StudyResult):
    file_name = "bench.json"
    measure: Literal["throughput"] = "throughput"
    path: str = "."  # the folder, in the result that `api.bench` returns
    procedure: Procedure
    axes: list[str]  # the keys that were given a list of values
    best: int | None  # an index into `points`, or None if no point has a figure
    ranked_by: Literal["flops_per_s_per_device", "samples_per_s_per_device"]
    points: list[BenchPoint]

    @property
    def exit_code(self) -> int:
        """An OOM is no failure, as long as another point fits."""
        fits_nowhere = self.complete and self.best is None
        return self.failure_code or (BadInput.exit_code if fits_nowhere else 0)

    @property
    def winner(self) -> BenchPoint | None:
        return None if self.best is None else self.points[self.best]


def bench_result(
    plan: BenchPlan,
    measured: Sequence[Measurements],
    disturbed: Sequence[Sequence[Finding]],
    *,
    is_complete: bool,
) -> BenchResult:
    """The planned points come first, in their order, and then the trials of `tune=true`.

    `disturbed` has the findings on what disturbed each planned point.
    """
    points, trials, findings = [], [], list[Finding]()
    for planned, found, disturbances in zip(plan.points, measured, disturbed, strict=True):
        launches = (one.launch for one in (*found.trials, *found.repeats) if one.launch)
        flops = next(filter(None, (launch.flops_per_sample for launch in launches)), None)
        point = _point(planned, found.winner or {}, [] if found.failure else found.repeats, flops)
        if found.failure:
            point = point.replace(status="failed", message=found.failure.message)
        points.append(point)
        findings += _findings_at(point, found.repeats)
        if point.performance:
            findings += [finding.replace(file=point.name or None) for finding in disturbances]
        tried = {tuple(trial.settings.items()): trial.settings for trial in found.trials}
        for settings in (settings for settings in tried.values() if settings != found.winner):
            repeats = [trial for trial in found.trials if trial.settings == settings]
            trial = _point(planned, settings, repeats, flops)
            trials.append(trial.replace(is_trial=True, projected_seconds=None))
    has_flops = all(point.flops_per_sample for point in points if point.step_seconds)
    points = _ranked(points, by_flops=has_flops)
    findings += _system_findings([one for found in measured for one in found.repeats])
    findings += _failed_trials(trials)
    best = next((index for index, point in enumerate(points) if point.rank == 1), None)
    if best is None and (ooms := [point for point in points if point.status == "oom"]):
        smallest = min(ooms, key=lambda point: (point.micro_batch, -point.config.ranks))
        findings.append(error("oom", f"Nothing fits. {smallest.message}", smallest.name or None))
    return BenchResult(
        **plan.origin_fields(),
        procedure=plan.procedure,
        axes=list(plan.points[0].values),
        best=best,
        ranked_by="flops_per_s_per_device" if has_flops else "samples_per_s_per_device",
        points=[*points, *trials],
        findings=findings,
        complete=is_complete,
        failure_code=max((one.failure.exit_code for one in measured if one.failure), default=0),
    )


def _point(
    planned: PlannedPoint, settings: Settings, repeats: list[Measurement], flops: float | None
) -> BenchPoint:
    config = with_settings(planned.training, settings) if settings else planned.training
    values, batch_size = planned.values | values_of(settings), config.built_in.global_batch_size
    tuned = [f"{key}={as_text(value)}" for key, value in settings.items()]
    point = BenchPoint(
        name=name_of(values),
        values=values,
        status="pending",
        overrides=[*without(planned.overrides, *settings), *tuned],
        devices=config.ranks if config.device == "cuda" else config.nodes,
        global_batch_size=batch_size,
        micro_batch=config.batches().micro,
        accumulation=config.batches().accumulation,
        parameters=planned.parameters,
        hosts=repeats[0].hosts if repeats else [],
        system=repeats[0].system if repeats else None,
        variables=repeats[0].variables if repeats else {},
        config=config,
    )
    if unmeasured := next((one for one in repeats if not one.launch), None):
        status = "oom" if unmeasured.is_oom else "failed"
        return point.replace(status=status, message=unmeasured.message)
    if not repeats:
        return point
    point = with_figures(point, repeats, flops)
    if planned.samples_to_target and point.step_seconds:
        steps = planned.samples_to_target / batch_size
        return point.replace(projected_seconds=steps * point.step_seconds)
    return point


def _ranked(points: list[BenchPoint], *, by_flops: bool) -> list[BenchPoint]:
    """Rank by the work that one device does in a second.

    A point then does not win just by having more nodes, or shorter and so cheaper sequences.
    """

    def rates(point: BenchPoint, steps: Sequence[float]) -> list[float]:
        work = point.global_batch_size * ((point.flops_per_sample or 1) if by_flops else 1)
        return [work / point.devices / seconds for seconds in steps]

    speed = {
        index: rates(point, [point.step_seconds])[0]
        for index, point in enumerate(points)
        if point.step_seconds
    }
    order, ranked = sorted(speed, key=lambda index: -speed[index]), list(points)
    for place, index in enumerate(order):
        best, point = points[order[0]], points[index]
        launches = rates(point, point.launch_seconds), rates(best, best.launch_seconds)
        lead = ratio_of(speed[order[0]] / speed[index], *launches) if place else None
        is_tied = bool(lead and lead.low and lead.low <= 1)
        ranked[index] = point.replace(rank=place + 1, is_tied=is_tied)
    return ranked


def _findings_at(point: BenchPoint, repeats: Sequence[Measurement]) -> Iterator[Finding]:
    name = point.name or None
    if point.status == "failed":
        yield error("failed_point", " ".join(str(point.message).split()), name)
    if not point.performance:
        return
    launches = [one.launch for one in repeats if one.launch]
    if unsettled := sum(not launch.is_settled for launch in launches):
        message = (
            f"The step time never settled in {unsettled} of {len(launches)} launches, so a longer "
            "run may be faster or slower. Raise steps, and check for other load on the nodes."
        )
        yield warning("unsettled", message, name)
    if skipped := sum(launch.skipped_steps for launch in launches):
        message = (
            f"The gradients overflowed in {plural(skipped, 'timed step')}. Such a step skips the "
            "update, so the figure may be too high. Use bf16, or lower the learning rate."
        )
        yield warning("skipped_steps", message, name)
    if not all(launch.is_loss_finite for launch in launches):
        message = "The loss is not a finite number, and real values may compute at another speed."
        yield warning("nan_loss", message, name)
    yield from (found.replace(file=name) for found in throttling(point.performance))


def _system_findings(repeats: Sequence[Measurement]) -> Iterator[Finding]:
    systems = [one.system for one in repeats if one.system]
    yield from dict.fromkeys(finding for system in systems for finding in system.findings)
    changes = (change for system in systems for change in system.differences(systems[0]))
    # Environment variables (upper case) such as NCCL_ALGO may be axes.
    if texts := dict.fromkeys(str(change) for change in changes if not change.key.isupper()):
        yield warning(
            "system_changed", f"The launches ran on different systems: {'; '.join(texts)}."
        )


def _failed_trials(trials: Sequence[BenchPoint]) -> Iterator[Finding]:
    for trial in trials:
        if trial.status == "failed":
            last_line = str(trial.message).strip().splitlines()[-1].strip()
            yield note("failed_trial", f"These settings were left out: {last_line}", trial.name)
