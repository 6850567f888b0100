"""What the ranks of `bench` are given and return. The driver imports it, so it imports no torch."""

from statistics import fmean

from trainbench.config.schema import Config
from trainbench.core.models import Frozen

MEASURE = "trainbench.scaling.bench.timing:measure"
# Ranks print these lines for the driver, which meters the GPUs' energy between the first two.
START_MARK, STOP_MARK, OOM_MARK = "@bench start", "@bench stop", "@bench oom"


class LaunchSpec(Frozen):
    config: Config
    steps: int | None = None  # by default it depends on how long a step takes


class Launch(Frozen):
    """The timed steps of one set of fresh processes."""

    seconds: list[float]  # of each step
    warm_up_steps: int
    is_settled: bool  # whether the step time had stopped drifting
    skipped_steps: int = 0  # steps without an optimiser update, after an overflow in fp16
    is_loss_finite: bool = True
    peak_memory_bytes: int  # the highest of any rank
    parameters: int
    tokens_per_sample: int | None = None
    flops_per_sample: float | None = None

    @property
    def step_seconds(self) -> float:
        return fmean(self.seconds)
