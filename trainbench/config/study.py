"""The options of a study: the keys under `net.` and `scale.`."""

from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from trainbench.config.units import Rate, Size
from trainbench.core.models import Frozen

MAX_LISTED = 1000
MAX_ITERATIONS = 100_000
MAX_PREDICTED_NODES = 2**20

Collective = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_receive"
]
COLLECTIVES: tuple[Collective, ...] = get_args(Collective)


def _split(value: Any) -> Any:
    """Read `a,b` or `[a,b]` from the command line as a list without repeats."""
    if not isinstance(value, str):
        return value
    return list(dict.fromkeys(word.strip(" '\"") for word in value.strip("[]").split(",")))


T = TypeVar("T")
Listed = Annotated[list[T], BeforeValidator(_split), Field(max_length=MAX_LISTED)]


class Sweep(Frozen):
    """A sweep of collectives over message sizes.

    Unless `sizes` lists them, the sizes grow up to `max_size`, or else until a call takes too long.
    """

    collectives: Listed[Collective] = Field(default=list(COLLECTIVES), min_length=1)
    sizes: Listed[Size] = Field(default_factory=list)
    min_size: Size = 1024
    max_size: Size | None = None
    factor: int = Field(default=4, ge=2)
    warmups: int = Field(default=2, ge=1, le=MAX_ITERATIONS)
    iterations: int | None = Field(default=None, ge=1, le=MAX_ITERATIONS)
    budget_s: PositiveFloat = 0.25  # the time for each size, which sets the iterations

    @model_validator(mode="after")
    def _check_size_range(self) -> Self:
        if self.max_size and self.max_size < self.min_size:
            raise ValueError(f"max_size is below min_size, which is {self.min_size}")
        return self


class Net(Sweep):
    pairs: bool = True
    pair_rounds: int = Field(default=15, ge=1)  # how many other nodes each node is paired with
    pair_size: Size | None = None
    slow: float = Field(default=0.7, gt=0, lt=1)  # as a share of the typical link's bandwidth


class Scale(Frozen):
    kind: Literal["strong", "weak"] = "strong"  # weak: the global batch grows with the ranks
    quick: bool = False
    profile_s: PositiveFloat = 6
    predict: Listed[Annotated[int, Field(ge=1, le=MAX_PREDICTED_NODES)]] = Field(
        default_factory=list
    )
    bandwidths: Listed[Rate] = Field(default_factory=list, max_length=8)
    worth: float = Field(default=1.25, ge=1, le=2)  # the speed-up that justifies twice the nodes
