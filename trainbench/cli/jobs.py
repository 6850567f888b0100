"""The commands that take the folder of a job, whatever its kind."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainbench.cli.options import (
    AcceptChanges,
    Detach,
    JobDir,
    Json,
    Overrides,
    Ruleset,
    print_json,
    reserving_stdout,
)
from trainbench.core.errors import BadInput

if TYPE_CHECKING:
    from trainbench.jobs.job import Job

ResultsDir = Annotated[
    Path, typer.Argument(metavar="DIR", help="A job's folder, a folder of jobs, or MLPerf logs.")
]


def conclude(job: "Job[Any]", json: bool) -> None:
    """Print the result of a job that has finished, and exit with its code."""
    from trainbench.report.terminal import show

    is_finished = not job.remaining()
    if json:
        _print_status_as_json(job)
    elif is_finished:
        show(job.document())
    raise typer.Exit(job.exit_code() if is_finished else 0)


def _print_status_as_json(job: "Job[Any]") -> None:
    """Print one object with the fields of the result so far and those of the status."""
    from trainbench.jobs.lifecycle import status_of

    status = status_of(job).model_dump(mode="json")
    print_json((job.result().model_dump(mode="json") if job.has_result() else {}) | status)


def resume(
    path: JobDir,
    overrides: Overrides = None,
    detach: Detach = False,
    accept_changes: AcceptChanges = False,
    json: Json = False,
) -> None:
    """Continue a job that stopped, or follow one that is running. Finished work is kept.

    Overrides may change where and how long it queues, but not what it measures.

    Example: trainbench resume results/queued launcher.time=8:00:00
    """
    from trainbench.jobs import lifecycle
    from trainbench.jobs.kinds import open_job

    job = open_job(path)
    job.accepts_changes = accept_changes
    with reserving_stdout(json):
        lifecycle.amend_and_reopen(job, overrides or [])
        lifecycle.resume(job, detach=detach)
    conclude(job, json)


def status(path: JobDir, json: Json = False) -> None:
    """Say where a job stands, with its result so far.

    Example: trainbench status results/long
    """
    from trainbench.jobs.kinds import open_job
    from trainbench.jobs.lifecycle import status_of
    from trainbench.report.terminal import console, show

    job = open_job(path)
    if json:
        _print_status_as_json(job)
        return
    found = status_of(job)
    if found.state in ("queued", "running"):
        overall, current = job.activity()
        lines = [f"{found.state}: {overall}", found.scheduler]
        lines += [current] if found.state == "running" else []
    else:
        lines = [f"{found.state}: {job.progress()} done", found.stop_reason]
        lines += [f"`trainbench resume {job.path}` carries on."] if job.remaining() else []
    console().print("\n".join(filter(None, lines)))
    if job.has_result():
        show(job.document())


def cancel(path: JobDir, json: Json = False) -> None:
    """Stop a job. Finished work is kept, and `resume` continues from there.

    Example: trainbench cancel results/long
    """
    from trainbench.jobs import lifecycle
    from trainbench.jobs.kinds import open_job

    job = open_job(path)
    is_active = lifecycle.is_active(job)
    # A series that is certain to be invalid has no runs left, but its array may still be queued.
    if is_active and job.done < job.total:
        lifecycle.cancel(job)
        message = f"Cancelled, with {job.progress()} finished."
    elif job.remaining():
        message = f"The {job.kind} is not running."
    else:
        message = f"The {job.kind} has already finished."
    if json:
        _print_status_as_json(job)
    else:
        print(message)


def publish(path: ResultsDir, ruleset: Ruleset = None, json: Json = False) -> None:
    """Copy a job or audited results to MLflow. Doing it again adds nothing twice.

    Example: trainbench publish results/after
    """
    from trainbench.jobs import lifecycle, publishing
    from trainbench.jobs.kinds import kind_at
    from trainbench.tracking.store import store_uri

    with reserving_stdout(json):
        if kind := kind_at(path):
            job = kind(path)
            if not (lifecycle.is_active(job) or job.remaining()) and os.access(path, os.W_OK):
                job.finish()
            run_ids = publishing.publish(job)
        else:
            from trainbench.audit.overview import records_under

            run_ids = publishing.publish_records(store_uri(), records_under(path, ruleset))
    if json:
        print_json({"runs": run_ids})


def report(
    path: ResultsDir,
    to: Annotated[
        Path | None,
        typer.Option(help="The file to write: .html, .md, .csv or .xml (JUnit)."),
    ] = None,
    ruleset: Ruleset = None,
    json: Json = False,
) -> None:
    """Write a report, by default DIR/report.html, which needs no network and goes to MLflow too.

    Example: trainbench report results/after
    """
    from trainbench.audit.overview import write_report_of

    with reserving_stdout(json):
        file, document = write_report_of(path, to, ruleset)
    if json:
        print_json({"report": file.absolute(), "verdict": document.headline.verdict})
    else:
        print(file)


def drive(
    path: JobDir,
    run: Annotated[int | None, typer.Option(help="Do only this unit of the job.")] = None,
    accept_changes: AcceptChanges = False,
) -> None:
    """Do a job's work in this process. Batch scripts and background drivers call this."""
    from trainbench.jobs import lifecycle
    from trainbench.jobs.kinds import open_job

    job = open_job(path)
    if run is not None and not 0 <= run < job.total:
        raise BadInput(f"The {job.kind} has no {job.unit} {run}.")
    job.accepts_changes = accept_changes
    if lifecycle.run_submitted(job, run):
        conclude(job, json=False)
