"""Finds published results in the tracking store, newest first."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING

from trainbench.tracking.labels import NAME, TAGS, Labels
from trainbench.tracking.record import FIGURE_TAGS, MLFLOW_STATUS, TrackedFigure

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

# A search loads every tag and parameter of the runs that it returns, so pages are kept small.
PAGE_SIZE = 100
# Only the run of a job or of a point has a kind. MLflow's filters have no OR.
JOBS = [f"tags.kind != '{kind}'" for kind in ("point", "reference", "audit")]
STATUSES = {theirs: ours for ours, theirs in MLFLOW_STATUS.items()}
MAX_NAMED_VALUES = 5
# MLflow's filters cannot escape quotes, so any other value is matched after the search.
PLAIN_VALUE = re.compile(r"[\w./:@+-]+")


@dataclass(frozen=True)
class Published:
    """The MLflow run of a job."""

    run_id: str
    start_ms: int
    tags: Mapping[str, str]
    parameters: Mapping[str, str]
    metrics: Mapping[str, float]
    status: str  # that of its record

    @classmethod
    def of(cls, run: "Run") -> "Published":
        info, data = run.info, run.data
        status = STATUSES.get(info.status, "unfinished")
        return cls(info.run_id, info.start_time, data.tags, data.params, data.metrics, status)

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


def experiments_by_name(client: "MlflowClient") -> dict[str, str]:
    """The ids of the store's experiments."""
    return {found.name: found.experiment_id for found in client.search_experiments()}


def published_results(
    client: "MlflowClient",
    tags: Mapping[str, str],
    *,
    experiment: str | None = None,
    before_ms: int | None = None,
    only_finished: bool = True,
) -> Iterator[Published]:
    """The jobs that have these tags. Pages are fetched only as they are needed."""
    experiments = [
        found for name, found in experiments_by_name(client).items() if experiment in (None, name)
    ]
    conditions = JOBS + [
        f"tags.`{key}` = '{value}'" for key, value in tags.items() if PLAIN_VALUE.fullmatch(value)
    ]
    # A run is RUNNING only while it is being published.
    status = "= 'FINISHED'" if only_finished else "!= 'RUNNING'"
    conditions.append(f"attributes.status {status}")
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


def values_in_use(wanted: Mapping[str, str], results: Sequence[Published]) -> str:
    """What these results have for the wanted tags, which shows a filter that is misspelt."""
    phrases = []
    for key in wanted:
        values = list(dict.fromkeys(one.tags[key] for one in results if key in one.tags))
        name = key if key in (NAME, "benchmark") else TAGS + key
        listed = " or ".join(values[:MAX_NAMED_VALUES])
        keys = sorted({TAGS + own for one in results for own in one.labels.tags})
        instead = f" (only {', '.join(keys[:MAX_NAMED_VALUES])})" if keys else ""
        phrases.append(f"{name}={listed}" if values else f"no {name}{instead}")
    return f"The latest have {', and '.join(phrases)}."
