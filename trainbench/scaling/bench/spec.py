"""What the ranks of `bench` are given and return. The driver imports it, so it imports no torch."""

import re
from pathlib import Path
from statistics import fmean

from trainbench.config.schema import Config
from trainbench.core.models import Frozen
from trainbench.launch.sysfs import text_of
from trainbench.training.spec import RankSteps

MEASURE = "trainbench.scaling.bench.timing:measure"
COUNT_PARAMETERS = "trainbench.scaling.bench.timing:count_parameters"
OOM_KILLS = "trainbench.scaling.bench.spec:oom_kills"
VMSTAT = Path("/proc/vmstat")
# Ranks print these lines for the driver, which meters the nodes between the first two.
START_MARK, STOP_MARK, OOM_MARK = "@bench start", "@bench stop", "@bench oom"


class LaunchSpec(Frozen):
    config: Config
    steps: int | None = None  # by default it depends on how long a step takes
    is_trial: bool = False  # a trial of `tune=true` times fewer steps by default
    counts_flops: bool = True  # all launches of a point have the same FLOPs, so only one counts


class Launch(Frozen):
    """The timed steps of one set of fresh processes."""

    seconds: list[float]  # of each step
    warm_up_steps: int
    is_settled: bool  # whether the step time had stopped drifting
    skipped_steps: int = 0  # steps without an optimiser update, after the gradients overflowed
    is_loss_finite: bool = True
    peak_memory_bytes: int  # the highest of any rank
    parameters: int
    tokens_per_sample: int | None = None
    flops_per_sample: float | None = None

    @property
    def step_seconds(self) -> float:
        return fmean(self.seconds)


class Measured(Frozen):
    """What one rank returns."""

    launch: Launch | None  # only from rank 0
    steps: RankSteps  # all after the warm-up, including any that were timed and then discarded


def oom_kills() -> int:
    """On a node: how many processes the kernel has killed for lack of memory, in any cgroup."""
    found = re.search(r"^oom_kill (\d+)", text_of(VMSTAT), re.MULTILINE)
    return int(found[1]) if found else 0
