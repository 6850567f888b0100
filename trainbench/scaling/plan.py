"""The frozen plan of a study, and the record that each of its points leaves."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from trainbench.config.launcher import JobConfig, Resources
from trainbench.config.schema import Config
from trainbench.config.study import Net, Scale
from trainbench.core.findings import Finding
from trainbench.core.models import Frozen, Stored
from trainbench.data.cache import Prepared
from trainbench.jobs.plan import Origin
from trainbench.launch.system import System
from trainbench.network.spec import Link, Row
from trainbench.scaling.profile import Profile


class StudyOrigin(Origin):
    """The id, command line and MLflow experiment, which a study's plan and result both store."""

    experiment: str = "trainbench"

    def origin_fields(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in StudyOrigin.model_fields if name != "format"}


class Point(Frozen):
    values: dict[str, str]  # the point's value on each axis
    config: Config | JobConfig  # a network sweep has no benchmark
    data: Prepared | None = None
    convergence: list[tuple[int, float]] = Field(default_factory=list)  # the RCP curve

    @property
    def training(self) -> Config:
        assert isinstance(self.config, Config)
        return self.config

    @property
    def name(self) -> str:
        return name_of(self.values) or f"nodes={self.config.nodes}"


class StudyPlan(StudyOrigin):
    newest_format: ClassVar[int] = 2
    format: int = 2
    net: Net | None = None
    scale: Scale | None = None
    points: list[Point] = Field(min_length=1)
    sources: dict[str, str] = Field(default_factory=dict)  # the user's Python files

    @property
    def has_series(self) -> bool:
        return bool(self.scale and not self.scale.quick)


def allocation_for(points: Sequence[Point]) -> Resources:
    """The resources that every point fits into."""
    widest = max(points, key=lambda point: point.config.local_ranks).config
    return widest.resources.replace(nodes=max(point.config.nodes for point in points))


class Failure(Frozen):
    message: str
    exit_code: int


class Outcome(Stored):
    """What has been measured at a point apart from its series, as `point.json` holds it."""

    done: bool = False
    starts: int = 0  # how often a driver has begun this point
    failure: Failure | None = None
    hosts: list[str] = Field(default_factory=list)
    system: System | None = None
    files: dict[str, str] = Field(default_factory=dict)  # the fingerprints of the user's files
    rows: list[Row] = Field(default_factory=list)  # timings of collectives
    links: list[Link] = Field(default_factory=list)  # timings between pairs of nodes
    adapters: list[list[str]] = Field(default_factory=list)  # of each host, by local rank
    fabric_rows: list[Row] = Field(default_factory=list)  # timings inside and between the nodes
    findings: list[Finding] = Field(default_factory=list)  # what a sweep could not measure
    profile: Profile | None = None
    remark: str | None = None  # why the point has no profile


def name_of(values: dict[str, str]) -> str:
    return " ".join(f"{key.rpartition('.')[2]}={value}" for key, value in values.items())
