"""Opening the MLflow store, safely and without long waits."""

import logging
import os
import shutil
import socket
import sqlite3
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from filelock import FileLock

from trainbench.core.errors import InfrastructureError, TrainbenchError
from trainbench.core.files import PACKAGE, write_atomically
from trainbench.core.redaction import redact

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

SQLITE = "sqlite:///"
CONNECT_S = 4
LOCK_S = 120
PAGE = 1000
MAX_VALUE_LENGTH = 6000  # of a parameter or a tag
DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}
DESCRIPTION_TAG = "mlflow.note.content"  # a tag that the UI shows as Markdown
TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # and not that for agents
ABOUT_RESULTS = "Benchmark results. A series' runs, and a study's points, are nested under it."
QUIET_AND_QUICK = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


class StoreUnavailable(InfrastructureError):
    pass


def store_uri(remembered: str | None = None) -> str:
    """MLFLOW_TRACKING_URI, else what a plan remembers, else SQLite under ./results."""
    if (
        remembered
        and remembered.startswith(SQLITE)
        and not _database_of(remembered).parent.is_dir()
    ):
        remembered = None  # the project has moved, or the series comes from another machine
    uri = os.environ.get("MLFLOW_TRACKING_URI") or remembered or f"{SQLITE}results/mlflow.db"
    return _uri_of(_database_of(uri).absolute()) if uri.startswith(SQLITE) else uri


def exists(uri: str) -> bool:
    """A server is taken to."""
    return not uri.startswith(SQLITE) or _database_of(uri).exists()


def is_writable_here(uri: str) -> bool:
    """SQLite cannot be shared between hosts, so compute nodes leave it to the login node."""
    return not (uri.startswith(SQLITE) and "SLURMD_NODENAME" in os.environ)


def require_writable(uri: str) -> None:
    if not is_writable_here(uri):
        raise StoreUnavailable("A compute node does not write to an SQLite store.")


@contextmanager
def open_store(uri: str) -> Iterator["MlflowClient"]:
    """A client. Where the store is not writable, it is one of a throw-away copy."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for name, value in QUIET_AND_QUICK.items():
        os.environ.setdefault(name, value)
    logging.getLogger("alembic").setLevel(logging.ERROR)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    try:
        if uri.startswith(SQLITE):
            with _sqlite(_database_of(uri), is_writable_here(uri)) as client:
                yield client
        else:
            _probe(uri)
            from mlflow import MlflowClient

            yield MlflowClient(uri)
    except TrainbenchError:
        raise
    except Exception as error:  # MLflow passes on the errors of requests, SQLAlchemy and boto alike
        if _is_our_bug(error):
            raise
        logging.getLogger(__name__).debug("The store failed.", exc_info=True)
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise StoreUnavailable(redact(f"Cannot use the MLflow store {uri}: {reason}.")) from None


def _is_our_bug(error: Exception) -> bool:
    """An error that our own code raised, other than by asking the system or SQLite."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = Path(frame.f_code.co_filename).is_relative_to(PACKAGE)
    return is_ours and not isinstance(error, OSError | sqlite3.Error | ImportError)


def _probe(uri: str) -> None:
    """MLflow tries a dead database for minutes, and has one time-out for all requests."""
    parts = urlsplit(uri)
    if parts.scheme in ("http", "https"):
        import requests

        with suppress(requests.exceptions.SSLError):  # MLflow has its own certificate settings
            requests.get(f"{uri.rstrip('/')}/health", timeout=CONNECT_S, allow_redirects=False)
    elif (port := DATABASE_PORTS.get(parts.scheme.partition("+")[0])) and parts.hostname:
        socket.create_connection((parts.hostname, parts.port or port), CONNECT_S).close()


@contextmanager
def _sqlite(database: Path, writable: bool) -> Iterator["MlflowClient"]:
    from mlflow import MlflowClient
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "mlflow.db")
        if not writable:
            if database.exists():
                shutil.copyfile(database, copy)
            database = copy
        database.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{database}.lock", timeout=LOCK_S):
            if not database.exists():
                # Built aside, since a migration that is cut short leaves a store nobody can open.
                new = Path(scratch, "new.db")
                SqlAlchemyStore(_uri_of(new), str(_artifacts_of(database))).engine.dispose()
                write_atomically(database, new.read_bytes())
            _follow_move(database)
            yield MlflowClient(_uri_of(database))


def _follow_move(database: Path) -> None:
    """MLflow keeps absolute paths to artifacts, and has no call to change them after a move."""
    new = _artifacts_of(database)
    with closing(sqlite3.connect(database)) as connection, connection:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location GLOB ?"
        for (old,) in connection.execute(query, [f"file:///*/{new.name}"]).fetchall():
            if new.is_dir() and not Path(unquote(urlsplit(old).path)).exists():
                for table, column in (
                    ("experiments", "artifact_location"),
                    ("runs", "artifact_uri"),
                ):
                    update = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
                    connection.execute(update, [old, new.as_uri()])


def _database_of(uri: str) -> Path:
    return Path(unquote(uri.removeprefix(SQLITE).partition("?")[0]))


def _uri_of(database: Path) -> str:
    return SQLITE + quote(str(database))


def _artifacts_of(database: Path) -> Path:
    return database.parent / "mlartifacts"


def experiment_id(client: "MlflowClient", name: str, about: str = ABOUT_RESULTS) -> str:
    from mlflow.exceptions import MlflowException

    if client.get_experiment_by_name(name) is None:
        uri = client.tracking_uri
        beside = _artifacts_of(_database_of(uri)).as_uri() if uri.startswith(SQLITE) else None
        try:
            return client.create_experiment(name, beside, TRAINING_VIEW | {DESCRIPTION_TAG: about})
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
    experiment = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage != "active":
        raise StoreUnavailable(f"The MLflow experiment {name} has been deleted. Restore it.")
    return str(experiment.experiment_id)


def runs_in(
    client: "MlflowClient", experiment: str, condition: str = "", *, with_deleted: bool = False
) -> Iterator["Run"]:
    from mlflow.entities import ViewType

    view, token = ViewType.ALL if with_deleted else ViewType.ACTIVE_ONLY, None
    while True:
        page = client.search_runs([experiment], condition, view, max_results=PAGE, page_token=token)
        yield from page
        if not (token := page.token):
            return
