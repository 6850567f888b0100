"""The result of a network sweep, as it is stored in `net.json`."""

from collections.abc import Sequence

from pydantic import Field

from trainbench.core.findings import error
from trainbench.core.models import Frozen
from trainbench.launch.system import System
from trainbench.network.diagnosis import diagnose
from trainbench.network.fabric import Fabric, fabric_of
from trainbench.network.links import Pairwise
from trainbench.network.probe import endpoint_names, shortfall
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
    busbw_bytes_per_s: float | None  # of the largest all-reduce, which a tree may inflate
    fabric: Fabric | None = None  # 0.2.0 did not measure it
    ends: list[str] = Field(default_factory=list)  # hosts or ranks; a link has indices into this
    links: list[Link] = Field(default_factory=list)
    cross_rail_links: list[Link] = Field(default_factory=list)
    adapters: list[list[str]] = Field(default_factory=list)  # of each host, by local rank
    files: list[str] = Field(default_factory=list)  # the nccl-tests logs that it was read from
    failed_tests: list[FailedTest] = Field(default_factory=list)


class NetResult(StudyResult):
    file_name = "net.json"
    rows: list[Row]
    points: list[NetPoint]
    suspects: list[str] = Field(default_factory=list)  # hosts that findings blame, worst first

    def fabric(self, index: int) -> Fabric:
        """A point's links as they were measured, or else what its rows prove about them."""
        point = self.points[index]
        rows = (row for row in self.rows if row.point == index)
        return point.fabric or fabric_of(list(rows), point.backend)


def net_result(plan: StudyPlan, outcomes: Sequence[Outcome]) -> NetResult:
    assert plan.net
    with_all_rows = [each.replace(rows=each.rows + each.fabric_rows) for each in outcomes]
    points, suspects, findings = [], [], list(outcome_findings(plan, with_all_rows))
    for point, outcome in zip(plan.points, outcomes, strict=True):
        config, name = point.config, name_of(point.values)
        ends = endpoint_names(outcome.hosts, config.ranks) if outcome.links else []
        pairwise = Pairwise(ends, outcome.links, outcome.adapters, outcome.findings)
        diagnosis = diagnose(pairwise, plan.net.slow)
        suspects += diagnosis.suspects
        findings += [finding.replace(file=name or None) for finding in diagnosis.findings]
        fabric = fabric_of(outcome.fabric_rows or outcome.rows, config.backend)
        # Release 0.2.0 did not time the links, so min_busbw is checked against its all-reduce.
        rate = fabric.busbw if outcome.fabric_rows else bus_bandwidth(outcome.rows)
        required = config.launcher.min_busbw
        if required and outcome.done and config.ranks > 1 and (rate or 0) < required:
            findings.append(error("min_busbw", f"{shortfall(fabric, required)}.", name or None))
        points.append(
            NetPoint(
                name=point.name,
                values=point.values,
                nodes=config.nodes,
                ranks=config.ranks,
                backend=config.backend,
                hosts=outcome.hosts,
                system=outcome.system,
                busbw_bytes_per_s=bus_bandwidth(outcome.rows),
                fabric=fabric if outcome.fabric_rows else None,
                ends=ends,
                links=[link for link in outcome.links if not link.rail_shift],
                cross_rail_links=[link for link in outcome.links if link.rail_shift],
                adapters=outcome.adapters,
            )
        )
    rows = [row.replace(point=i) for i, outcome in enumerate(outcomes) for row in outcome.rows]
    fields: dict[str, object] = {"rows": rows, "points": points, "findings": findings}
    fields["suspects"] = list(dict.fromkeys(suspects))
    return NetResult.model_validate(plan.origin_fields() | status_fields(outcomes) | fields)
