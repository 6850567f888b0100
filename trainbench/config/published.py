"""What a wrapped benchmark keeps of the published result that it reproduces."""

from bisect import bisect_left
from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, FiniteFloat, model_validator

from trainbench.config.launcher import Text
from trainbench.core.models import Frozen

Amount = Annotated[FiniteFloat, Field(gt=0)]


class Published(Frozen):
    """`trainbench reproduce` writes these keys."""

    name: Text = Field(description="The published result, as SUBMITTER/SYSTEM.")
    score_seconds: Amount = Field(description="Its score.")
    samples: Amount = Field(description="The mean samples of the runs behind that score.")
    evaluations: list[tuple[Amount, Amount, FiniteFloat]] = Field(
        min_length=1,
        description="The samples, median seconds and median quality at each of its evaluations.",
    )
    system: dict[str, Text] = Field(
        default_factory=dict, description="Facts from its system description."
    )
    logged: dict[str, bool | int | float | str] = Field(
        default_factory=dict, description="The hyperparameters in its logs."
    )
    env: dict[str, Text] = Field(
        default_factory=dict, description="The variables that its config script sets."
    )

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if any(a[0] >= b[0] or a[1] >= b[1] for a, b in pairwise(self.evaluations)):
            raise ValueError("needs evaluations whose samples and seconds both increase")
        return self

    def seconds_at(self, samples: float) -> float:
        """The time from run_start to this many samples, which is linear between evaluations."""
        return _on_line([(0.0, 0.0), *(each[:2] for each in self.evaluations)], samples)

    def quality_at(self, samples: float) -> float:
        """The quality at this many samples. Outside the evaluations, it is the nearest one's."""
        points = [(each[0], each[2]) for each in self.evaluations]
        return _on_line([(0.0, points[0][1]), *points], min(samples, points[-1][0]))

    def slowdown(self, samples: float, seconds: float) -> float:
        """A run's time per sample, divided by that of the same stretch of the published runs."""
        return seconds / self.seconds_at(samples)


def _on_line(points: list[tuple[float, float]], x: float) -> float:
    """Interpolate between the points, and extend the last segment beyond them."""
    index = min(max(bisect_left(points, x, key=lambda point: point[0]), 1), len(points) - 1)
    (left, earlier), (right, later) = points[index - 1 : index + 1]
    return earlier + (later - earlier) * (x - left) / (right - left)
