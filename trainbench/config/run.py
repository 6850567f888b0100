"""The description of a run that each rank receives in an environment variable."""

from trainbench.config.benchmark import Target
from trainbench.core.models import Frozen

VARIABLE = "TRAINBENCH_RUN"


class RunSpec(Frozen):
    benchmark: str
    division: str
    target: Target | None
    seed: int
    global_batch_size: int | None
    init_limit_s: float
