"""`scale --from`: a scaling result from earlier studies, series and published results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from os.path import commonpath
from pathlib import Path

from trainbench.audit import tree
from trainbench.audit.auditor import audit
from trainbench.config.identity import identity_of
from trainbench.config.study import Scale
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning
from trainbench.rules.result import Result
from trainbench.scaling.plan import StudyOrigin
from trainbench.scaling.point import ScalePoint
from trainbench.scaling.result import (
    ScaleResult,
    findings_of_series,
    scale_result,
    with_forecasts,
    with_series,
)
from trainbench.scaling.same_work import separate_series
from trainbench.scaling.study import Study
from trainbench.series.job import Series


def combine_results(
    origin: StudyOrigin, scale: Scale, paths: Sequence[Path], ruleset: str | None
) -> ScaleResult:
    """Turn the results at `paths` into points, and compare those that differ only in size."""
    points: list[ScalePoint] = []
    audited: list[tuple[ScalePoint, Result]] = []
    findings: list[Finding] = []
    folders = list(dict.fromkeys(path.absolute() for path in paths))
    common_parent, failure_code = Path(commonpath([folder.parent for folder in folders])), 0
    for path in folders:
        if Study(path).plan_file.exists():
            prefix = f"{path.relative_to(common_parent)} " if len(folders) > 1 else ""
            study = _study_result(Study(path), prefix)
            points += study.points
            findings += study.findings
            failure_code = max(failure_code, study.failure_code)
        else:
            found = list(_audited_points(path, common_parent, ruleset))
            audited += [item for item in found if not isinstance(item, Finding)]
            findings += [item for item in found if isinstance(item, Finding)]
    own = (Series(common_parent / point.name) for point, _ in audited)
    series = {i: (one, audited[i][1]) for i, one in enumerate(own) if one.plan_file.exists()}
    separated, unlike = separate_series([point for point, _ in audited], series, is_study=False)
    audited = [(point, result) for point, (_, result) in zip(separated, audited, strict=True)]
    findings = [*unlike, *findings]
    sizes_per_line = Counter(
        line for line, _ in {(point.line, point.ranks) for point, _ in audited}
    )
    points += [point for point, _ in audited if sizes_per_line[point.line] > 1]
    if not points:
        why = f" {findings[0].file}: {findings[0].message}" if findings else ""
        raise BadInput(
            "Nothing here can be compared. That takes a study, or results of one benchmark, "
            f"division, submitter and accelerator at two sizes or more.{why}"
        )
    for point, result in audited:
        if sizes_per_line[point.line] == 1:
            message = f"Left out: there is no result of another size for {point.line}."
            findings.append(warning("left_out", message, point.name))
        else:  # an invalid result that was measured elsewhere must not fail this command
            findings += [f.replace(level="warning") for f in findings_of_series(point, result)]
    is_throughput = {point.status == "throughput" for point in points if point.samples_per_s}
    if len(is_throughput) > 1:
        raise BadInput("Some of these measured throughput and some time to train. Give one kind.")
    points.sort(key=lambda point: (point.line, point.ranks))
    status = {"findings": findings, "failure_code": failure_code}
    scale = scale.replace(quick=any(is_throughput))
    return with_forecasts(scale_result(origin, scale, points, status))


def _study_result(study: Study, prefix: str) -> ScaleResult:
    result = study.measured()
    if not isinstance(result, ScaleResult):
        raise BadInput(f"{study.path} is a network sweep, and has no training in it.")
    points = [
        point.replace(name=prefix + point.name, line=(prefix + point.line).strip())
        for point in result.points
    ]
    findings = [
        finding.replace(file=(prefix + (finding.file or "")).strip() or None)
        for finding in result.findings
    ]
    return result.replace(points=points, findings=findings)


def _audited_points(
    path: Path, common_parent: Path, ruleset: str | None
) -> Iterator[tuple[ScalePoint, Result] | Finding]:
    for result in audit(path, ruleset):
        folder = path / result.path
        try:
            is_series = Series(folder).plan_file.exists()
            point = (
                _series_point(folder, common_parent)
                if is_series
                else _submission_point(folder, result)
            )
        except (OSError, ValueError, KeyError, BadInput) as problem:
            yield warning("left_out", f"Its size is not known: {problem}.", str(folder))
            continue
        yield with_series(point, result), result


def _series_point(folder: Path, common_parent: Path) -> ScalePoint:
    series = Series(folder)
    config, system = series.config, next((a.system for a in series.attempts() if a.system), None)
    hardware = system.hardware if system else {}
    benchmark_hash = identity_of(config).subject[:8]
    benchmark, device = config.benchmark, hardware.get("gpu") or hardware.get("cpu")
    return ScalePoint(
        name=str(folder.relative_to(common_parent)),
        line=f"{benchmark.name} ({benchmark_hash}) on {device}, {benchmark.division}",
        benchmark=benchmark.name,
        nodes=config.nodes,
        ranks=config.ranks,
        status="pending",  # `with_series` replaces this with the verdict
    )


def _submission_point(folder: Path, result: Result) -> ScalePoint:
    if not (file := tree.system_file_of(folder)):
        raise ValueError("it is neither a series nor in a submitter's tree")
    system = tree.read_object(file)
    nodes, per_node = (int(system[key]) for key in ("number_of_nodes", "accelerators_per_node"))
    if nodes < 1:
        raise ValueError(f"number_of_nodes is {nodes}")
    label = f"{file.parents[1].name}, {system['accelerator_model_name']}"
    return ScalePoint(
        name=file.stem,
        line=f"{result.benchmark}: {label}, {result.division}",
        benchmark=result.benchmark,
        nodes=nodes,
        ranks=nodes * max(per_node, 1),
        status="pending",  # `with_series` replaces this with the verdict
    )
