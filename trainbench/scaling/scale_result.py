"""What `scale.json` holds."""

from collections.abc import Sequence
from typing import Any, Literal

from trainbench.config.scale import Scale
from trainbench.core.findings import Finding
from trainbench.scaling.forecast import Forecast, forecasts
from trainbench.scaling.plan import Heading
from trainbench.scaling.point import Measured
from trainbench.scaling.split import compared
from trainbench.scaling.standing import StudyResult


class ScaleResult(StudyResult):
    file_name = "scale.json"
    measure: Literal["time_to_train", "throughput"]
    scale: Scale
    points: list[Measured]
    forecasts: list[Forecast]


def scale_result(
    heading: Heading, scale: Scale, points: Sequence[Measured], standing: dict[str, Any]
) -> ScaleResult:
    points = compared(points)
    predicted = list(forecasts(points, scale))
    findings = [*standing["findings"], *(one for one in predicted if isinstance(one, Finding))]
    fields = {
        "measure": "throughput" if scale.quick else "time_to_train",
        "scale": scale,
        "points": points,
        "forecasts": [one for one in predicted if isinstance(one, Forecast)],
        "findings": findings,
    }
    return ScaleResult.model_validate(heading.heading() | standing | fields)
