"""The keys that only `accept` has."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from trainbench.core.models import Frozen

SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
MAX_DURATION_DAYS = 30


def parse_duration(value: Any) -> Any:
    """Seconds. Typed text needs a unit; a number is a value that was parsed before."""
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h|d)", value)):
        raise ValueError(f"{value!r} is not a duration with a unit, such as 30min, 8h or 2d")
    if (seconds := float(found[1]) * SECONDS[found[2]]) > MAX_DURATION_DAYS * SECONDS["d"]:
        raise ValueError(f"a burn-in may last at most {MAX_DURATION_DAYS} days")
    return seconds


Duration = Annotated[float, BeforeValidator(parse_duration)]


class AcceptOptions(Frozen):
    duration: Duration | None = Field(
        None, description="Repeat all checks for this long as a burn-in, such as `8h`."
    )
    expected: Path | None = Field(
        None, description="Your table of expected figures, or an earlier acceptance's folder."
    )
    storage: Path | None = Field(
        None, description="A writable folder on the data's file system, by default the data cache."
    )
    tolerance: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="How much slower than its peers a device may be: 0.1 on GPUs, 0.3 on CPUs.",
    )
