"""The result of a scaling study (`scale.json`), and what it shares with that of a network sweep."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, ClassVar, Literal

from trainbench import __version__
from trainbench.config.identity import FOUND_FILES
from trainbench.config.schema import Config
from trainbench.config.study import Scale
from trainbench.core.findings import Finding, error, has_error, note, warning
from trainbench.core.models import digest
from trainbench.disturbance.stragglers import lags_in_mean_step, stragglers
from trainbench.network.fabric import fabric_of
from trainbench.rules.mllog import Log
from trainbench.rules.official import MAX_EPOCHS
from trainbench.rules.result import Result
from trainbench.rules.run import evaluation_seconds
from trainbench.scaling.plan import Outcome, Point, StudyOrigin, StudyPlan, name_of
from trainbench.scaling.point import SIZE_AXES, ScalePoint, with_speedups
from trainbench.scaling.predict.stored import Forecast
from trainbench.scaling.profile import Profile
from trainbench.series.changes import changed_files
from trainbench.series.job import Series


class StudyResult(StudyOrigin):
    file_name: ClassVar[str]
    findings: list[Finding]
    complete: bool = True  # no point is still to be measured
    failure_code: int = 0  # the exit code of the worst point that failed

    @property
    def exit_code(self) -> int:
        return self.failure_code or int(has_error(self.findings))


def status_fields(outcomes: Sequence[Outcome]) -> dict[str, object]:
    """The fields of a StudyResult that say whether the study finished, and how it failed."""
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    return {
        "complete": all(outcome.done or outcome.failure for outcome in outcomes),
        "failure_code": max((failure.exit_code for failure in failures), default=0),
    }


def outcome_findings(plan: StudyPlan, outcomes: Sequence[Outcome]) -> Iterator[Finding]:
    """Findings for points that failed, got wrong values, or ran on another system or files."""
    first = next((outcome.system for outcome in outcomes if outcome.system), None)
    files = next((outcome.files for outcome in outcomes if outcome.files), {})
    # These variables may differ on purpose, because an axis of the study decides them.
    planned = {name for point in plan.points for name in point.config.launcher.env}
    planned |= {"OMP_NUM_THREADS", "NCCL_SOCKET_IFNAME"}
    for point, outcome in zip(plan.points, outcomes, strict=True):
        name = name_of(point.values) or None
        if outcome.failure:
            yield error("failed_point", " ".join(outcome.failure.message.split()), name)
        if wrong := [row for row in outcome.rows if row.wrong]:
            where = ", ".join(dict.fromkeys(row.collective for row in wrong))
            message = f"{sum(row.wrong or 0 for row in wrong):,} values were wrong in {where}."
            yield error("wrong_values", message, name)
        found = outcome.system.differences(first) if first and outcome.system else []
        if changes := [str(change) for change in found if change.key not in planned]:
            message = f"This point ran on another system than the first: {'; '.join(changes)}."
            yield warning("system_changed", message, name)
        if edited := sorted(changed_files(files, outcome.files)):
            message = f"{', '.join(edited)} changed between the first point and this one."
            yield warning("files_changed", message, name)
    yield from dict.fromkeys(f for one in outcomes if one.system for f in one.system.findings)
    for remark in dict.fromkeys(outcome.remark for outcome in outcomes if outcome.remark):
        yield note("no_profile", remark)


class ScaleResult(StudyResult):
    file_name = "scale.json"
    measure: Literal["time_to_train", "throughput"]
    scale: Scale
    points: list[ScalePoint]
    forecasts: list[Forecast]
    # A hash of the other fields and of trainbench's version. It shows if the forecasts are current.
    checksum: str | None = None


def scale_result(
    origin: StudyOrigin, scale: Scale, points: Sequence[ScalePoint], status: dict[str, Any]
) -> ScaleResult:
    """What was measured, without forecasts."""
    fields = {
        "measure": "throughput" if scale.quick else "time_to_train",
        "scale": scale,
        "points": with_speedups(points),
        "forecasts": [],
    }
    return ScaleResult.model_validate(origin.origin_fields() | status | fields)


def with_forecasts(measured: ScaleResult, stored: ScaleResult | None = None) -> ScaleResult:
    """Add the forecasts. Fitting is slow, so those of `stored` are reused if they still apply."""
    if stored:
        remarks = stored.findings[len(measured.findings) :]
        if (kept := _with(measured, stored.forecasts, remarks)).checksum == stored.checksum:
            return kept
    if not any(point.profile for point in measured.points):
        return measured
    from trainbench.scaling.predict.forecasts import forecasts

    predicted = list(forecasts(measured.points, measured.scale))
    remarks = [item for item in predicted if isinstance(item, Finding)]
    return _with(measured, [item for item in predicted if isinstance(item, Forecast)], remarks)


def _with(measured: ScaleResult, forecasts: list[Forecast], remarks: list[Finding]) -> ScaleResult:
    result = measured.replace(forecasts=forecasts, findings=[*measured.findings, *remarks])
    return result.replace(checksum=digest([__version__, result.model_dump_json()]))


def from_study(
    plan: StudyPlan, outcomes: Sequence[Outcome], all_series: Sequence[Series]
) -> tuple[list[ScalePoint], dict[str, Any]]:
    """A study's points, and the status fields and findings of its result."""
    from trainbench.scaling.same_work import separate_series, separate_tasks

    points, findings = [], list(outcome_findings(plan, outcomes))
    finished = {}
    for index, (planned, outcome) in enumerate(zip(plan.points, outcomes, strict=True)):
        point = _planned_point(plan, planned, outcome)
        if outcome.profile:
            point = _with_setup(point, planned.training, outcome.profile)
        if all_series and all_series[index].has_result() and not all_series[index].remaining():
            series = all_series[index]
            result = series.result()
            finished[index] = series, result
            point = with_series(point, result, series.logs().values())
            findings += findings_of_series(point, result)
        elif outcome.profile and not all_series:
            point = _with_throughput(point, outcome.profile)
        points.append(point)
        if not any(found.code == "straggler" and found.file == point.name for found in findings):
            findings += _profiled_stragglers(point)
        findings += outcome.profile.findings(point.name) if outcome.profile else []
    if all_series:
        points, unlike = separate_series(points, finished, is_study=True)
    else:
        points, unlike = separate_tasks(points, plan)
    return points, status_fields(outcomes) | {"findings": [*findings, *unlike]}


