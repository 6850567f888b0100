"""What the driver passes to the training ranks. The driver imports it, so it imports no torch."""

from trainbench.config.schema import Config
from trainbench.core.models import Frozen
from trainbench.data.cache import Prepared

TRAIN = "trainbench.training.loop:train"
CHECK = "trainbench.training.loop:check"

PRELOAD = ["trainbench.training.loop"]  # each agent imports it once, before it forks any rank


class TrainSpec(Frozen):
    config: Config
    data: Prepared


def environment_of(config: Config) -> dict[str, str]:
    """The environment variables that an agent needs before it imports torch."""
    variables = {
        "DS_ACCELERATOR": config.device,
        # Looking for GPUs through CUDA would leave the agent unable to fork.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
    }
    if config.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables
