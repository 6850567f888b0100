"""The Ray launcher.

Ray runs in a bridge process that looks to the driver as srun does: orders go in, the agents'
reports come out. So Ray's settings, signal handlers and blocking calls stay out of the driver.
"""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Mapping

from trainbench.config.launcher import Ray
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.models import Frozen
from trainbench.core.redaction import redact
from trainbench.launch import local
from trainbench.launch.link import Link

BRIDGE = [sys.executable, "-P", "-u", "-m", "trainbench.launch.ray.bridge"]
PROBE_S, CLIENT_PROBE_S = 60, 150
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    # Without this Ray finds its own address by routing toward a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class Brief(Frozen):
    """The first line that the bridge reads."""

    config: Config
    env: dict[str, str]
    probe: bool = False


class Cluster(Frozen):
    gpus: list[int]  # of each node
    dashboard: str | None


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise BadInput("Ray is not installed. In the checkout, run: pip install '.[ray]'")


def count_gpus(config: Config, *, ask: bool) -> int:
    launcher = config.launcher
    assert isinstance(launcher, Ray)
    require_ray()
    if not launcher.address:
        if config.nodes > 1:
            raise BadInput(
                f"nodes is {config.nodes}, and a private Ray has only this machine. Set "
                "launcher.address to your cluster's, or use launcher=ray_on_slurm."
            )
        return local.count_gpus(config, ask=ask)
    if launcher.gpus_per_node is not None or config.device == "cpu":
        return launcher.gpus_per_node or 0
    if config.device == "cuda" and (config.procs_per_node or not ask):
        return config.procs_per_node or 1
    gpus = sorted(probe(config).gpus, reverse=True)[: config.nodes] if ask else []
    # Too few GPU nodes must end in a message about that, and not in a run on CPUs.
    return min(filter(None, gpus), default=0)


def probe(config: Config) -> Cluster:
    assert isinstance(config.launcher, Ray)
    limit_s = CLIENT_PROBE_S if str(config.launcher.address).startswith("ray://") else PROBE_S
    brief = Brief(config=config, env={}, probe=True).model_dump_json() + "\n"
    try:
        done = subprocess.run(
            BRIDGE,
            input=brief,
            text=True,
            capture_output=True,
            timeout=limit_s,
            env=os.environ | QUIET,
        )
    except subprocess.TimeoutExpired as error:
        raise InfrastructureError(
            f"Ray did not connect in {limit_s} s. HOST:6379 and auto work only on a node of the "
            "cluster; from elsewhere use launcher.address=http://HOST:8265."
        ) from error
    if done.returncode:
        raise InfrastructureError(redact(done.stderr.strip().rpartition("\n")[2]))
    return Cluster(**json.loads(done.stdout.splitlines()[-1]))


def connect(config: Config, env: Mapping[str, str]) -> Link:
    require_ray()
    link = Link(BRIDGE, os.environ | QUIET, name="Ray")
    link.send(Brief(config=config, env=dict(env)).model_dump_json().encode() + b"\n")
    return link