def with_series(point: ScalePoint, result: Result, logs: Iterable[Log] = ()) -> ScalePoint:
    """Add a series' figures to a point, unless the series is invalid.

    The point's time is the score or, if there is no score, the mean time of the runs.
    """
    timed = [run for run in result.runs if run.converged and run.compliant and run.seconds]
    counted = [run for run in timed if run.counted] or timed
    point = point.replace(status="invalid" if _other_batch_size(point, result) else result.verdict)
    if point.status == "invalid" or not counted or not all(run.samples for run in counted):
        return point
    raw_seconds = fmean(run.seconds or 0 for run in counted)
    samples = fmean(run.samples or 0 for run in counted)
    timed_logs = (log for run, log in zip(result.runs, logs, strict=False) if run in counted)
    evaluation_share = sum(map(evaluation_seconds, timed_logs)) / len(counted) / raw_seconds
    return point.replace(
        global_batch_size=counted[0].global_batch_size,
        seconds=result.score_seconds or raw_seconds,
        samples=samples * (result.score_seconds or raw_seconds) / raw_seconds,
        unit="epochs" if result.ruleset and samples < MAX_EPOCHS else "samples",
        samples_per_s=samples / raw_seconds,
        performance=result.performance,
        repeats=[run.seconds for run in timed if run.in_window],
        shares=_shares(point.profile, evaluation_share),
    )


def _other_batch_size(point: ScalePoint, result: Result) -> int | None:
    """A global batch size that a run logged, if the point was planned with another."""
    logged = {run.global_batch_size for run in result.runs} - {point.global_batch_size}
    return min(filter(None, logged), default=None) if point.global_batch_size else None


