"""What the driver hands to the ranks. It imports no torch, so that the driver can use it."""

from trainbench.config.schema import Config
from trainbench.core.models import Frozen
from trainbench.data.cache import Prepared

TRAIN = "trainbench.training.loop:train"
CHECK = "trainbench.training.loop:check"

# Imported once by each agent. The last three would otherwise load in every run's first step.
PRELOAD = [
    "trainbench.training.loop",
    "torch._dynamo",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.zero.stage3",
]


class TrainSpec(Frozen):
    config: Config
    data: Prepared


def environment_of(config: Config) -> dict[str, str]:
    return {
        "DS_ACCELERATOR": config.device,
        # Looking for GPUs through CUDA would leave the agent unable to fork.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
    } | ({"CUDA_VISIBLE_DEVICES": ""} if config.device == "cpu" else {})
