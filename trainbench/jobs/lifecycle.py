"""The life cycle of every kind of job: start, submit, follow, resume, cancel and status.

Starting a job means freezing its plan and then resuming it. Resuming means driving it in this
process, or submitting a driver through the launcher and following that.
"""

import os
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from math import inf
from pathlib import Path
from typing import Any, Literal, cast

from trainbench.core.command_line import without
from trainbench.core.errors import BadInput, InfrastructureError, Stopped, TrainbenchError
from trainbench.core.locks import EXPIRY_S, owning
from trainbench.core.models import Frozen
from trainbench.jobs.driver import drive
from trainbench.jobs.group import Group
from trainbench.jobs.job import Job
from trainbench.jobs.plan import Origin
from trainbench.jobs.publishing import publish, store_may_fail
from trainbench.launch.launcher import TRAINBENCH, QueueState, Submission, launcher_of
from trainbench.report.live import showing
from trainbench.report.terminal import console, show

MIN_POLL_S, MAX_POLL_S = 0.5, 30  # the scheduler is asked less often the longer a job takes
CANCEL_TIMEOUT_S = 60 + EXPIRY_S  # a driver that had to be killed leaves its lock to expire
CANCEL_POLL_S, RECANCEL_S = 0.25, 10
FILE_CACHE_S = 65  # NFS may hide another machine's new files for a minute
LOG_TAIL_BYTES = 2000
KEYBOARD_EXIT_CODE = 130

AnyJob = Job[Any]


class Status(Frozen):
    kind: str
    state: Literal["queued", "running", "finished", "cancelled", "stopped"]
    folder: Path
    done: int
    total: int
    scheduler: str | None = None  # what the scheduler says, while the job is in its queue
    stop_reason: str | None = None


def dry_run(job: AnyJob) -> str | None:
    """Describe a drafted job, and return a batch script for it if its launcher takes one."""
    _check_request(job)
    _print_heading(job, "".join(f"\n{line}" for line in job.estimates()))
    if isinstance(job, Group):  # each member has its own script, and sbatch takes only one
        return None
    if job.launcher.splits_jobs:
        _warn("Submitted by hand, this is one job and not an array.")
    return job.launcher.script(job.name, _start_or_continue_script(job))


def _start_or_continue_script(job: AnyJob) -> str:
    """Shell code that starts the job the first time it runs, and continues it after a requeue."""
    origin = cast(Origin, job.plan)
    folders = [word for folder in origin.config_dirs for word in ("--config-dir", str(folder))]
    overrides = [*without(origin.overrides, "out"), *origin.labels.overrides]
    words = [*job.command.split(), *folders, *overrides, f"out={job.path}"]
    return (
        f"if [ -e {shlex.quote(str(job.plan_file))} ]; then\n"
        f'    [ -n "$SLURM_RESTART_COUNT" ] || rm -f {shlex.quote(str(job.cancel_file))}\n'
        f"    exec {shlex.join(job.driver().command)}\n"
        f"fi\nexec {shlex.join([*TRAINBENCH, *words])}"
    )


def start(job: AnyJob, *, detach: bool = False) -> None:
    """Create a drafted job and run it. Whatever can be checked is checked before it queues."""
    _check_request(job)
    if isinstance(job, Group) and job.plan_file.exists():
        _refuse_to_orphan(type(job)(job.path), job.member_names())
    for planned in job.members if isinstance(job, Group) else [job]:
        if planned.draft_plan and planned.launcher.must_submit:
            planned.launcher.check(planned.driver())
    with job.pool:
        _prepare_and_check_nodes(job, is_submitted=detach or job.launcher.must_submit)
        job.create()
        _print_heading(job, f"\nFolder: {job.path}")
        try:
            resume(job, detach=detach)
        except BadInput:
            if not is_active(job):
                job.discard_if_untried()
            raise


def _refuse_to_orphan(earlier: Group[Any, Any], kept_members: list[str]) -> None:
    """A new plan for a group must not leave a running job of the earlier plan out of reach."""
    dropped = [one for one in earlier.existing_members() if one.path.name not in kept_members]
    if running := next(filter(_own_driver_is_active, [earlier, *dropped]), None):
        raise BadInput(running.busy_message)


