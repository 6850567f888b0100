"""A study, as a kind of work."""

from collections.abc import Mapping
from os import W_OK, access
from pathlib import Path

from trainbench.jobs.publishing import publishing, quietly
from trainbench.network.result import NetResult
from trainbench.report import terminal
from trainbench.scaling.display import StudyDisplay, doing
from trainbench.scaling.document import study_document, write_files
from trainbench.scaling.drive import drive_study
from trainbench.scaling.record import study_record
from trainbench.scaling.result import ScaleResult
from trainbench.scaling.study import Study
from trainbench.series.pool import NodePool
from trainbench.series.record import series_record
from trainbench.tracking import record
from trainbench.tracking.record import Record
from trainbench.tracking.store import store_uri

opened, display = Study, StudyDisplay
AnyResult = NetResult | ScaleResult


def drive(folder: Study, pool: NodePool | None, only: int | None, accept_changes: bool) -> None:
    drive_study(folder, accept_changes=accept_changes)


def finish(folder: Study) -> None:
    deliver(folder.path, folder.save_result(), _series_of(folder))


def publish(folder: Study) -> None:
    result = folder.save_result() if access(folder.path, W_OK) else folder.result()
    publish_result(folder.path, result, _series_of(folder))


def show(folder: Study) -> int:
    return show_result(folder.result())


def under_way(folder: Study) -> list[str]:
    return [f"{folder.progress()} done", doing(folder)]


def advice(folder: Study) -> str:
    return ""


def deliver(path: Path, result: AnyResult, series: Mapping[int, Record]) -> None:
    write_files(result, path)
    if result.store:
        with quietly(path):
            publish_result(path, result, series)


def publish_result(path: Path, result: AnyResult, series: Mapping[int, Record]) -> None:
    with publishing(store_uri(result.store), path) as (client, ids):
        ids.append(record.publish(client, study_record(path, result, series)))


def show_result(result: AnyResult) -> int:
    terminal.show(study_document(result))
    return result.exit_code


def _series_of(folder: Study) -> dict[int, Record]:
    return {i: series_record(one) for i, one in enumerate(folder.all_series()) if one.has_result()}
