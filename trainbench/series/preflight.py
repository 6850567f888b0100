"""Finding bad input before a series joins a queue."""

import importlib.util
from collections.abc import Mapping

from trainbench.config.benchmark import Wrapped
from trainbench.config.launcher import Local, Slurm
from trainbench.config.schema import Config
from trainbench.launch.protocol import Setup
from trainbench.series.pool import NodePool


class _OneAgentPool(NodePool):
    """Starts one agent, while the config keeps the job's real numbers of nodes and ranks."""

    def _setup(self) -> Setup:
        return super()._setup().replace(nodes=1)


def stand_in(config: Config, sources: Mapping[str, str]) -> NodePool | None:
    """One local process that can check the workload, if this machine has the nodes' software."""
    launcher = config.launcher
    elsewhere = isinstance(launcher, Slurm) and (
        launcher.container or launcher.python or launcher.setup
    )
    if (
        elsewhere
        or isinstance(config.benchmark, Wrapped)
        or not importlib.util.find_spec("deepspeed")
    ):
        return None
    if not (isinstance(launcher, Local) and config.device == "cpu"):
        # This machine's processor says nothing about the precisions that the nodes support.
        settings = config.built_in.deepspeed.replace(precision="fp32")
        config = config.replace(benchmark=config.built_in.replace(deepspeed=settings))
    return _OneAgentPool(config.replace(launcher=Local(kind="local"), device="cpu"), sources)
