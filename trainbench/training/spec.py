"""What the driver passes to the training ranks. The driver imports it, so it imports no torch."""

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
