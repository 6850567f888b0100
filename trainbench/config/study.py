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

    collectives: Listed[Collective] = Field(
        list(COLLECTIVES), min_length=1, description="The collectives to time."
    )
    sizes: Listed[Size] = Field(
        default_factory=list, description="Message sizes, instead of a range of sizes."
    )
    min_size: Size = Field(1024, description="The smallest message.")
    max_size: Size | None = Field(
        None, description="The largest message; by default it depends on speed and memory."
    )
    factor: int = Field(4, ge=2, description="The ratio between successive sizes.")
    warmups: int = Field(2, ge=1, le=MAX_ITERATIONS, description="Untimed iterations per size.")
    iterations: int | None = Field(
        None, ge=1, le=MAX_ITERATIONS, description="Iterations per size, if not by `budget_s`."
    )
    budget_s: PositiveFloat = Field(0.25, description="The time to spend on each size.")

    @model_validator(mode="after")
    def _check_size_range(self) -> Self:
        if self.max_size and self.max_size < self.min_size:
            raise ValueError(f"max_size is below min_size, which is {self.min_size}")
        return self


class Net(Sweep):
    pairs: bool = Field(
        True,
        description="Whether to look for slow nodes and adapters, at the largest node count.",
    )
    pair_rounds: int = Field(15, ge=1, description="How many partners each node is tested with.")
    pair_size: Size | None = Field(
        None, description="The message for pairs: by default 4M per node on CPUs, and 256M per GPU."
    )
    slow: float = Field(
        0.7, gt=0, lt=1, description="A link is slow below this share of the typical one."
    )


class Scale(Frozen):
    kind: Literal["strong", "weak"] = Field(
        "strong",
        description="`weak` grows the batch with the ranks. The smallest point has the set batch.",
    )
    quick: bool = Field(False, description="Only profile, which measures throughput alone.")
    profile_s: PositiveFloat = Field(
        6, description="About how long to profile a point, besides its warm-up and an evaluation."
    )
    predict: Listed[Annotated[int, Field(ge=1, le=MAX_PREDICTED_NODES)]] = Field(
        default_factory=list,
        description="Node counts to predict, besides the powers of two up to 1,024.",
    )
    bandwidths: Listed[Rate] = Field(
        default_factory=list,
        max_length=8,
        description="Bandwidths per node to predict for; by default 2 and 4 times the measured.",
    )
    worth: float = Field(
        1.25, ge=1, le=2, description="The speed-up at which doubling the nodes is worthwhile."
    )
