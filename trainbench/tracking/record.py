"""Copying figures and files to MLflow as a single run."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainbench.core.models import digest
from trainbench.tracking.family import Family, Reading

if TYPE_CHECKING:
    from mlflow import MlflowClient


@dataclass(frozen=True)
class Record:
    id: str
    name: str
    experiment: str
    start_ms: int
    end_ms: int
    metrics: dict[str, float | None]
    parameters: dict[str, Any]
    tags: dict[str, Any]
    files: list[Path]


def publish_record(client: "MlflowClient", record: Record) -> str:
    """Returns the id of the run."""
    family, fingerprint = Family(client, record.experiment, record.id), digest(record.metrics)
    if published := family.holding(fingerprint):
        return published
    run = family.run_id(None, record.name, record.start_ms)
    readings = [Reading(key, value, record.end_ms) for key, value in record.metrics.items()]
    family.log(run, readings, record.parameters, record.tags)
    for path in record.files:
        client.log_artifact(run, str(path))
    client.set_terminated(run, "FINISHED", record.end_ms)
    family.seal(run, fingerprint)
    return run