def _planned_point(plan: StudyPlan, point: Point, outcome: Outcome) -> ScalePoint:
    config, values = point.training, point.values
    has_sizes = any(key in values for key in SIZE_AXES)
    others = {key: value for key, value in values.items() if has_sizes and key not in SIZE_AXES}
    ignored = dict.fromkeys(["global_batch_size", "runs", "optimizer"], True)
    settings = config.benchmark.model_dump(exclude=ignored | FOUND_FILES["benchmark"])
    hardware = outcome.system.hardware if outcome.system else None
    fabric = fabric_of(outcome.rows, config.backend)
    latency = fabric.between_nodes_latency or fabric.in_node_latency
    return ScalePoint(
        name=point.name,
        values=values,
        line=name_of(others),
        recipe=digest([settings, config.launcher.env, config.device, hardware])[:16],
        benchmark=config.benchmark.name,
        nodes=config.nodes,
        ranks=config.ranks,
        global_batch_size=config.benchmark.global_batch_size,
        weak=bool(plan.scale and plan.scale.kind == "weak"),
        backend=config.backend,
        status="failed" if outcome.failure else "pending",
        hosts=outcome.hosts,
        system=outcome.system,
        bytes_sent_per_step=outcome.profile.bytes_sent if outcome.profile else None,
        busbw_bytes_per_s=fabric.busbw,
        latency_seconds=latency.seconds if latency else None,
        fabric=fabric,
        profile=outcome.profile,
        convergence=point.convergence,
    )


def _with_setup(point: ScalePoint, config: Config, profile: Profile) -> ScalePoint:
    """Add what the predictions need, and the performance of the profiled steps."""
    from trainbench.scaling.bench.point import performance_of
    from trainbench.scaling.predict.describe import in_samples, setup_of

    launch = profile.launch  # 0.2.0 did not record it
    return point.replace(
        setup=setup_of(config, point.system, launch.parameters if launch else None),
        convergence=in_samples(point.convergence, config),
        performance=launch and performance_of([launch], config, point.system, profile.step),
    )


def _with_throughput(point: ScalePoint, profile: Profile) -> ScalePoint:
    assert point.global_batch_size
    evaluation_s = profile.evaluation * point.global_batch_size / profile.evaluation_interval
    return point.replace(
        status="throughput",
        samples_per_s=point.global_batch_size / (profile.step + evaluation_s),
        repeats=[step + evaluation_s for step in profile.blocks],
        shares=_shares(profile, evaluation_s / (profile.step + evaluation_s)),
    )


def _shares(profile: Profile | None, evaluating: float) -> dict[str, float]:
    """Each part's share of the whole time, of which evaluation takes the share `evaluating`."""
    parts = profile.parts() if profile else {"training": 1.0}
    scale = (1 - evaluating) / sum(parts.values())
    return {name: seconds * scale for name, seconds in parts.items()} | {"evaluation": evaluating}


def findings_of_series(point: ScalePoint, result: Result) -> Iterator[Finding]:
    """The series' errors and warnings under the point's name, and a warning if it has no time."""
    for finding in result.findings:
        if finding.level != "note":
            yield finding.replace(file=" ".join(filter(None, [point.name, finding.file])))
    if point.status == "invalid" and (logged := _other_batch_size(point, result)):
        message = (
            f"It is left out, because it ran the global batch size {logged} instead of "
            f"{point.global_batch_size}. Make the command use $TRAINBENCH_GLOBAL_BATCH_SIZE."
        )
        yield error("batch_size", message, point.name)
    elif result.verdict != "invalid" and not point.samples_per_s:
        message = "It has no figures, because no converged run logs its sample count."
        yield warning("left_out", message, point.name)


def _profiled_stragglers(point: ScalePoint) -> Iterator[Finding]:
    if (profile := point.profile) and point.hosts:
        lags = lags_in_mean_step(profile.own_seconds(point.ranks), profile.step, point.hosts)
        for finding in stragglers([lags], on_gpus=point.backend == "nccl"):
            yield finding.replace(file=point.name)
