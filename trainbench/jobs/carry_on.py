"""Getting planned work finished: here, or by a job that this process follows."""

import os
import signal
import time

from trainbench.config.launcher import Slurm
from trainbench.core.errors import BadInput, InfrastructureError, TrainbenchError
from trainbench.jobs.job import Job, Stop
from trainbench.jobs.kinds import kind_of
from trainbench.jobs.stopping import Stopped
from trainbench.launch import sbatch
from trainbench.launch.slurm import SETUP_DONE
from trainbench.launch.submission import JobState
from trainbench.report.live import showing
from trainbench.report.terminal import console
from trainbench.series import handover
from trainbench.series.pool import NodePool

FIRST_LOOK_S, LAST_LOOK_S = 0.5, 30  # a scheduler is asked less often the longer a job takes
LOG_TAIL_BYTES = 2000
KEYBOARD_EXIT_CODE = 130


def carry_on(
    folder: Job,
    pool: NodePool | None = None,
    *,
    detach: bool = False,
    accept_changes: bool = False,
) -> None:
    """Returns once the work is finished and published or, detached, under way."""
    out, config = console(stderr=True), folder.config
    try:
        state = handover.job_state(folder)
        if state and state.active:
            out.print(f"The {folder.noun} is already under way: {state.text}.")
        elif folder.is_driven():
            raise BadInput(folder.busy_message)
        elif handover.is_handed_over(config, detach) and folder.remaining():
            folder.cancel_file.unlink(missing_ok=True)
            job = handover.hand_over(folder, accept_changes=accept_changes)
            out.print(f"Started {job.kind} {'' if job.kind == 'process' else 'job '}{job.id}.")
        else:
            folder.cancel_file.unlink(missing_ok=True)
            folder.job_file.unlink(missing_ok=True)
            with showing(kind_of(folder).display(folder)):
                drive_here(folder, pool, accept_changes=accept_changes)
        if detach and folder.remaining():
            _refuse_hopeless(folder, handover.job_state(folder))
            out.print(f"Follow it with `trainbench status {folder.path}`.")
            return
        if folder.job_file.exists():
            _follow(folder)
    except (Stopped, InfrastructureError) as error:
        error.args = (f"{error}\n{_way_on(folder)}",)
        if isinstance(error, Stopped) and error.by == signal.SIGINT:
            error.exit_code = KEYBOARD_EXIT_CODE
        raise
    kind_of(folder).finish(folder)


def conclude(folder: Job) -> int:
    """Show the result of work that has finished, and give the exit code."""
    return 0 if folder.remaining() else kind_of(folder).show(folder)


def drive_here(
    folder: Job,
    pool: NodePool | None = None,
    *,
    only: int | None = None,
    accept_changes: bool = False,
) -> None:
    try:
        kind_of(folder).drive(folder, pool, only, accept_changes)
    except Stopped as stopped:
        if stopped.by == signal.SIGUSR1 and _may_requeue(folder):
            sbatch.requeue_this_job()
        raise


def _may_requeue(folder: Job) -> bool:
    """Only from our own script."""
    launcher = folder.config.launcher
    if not (isinstance(launcher, Slurm) and launcher.requeue and SETUP_DONE in os.environ):
        return False
    return folder.may_restart(int(os.environ.get("SLURM_RESTART_COUNT", 0)))


def _follow(folder: Job) -> None:
    started = answered = time.monotonic()
    try:
        with showing(kind_of(folder).display(folder)) as display:
            while (state := handover.job_state(folder)) and state.active:
                display.note_job(state.text)
                _refuse_hopeless(folder, state)
                if state.blocked:
                    raise InfrastructureError(f"The {state.text}. It stays in the queue.")
                answered = answered if state.unknown else time.monotonic()
                if time.monotonic() - answered > folder.config.launcher.start_s:
                    raise InfrastructureError(f"No longer following: {state.text}")
                time.sleep(min(FIRST_LOOK_S + (time.monotonic() - started) / 100, LAST_LOOK_S))
    except KeyboardInterrupt:
        raise Stopped("No longer following. The job itself goes on.", signal.SIGINT) from None
    folder.recover()
    if folder.remaining():
        raise _why_unfinished(folder, state.text if state else "job has ended")
    folder.save_result()


def _refuse_hopeless(folder: Job, state: JobState | None) -> None:
    if state and state.hopeless:
        handover.cancel(folder)
        raise BadInput(
            f"The {state.text}. It could never start, so it is cancelled. Check nodes=, "
            "launcher.time and the GPUs against the limits of the partition, account and QOS."
        )


def _why_unfinished(folder: Job, ending: str) -> TrainbenchError:
    if folder.cancel_file.exists():
        return Stopped("Cancelled.")
    if folder.stop_file.exists():
        stop = Stop.load(folder.stop_file)
        kind = BadInput if stop.exit_code == BadInput.exit_code else InfrastructureError
        return kind(f"The {ending}. {stop.message}")
    tail = folder.driver_log.read_bytes()[-LOG_TAIL_BYTES:] if folder.driver_log.exists() else b""
    return InfrastructureError(
        f"The {ending} before the {folder.noun} did.\n{tail.decode(errors='replace')}".strip()
    )


def _way_on(folder: Job) -> str:
    kept, advice = f"{folder.progress()} are finished and kept", kind_of(folder).advice(folder)
    return f"{kept}. `trainbench resume {folder.path}` carries on.{advice}"
