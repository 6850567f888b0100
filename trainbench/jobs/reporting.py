"""Writing the HTML report of whatever a folder holds."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trainbench.audit.auditor import audit
from trainbench.audit.document import overview_document, set_document
from trainbench.contents import contents_of, holds_training_runs
from trainbench.core.errors import BadInput
from trainbench.core.files import REPORT, write_atomically
from trainbench.core.findings import error
from trainbench.inference.document import inference_document
from trainbench.inference.plan import PLAN
from trainbench.inference.plan import Plan as InferencePlan
from trainbench.inference.record import inference_record
from trainbench.inference.result import load_result
from trainbench.jobs.publishing import attach_report, quietly
from trainbench.report.document import Document
from trainbench.report.formats import to_html
from trainbench.scaling.document import study_document
from trainbench.scaling.record import study_record
from trainbench.scaling.study import Study, stored_result
from trainbench.series.document import series_document
from trainbench.series.job import Series
from trainbench.series.record import series_record
from trainbench.series.suite_summary import SUMMARY, Summary, with_suite
from trainbench.tracking.record import Record
from trainbench.tracking.store import store_uri


class Tracked(NamedTuple):
    store: str
    record: Callable[[], Record]


def report(path: Path, to: Path | None = None, ruleset: str | None = None) -> Path:
    """Where the result is in MLflow, the report is attached to it."""
    page, tracked = _page_of(path, ruleset)
    to = to or (path if path.is_dir() else path.parent) / REPORT
    to = to / REPORT if to.is_dir() else to
    if to.exists() and to.name != REPORT and to.suffix not in (".html", ".htm"):
        raise BadInput(f"{to} would be overwritten. Give --to a name that ends in .html.")
    html = to_html(page)
    try:
        write_atomically(to, html)
    except OSError as problem:
        raise BadInput(
            f"Cannot write {to}: {problem.strerror}. Choose a file with --to."
        ) from problem
    if tracked:
        with quietly(path):
            attach_report(store_uri(tracked.store), tracked.record(), html)
    return to


def _page_of(path: Path, ruleset: str | None) -> tuple[Document, Tracked | None]:
    if own := _own_page(path):
        return own
    contents = contents_of(path)
    others = [*contents.studies, *contents.inference]
    results = []
    if not (others or contents.suites) or holds_training_runs(path):
        # A study's page speaks for the series of its points.
        points = {study / "points" for study in contents.studies}
        results = [r for r in audit(path, ruleset) if not points & {*(path / r.path).parents}]
    if len(results) + len(others) == 1 and not contents.suites:
        place = others[0] if others else path / results[0].path
        return _own_page(place) or (set_document(place, results[0]), None)
    for suite in contents.suites:
        results = with_suite(results, suite.relative_to(path), Summary.load(suite / SUMMARY))
    pages = {place.relative_to(path).as_posix(): _page_or_problem(place) for place in others}
    return overview_document(path, results, pages), None


def _own_page(path: Path) -> tuple[Document, Tracked | None] | None:
    """If the folder itself is an inference result, a series or a study."""
    if (path / PLAN).is_file():
        plan, found = InferencePlan.load(path / PLAN), load_result(path)
        store = store_uri() if found.config.tracking else None
        return inference_document(found, plan), _tracked(store, lambda: inference_record(path))
    if (series := Series(path)).plan_file.is_file():
        tracked = _tracked(series.plan.store, lambda: series_record(series))
        return series_document(series), tracked
    if study := Study(path).result() if Study(path).plan_file.is_file() else stored_result(path):
        page = study_document(study)
        return page, _tracked(study.store, lambda: study_record(path, study, {}))
    return None


def _page_or_problem(path: Path) -> Document:
    """A result that is unfinished or damaged is listed as such, and hides no other."""
    try:
        return _page_of(path, None)[0]
    except (BadInput, OSError) as problem:
        return Document("", "unreadable", findings=[error("unreadable", str(problem))])


def _tracked(store: str | None, record: Callable[[], Record]) -> Tracked | None:
    return Tracked(store, record) if store else None
