"""The driver: owns a job's folder, runs its remaining units with retries, and stops when told."""

import errno
import logging
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainbench.core.errors import InfrastructureError, Stopped, TrainbenchError
from trainbench.core.locks import owning
from trainbench.jobs.job import Job
from trainbench.launch.link import Poll
from trainbench.launch.pool import NodePool

CANCEL_POLL_S = 0.25
SIGNAL_LAG_S = 0.3  # how much later than the ranks the driver may get a scheduler's signal
STOP_SIGNALS = {
    signal.SIGINT: "Interrupted from the keyboard.",
    signal.SIGTERM: "The driver was told to terminate.",
    signal.SIGHUP: "The driver's terminal closed.",
    signal.SIGUSR1: "The job was about to reach its time limit, launcher.time.",
}
WRITE_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}

logger = logging.getLogger(__name__)


class OutOfRetries(InfrastructureError):
    """A unit has used up its retries, so a job that contains it must not retry it again."""


def drive(job: Job[Any], only: int | None = None) -> None:
    """Do the remaining units in this process or, as a task of a job array, `only` one of them."""
    with ExitStack() as stack:
        if only is None:
            stack.enter_context(owning(job.lock(), job.busy_message))
            job.stop_file.unlink(missing_ok=True)
        job.pool.poll = stack.enter_context(stop_requests(job.cancel_file))
        stack.enter_context(job.pool)
        try:
            if only is None:
                job.recover()
            run_units(job, job.remaining() if only is None else [only])
        except TrainbenchError as error:
            _save_stop_and_result(job, error)
            raise
        except OSError as error:
            message = f"The driver failed: {error}. `trainbench --debug` shows where."
            if error.errno in WRITE_ERRNOS:
                message = f"Cannot write to {job.path}: {error.strerror}."
            _save_stop_and_result(job, failure := InfrastructureError(message))
            raise failure from error


def run_units(job: Job[Any], units: Sequence[int]) -> None:
    for unit in units:
        try:
            _run_with_retries(job, unit)
        except Stopped:
            raise
        except TrainbenchError as error:
            job.pool.close()
            job.unit_failed(unit, error)
    job.save_result()


def _run_with_retries(job: Job[Any], unit: int) -> None:
    tries = job.resources.launcher.retries + 1
    job.pool.job_folder = job.path
    for number in range(1, tries + 1):
        job.pool.poll()
        try:
            job.run_unit(unit)
        except OutOfRetries:
            raise
        except InfrastructureError as error:
            logger.debug("%s failed in attempt %d.", job.unit_name(unit), number, exc_info=True)
            if stop := stop_that_caused(error, job.pool):
                raise stop from error
            job.pool.close()
            if unit not in job.remaining():
                return  # the unit was measured before the failure, so its result is kept
            if number == tries:
                times = f"{tries} times" if tries > 1 else "once"
                raise OutOfRetries(f"{job.unit_name(unit)} failed {times}. {error}") from error
        else:
            return


def stop_that_caused(error: Exception, pool: NodePool) -> Stopped | None:
    """The request to stop that caused the error, if any.

    A scheduler that ends a job may reach the ranks a moment before it reaches the driver.
    """
    if isinstance(error, InfrastructureError):
        time.sleep(SIGNAL_LAG_S)
        try:
            pool.poll()
        except Stopped as stop:
            return stop
    return None


def _save_stop_and_result(job: Job[Any], error: TrainbenchError) -> None:
    job.note_stop(error)
    with suppress(OSError):
        if job.has_result():
            job.save_result()


@contextmanager
def stop_requests(cancel_file: Path) -> Iterator[Poll]:
    """Yield a function that raises Stopped after a signal, or once `cancel` has left its file.

    The signal handlers only set a flag, so that no write is ever cut short.
    """
    received: list[int] = []
    last_check = 0.0

    def poll() -> None:
        nonlocal last_check
        if received or time.monotonic() - last_check > CANCEL_POLL_S:
            last_check = time.monotonic()
            if cancel_file.exists():
                raise Stopped("Cancelled.")
        if received:
            raise Stopped(STOP_SIGNALS[signal.Signals(received[0])], received[0])

    in_main = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in STOP_SIGNALS
        # Under nohup, SIGHUP stays ignored.
        if in_main and (number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN)
    }
    try:
        yield poll
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
