"""The Slurm launcher: sbatch submits the driver, and one srun puts an agent on every node."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import Self

from trainbench.config.launcher import Resources
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.files import write_atomically
from trainbench.core.ranges import hostlist
from trainbench.launch import ray
from trainbench.launch.launcher import Driver, Launcher, QueueState, Submission
from trainbench.launch.link import AGENT, Link
from trainbench.launch.nodes import Deadline, Listener
from trainbench.launch.pool import NodePool
from trainbench.launch.protocol import Task
from trainbench.launch.slurm import allocation, commands, containers, sbatch, srun
from trainbench.launch.slurm.request import JobRequest, list_nodes, settings_of

SCRIPT = "job.sbatch"
SHORT_JOB_STALL_S = 120
SHORT_JOB_SPARE_MINUTES = 2
FAILED_NODE = re.compile(r"(?:failed on node|Node failure on) ([\w.-]+)")  # in srun's errors


class SlurmLauncher(Launcher):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self.settings = settings_of(resources)

    def count_gpus(self, *, ask: bool) -> int:
        resources = self.resources
        if self.settings.ray:
            ray.require_ray()
        allocated = int(os.environ.get("SLURM_JOB_NUM_NODES", resources.nodes))
        if not self.must_submit and allocated < resources.nodes:
            raise BadInput(
                f"nodes is {resources.nodes}, and this allocation has {allocated}. "
                "Lower nodes, or run the command outside the allocation to get a new one."
            )
        may_ask = ask or commands.is_configured()
        if self.must_submit:
            gpus = JobRequest(resources, may_ask=may_ask).gpus_per_node()
        else:
            gpus = self.settings.gpus_per_node or (self._allocated_gpus() if may_ask else 0)
        # Some sites hand out whole nodes and do not tell Slurm about their GPUs.
        return gpus or ((resources.procs_per_node or 0) if resources.device == "cuda" else 0)

    def _allocated_gpus(self) -> int:
        gpus = allocation.current().gpus_per_node
        if not gpus and self.resources.device == "auto" and self.settings.gpus_per_node is None:
            nodes = list_nodes("--all", f"--nodes={os.environ['SLURM_JOB_NODELIST']}")
            if with_gpus := next((node.name for node in nodes if node.gpus), None):
                raise BadInput(
                    f"Node {with_gpus} has GPUs, but this allocation does not hold a whole GPU on "
                    "every node. Allocate with --gpus-per-node, or pass device=cpu."
                )
        return gpus

    def gpu_type(self) -> tuple[str | None, int]:
        request = JobRequest(self.resources, may_ask=commands.is_configured())
        return request.gpu_type(), self.count_gpus(ask=False)

    def warnings(self) -> list[str]:
        ranks, cpus = self.resources.local_ranks, allocation.cpus_per_node()
        if self.must_submit or self.resources.device != "cuda" or not cpus or cpus >= ranks:
            return []
        return [
            f"A node's {ranks} ranks share {cpus} of its CPUs, which will slow them. Allocate "
            "with --exclusive or --cpus-per-gpu."
        ]

    def connect(self, env: Mapping[str, str]) -> Link:
        if self.settings.ray:
            return ray.start_bridge(self.resources, env)
        python = self.settings.python or ("python3" if self.settings.container else sys.executable)
        return srun.in_container(self.resources, [python, *AGENT], env)

    @property
    def shares_software(self) -> bool:
        return not (self.settings.container or self.settings.python or self.settings.setup)

    def outside_container(self) -> Self:
        return type(self)(self.resources.replace(launcher=self.settings.replace(container=None)))

    def run_command(
        self, pool: NodePool, task: Task, listener: Listener, is_late: Deadline, *, per_task: bool
    ) -> None:
        container = self.settings.container
        if per_task or (container and container.runtime == "pyxis"):
            task = task.replace(env=pool.environment() | task.env)
            pool.nodes().has_bound_ranks = srun.binds(task)
            srun.run_as_tasks(self.resources, pool, task, listener, is_late)
            return
        if container:
            prefix = containers.apptainer_prefix(container, self.resources.device)
            env = task.env | containers.apptainer_variables(pool.environment() | task.env)
            task = task.replace(prefix=[*prefix, *task.prefix], env=env)
        pool.nodes().run(task, listener, is_late)

    def script_environment(self) -> dict[str, str]:
        if (allocated := int(os.environ["SLURM_JOB_NUM_NODES"])) != self.resources.nodes:
            raise BadInput(
                f"The script's srun would use all {allocated} nodes of this allocation, and nodes "
                f"is {self.resources.nodes}. Run the command outside the allocation."
            )
        # The script's steps run beside that of the agents.
        return srun.inherited_variables() | {"SLURM_OVERLAP": "1"}

    @property
    def must_submit(self) -> bool:
        return "SLURM_JOB_ID" not in os.environ

    @property
    def isolates_jobs(self) -> bool:
        return self.must_submit

    @property
    def splits_jobs(self) -> bool:
        return self.settings.array

    def for_short_job(self) -> Resources:
        # The job must outlast its timeouts, or Slurm would end it before it says what is stuck.
        # Agents and ranks may each take start_s to start, and a check and an all-reduce may stall.
        stall_s = min(self.settings.stall_s, SHORT_JOB_STALL_S)
        minutes = ceil(2 * (self.settings.start_s + stall_s) / 60) + SHORT_JOB_SPARE_MINUTES
        settings = self.settings.replace(time=str(minutes), stall_s=stall_s, requeue=False)
        return self.resources.replace(launcher=settings)

    def with_job_defaults(self, minutes: int, segment: int | None) -> Resources:
        if not self.must_submit:
            return self.resources
        settings = self.settings
        if not (settings.time or "SBATCH_TIMELIMIT" in os.environ):
            # A job that needs longer than its partition allows requeues itself.
            allowed = JobRequest(self.resources, may_ask=commands.is_configured()).max_minutes()
            settings = settings.replace(time=str(min(minutes, allowed or minutes)))
        if segment and "SBATCH_SEGMENT_SIZE" not in os.environ and _has_block_topology():
            # Of two such flags, sbatch takes the later, which is the user's.
            settings = settings.replace(sbatch=[f"--segment={segment}", *settings.sbatch])
        return self.resources.replace(launcher=settings)

    def surviving_failures(self, hosts: Sequence[str]) -> Resources:
        srun_flags = [*self.settings.srun, "--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
        settings = self.settings.replace(
            requeue=False,  # a requeued job could get other nodes
            nodelist=hostlist(hosts) or self.settings.nodelist,
            sbatch=[*self.settings.sbatch, "--no-kill"],
            srun=[*srun_flags, f"--nodelist={hostlist(hosts)}"] if hosts else srun_flags,
        )
        return super().surviving_failures(hosts).replace(launcher=settings)

    def allocated_hosts(self) -> list[str]:
        names = ["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]
        hosts = commands.output_of(names).split()
        return hosts if len(hosts) == self.resources.nodes else []

    def failed_hosts(self, hosts: Sequence[str], message: str = "") -> list[str]:
        sinfo = ["sinfo", "-h", "-N", "--all", f"--nodes={hostlist(hosts)}", "-o", "%N %T"]
        states = map(str.split, commands.run(sinfo).stdout.splitlines())
        failed = {name for name, state in states if state.startswith(("down", "fail"))}
        return [host for host in hosts if host in failed.union(FAILED_NODE.findall(message))]

    def script(self, name: str, shell_command: str) -> str | None:
        if not self.must_submit:
            return None
        return sbatch.render(self.resources, name, shell_command, may_ask=commands.is_configured())

    def check(self, driver: Driver) -> None:
        if "\\" in str(driver.folder) or not str(driver.folder).isprintable():
            raise BadInput(
                "Slurm cannot write to a path with a backslash or line break. Change out=."
            )
        sbatch.submit(sbatch.render(self.resources, driver.name, shlex.join(driver.command)))

    def unconfirmed_submission(self, driver: Driver) -> Submission | None:
        script = str(driver.folder / SCRIPT)
        job = Submission(kind="slurm", id=sbatch.UNKNOWN_ID, where=script)
        return job if self.must_submit else None

    def submit(self, driver: Driver) -> Submission:
        if not self.must_submit:
            return super().submit(driver)
        command, path = f"exec {shlex.join(driver.command)}", driver.folder / SCRIPT
        array = driver.independent_units if self.settings.array else ()
        if array:
            command += ' --run "$SLURM_ARRAY_TASK_ID"'
        script = sbatch.render(self.resources, driver.name, command, driver.log, array)
        write_atomically(path, script)
        try:
            return sbatch.submit(script, path)
        except InfrastructureError:  # a busy controller may queue a job and lose its answer
            if queued := sbatch.queued_job_of(path):
                return queued
            raise

    def state(self, submission: Submission) -> QueueState:
        state = sbatch.state_of(submission, self.resources.nodes)
        if "--no-kill" in self.settings.sbatch and state.text.endswith("running"):
            # Such a job keeps its other nodes even when that of its driver has failed.
            batch_host = ["squeue", "-h", f"--jobs={submission.id}", "-o", "%B"]
            with suppress(InfrastructureError):  # the next poll asks again
                if (hosts := commands.run(batch_host).stdout.split()) and self.failed_hosts(hosts):
                    self.cancel(submission)
        return state

    def sync(self, submission: Submission, folder: Path) -> QueueState:
        state = self.state(submission)
        if not state.active:
            # NFS remembers for a minute that a file did not exist, unless its folder is opened.
            list(os.walk(folder))
        return state

    def cancel(self, submission: Submission) -> None:
        sbatch.cancel(submission)

    def requeue(self, may_restart: Callable[[int], bool]) -> None:
        # Requeue only jobs that were started by our sbatch script.
        is_ours = self.settings.requeue and srun.SETUP_DONE in os.environ
        if is_ours and may_restart(int(os.environ.get("SLURM_RESTART_COUNT", 0))):
            sbatch.requeue_this_job()


def _has_block_topology() -> bool:
    """Whether Slurm knows the NVLink domains. Only then does `--segment` mean anything."""
    show = ["scontrol", "show", "topology"]
    return commands.is_configured() and "BlockName=" in commands.run(show).stdout
