"""Publishing a folder to the store that it was planned with."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from os import W_OK, access
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from trainbench.core.errors import BadInput
from trainbench.core.files import REPORT
from trainbench.core.redaction import MASK, redact
from trainbench.report.terminal import console
from trainbench.series.job import Series
from trainbench.series.record import series_record
from trainbench.tracking.record import Record, attach, publish
from trainbench.tracking.store import (
    StoreUnavailable,
    exists,
    open_store,
    require_writable,
    store_uri,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient


@contextmanager
def publishing(uri: str, path: Path | None = None) -> Iterator[tuple["MlflowClient", list[str]]]:
    """A client, and a list for the ids of the runs that it publishes from the folder `path`."""
    require_writable(uri)
    if MASK in uri:
        raise BadInput(f"The password of {uri} is not stored. Set MLFLOW_TRACKING_URI.")
    ids: list[str] = []
    # A job and the process that follows it may both get here.
    alone = FileLock(path / ".lock.publish") if path and access(path, W_OK) else nullcontext()
    with alone, open_store(uri) as client:
        yield client, ids
    what = f"as run {ids[0]}" if len(ids) == 1 else f"({len(ids)} results)"
    if ids:
        console(stderr=True).print(f"Published to {redact(uri, [])} {what}.")


def publish_series(folder: Series) -> None:
    with publishing(store_uri(folder.plan.store), folder.path) as (client, ids):
        ids.append(publish(client, series_record(folder)))


def publish_audited(path: Path, ruleset: str | None) -> None:
    from trainbench.audit.auditor import audit
    from trainbench.audit.record import audited_record

    root = path.absolute() if path.is_dir() else path.absolute().parent
    publications = [
        series_record(Series(place))
        if Series(place := root / result.path).plan_file.exists()
        else audited_record(result, place if place.is_dir() else place.parent)
        for result in audit(path, ruleset)
    ]
    with publishing(store_uri()) as (client, ids):
        ids += [publish(client, publication) for publication in publications]


def attach_report(uri: str, record: Record, html: str) -> None:
    """Give a result its report, if it has been published."""
    if not exists(uri):
        return
    with publishing(uri) as (client, ids):
        if run_id := attach(client, record, REPORT, html):
            ids.append(run_id)


@contextmanager
def quietly(path: Path) -> Iterator[None]:
    """The folder holds everything, so a store that fails only earns a warning."""
    try:
        yield
    except (StoreUnavailable, BadInput, OSError) as error:
        later = f"Nothing is lost: run `trainbench publish {path}` later."
        console(stderr=True).print(f"warning: {error} {later}", style="yellow")
