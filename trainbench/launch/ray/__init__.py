"""The Ray launcher.

Ray runs in a bridge process, which the driver treats as it does srun: orders go in, and the
agents' reports come out. That keeps Ray's settings, signal handlers and blocking calls out of the
driver. Where only the dashboard can be reached, the driver itself is submitted as a Ray job.
"""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from trainbench.config.launcher import Ray, Resources, is_dashboard
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.models import Frozen
from trainbench.core.redaction import redact
from trainbench.launch.launcher import Driver, Launcher, QueueState, Submission
from trainbench.launch.link import Link
from trainbench.launch.ray import jobs
from trainbench.launch.ray.cluster import IN_RAY_JOB, NO_OUTSIDE_CALLS, check_reachable

BRIDGE = [sys.executable, "-P", "-u", "-m", "trainbench.launch.ray.bridge"]
PROBE_TIMEOUT_S, CLIENT_PROBE_TIMEOUT_S = 60, 150


class BridgeRequest(Frozen):
    """The first line that the bridge reads."""

    resources: Resources
    env: dict[str, str]
    probe: bool = False  # only describe the cluster, and start no agents


class Cluster(Frozen):
    gpus: list[int]  # the number on each node
    dashboard: str | None


class RayLauncher(Launcher):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        assert isinstance(resources.launcher, Ray)
        self.settings, self.address = resources.launcher, resources.launcher.address

    def count_gpus(self, *, ask: bool) -> int:
        resources = self.resources
        require_ray()
        if not self.address:
            if resources.nodes > 1:
                raise BadInput(
                    f"nodes is {resources.nodes}, and a private Ray has only this machine. Set "
                    "launcher.address to your cluster's, or use launcher=ray_on_slurm."
                )
            return super().count_gpus(ask=ask)
        if self.settings.gpus_per_node is not None or resources.device == "cpu":
            return self.settings.gpus_per_node or 0
        if resources.device == "cuda" and (resources.procs_per_node or not ask):
            return resources.procs_per_node or 1
        gpus = sorted(self._probe().gpus, reverse=True)[: resources.nodes] if ask else []
        # Skip nodes without GPUs, so that too few GPU nodes give an error and not a run on CPUs.
        return min(filter(None, gpus), default=0)

    def connect(self, env: Mapping[str, str]) -> Link:
        return start_bridge(self.resources, env)

    @property
    def must_submit(self) -> bool:
        return is_dashboard(self.address or "") and not self.drives_a_copy

    def submit(self, driver: Driver) -> Submission:
        require_ray()
        if dashboard := self._dashboard():
            return jobs.submit(driver, dashboard)
        return super().submit(driver)

    def sync(self, submission: Submission, folder: Path) -> QueueState:
        if final_state := jobs.final_state(submission, folder):  # the cluster may be long gone
            return final_state
        require_ray()
        return jobs.sync(submission, folder)

    def cancel(self, submission: Submission) -> None:
        jobs.cancel(submission)

    @property
    def drives_a_copy(self) -> bool:
        return IN_RAY_JOB in os.environ

    def hosting(self, driver: Driver) -> AbstractContextManager[None]:
        return jobs.mirroring(driver) if self.drives_a_copy else nullcontext()

    def _dashboard(self) -> str | None:
        if not self.address or is_dashboard(self.address):
            return self.address
        if found := self._probe().dashboard:
            with suppress(InfrastructureError):  # by default it listens only on the head's loopback
                check_reachable(found)
                return found
        return None

    def _probe(self) -> Cluster:
        limit_s = (
            CLIENT_PROBE_TIMEOUT_S if str(self.address).startswith("ray://") else PROBE_TIMEOUT_S
        )
        request = BridgeRequest(resources=self.resources, env={}, probe=True)
        try:
            done = subprocess.run(
                BRIDGE,
                input=request.model_dump_json() + "\n",
                text=True,
                capture_output=True,
                timeout=limit_s,
                env=os.environ | NO_OUTSIDE_CALLS,
            )
        except subprocess.TimeoutExpired as error:
            raise InfrastructureError(
                f"Ray did not connect in {limit_s} s. HOST:6379 and auto work only on a node of "
                "the cluster; from elsewhere use launcher.address=http://HOST:8265."
            ) from error
        if done.returncode:
            raise InfrastructureError(redact(done.stderr.strip().rpartition("\n")[2]))
        return Cluster.model_validate_json(done.stdout.splitlines()[-1])


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise BadInput("Ray is not installed. In the checkout, run: pip install '.[ray]'")


def start_bridge(resources: Resources, env: Mapping[str, str]) -> Link:
    require_ray()
    link = Link(BRIDGE, os.environ | NO_OUTSIDE_CALLS, name="Ray")
    link.send(BridgeRequest(resources=resources, env=dict(env)).model_dump_json().encode() + b"\n")
    return link