def _check_request(job: AnyJob) -> None:
    job.check_unused()
    if job.launcher.splits_jobs and job.total > 1 and not job.has_independent_units:
        raise BadInput(
            f"One allocation serves all {job.unit}s of a {job.kind}. Drop launcher.array."
        )


def _prepare_and_check_nodes(job: AnyJob, *, is_submitted: bool) -> None:
    with ExitStack() as stack:
        trial = job.trial_pool(is_submitted=is_submitted)
        if trial and trial is not job.pool:
            stack.enter_context(trial)
        if trial and trial.launcher.is_local:
            trial.nodes()  # the agent imports torch while this process prepares the plan
        if job.draft_plan:
            job.prepare()
        try:
            if trial:
                trial.surveys()
        except InfrastructureError as error:
            raise InfrastructureError(f"The nodes could not be started. {error}") from error


def _print_heading(job: AnyJob, more: str = "") -> None:
    console(stderr=True).print(f"{job.heading()}{more}".strip())
    for message in dict.fromkeys([*job.warnings(), *job.launcher.warnings()]):
        _warn(message)


def _warn(message: str) -> None:
    console(stderr=True).print(f"warning: {message}", style="yellow")


def amend_and_reopen(job: AnyJob, overrides: Sequence[str]) -> None:
    """Get a stopped job ready for `resume`: change launcher settings, and retry what failed."""
    if not is_active(job):
        if overrides:
            job.amend(overrides)
        job.reopen()
    elif overrides:
        raise BadInput(f"The {job.kind} is under way. Run `trainbench cancel {job.path}` first.")


def resume(job: AnyJob, *, detach: bool = False) -> None:
    """Return once the job is finished and published or, if `detach`, once it is under way."""
    try:
        is_finished = _run_or_follow(job, detach=detach)
    except (Stopped, InfrastructureError) as error:
        advice = f"`trainbench resume {job.path}` carries on. {job.resume_advice()}".strip()
        error.args = (f"{error}\n{job.progress()} are finished and kept. {advice}",)
        if isinstance(error, Stopped) and error.by == signal.SIGINT:
            error.exit_code = KEYBOARD_EXIT_CODE
        raise
    if is_finished:
        _finish(job)


def _run_or_follow(job: AnyJob, *, detach: bool) -> bool:
    """Get the remaining units done. Return False if they were left to a detached driver."""
    out = console(stderr=True)
    state = queue_state(job)
    if state and state.active:
        out.print(f"The {job.kind} is already under way: {state.text}.")
    elif job.is_driven():
        raise BadInput(job.busy_message)
    elif job.remaining() and _needs_own_driver(job, detach):
        out.print(f"Started {submit(job)}.")
    else:
        job.cancel_file.unlink(missing_ok=True)
        job.submission_file.unlink(missing_ok=True)
        if isinstance(job, Group):
            _run_members(job, detach=detach)
        else:
            with showing(job.display()):
                _drive_or_requeue(job)
    if detach and job.remaining():
        _cancel_if_unschedulable(job, queue_state(job))
        out.print(f"Follow it with `trainbench status {job.path}`.")
        return False
    if job.submission_file.exists():
        _follow_past_failed_nodes(job)
    return True


def _follow_past_failed_nodes(job: AnyJob) -> None:
    """A driver dies with its own node. A job that can do without that node is submitted again."""
    try:
        follow(job)
    except InfrastructureError as error:
        if is_active(job) or not job.gives_up_failed_nodes(str(error)):
            raise
        _run_or_follow(job, detach=False)


def _needs_own_driver(job: AnyJob, detach: bool) -> bool:
    if isinstance(job, Group):
        job.check_complete()
        # Members that get their own nodes are all queued now. Others need a driver to run in turn.
        return detach and not all(member.launcher.isolates_jobs for member in job.members)
    return detach or job.launcher.must_submit


def run_submitted(job: AnyJob, only: int | None = None) -> bool:
    """Be the driver that `submit` started. Return whether this process finished the job."""
    if isinstance(job, Group):
        _run_members(job, detach=False)
    else:
        with job.launcher.hosting(job.driver()):
            _drive_or_requeue(job, only)
    # A driver that works in a copy of the folder leaves publishing to the process that follows it.
    if job.remaining() or job.launcher.drives_a_copy:
        return False
    _finish(job)
    return True


