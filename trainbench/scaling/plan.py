"""What is fixed about a study before anything starts, and what each of its points leaves."""

from pydantic import Field

from trainbench.config.schema import Config
from trainbench.config.study import Net, Scale
from trainbench.core.models import Frozen, Stored
from trainbench.data.cache import Prepared
from trainbench.network.spec import Link, Row
from trainbench.scaling.profile import Profile
from trainbench.series.attempt import System
from trainbench.series.plan import Origin


class Heading(Origin):
    """What a study's plan and its results both say of it."""

    experiment: str = "trainbench"

    def heading(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in Heading.model_fields}


class Point(Frozen):
    values: dict[str, str]  # of the axes
    config: Config
    data: Prepared | None = None
    convergence: list[tuple[int, float]] = Field(default_factory=list)  # the RCP curve

    @property
    def name(self) -> str:
        return name_of(self.values) or f"nodes={self.config.nodes}"


class StudyPlan(Heading):
    net: Net | None = None
    scale: Scale | None = None
    points: list[Point] = Field(min_length=1)
    sources: dict[str, str] = Field(default_factory=dict)  # the user's Python files

    @property
    def has_series(self) -> bool:
        return bool(self.scale and not self.scale.quick)


class Failure(Frozen):
    message: str
    exit_code: int


class Outcome(Stored):
    """What has been measured at a point, beside its series."""

    done: bool = False
    starts: int = 0
    failure: Failure | None = None
    hosts: list[str] = Field(default_factory=list)
    system: System | None = None
    files: dict[str, str] = Field(default_factory=dict)  # the fingerprints of the user's
    rows: list[Row] = Field(default_factory=list)
    links: list[Link] = Field(default_factory=list)
    profile: Profile | None = None
    remark: str | None = None


def name_of(values: dict[str, str]) -> str:
    return " ".join(f"{key.rpartition('.')[2]}={value}" for key, value in values.items())
