"""A scaling result from what was measured before: studies, series and published results."""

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
from trainbench.scaling.plan import Heading
from trainbench.scaling.point import ScalePoint
from trainbench.scaling.result import ScaleResult, findings_of_series, scale_result, with_series
from trainbench.scaling.study import Study
from trainbench.series.job import Series


def gathered(
    heading: Heading, scale: Scale, paths: Sequence[Path], ruleset: str | None
) -> ScaleResult:
    points: list[ScalePoint] = []
    audited: list[tuple[ScalePoint, Result]] = []
    findings: list[Finding] = []
    places = list(dict.fromkeys(path.absolute() for path in paths))
    common, worst = Path(commonpath([place.parent for place in places])), 0
    for path in places:
        if Study(path).plan_file.exists():
            study = _of_study(Study(path), f"{path.relative_to(common)} " * (len(places) > 1))
            points += study.points
            findings += study.findings
            worst = max(worst, study.failure_code)
        else:
            found = list(_audited(path, common, ruleset))
            audited += [one for one in found if not isinstance(one, Finding)]
            findings += [one for one in found if isinstance(one, Finding)]
    sizes = Counter(line for line, _ in {(point.line, point.ranks) for point, _ in audited})
    points += [point for point, _ in audited if sizes[point.line] > 1]
    if not points:
        why = f" {findings[0].file}: {findings[0].message}" if findings else ""
        raise BadInput(
            "Nothing here can be compared. That takes a study, or results of one benchmark, "
            f"division, submitter and accelerator at two sizes or more.{why}"
        )
    for point, result in audited:
        if sizes[point.line] == 1:
            message = f"Left out: there is no result of another size for {point.line}."
            findings.append(warning("left_out", message, point.name))
        else:  # another's invalid result has no time here, and does not make the study fail
            findings += [one.replace(level="warning") for one in findings_of_series(point, result)]
    if len(quick := {point.status == "throughput" for point in points if point.samples_per_s}) > 1:
        raise BadInput("Some of these measured throughput and some time to train. Give one kind.")
    points.sort(key=lambda point: (point.line, point.ranks))
    standing = {"findings": findings, "failure_code": worst}
    return scale_result(heading, scale.replace(quick=any(quick)), points, standing)


def _of_study(study: Study, prefix: str) -> ScaleResult:
    result = study.result()
    if not isinstance(result, ScaleResult):
        raise BadInput(f"{study.path} is a network sweep, and has no training in it.")
    points = [
        point.replace(name=prefix + point.name, line=(prefix + point.line).strip())
        for point in result.points
    ]
    findings = [
        finding.replace(file=(prefix + (finding.file or "")).strip() or None)
        for finding in result.findings
        if finding.code != "no_prediction"  # that is decided anew
    ]
    return result.replace(points=points, findings=findings)


def _audited(
    path: Path, common: Path, ruleset: str | None
) -> Iterator[tuple[ScalePoint, Result] | Finding]:
    for result in audit(path, ruleset):
        place = path / result.path
        try:
            point = (
                _of_series(place, common)
                if Series(place).plan_file.exists()
                else _of_set(place, result)
            )
        except (OSError, ValueError, KeyError, BadInput) as problem:
            yield warning("left_out", f"Its size is not known: {problem}.", str(place))
            continue
        yield with_series(point, result), result


def _of_series(place: Path, common: Path) -> ScalePoint:
    series = Series(place)
    config, system = series.config, next((a.system for a in series.attempts() if a.system), None)
    hardware = system.hardware if system else {}
    subject = identity_of(config).subject[:8]
    benchmark, device = config.benchmark, hardware.get("gpu") or hardware.get("cpu")
    return ScalePoint(
        name=str(place.relative_to(common)),
        line=f"{benchmark.name} ({subject}) on {device}, {benchmark.division}",
        benchmark=benchmark.name,
        nodes=config.nodes,
        ranks=config.ranks,
        status="pending",
    )


def _of_set(place: Path, result: Result) -> ScalePoint:
    if not (file := tree.system_file_of(place)):
        raise ValueError("it is neither a series nor in a submitter's tree")
    system = tree.read_object(file)
    nodes, each = (int(system[key]) for key in ("number_of_nodes", "accelerators_per_node"))
    if nodes < 1:
        raise ValueError(f"number_of_nodes is {nodes}")
    who = f"{file.parents[1].name}, {system['accelerator_model_name']}"
    return ScalePoint(
        name=file.stem,
        line=f"{result.benchmark}: {who}, {result.division}",
        benchmark=result.benchmark,
        nodes=nodes,
        ranks=nodes * max(each, 1),
        status="pending",
    )