def _drive_or_requeue(job: AnyJob, only: int | None = None) -> None:
    try:
        drive(job, only)
    except Stopped as stop:
        if stop.by == signal.SIGUSR1:  # the scheduler's warning of the time limit
            job.launcher.requeue(job.may_restart)
        raise


def _run_members(group: Group[Any, Any], *, detach: bool) -> None:
    with owning(group.lock(), group.busy_message):
        group.stop_file.unlink(missing_ok=True)
        try:
            errors = [
                error for member in group.members if (error := _run_member(group, member, detach))
            ]
            if errors:
                worst = max(errors, key=lambda error: error.exit_code)
                kind = BadInput if isinstance(worst, BadInput) else InfrastructureError
                show(group.document())
                raise kind(f"{len(errors)} of the {group.total} {group.unit}s failed.") from worst
        except TrainbenchError as error:
            group.note_stop(error)
            raise
        finally:
            with suppress(OSError):
                group.save_result()


def _run_member(group: Group[Any, Any], member: AnyJob, detach: bool) -> TrainbenchError | None:
    """Run one member of a group, and return its error if the others may still run."""
    if group.cancel_file.exists():
        raise Stopped("Cancelled.")
    member.accepts_changes = group.accepts_changes
    try:
        if member.launcher.must_submit and not (member.is_begun() or is_active(member)):
            _prepare_and_check_nodes(member, is_submitted=True)
        if _run_or_follow(member, detach=detach):
            _finish(member)
    except TrainbenchError as error:
        if isinstance(error, Stopped) or group.stops_at_first_failure:
            raise
        console(stderr=True).print(f"error: {member.path.name}: {error}")
        member.note_stop(error)
        return error
    if not member.remaining():
        group.member_finished(member)
    with suppress(OSError):
        group.save_result()
    return None


def _finish(job: AnyJob) -> None:
    job.finish()
    if job.store and not isinstance(job, Group):  # each member has published itself
        with store_may_fail(job.path):
            publish(job)


def submit(job: AnyJob) -> Submission:
    """Have the launcher start a driver that outlives this process."""
    with owning(job.path / ".lock.submit", job.busy_message):
        if _own_driver_is_active(job):
            raise BadInput(job.busy_message)
        job.cancel_file.unlink(missing_ok=True)
        job.stop_file.unlink(missing_ok=True)
        launcher, driver = job.launcher, job.driver()
        if unconfirmed := launcher.unconfirmed_submission(driver):
            unconfirmed.replace(folder=job.path).save(job.submission_file)
        try:
            submission = launcher.submit(driver).replace(folder=job.path)
        except BadInput:  # it was refused, so nothing is queued
            job.submission_file.unlink(missing_ok=True)
            raise
        submission.save(job.submission_file)
    return submission


def follow(job: AnyJob, afterwards: str = "The job itself is not cancelled.") -> None:
    """Wait for the submitted driver to end, and raise an error if the job is then unfinished.

    `afterwards` tells the user what becomes of the job if the wait is given up.
    """
    started = last_answer = time.monotonic()
    timeout_s = job.resources.launcher.start_s
    try:
        with showing(job.display()) as display:
            while (state := queue_state(job)) and state.active:
                display.note_job(state.text)
                _cancel_if_unschedulable(job, state)
                if state.blocked:
                    raise InfrastructureError(f"The {state.text}. {afterwards}")
                if not state.unknown:
                    last_answer = time.monotonic()
                elif time.monotonic() - last_answer > timeout_s:
                    raise InfrastructureError(f"No longer following: {state.text}")
                time.sleep(min(MIN_POLL_S + (time.monotonic() - started) / 100, MAX_POLL_S))
    except KeyboardInterrupt:
        raise Stopped(f"No longer following. {afterwards}", signal.SIGINT) from None
    if state and state.succeeded:
        _await_last_result(job)
    with owning(job.lock(), job.busy_message):  # somebody may have resumed it since the last poll
        job.recover()
    if job.remaining():
        raise _why_unfinished(job, state.text if state else "job has ended")
    job.save_result()


