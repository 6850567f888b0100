"""Opening the MLflow tracking store, and failing quickly and clearly if it cannot be reached.

MLflow is slow to import, so this package imports it only inside functions.
"""

import logging
import os
import shutil
import socket
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from filelock import FileLock

from trainbench.core.errors import InfrastructureError, TrainbenchError
from trainbench.core.files import write_atomically
from trainbench.core.redaction import redact

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

SQLITE = "sqlite:///"
CONNECT_TIMEOUT_S = 4
LOCK_TIMEOUT_S = 120
PAGE_SIZE = 1000
MAX_KEY_LENGTH = 250
MAX_VALUE_LENGTH = 6000  # of a parameter or a tag
DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}
DESCRIPTION_TAG = "mlflow.note.content"  # a tag that the UI shows as Markdown
# This tag makes the UI open an experiment in its view for training, not in the one for GenAI apps.
TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}
ABOUT_RESULTS = "Benchmark results. The runs of a series and the points of a study are child runs."
# Defaults that make the client give up soon and print nothing. The user's own values are kept.
CLIENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


class StoreUnavailable(InfrastructureError):
    """The tracking store cannot be reached or written."""


def store_uri(remembered: str | None = None) -> str:
    """MLFLOW_TRACKING_URI, else the URI from a job's plan, else SQLite in ./results."""
    if (
        remembered
        and remembered.startswith(SQLITE)
        and not _database_of(remembered).parent.is_dir()
    ):
        remembered = None  # the project has moved, or the job comes from another machine
    uri = os.environ.get("MLFLOW_TRACKING_URI") or remembered or f"{SQLITE}results/mlflow.db"
    return _uri_of(_database_of(uri).absolute()) if uri.startswith(SQLITE) else uri


def exists(uri: str) -> bool:
    """Whether the SQLite file exists. A server is assumed to exist."""
    return not uri.startswith(SQLITE) or _database_of(uri).exists()


def is_writable_here(uri: str) -> bool:
    """False for SQLite on a Slurm compute node, because hosts cannot safely share that file."""
    return not (uri.startswith(SQLITE) and "SLURMD_NODENAME" in os.environ)


def require_writable(uri: str) -> None:
    if not is_writable_here(uri):
        raise StoreUnavailable("A compute node does not write to an SQLite store.")


@contextmanager
def open_store(uri: str) -> Iterator["MlflowClient"]:
    """Yield a client, and turn the store's failures inside the block into StoreUnavailable.

    On a compute node, the client of an SQLite store works on a temporary copy of the database.
    """
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for name, value in CLIENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    logging.getLogger("alembic").setLevel(logging.ERROR)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    try:
        if uri.startswith(SQLITE):
            with _open_sqlite(_database_of(uri), is_writable_here(uri)) as client:
                yield client
        else:
            _check_reachable(uri)
            from mlflow import MlflowClient

            yield MlflowClient(uri)
    except TrainbenchError:
        raise
    except Exception as error:  # MLflow passes on the errors of requests, SQLAlchemy and boto
        if not _is_store_failure(error):
            raise
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise StoreUnavailable(redact(f"Cannot use the MLflow store {uri}: {reason}.")) from error


def _is_store_failure(error: Exception) -> bool:
    """Whether the error came from the system or from a call to the store. Any other is our bug."""
    if isinstance(error, OSError | ImportError):
        return True
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    return bool(packages & {"mlflow", "requests", "socket", "urllib"})


def _check_reachable(uri: str) -> None:
    """Fail within seconds if the server is down. MLflow itself would wait or retry for minutes."""
    parts = urlsplit(uri)
    if parts.scheme in ("http", "https"):
        import requests

        with suppress(requests.exceptions.SSLError):  # MLflow has its own certificate settings
            requests.get(
                f"{uri.rstrip('/')}/health", timeout=CONNECT_TIMEOUT_S, allow_redirects=False
            )
    elif (port := DATABASE_PORTS.get(parts.scheme.partition("+")[0])) and parts.hostname:
        socket.create_connection((parts.hostname, parts.port or port), CONNECT_TIMEOUT_S).close()


@contextmanager
def _open_sqlite(database: Path, writable: bool) -> Iterator["MlflowClient"]:
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "mlflow.db")
        if not writable:
            if database.exists():
                shutil.copyfile(database, copy)
            database = copy
        database.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{database}.lock", timeout=LOCK_TIMEOUT_S):
            if not database.exists():
                # The first use creates the tables. It happens in a temporary file, because a
                # database whose creation was interrupted can never be opened.
                new = Path(scratch, "new.db")
                MlflowClient(_uri_of(new)).search_experiments()
                write_atomically(database, new.read_bytes())
            client = MlflowClient(_uri_of(database))
            for old in _moved_artifact_locations(client, database):
                _relocate_artifacts(database, old)
            yield client


def _moved_artifact_locations(client: "MlflowClient", database: Path) -> set[str]:
    """The artifact folders that experiments name, and that have since moved with the database."""
    from mlflow.entities import ViewType

    folder = _artifacts_of(database)
    if not folder.is_dir():
        return set()
    experiments = client.search_experiments(ViewType.ALL)
    return {
        location
        for location in {experiment.artifact_location or "" for experiment in experiments}
        if location.startswith("file:///")
        and location.endswith(f"/{folder.name}")
        and not Path(unquote(urlsplit(location).path)).exists()
    }


def _relocate_artifacts(database: Path, old: str) -> None:
    """Point the experiments and runs that use the location `old` to the folder by the database.

    MLflow stores absolute locations, and has no public call to change them. Without this, the UI
    would lose all artifacts after a move, and new runs would write theirs to the old place. This is
    our only use of MLflow's private API, and the reason for its narrow pin in pyproject.toml.
    """
    from mlflow.store.tracking.dbmodels.models import SqlExperiment
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    new = _artifacts_of(database).as_uri()
    with SqlAlchemyStore(_uri_of(database), new).ManagedSessionMaker(read_only=False) as session:
        for experiment in session.query(SqlExperiment).filter_by(artifact_location=old).all():
            experiment.artifact_location = new
            for run in experiment.runs:
                run.artifact_uri = run.artifact_uri.replace(old, new, 1)


def _database_of(uri: str) -> Path:
    return Path(unquote(uri.removeprefix(SQLITE).partition("?")[0]))


def _uri_of(database: Path) -> str:
    return SQLITE + quote(str(database))


def _artifacts_of(database: Path) -> Path:
    return database.parent / "mlartifacts"


def experiment_id(client: "MlflowClient", name: str, about: str = ABOUT_RESULTS) -> str:
    """The id of the experiment, which is created with the description `about` if it is new."""
    from mlflow.exceptions import MlflowException

    if client.get_experiment_by_name(name) is None:
        uri = client.tracking_uri
        location = _artifacts_of(_database_of(uri)).as_uri() if uri.startswith(SQLITE) else None
        try:
            return client.create_experiment(
                name, location, TRAINING_VIEW | {DESCRIPTION_TAG: about}
            )
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another process may be faster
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
        page = client.search_runs(
            [experiment], condition, view, max_results=PAGE_SIZE, page_token=token
        )
        yield from page
        if not (token := page.token):
            return
