"""What the driver gives the training ranks, and what they return. It imports no torch."""

from trainbench.config.schema import Config
from trainbench.core.models import Frozen
from trainbench.data.cache import Prepared

TRAIN = "trainbench.training.loop:train"
CHECK = "trainbench.training.loop:check"
CHECK_FILES = "trainbench.training.loop:check_files"

PRELOAD = ["trainbench.training.loop"]  # each agent imports it once, before it forks any rank


class TrainSpec(Frozen):
    config: Config
    data: Prepared


class RankSteps(Frozen):
    """One rank's mean times in blocks of consecutive steps. All ranks have the same blocks."""

    steps: list[int]  # how many each block has
    step_us: list[int]
    input_us: list[int]  # the wait for the step's batches
    forward_us: list[int]  # the timed part of the first forward pass, which has no collective
    work_per_forward: float  # about how many times that part all the compute of a step is
