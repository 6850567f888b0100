"""The frozen plan of `bench`, and what it stores of each point as it measures."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

from pydantic import Field

from trainbench.config.bench import SHORT_KEYS, Procedure
from trainbench.config.schema import Config
from trainbench.core.models import Frozen, Stored, deep_merge
from trainbench.disturbance.monitoring import Monitoring
from trainbench.launch.protocol import Metered
from trainbench.launch.system import System
from trainbench.scaling.bench.search import Settings
from trainbench.scaling.bench.spec import Launch
from trainbench.scaling.plan import Failure, Point, StudyOrigin


class PlannedPoint(Point):
    overrides: list[str]  # those that make this point, as both `bench` and `run` take them
    fixed: list[str] = Field(default_factory=list)  # the keys that `tune=true` must not change
    parameters: int | None = None  # counted before the start, if this machine can build the model
    samples_to_target: float | None = None  # if an RCP covers this work and its batch size


class BenchPlan(StudyOrigin):
    procedure: Procedure
    points: list[PlannedPoint] = Field(min_length=1)
    sources: dict[str, str] = Field(default_factory=dict)  # the user's Python files


class Measurement(Frozen):
    """The outcome of one launch: its timed steps, or why it has none."""

    settings: Settings = Field(default_factory=dict)  # what `tune=true` chose for it
    launch: Launch | None = None
    is_oom: bool = False
    message: str | None = None  # why there is no launch
    hosts: list[str] = Field(default_factory=list)
    system: System | None = None
    variables: dict[str, str] = Field(default_factory=dict)  # hashes of those that the code reads
    power: list[Metered] = Field(default_factory=list)  # of each node's GPUs, in the timed steps
    # This can be large, so it is stored in a file of its own.
    monitoring: Monitoring | None = Field(default=None, exclude=True)


class Measurements(Stored):
    """All that has been measured at a point, as `points/N.json` holds it."""

    trials: list[Measurement] = Field(default_factory=list)  # those of `tune=true`
    winner: Settings | None = None  # set when the search has ended
    repeats: list[Measurement] = Field(default_factory=list)  # the launches behind the figure
    failure: Failure | None = None

    @property
    def has_ended_early(self) -> bool:
        return bool(self.failure) or any(repeat.is_oom for repeat in self.repeats)


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """The config with other values for some dotted keys. It raises BadInput for a bad value."""
    from trainbench.config.compose import validated  # Hydra is slow to import

    tree = config.model_dump()
    for key, value in settings.items():
        change = reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)
        tree = deep_merge(tree, change)
    return validated(Config, tree)


def as_text(value: object) -> str:
    """A value as it is typed in an override."""
    return "null" if value is None else str(value).lower()


def values_of(settings: Settings) -> dict[str, str]:
    """Tuned settings as the values of a point. A setting that is left to its default is omitted."""
    short = {full: key for key, full in SHORT_KEYS.items()}
    chosen = {key: value for key, value in settings.items() if value is not None}
    return {short.get(key, key): as_text(value) for key, value in chosen.items()}
