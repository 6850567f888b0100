"""Reading a published result back from MLflow."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainbench.core.errors import BadInput
from trainbench.core.redaction import redact
from trainbench.tracking.store import open_store

FILES = ("result.json", "plan.json")


@contextmanager
def fetched(uri: str, run_id: str) -> Iterator[tuple[Path, dict[str, str]]]:
    """A folder with those of the run's files that say what it measured, and the run's tags."""
    with tempfile.TemporaryDirectory() as folder:
        with open_store(uri) as client:
            from mlflow.exceptions import MlflowException

            try:
                tags = client.get_run(run_id).data.tags
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                raise BadInput(
                    f"{redact(uri, [])} has no run {run_id}. Set MLFLOW_TRACKING_URI to its store."
                ) from None
            for file in client.list_artifacts(run_id):
                if file.path in FILES:
                    client.download_artifacts(run_id, file.path, folder)
        yield Path(folder), tags