def _await_last_result(job: AnyJob) -> None:
    """After the driver has succeeded, wait for its last files to show on a shared file system."""
    deadline = time.monotonic() + FILE_CACHE_S
    while job.remaining() and time.monotonic() < deadline:
        time.sleep(MIN_POLL_S)


def _cancel_if_unschedulable(job: AnyJob, state: QueueState | None) -> None:
    if state and state.unschedulable:
        cancel(job)
        job.cancel_file.unlink()  # this is a failure, and not the user's wish
        raise BadInput(
            f"The {state.text}. It could never start, so it is cancelled. Check nodes=, "
            "launcher.time and the GPUs against the limits of the partition, account and QOS."
        )


def _why_unfinished(job: AnyJob, ending: str) -> TrainbenchError:
    if job.cancel_file.exists():
        return Stopped("Cancelled.")
    if stop := job.last_stop():
        kind = BadInput if stop.exit_code == BadInput.exit_code else InfrastructureError
        return kind(f"The {ending}. {stop.message}")
    tail = job.driver_log.read_bytes()[-LOG_TAIL_BYTES:] if job.driver_log.exists() else b""
    return InfrastructureError(
        f"The {ending} before the {job.kind} did.\n{tail.decode(errors='replace')}".strip()
    )


def queue_state(job: AnyJob) -> QueueState | None:
    """Ask about the last driver that was submitted, and bring the folder up to date with it."""
    if submission := submission_of(job):
        return launcher_of(job.resources, submission).sync(submission, job.path)
    return None


def submission_of(job: AnyJob) -> Submission | None:
    """Read `job.json`, but ignore it in a copied folder, which must not cancel the original."""
    if not job.submission_file.exists():
        return None
    submission = Submission.load(job.submission_file)
    # Format 1 of job.json does not name the folder, so take that of the batch script.
    script_folder = Path(submission.where).parent if submission.kind == "slurm" else job.path
    submitted_for = submission.folder or script_folder
    is_copy = os.path.exists(submitted_for / job.plan_name) and not submitted_for.samefile(job.path)  # noqa: PTH110
    return None if is_copy else submission


def _with_members(job: AnyJob) -> list[AnyJob]:
    return [job, *job.existing_members()] if isinstance(job, Group) else [job]


def _own_driver_is_active(job: AnyJob) -> bool:
    state = queue_state(job)
    return bool(state and state.active) or job.is_driven()


def is_active(job: AnyJob) -> bool:
    return any(map(_own_driver_is_active, _with_members(job)))


def cancel(job: AnyJob) -> None:
    """Stop the job and wait until it has stopped. Finished units are kept."""
    job.cancel_file.touch()  # this reaches any driver that shares the folder
    deadline, last_asked = time.monotonic() + CANCEL_TIMEOUT_S, dict[Path, float]()
    while active := list(filter(_own_driver_is_active, _with_members(job))):
        if time.monotonic() > deadline:
            raise InfrastructureError(f"The {job.kind} was told to stop, and has not stopped yet.")
        for running in active:  # a group may start its next member meanwhile
            running.cancel_file.touch()
            submission = submission_of(running)
            # Ask again now and then, because a busy scheduler may drop a request.
            if submission and time.monotonic() > last_asked.get(running.path, -inf) + RECANCEL_S:
                last_asked[running.path] = time.monotonic()
                launcher_of(running.resources, submission).cancel(submission)
        time.sleep(CANCEL_POLL_S)


def status_of(job: AnyJob) -> Status:
    jobs = _with_members(job)
    submitted = [state for state in map(queue_state, jobs) if state and state.active]
    state: Literal["queued", "running", "finished", "cancelled", "stopped"]
    if not job.remaining():
        state = "finished"
    elif submitted:
        state = "queued" if all(queued.waiting for queued in submitted) else "running"
    elif any(each.is_driven() for each in jobs):
        state = "running"
    else:
        state = "cancelled" if job.cancel_file.exists() else "stopped"
    stop = next(filter(None, (each.last_stop() for each in jobs)), None)
    return Status(
        kind=job.kind,
        state=state,
        folder=job.path,
        done=job.done,
        total=job.total,
        scheduler="\n".join(queued.text for queued in submitted) or None,
        stop_reason=stop.message if stop and state == "stopped" else None,
    )
