"""Attaching to a Ray cluster, or starting a private one that calls nobody."""

import logging
import os
import secrets
import shutil
import site
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

from trainbench.config.launcher import Ray
from trainbench.config.schema import Config
from trainbench.core.errors import InfrastructureError
from trainbench.launch import network, slurm
from trainbench.launch.link import Lost
from trainbench.launch.ray import QUIET

IN_JOB = "TRAINBENCH_RAY_JOB"
CONNECT_S = 5
CLIENT_TRIES = 3
OBJECT_STORE_BYTES = 200 * 2**20  # only short messages pass through it


def attach(address: str) -> str | None:
    """Returns the dashboard's address, if the cluster has one."""
    import ray

    if IN_JOB in os.environ:
        address = os.environ.get("RAY_ADDRESS", "auto")
    check_reachable(address)
    # The server behind Ray Client fails to start now and then, and starts at the next try.
    for tries_left in range(CLIENT_TRIES if address.startswith("ray://") else 1, 0, -1):
        try:
            context = ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            break
        except ConnectionAbortedError:
            ray.shutdown()
            if tries_left == 1:
                raise
    return f"http://{context.dashboard_url}" if context.dashboard_url else None


def check_reachable(address: str) -> None:
    """Ray itself would try a dead address for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    try:
        if parts.port:
            socket.create_connection((parts.hostname, parts.port), CONNECT_S).close()
    except (OSError, ValueError) as error:
        raise InfrastructureError(f"No Ray cluster answers at {address}: {error}.") from error


def go_private(stack: ExitStack) -> str:
    """A home and scratch folder for Ray, with the file that stops its cloud metadata look-ups."""
    # Under /tmp whatever TMPDIR says, because the paths of Ray's sockets must be short.
    folder = tempfile.mkdtemp(prefix="tb-ray-", dir="/tmp")
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - by default, ranks would yield to all
    os.environ.update(QUIET, PYTHONUSERBASE=site.getuserbase(), HOME=folder)
    return folder


def start_private(config: Config, stack: ExitStack) -> None:
    """On this machine or, for Slurm, a head here that every node of the allocation joins."""
    home, folder = str(Path.home()), go_private(stack)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.pop("RAY_ADDRESS", None)
    import ray

    alone = isinstance(config.launcher, Ray)
    gpus = config.local_ranks if config.device == "cuda" else 0
    address = network.LOOPBACK if alone else network.own_address(config.launcher.interface)
    stack.callback(ray.shutdown)
    ray.init(
        "local",
        num_cpus=cpus_of(config) if alone else 0,
        num_gpus=gpus if alone else 0,
        resources=config.launcher.resources if isinstance(config.launcher, Ray) else None,
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _node_ip_address=address,
        _temp_dir=folder,
    )
    if alone:
        return
    python = slurm.settings_of(config).python or sys.executable
    head = ray.get_runtime_context().gcs_address
    join = [python, "-P", "-m", "trainbench.launch.ray.worker", head]
    join += [f"--num-cpus={cpus_of(config)}", f"--num-gpus={gpus}"]
    workers = slurm.on_every_node(config, join, {"HOME": home})
    stack.callback(workers.close)
    while len(ray.nodes()) <= config.nodes:  # the driver bounds this wait
        while not workers.inbox.empty():
            if isinstance(lost := workers.inbox.get(), Lost):
                raise InfrastructureError(f"Ray did not start on the nodes: {lost.reason}")
        time.sleep(0.1)


def cpus_of(config: Config) -> int:
    """How many to reserve on each node."""
    stated = config.launcher.cpus_per_node if isinstance(config.launcher, Ray) else None
    return stated or config.local_ranks
