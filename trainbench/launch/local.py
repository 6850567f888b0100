"""The local launcher: one agent, on this machine."""

import os
import sys
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, version

from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.launch import devices
from trainbench.launch.link import AGENT, Link


def count_gpus(config: Config, *, ask: bool) -> int:
    if config.nodes > 1:
        raise BadInput(
            f"launcher=local has one node, and nodes is {config.nodes}. Use procs_per_node for "
            "more ranks, or launcher=slurm or launcher=ray for more nodes."
        )
    try:
        cpu_only = version("torch").endswith("+cpu")
    except PackageNotFoundError:
        cpu_only = False
    return 0 if cpu_only else devices.count_gpus()


def connect(config: Config, env: Mapping[str, str]) -> Link:
    return Link([sys.executable, *AGENT, "0"], {**os.environ, **env}, name="the agent")
