"""Publishes a job's record to MLflow, and writes its document as a report."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from os import W_OK, access
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainbench.core.errors import BadInput
from trainbench.core.files import REPORT, write_atomically
from trainbench.core.locks import owning
from trainbench.core.redaction import MASK, redact
from trainbench.jobs.group import Group
from trainbench.jobs.job import Job
from trainbench.report.document import Document
from trainbench.report.terminal import console
from trainbench.tracking import record
from trainbench.tracking.record import Record, outcome_text
from trainbench.tracking.store import (
    StoreUnavailable,
    exists,
    open_store,
    require_writable,
    store_uri,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient


def publish(job: Job[Any]) -> list[str]:
    """Publish to the tracking store that the job was planned with, and return the runs' ids."""
    if isinstance(job, Group):
        return [
            run
            for member in job.existing_members()
            if member.has_result()
            for run in publish(member)
        ]
    # Take a lock, because a driver and the process that follows it may publish at once.
    is_writable = access(job.path, W_OK)
    with owning(job.path / ".lock.publish") if is_writable else nullcontext():
        return publish_records(store_uri(job.store), [record_of(job)])


def record_of(job: Job[Any]) -> Record:
    """The job's record, with its labels and its outcome."""
    found = job.record().labelled(job.plan.labels)
    if found.outcome:
        return found
    document = job.document()
    return replace(found, outcome=outcome_text(document.verdict, document.score, document.findings))


def publish_records(uri: str, records: Sequence[Record]) -> list[str]:
    with _client(uri) as client:
        run_ids = [record.publish(client, entry) for entry in records]
    if run_ids:
        what = f"as run {run_ids[0]}" if len(run_ids) == 1 else f"({len(run_ids)} results)"
        console(stderr=True).print(f"Published to {redact(uri, [])} {what}.")
    return run_ids


@contextmanager
def _client(uri: str) -> Iterator["MlflowClient"]:
    require_writable(uri)
    if MASK in uri:
        raise BadInput(f"The password of {uri} is not stored. Set MLFLOW_TRACKING_URI.")
    with open_store(uri) as client:
        yield client


@contextmanager
def store_may_fail(path: Path) -> Iterator[None]:
    """Turn a failure of the tracking store into a warning, since the job folder has everything."""
    try:
        yield
    except (StoreUnavailable, BadInput, OSError) as error:
        later = f"Nothing is lost: run `trainbench publish {path}` later."
        console(stderr=True).print(f"warning: {error} {later}", style="yellow")


def write_report(document: Document, to: Path) -> str:
    """Write the document in the format that the file's suffix names, and return the text."""
    from trainbench.report.formats import FORMATS

    suffix = ".html" if to.suffix == ".htm" else to.suffix.lower()
    if suffix not in FORMATS and to.exists():
        raise BadInput(f"{to} would be overwritten. Give --to a name that ends in .html.")
    text = FORMATS.get(suffix, FORMATS[".html"])(document)
    try:
        write_atomically(to, text)
    except OSError as error:
        raise BadInput(f"Cannot write {to}: {error.strerror}. Choose a file with --to.") from error
    return text


def attach_report(job: Job[Any], html: str) -> None:
    """Add the HTML report to the job's run in MLflow, if the job has been published."""
    if not job.store or isinstance(job, Group) or not exists(uri := store_uri(job.store)):
        return
    with store_may_fail(job.path), _client(uri) as client:
        if run_id := record.attach(client, job.record(), REPORT, html):
            console(stderr=True).print(f"Published to {redact(uri, [])} as run {run_id}.")
