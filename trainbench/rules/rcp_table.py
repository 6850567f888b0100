"""An RCP table: how many samples reference runs took to converge, by batch size."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt, field_validator

from trainbench.models import Frozen, Stored, digest

Count = Annotated[int | float, Field(gt=0, allow_inf_nan=False)]


class RcpPoint(Frozen):
    batch_size: PositiveInt
    counts: list[Count] = Field(min_length=3)
    provenance: dict[str, Any] = Field(default_factory=dict)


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
