"""Publishing a series to the store that it was planned with."""

from contextlib import AbstractContextManager, nullcontext
from os import W_OK, access
from pathlib import Path

from filelock import FileLock

from trainbench.errors import BadInput
from trainbench.redaction import MASK, redact
from trainbench.report.terminal import console
from trainbench.series.folder import Folder
from trainbench.tracking.publish import Publication, audited_publication, publication_of, publish
from trainbench.tracking.store import StoreUnavailable, open_store, require_writable, store_uri


def publish_all(publications: list[Publication], uri: str) -> None:
    require_writable(uri)
    if MASK in uri:
        raise BadInput(f"The password of {uri} is not stored. Set MLFLOW_TRACKING_URI.")
    with open_store(uri) as client:
        ids = [publish(client, publication) for publication in publications]
    what = f"as run {ids[0]}" if len(ids) == 1 else f"({len(ids)} results)"
    console(stderr=True).print(f"Published to {redact(uri, [])} {what}.")


def publish_series(folder: Folder) -> None:
    # A job and the process that follows it may both get here.
    alone: AbstractContextManager[object] = nullcontext()
    if access(folder.path, W_OK):
        alone = FileLock(folder.path / ".lock.publish")
    with alone:
        publish_all([publication_of(folder)], store_uri(folder.plan.store))


def publish_audited(path: Path, ruleset: str | None) -> None:
    from trainbench.audit.auditor import audit

    root = path.absolute() if path.is_dir() else path.absolute().parent
    publications = [
        publication_of(Folder(place))
        if Folder(place := root / result.path).plan_file.exists()
        else audited_publication(result, place if place.is_dir() else place.parent)
        for result in audit(path, ruleset)
    ]
    publish_all(publications, store_uri())


def publish_quietly(folder: Folder) -> None:
    """The folder holds everything, so a store that fails only earns a warning."""
    if folder.plan.config.tracking:
        try:
            publish_series(folder)
        except (StoreUnavailable, BadInput, OSError) as error:
            later = f"Nothing is lost: run `trainbench publish {folder.path}` later."
            console(stderr=True).print(f"warning: {error} {later}", style="yellow")
