"""One attempt at a run of a series: check the nodes, run it, and record how it ended."""

from typing import TYPE_CHECKING

from filelock import FileLock

from trainbench.core.errors import BadInput, InfrastructureError, Stopped, TrainbenchError
from trainbench.jobs.driver import stop_behind
from trainbench.network.probe import check_network
from trainbench.series.attempt import Attempt, Outcome
from trainbench.series.changes import ACCEPT, refuse_changes
from trainbench.series.inputs import InputWatch
from trainbench.series.recorder import Recorder
from trainbench.series.timed_run import timed_run

if TYPE_CHECKING:
    from trainbench.series.job import Series


def attempt_run(series: "Series", run: int) -> None:
    pool, records = series.pool, series.records
    attempt = records.new_attempt(run)
    outcome: Outcome = "failed"
    reason = recorder = watch = None
    try:
        resuming = not pool.has_run
        pool.survey_again()
        system, files, details = pool.system(), pool.user_files(), pool.surveys()[0].details
        if series.plan.data:
            pool.provide(series.plan.data)
        check_network(pool)
        attempt = attempt.replace(
            hosts=pool.nodes().hosts(), system=system, files=files, details=details
        )
        watch = InputWatch(pool, series.attempts(), series.plan.data)
        with FileLock(series.path / ".lock.system"):  # the tasks of an array may start together
            if not series.accepts_changes:
                _refuse_changes(series, attempt, watch, resuming=resuming)
            records.save(attempt)
        pool.has_run = True
        with Recorder(records.folder_of(attempt)) as recorder, watch.watching():
            timed_run(series.plan, run, pool, recorder)
        if not recorder.is_over:
            raise InfrastructureError("The ranks exited without logging run_stop.")
    except (TrainbenchError, OSError) as error:
        cause = stop_behind(error, pool) or error
        outcome, reason = "interrupted" if isinstance(cause, Stopped) else "failed", str(cause)
        if recorder is None and not isinstance(error, InfrastructureError):
            reason = None  # nothing was tried, so no attempt is recorded
        if cause is error:
            raise
        raise cause from error
    finally:
        attempt = attempt.replace(reads=watch.reads if watch else None)
        if recorder and recorder.is_over:
            records.save(attempt.replace(outcome="finished", reason=reason))
        elif reason:
            records.save(attempt.replace(outcome=outcome, reason=reason))


def _refuse_changes(
    series: "Series", attempt: Attempt, watch: InputWatch, *, resuming: bool
) -> None:
    if resuming and series.records.is_unrecorded():
        raise BadInput(
            f"The records of the finished runs are missing from {series.path / 'attempts'}, so it "
            f"is not known whether they ran on this system. Restore them, or {ACCEPT}."
        )
    refuse_changes(series.plan, series.attempts(), attempt, watch, resuming=resuming)
