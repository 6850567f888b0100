"""Reserving the nodes, or saying what the cluster lacks."""

import time
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group

from trainbench.config.launcher import Ray
from trainbench.config.schema import Config
from trainbench.core.errors import InfrastructureError
from trainbench.launch.ray.cluster import cpus_of

LOOK_S = 1
MARGIN_S = 5  # so that this message comes before the driver's own time-out


def bundle_of(config: Config) -> dict[str, float]:
    extra = config.launcher.resources if isinstance(config.launcher, Ray) else {}
    gpus = {"GPU": config.local_ranks} if config.device == "cuda" else {}
    return {"CPU": cpus_of(config), **gpus, **extra}


def node_resources() -> list[dict[str, Any]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def reserve(config: Config) -> PlacementGroup:
    """Nodes that are only busy are waited for longer than nodes that do not exist."""
    launcher, bundle, started = config.launcher, bundle_of(config), time.monotonic()
    group: PlacementGroup = placement_group([bundle] * config.nodes, strategy="STRICT_SPREAD")
    while not group.wait(LOOK_S):
        nodes, waited = node_resources(), time.monotonic() - started
        fitting = sum(all(node.get(k, 0) >= n for k, n in bundle.items()) for node in nodes)
        wanted = f"{config.nodes} nodes with {_listed(bundle)} each"
        if fitting < config.nodes and isinstance(launcher, Ray) and waited > launcher.placement_s:
            most = {name: max((node.get(name, 0) for node in nodes), default=0) for name in bundle}
            raise InfrastructureError(
                f"The series needs {wanted}. Of the Ray cluster's {len(nodes)} live nodes, "
                f"{fitting} have that; the most on one is {_listed(most)}. If the cluster scales "
                f"up by itself, raise launcher.placement_s from {launcher.placement_s:g}."
            )
        if waited > launcher.start_s - MARGIN_S:
            free = {name: ray.available_resources().get(name, 0) for name in bundle}
            raise InfrastructureError(
                f"The series needs {wanted}, and other work holds them: {_listed(free)} are free "
                "in all. Raise launcher.start_s to wait longer."
            )
    return group


def _listed(resources: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
