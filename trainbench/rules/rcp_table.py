"""An RCP table: how many samples reference runs took to converge, by batch size."""

import math
from typing import Annotated, Any

from pydantic import Field, PositiveInt, field_validator

from trainbench.core.models import Frozen, Stored, digest

Count = Annotated[int | float, Field(gt=0, allow_inf_nan=False)]
FEWEST_RUNS = 3  # the fastest and the slowest are dropped
# A key of the provenance and not a field, so that earlier releases can read a shared store.
INTERVAL_KEY = "samples_between_evaluations"


class RcpPoint(Frozen):
    batch_size: PositiveInt
    counts: list[Count] = Field(min_length=FEWEST_RUNS)
    provenance: dict[str, Any] = Field(default_factory=dict)

    @property
    def eval_interval(self) -> float:
        """The steps in which the counts come. 0 if it is not recorded, as in official tables."""
        interval = self.provenance.get(INTERVAL_KEY)
        return interval if isinstance(interval, int | float) and 0 < interval < math.inf else 0

    @property
    def seeds(self) -> list[int]:
        """One for each count, or none at all if the point does not record them."""
        seeds = self.provenance.get("seeds")
        if not isinstance(seeds, list) or len(seeds) != len(self.counts):
            return []
        return seeds if all(isinstance(seed, int) for seed in seeds) else []

    @property
    def series(self) -> list[dict[str, Any]]:
        """The provenance of each series of reference runs that the point pools."""
        match self.provenance.get("series"):
            case [*series] if series and all(isinstance(s, dict) and "seeds" in s for s in series):
                return series
        return [self.provenance]


class RcpTable(Stored):
    benchmark: str
    # What the table is valid for: a digest of model, data and target, or "mlperf-<ruleset>".
    subject: str
    model_parameters: int | None = None
    points: list[RcpPoint] = Field(min_length=1)

    @field_validator("points")
    @classmethod
    def _in_order(cls, points: list[RcpPoint]) -> list[RcpPoint]:
        sizes = [point.batch_size for point in points]
        if repeated := {size for size in sizes if sizes.count(size) > 1}:
            raise ValueError(f"batch size {min(repeated)} stands more than once")
        return sorted(points, key=lambda point: point.batch_size)

    @property
    def digest(self) -> str:
        # Leaving out defaults keeps the hash of a stored table when a later release adds a field.
        return digest(self.model_dump(exclude_defaults=True))

    @property
    def batch_sizes(self) -> list[int]:
        return [point.batch_size for point in self.points]

    def point_at(self, batch_size: int | None) -> RcpPoint | None:
        return next((point for point in self.points if point.batch_size == batch_size), None)
