"""The Slurm launcher: sbatch submits the driver, and one srun puts an agent on every node."""

import os
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Self

from trainbench.config.launcher import Resources
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.files import write_atomically
from trainbench.launch import ray
from trainbench.launch.launcher import Driver, Launcher, QueueState, Submission
from trainbench.launch.link import AGENT, Link
from trainbench.launch.nodes import Deadline, Listener
from trainbench.launch.pool import NodePool
from trainbench.launch.protocol import Task
from trainbench.launch.slurm import sbatch, srun

SHORT_JOB_MINUTES = "10"


class SlurmLauncher(Launcher):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self.settings = srun.settings_of(resources)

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
        gpus = self.settings.gpus_per_node or int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
        # Some sites hand out whole nodes and do not tell Slurm about their GPUs.
        return gpus or ((resources.procs_per_node or 0) if resources.device == "cuda" else 0)

    def connect(self, env: Mapping[str, str]) -> Link:
        if self.settings.ray:
            return ray.start_bridge(self.resources, env)
        python = self.settings.python or ("python3" if self.settings.container else sys.executable)
        command = [*srun.container_prefix(self.resources), python, *AGENT]
        return srun.on_every_node(self.resources, command, env)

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
            srun.run_as_tasks(self.resources, task, listener, pool.poll, is_late)
        else:
            task = task.replace(prefix=[*srun.container_prefix(self.resources), *task.prefix])
            pool.nodes().run(task, listener, is_late)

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
        settings = self.settings.replace(time=SHORT_JOB_MINUTES, requeue=False)
        return self.resources.replace(launcher=settings)

    def script(self, name: str, shell_command: str) -> str | None:
        return sbatch.render(self.resources, name, shell_command) if self.must_submit else None

    def check(self, driver: Driver) -> None:
        if "\\" in str(driver.folder) or not str(driver.folder).isprintable():
            raise BadInput(
                "Slurm cannot write to a path with a backslash or line break. Change out=."
            )
        sbatch.submit(sbatch.render(self.resources, driver.name, shlex.join(driver.command)))

    def submit(self, driver: Driver) -> Submission:
        if not self.must_submit:
            return super().submit(driver)
        command, path = f"exec {shlex.join(driver.command)}", driver.folder / "job.sbatch"
        array = driver.independent_units if self.settings.array else ()
        if array:
            command += ' --run "$SLURM_ARRAY_TASK_ID"'
        script = sbatch.render(self.resources, driver.name, command, driver.log, array)
        # A busy controller may queue a job and lose its answer. That job must not run twice.
        if path.exists() and (queued := sbatch.queued_job_of(path)):
            return queued
        write_atomically(path, script)
        try:
            return sbatch.submit(script, path)
        except InfrastructureError:
            if queued := sbatch.queued_job_of(path):
                return queued
            raise

    def state(self, submission: Submission) -> QueueState:
        return sbatch.state_of(submission, self.resources.nodes)

    def cancel(self, submission: Submission) -> None:
        sbatch.cancel(submission)

    def requeue(self, may_restart: Callable[[int], bool]) -> None:
        # Requeue only jobs that were started by our sbatch script.
        is_ours = self.settings.requeue and srun.SETUP_DONE in os.environ
        if is_ours and may_restart(int(os.environ.get("SLURM_RESTART_COUNT", 0))):
            sbatch.requeue_this_job()
