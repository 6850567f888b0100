"""The keys of `trainbench net`."""

from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from trainbench.config.units import Size
from trainbench.core.models import Frozen

MAX_LISTED = 1000
MAX_ITERATIONS = 100_000

Collective = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_receive"
]
COLLECTIVES: tuple[Collective, ...] = get_args(Collective)


def _split(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return list(dict.fromkeys(word.strip(" '\"") for word in value.strip("[]").split(",")))


T = TypeVar("T")
Listed = Annotated[list[T], BeforeValidator(_split), Field(max_length=MAX_LISTED)]


class Sweep(Frozen):
    """Without `sizes`, messages grow to `max_size` or, without that, until they take long."""

    collectives: Listed[Collective] = Field(default=list(COLLECTIVES), min_length=1)
    sizes: Listed[Size] = Field(default_factory=list)
    min_size: Size = 1024
    max_size: Size | None = None
    factor: int = Field(default=4, ge=2)
    warmups: int = Field(default=2, ge=1, le=MAX_ITERATIONS)
    iterations: int | None = Field(default=None, ge=1, le=MAX_ITERATIONS)
    budget_s: PositiveFloat = 0.25  # of each size, which sets the iterations

    @model_validator(mode="after")
    def _sizes_rise(self) -> Self:
        if self.max_size and self.max_size < self.min_size:
            raise ValueError(f"max_size is below min_size, which is {self.min_size}")
        return self


class Net(Sweep):
    pairs: bool = True
    pair_rounds: int = Field(default=15, ge=1)  # how many partners each node meets
    pair_size: Size | None = None
    slow: float = Field(default=0.7, gt=0, lt=1)  # of the typical link's bandwidth
