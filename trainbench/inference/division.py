"""The MLPerf division of an inference result: closed, network, or otherwise open."""

import socket
from collections.abc import Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

import psutil

from trainbench.config.inference import Division, Inference
from trainbench.config.inference_division import departures
from trainbench.core.errors import BadInput


def checked_departures(config: Inference) -> list[str]:
    """What keeps the config out of the closed division. Raises if the user insists on it."""
    found = departures(config)
    if config.division == "network" and not crosses_a_network(config):
        raise BadInput(
            "division=network needs LoadGen and the system on different nodes. Use launcher=slurm "
            "or launcher=ray, or the system.url of a server on another machine."
        )
    if config.division == "closed" and crosses_a_network(config):
        raise BadInput("With the system on another node than LoadGen, it is division=network.")
    require_none(config, found)
    return found


def require_none(config: Inference, found: Sequence[str]) -> None:
    if found and config.division in ("closed", "network"):
        raise BadInput(
            f"This benchmark is not in the {config.division} division, because "
            f"{'; '.join(found)}. Change that, or drop division=."
        )


def division_of(config: Inference, found: Sequence[str]) -> Division:
    if found or config.division == "open":
        return "open"
    return "network" if crosses_a_network(config) else "closed"


def crosses_a_network(config: Inference) -> bool:
    system = config.system
    if system.serve or not system.is_server:
        return config.remote and config.launcher.kind != "local"
    host = urlsplit(str(system.options["url"])).hostname or ""
    try:
        address = ip_address(host)
    except ValueError:
        own = socket.gethostname().lower() if config.launcher.kind == "local" else ""
        return host.partition(".")[0] not in ("localhost", own.partition(".")[0])
    if address.is_loopback or address.is_unspecified:  # servers print 0.0.0.0 as their address
        return False
    ours = (one.address for each in psutil.net_if_addrs().values() for one in each)
    return config.launcher.kind != "local" or str(address) not in ours
