"""Finds published results in the tracking store, newest first."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING

from trainbench.tracking.labels import Labels
from trainbench.tracking.record import FIGURE_TAGS, TrackedFigure

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

# A search loads every tag and parameter of the runs that it returns, so pages are kept small.
PAGE_SIZE = 100
# Only the run of a job or of a point has a kind. MLflow's filters have no OR.
FINISHED_JOBS = [
    "attributes.status = 'FINISHED'",
    *(f"tags.kind != '{kind}'" for kind in ("point", "reference", "audit")),
]
# MLflow's filters cannot escape quotes, so any other value is matched after the search.
PLAIN_VALUE = re.compile(r"[\w./:@+-]+")


@dataclass(frozen=True)
class Published:
    """The MLflow run of a finished job."""

    run_id: str
    start_ms: int
    tags: Mapping[str, str]
    parameters: Mapping[str, str]
    metrics: Mapping[str, float]

    @classmethod
    def of(cls, run: "Run") -> "Published":
        data = run.data
        return cls(run.info.run_id, run.info.start_time, data.tags, data.params, data.metrics)

    @property
    def started(self) -> datetime:
        return datetime.fromtimestamp(self.start_ms / 1000, UTC)

    @cached_property
    def labels(self) -> Labels:
        return Labels.from_mlflow_tags(self.tags)

    @property
    def figures(self) -> list[TrackedFigure]:
        texts = (text for key, text in sorted(self.tags.items()) if key.startswith(FIGURE_TAGS))
        return [TrackedFigure.model_validate_json(text) for text in texts]


def published_results(
    client: "MlflowClient",
    tags: Mapping[str, str],
    *,
    experiment: str | None = None,
    before_ms: int | None = None,
) -> Iterator[Published]:
    """The finished jobs that have these tags. Pages are fetched only as they are needed."""
    experiments = [
        found.experiment_id
        for found in client.search_experiments()
        if experiment in (None, found.name)
    ]
    conditions = FINISHED_JOBS + [
        f"tags.`{key}` = '{value}'" for key, value in tags.items() if PLAIN_VALUE.fullmatch(value)
    ]
    if before_ms is not None:
        conditions.append(f"attributes.start_time < {before_ms}")
    token, seen = None, set()
    while experiments:
        page = client.search_runs(
            experiments,
            " and ".join(conditions),
            max_results=PAGE_SIZE,
            order_by=["attributes.start_time DESC"],
            page_token=token,
        )
        for result in map(Published.of, page):
            # Pages are offsets, so a run comes twice if another is published meanwhile.
            if result.run_id not in seen and tags.items() <= result.tags.items():
                seen.add(result.run_id)
                yield result
        if not (token := page.token):
            return
