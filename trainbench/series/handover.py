"""Handing a planned series or study to a driver that outlives this process, and asking after it."""

import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from trainbench.config.launcher import Ray, Slurm, is_dashboard
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.core.files import write_atomically
from trainbench.core.locks import owning
from trainbench.jobs.job import Job
from trainbench.launch import sbatch, slurm
from trainbench.launch.submission import JobState, Submission
from trainbench.series import ray_job

TRAINBENCH = [sys.executable, "-P", "-m", "trainbench"]
CANCEL_S = 60


def needs_sbatch(config: Config) -> bool:
    return isinstance(config.launcher, Slurm) and not slurm.in_allocation()


def needs_ray_job(config: Config, detach: bool) -> bool:
    """A dashboard's address reaches only Ray Jobs. Without any, Ray is a private, local one."""
    launcher = config.launcher
    if not isinstance(launcher, Ray) or not launcher.address:
        return False
    return detach or is_dashboard(launcher.address)


def is_handed_over(config: Config, detach: bool) -> bool:
    return detach or needs_sbatch(config) or needs_ray_job(config, detach)


def hand_over(folder: Job, *, accept_changes: bool = False) -> Submission:
    config, flags = folder.config, ["--accept-changes"] if accept_changes else []
    with owning(folder.path / ".lock.handover", folder.busy_message):
        if is_active(folder):
            raise BadInput(folder.busy_message)
        folder.stop_file.unlink(missing_ok=True)
        command = [*TRAINBENCH, "drive", str(folder.path), *flags]
        if needs_sbatch(config):
            job = _submit(folder, f"exec {shlex.join(command)}")
        elif needs_ray_job(config, detach=True) and (dashboard := ray_job.dashboard_of(folder)):
            job = ray_job.submit(folder, dashboard, flags)
        else:
            job = _start_in_background(folder, command)
        job.replace(folder=folder.path).save(folder.job_file)
    return job


def _submit(folder: Job, command: str) -> Submission:
    config = folder.config
    runs = folder.remaining() if slurm.settings_of(config).array else []
    command += ' --run "$SLURM_ARRAY_TASK_ID"' if runs else ""
    script, path = (
        sbatch.render(config, command, folder.driver_log, runs),
        folder.path / "job.sbatch",
    )
    write_atomically(path, script)
    return sbatch.submit(script, path)


def _start_in_background(folder: Job, command: list[str]) -> Submission:
    with folder.driver_log.open("ab") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    return Submission(kind="process", id=str(process.pid), where=socket.gethostname())


def job_state(folder: Job) -> JobState | None:
    """Of the last job that was given the series. For a Ray job, this also fetches its files."""
    if not folder.job_file.exists() or _is_the_originals(
        job := Submission.load(folder.job_file), folder
    ):
        return None
    if job.kind == "slurm":
        return sbatch.state_of(job, folder.config)
    if job.kind == "ray":
        return ray_job.fetch(folder, job)
    try:
        here = job.where == socket.gethostname()
        alive = here and "drive" in psutil.Process(int(job.id)).cmdline()
    except psutil.Error:
        alive = False
    return JobState(
        alive, f"process {job.id} on {job.where} {'is running' if alive else 'has ended'}"
    )


def _is_the_originals(job: Submission, folder: Job) -> bool:
    """A copy of a folder brings job.json along. A folder that was moved leaves nothing behind."""
    home = job.folder or (Path(job.where).parent if job.kind == "slurm" else folder.path)
    return os.path.exists(home / folder.plan_name) and not home.samefile(folder.path)  # noqa: PTH110


def is_active(folder: Job) -> bool:
    state = job_state(folder)
    return bool(state and state.active) or folder.is_driven()


def cancel(folder: Job) -> bool:
    """Whether the series has stopped. The file reaches any driver that shares the folder."""
    folder.cancel_file.touch()
    if (state := job_state(folder)) and state.active:
        job = Submission.load(folder.job_file)
        if job.kind == "slurm":
            sbatch.cancel(job)
        elif job.kind == "ray":
            ray_job.cancel(job)
    deadline = time.monotonic() + CANCEL_S
    while (active := is_active(folder)) and time.monotonic() < deadline:
        time.sleep(0.25)
    return not active
