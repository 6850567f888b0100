"""The driver: does whatever runs of a plan are not yet done."""

import errno
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock

from trainbench.core.errors import BadInput, InfrastructureError, TrainbenchError
from trainbench.core.locks import owning
from trainbench.jobs.job import Job, Stop
from trainbench.jobs.stopping import SIGNAL_LAG_S, Stopped, stop_requests
from trainbench.series.attempt import Attempt, Outcome
from trainbench.series.changes import ACCEPT, refuse_changes
from trainbench.series.gate import check_network
from trainbench.series.inputs import InputWatch
from trainbench.series.job import Series
from trainbench.series.pool import NodePool
from trainbench.series.recorder import Recorder
from trainbench.series.timed_run import timed_run

CANNOT_WRITE = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}

logger = logging.getLogger(__name__)


def drive(
    folder: Series, pool: NodePool, *, only: int | None = None, accept_changes: bool = False
) -> None:
    """Finish the series, or `only` one run of it, and leave the result so far in the folder."""
    with driving(folder, pool, alone=only is None):
        do_runs(folder, pool, only=only, accept_changes=accept_changes)


@contextmanager
def driving(place: Job, pool: NodePool, *, alone: bool = True) -> Iterator[None]:
    """Own the folder, heed requests to stop, and write down why if the work ends early."""
    with ExitStack() as stack:
        if alone:
            stack.enter_context(owning(place.lock(), place.busy_message))
            place.stop_file.unlink(missing_ok=True)
        pool.poll = stack.enter_context(stop_requests(place.cancel_file))
        try:
            yield
        except TrainbenchError as error:
            _note_stop(place, error)
            raise
        except OSError as error:
            message = f"The driver failed: {error}. `trainbench --debug` shows where."
            if error.errno in CANNOT_WRITE:
                message = f"Cannot write to {place.path}: {error.strerror}."
            _note_stop(place, failure := InfrastructureError(message))
            raise failure from error
        finally:
            pool.close()


def do_runs(
    folder: Series, pool: NodePool, *, only: int | None = None, accept_changes: bool = False
) -> None:
    (folder.path / "attempts").mkdir(exist_ok=True)
    for run in range(len(folder.plan.seeds)) if only is None else [only]:
        with owning(folder.lock(run), folder.busy_message):
            folder.settle(run)
            if run in folder.remaining():
                _finish(folder, run, pool, accept_changes)
    folder.save_result()


def _note_stop(place: Job, error: TrainbenchError) -> None:
    with suppress(OSError):
        Stop(message=str(error), exit_code=error.exit_code).save(place.stop_file)
        if place.has_result():
            place.save_result()


def _finish(folder: Series, run: int, pool: NodePool, accept_changes: bool) -> None:
    retries = folder.plan.config.launcher.retries
    for retries_left in range(retries, -1, -1):
        try:
            return _attempt(folder, run, pool, accept_changes)
        except InfrastructureError as error:
            logger.debug("An attempt at run %d failed.", run, exc_info=True)
            pool.close()
            if run in folder.logs():
                return None  # the log decides: what went wrong came after the clock had stopped
            if not retries_left:
                times = f"{retries + 1} times" if retries else "once"
                raise InfrastructureError(f"Run {run} failed {times}. {error}") from error
    return None


def _attempt(folder: Series, run: int, pool: NodePool, accept_changes: bool) -> None:
    attempt, records = folder.records.new_attempt(run), folder.records
    outcome: Outcome = "failed"
    reason = recorder = watch = None
    try:
        resuming = not pool.has_run
        pool.survey_again()
        system, files, details = pool.system(), pool.user_files(), pool.surveys()[0].details
        if folder.plan.data:
            pool.provide(folder.plan.data)
        check_network(pool)
        attempt = attempt.replace(
            hosts=pool.nodes().hosts(), system=system, files=files, details=details
        )
        watch = InputWatch(pool, folder.attempts(), folder.plan.data)
        with FileLock(folder.path / ".lock.system"):  # the tasks of an array may start together
            if not accept_changes:
                _refuse_changes(folder, attempt, watch, resuming=resuming)
            records.save(attempt)
        pool.has_run = True
        with Recorder(records.folder_of(attempt)) as recorder, watch.watching():
            timed_run(folder.plan, run, pool, recorder)
        if not recorder.is_over:
            raise InfrastructureError("The ranks exited without logging run_stop.")
    except (TrainbenchError, OSError) as error:
        cause = stop_behind(error, pool)
        outcome, reason = "interrupted" if isinstance(cause, Stopped) else "failed", str(cause)
        if recorder is None and not isinstance(error, InfrastructureError):
            reason = None  # nothing was tried
        if cause is error:
            raise
        raise cause from error
    finally:
        attempt = attempt.replace(reads=watch.reads if watch else None)
        if recorder and recorder.is_over:
            records.save(attempt.replace(outcome="finished", reason=reason))
        elif reason:
            records.save(attempt.replace(outcome=outcome, reason=reason))


def stop_behind(error: Exception, pool: NodePool) -> Exception:
    """A scheduler that ends a job may reach the ranks a moment before the driver."""
    if isinstance(error, InfrastructureError):
        time.sleep(SIGNAL_LAG_S)
        try:
            pool.poll()
        except Stopped as stopped:
            return stopped
    return error


def _refuse_changes(folder: Series, attempt: Attempt, watch: InputWatch, *, resuming: bool) -> None:
    if resuming and folder.records.is_unrecorded():
        raise BadInput(
            f"The records of the finished runs are missing from {folder.path / 'attempts'}, so it "
            f"is not known whether they ran on this system. Restore them, or {ACCEPT}."
        )
    refuse_changes(folder.plan, folder.attempts(), attempt, watch, resuming=resuming)
