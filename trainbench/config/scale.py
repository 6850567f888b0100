"""The keys of `trainbench scale`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from trainbench.config.net import Listed
from trainbench.config.units import Rate
from trainbench.core.models import Frozen

MAX_PREDICTED_NODES = 2**20


class Scale(Frozen):
    kind: Literal["strong", "weak"] = "strong"  # weak: the global batch grows with the ranks
    quick: bool = False
    profile_s: PositiveFloat = 6
    predict: Listed[Annotated[int, Field(ge=1, le=MAX_PREDICTED_NODES)]] = Field(
        default_factory=list
    )
    bandwidths: Listed[Rate] = Field(default_factory=list, max_length=8)
    worth: float = Field(default=1.25, ge=1, le=2)  # the speed-up that doubling the nodes must buy
