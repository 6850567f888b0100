"""Attaches to a Ray cluster or starts a private one, and reserves nodes in it."""

import logging
import os
import secrets
import shutil
import site
import socket
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trainbench.config.launcher import Ray, Resources
from trainbench.core.errors import InfrastructureError
from trainbench.launch import rendezvous
from trainbench.launch.link import AGENT, Link, Lost

IN_RAY_JOB = "TRAINBENCH_RAY_JOB"
NO_OUTSIDE_CALLS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    # Without this Ray finds its own address by routing toward a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
CONNECT_TIMEOUT_S = 5
PLACEMENT_POLL_S = 1
MARGIN_S = 5  # placement gives up this long before the driver does, so that its message is shown
CLIENT_TRIES = 3
OBJECT_STORE_BYTES = 200 * 2**20  # only short messages pass through the object store


def attach(address: str) -> str | None:
    """Connect to a cluster, and return its dashboard's address if it has one."""
    import ray

    if IN_RAY_JOB in os.environ:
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
    """Fail quickly if nothing listens at the address. Ray itself would retry for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    try:
        if parts.port:
            socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_S).close()
    except (OSError, ValueError) as error:
        raise InfrastructureError(f"No Ray cluster answers at {address}: {error}.") from error


def use_temporary_home(stack: ExitStack) -> str:
    """Give Ray a temporary home, with the file that stops its cloud metadata look-ups."""
    # Under /tmp whatever TMPDIR says, because the paths of Ray's sockets must be short.
    folder = tempfile.mkdtemp(prefix="tb-ray-", dir="/tmp")
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - by default ranks get low priority
    os.environ.update(NO_OUTSIDE_CALLS, PYTHONUSERBASE=site.getuserbase(), HOME=folder)
    return folder


def start_private(resources: Resources, stack: ExitStack) -> None:
    """Start Ray on this machine. Under Slurm, every node of the allocation then joins it."""
    home, folder = str(Path.home()), use_temporary_home(stack)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.pop("RAY_ADDRESS", None)
    import ray

    is_single_machine = isinstance(resources.launcher, Ray)
    gpus = resources.local_ranks if resources.device == "cuda" else 0
    address = (
        rendezvous.LOOPBACK
        if is_single_machine
        else rendezvous.own_address(resources.launcher.interface)
    )
    stack.callback(ray.shutdown)
    ray.init(
        "local",
        num_cpus=cpus_of(resources) if is_single_machine else 0,
        num_gpus=gpus if is_single_machine else 0,
        resources=resources.launcher.resources if isinstance(resources.launcher, Ray) else None,
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        # Ray marks these two arguments as unstable, and has no other way to set them.
        _node_ip_address=address,
        _temp_dir=folder,
    )
    if is_single_machine:
        return
    from trainbench.launch.slurm import request, srun  # that package imports this one

    python = request.settings_of(resources).python or sys.executable
    head = ray.get_runtime_context().gcs_address
    join = [python, "-P", "-m", "trainbench.launch.ray.worker", head]
    join += [f"--num-cpus={cpus_of(resources)}", f"--num-gpus={gpus}"]
    workers = srun.on_every_node(resources, join, {"HOME": home})
    stack.callback(workers.close)
    while len(ray.nodes()) <= resources.nodes:  # the head counts too; the driver times this out
        while not workers.inbox.empty():
            if isinstance(lost := workers.inbox.get(), Lost):
                raise InfrastructureError(f"Ray did not start on the nodes: {lost.reason}")
        time.sleep(0.1)


def cpus_of(resources: Resources, nodes: Sequence[Mapping[str, float]] = ()) -> int:
    """The CPUs for each node's ranks: their GPUs' share of these `nodes`, or else one per rank."""
    ranks = resources.local_ranks
    if isinstance(resources.launcher, Ray) and resources.launcher.cpus_per_node:
        return resources.launcher.cpus_per_node
    gpu_nodes = [
        node for node in nodes if resources.device == "cuda" and node.get("GPU", 0) >= ranks
    ]
    shares = (int(ranks * node.get("CPU", 0) / node["GPU"]) for node in gpu_nodes)
    return max(min(shares, default=0), ranks)


def bundle_of(resources: Resources) -> dict[str, float]:
    extra = resources.launcher.resources if isinstance(resources.launcher, Ray) else {}
    gpus = {"GPU": resources.local_ranks} if resources.device == "cuda" else {}
    return {"CPU": cpus_of(resources, node_resources()), **gpus, **extra}


def node_resources() -> list[dict[str, Any]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def reserve(resources: Resources, bundle: dict[str, float]) -> Any:
    """Reserve a placement group. Busy nodes are waited for longer than missing ones."""
    import ray

    launcher, started = resources.launcher, time.monotonic()
    group = ray.util.placement_group([bundle] * resources.nodes, strategy="STRICT_SPREAD")
    while not group.wait(PLACEMENT_POLL_S):
        nodes, waited = node_resources(), time.monotonic() - started
        fitting = sum(all(node.get(k, 0) >= n for k, n in bundle.items()) for node in nodes)
        wanted = f"{resources.nodes} nodes with {_listed(bundle)} each"
        if (
            fitting < resources.nodes
            and isinstance(launcher, Ray)
            and waited > launcher.placement_s
        ):
            most = {name: max((node.get(name, 0) for node in nodes), default=0) for name in bundle}
            raise InfrastructureError(
                f"The job needs {wanted}. Of the Ray cluster's {len(nodes)} live nodes, "
                f"{fitting} have that; the most on one is {_listed(most)}. If the cluster scales "
                f"up by itself, raise launcher.placement_s from {launcher.placement_s:g}."
            )
        if waited > launcher.start_s - MARGIN_S:
            free = {name: ray.available_resources().get(name, 0) for name in bundle}
            raise InfrastructureError(
                f"The job needs {wanted}, and other work holds them: {_listed(free)} are free "
                "in all. Raise launcher.start_s to wait longer."
            )
    return group


def _listed(amounts: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in amounts.items())


class AgentHost:
    """The actor that starts a node's agent and passes its lines on.

    There is one per node, since an actor per GPU would hide the node's other GPUs from NCCL.
    """

    def __init__(self, node: int, env: dict[str, str], private: bool) -> None:
        inherited = dict(os.environ)
        # Ray sets this to the actor's CPUs. Unless `env` has it, the agent shares out the cores.
        inherited.pop("OMP_NUM_THREADS", None)
        if private:
            inherited.pop("RAY_AUTH_TOKEN", None)
        self._link = Link([sys.executable, *AGENT, str(node)], inherited | env, name="the agent")

    def write(self, data: bytes) -> None:
        self._link.send(data)

    def read(self) -> list[bytes | Lost]:
        """Wait for at least one line, and return all that have arrived."""
        inbox = self._link.inbox
        return [inbox.get(), *(inbox.get() for _ in range(inbox.qsize()))]

    def close(self) -> None:
        self._link.close()
