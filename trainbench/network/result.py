"""The result of a network sweep, as it is stored in `net.json`."""

from collections.abc import Sequence

from pydantic import Field

from trainbench.config.units import both_units
from trainbench.core.findings import error
from trainbench.core.models import Frozen
from trainbench.launch.system import System
from trainbench.network.links import diagnose
from trainbench.network.probe import endpoint_names
from trainbench.network.spec import FailedTest, Link, Row, bus_bandwidth
from trainbench.scaling.plan import Outcome, StudyPlan, name_of
from trainbench.scaling.result import StudyResult, outcome_findings, status_fields


class NetPoint(Frozen):
    name: str
    values: dict[str, str] = Field(default_factory=dict)  # the value of each axis
    nodes: int
    ranks: int
    backend: str
    hosts: list[str]
    system: System | None = None
    busbw_bytes_per_s: float | None  # of the largest all-reduce
    ends: list[str] = Field(default_factory=list)  # hosts or ranks; a link has indices into this
    links: list[Link] = Field(default_factory=list)
    files: list[str] = Field(default_factory=list)  # the nccl-tests logs that it was read from
    failed_tests: list[FailedTest] = Field(default_factory=list)


class NetResult(StudyResult):
    file_name = "net.json"
    rows: list[Row]
    points: list[NetPoint]


def net_result(plan: StudyPlan, outcomes: Sequence[Outcome]) -> NetResult:
    assert plan.net
    points, findings = [], list(outcome_findings(plan, outcomes))
    for point, outcome in zip(plan.points, outcomes, strict=True):
        config, name = point.config, name_of(point.values)
        ends = endpoint_names(outcome.hosts, config.ranks) if outcome.links else []
        slow = diagnose(outcome.links, ends, plan.net.slow)
        findings += [finding.replace(file=name or None) for finding in slow]
        rate, required = bus_bandwidth(outcome.rows), config.launcher.min_busbw
        if required and outcome.done and config.ranks > 1 and (rate or 0) < required:
            found = f"is {both_units(rate)}" if rate else "was not measured"
            message = f"The all-reduce bus bandwidth {found}, and launcher.min_busbw asks for "
            findings.append(error("min_busbw", f"{message}{both_units(required)}.", name or None))
        points.append(
            NetPoint(
                name=point.name,
                values=point.values,
                nodes=config.nodes,
                ranks=config.ranks,
                backend=config.backend,
                hosts=outcome.hosts,
                system=outcome.system,
                busbw_bytes_per_s=rate,
                ends=ends,
                links=outcome.links,
            )
        )
    rows = [row.replace(point=i) for i, outcome in enumerate(outcomes) for row in outcome.rows]
    fields = {"rows": rows, "points": points, "findings": findings}
    return NetResult.model_validate(plan.origin_fields() | status_fields(outcomes) | fields)
