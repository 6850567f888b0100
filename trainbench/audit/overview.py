"""Reports and records for a folder that may hold anything: one job, many, or MLPerf logs."""

from pathlib import Path
from typing import Any

from trainbench.audit.auditor import audit
from trainbench.audit.discovery import discover
from trainbench.audit.document import overview_document, set_document
from trainbench.audit.mlflow_record import audited_record
from trainbench.core.errors import BadInput
from trainbench.core.files import REPORT
from trainbench.core.findings import error
from trainbench.jobs.group import without_groups
from trainbench.jobs.job import Job
from trainbench.jobs.kinds import jobs_under, kind_at
from trainbench.jobs.publishing import attach_report, write_report
from trainbench.report.document import Document
from trainbench.series.job import Series
from trainbench.series.suite import Suite
from trainbench.series.suite_summary import with_suite
from trainbench.tracking.record import Record


def write_report_of(
    path: Path, to: Path | None = None, ruleset: str | None = None
) -> tuple[Path, Document]:
    """Write the report. If it is of one published job, also attach it in MLflow."""
    document, job = _document_of(path, ruleset)
    to = to or (path if path.is_dir() else path.parent)
    to = to / REPORT if to.is_dir() else to
    text = write_report(document, to)
    if job and to.suffix.lower() not in (".md", ".csv", ".xml"):
        attach_report(job, text)
    return to, document


def _document_of(path: Path, ruleset: str | None) -> tuple[Document, Job[Any] | None]:
    if (kind := kind_at(path)) and kind is not Suite:
        return (job := kind(path)).document(), job
    jobs = list(jobs_under(path))
    suites = [job for job in jobs if isinstance(job, Suite)]
    # The audit finds every series, so only the other kinds need documents of their own.
    others = [job for job in without_groups(jobs) if not isinstance(job, Series)]
    results = []
    if not (others or suites) or next(discover(path), None):
        covered = {job.path for job in others}  # a study's document includes its series
        audited = audit(path, ruleset)
        results = [r for r in audited if not covered & {*(path.absolute() / r.path).parents}]
    if len(results) + len(others) == 1 and not suites:
        place = others[0].path if others else path / results[0].path
        return (
            _document_of(place, None) if kind_at(place) else (set_document(place, results[0]), None)
        )
    root = path.absolute()
    for suite in suites:
        results = with_suite(results, suite.path.relative_to(root), suite.plan)
    documents = {
        job.path.relative_to(root).as_posix(): _document_or_placeholder(job) for job in others
    }
    return overview_document(path, results, documents), None


def _document_or_placeholder(job: Job[Any]) -> Document:
    """Return the job's document, or a placeholder so that a damaged job cannot fail the report."""
    try:
        return job.document()
    except (BadInput, OSError) as problem:
        return Document("", "unreadable", findings=[error("unreadable", str(problem))])


def records_under(path: Path, ruleset: str | None) -> list[Record]:
    """The record of each result that an audit of `path` finds."""
    root, records = path.absolute() if path.is_dir() else path.absolute().parent, []
    for result in audit(path, ruleset):
        place = root / result.path
        if kind_at(place) is Series:
            records.append(Series(place).record())
        else:
            records.append(audited_record(result, place if place.is_dir() else place.parent))
    return records
