"""A parent run in MLflow and its children, found again by their tags so that none is made twice."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from trainbench.core.models import digest, flattened
from trainbench.tracking.store import experiment_id, runs_in

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

VALUE_CHARACTERS = 6000
KEY_CHARACTERS = 250
PLAN_FILES = ("plan.json", "study.json")


class Reading(NamedTuple):
    key: str
    value: float | None  # None is left out
    time_ms: int
    step: int = 0


class Family:
    def __init__(
        self,
        client: "MlflowClient",
        experiment: str,
        identity: str,
        folder: Path | None = None,
        is_other: Callable[["Run"], bool] = lambda child: False,
    ) -> None:
        """A copy of a job's `folder` has the same id, and is given a family of its own.

        `is_other` says of a published child that it is none of this folder's runs.
        """
        self.client, self.experiment = client, experiment_id(client, experiment)
        self._look_up(identity)
        if folder and (parent := self.known.get(None)):
            of_copy = digest([identity, folder.resolve()])[:32]
            children = (run for key, run in self.known.items() if key)
            is_copy = _is_still_at(parent.data.tags.get("folder"), folder, identity)
            if is_copy or any(map(is_other, children)) or self._found(of_copy):
                self._look_up(of_copy)

    def _found(self, identity: str) -> list["Run"]:
        return list(runs_in(self.client, self.experiment, f"tags.`trainbench.id` = '{identity}'"))

    def _look_up(self, identity: str) -> None:
        self.identity, found = identity, self._found(identity)
        self.known = {run.data.tags.get("trainbench.log"): run for run in found}

    def holding(self, fingerprint: str, children: int = 0) -> str | None:
        """The parent's id, if all of this content has been published, and none of it deleted."""
        known = self.known.get(None)
        is_current = known and known.data.tags.get("trainbench.done") == fingerprint
        is_whole = len(self.known) > children
        return str(known.info.run_id) if known and is_current and is_whole else None

    def seal(self, parent: str, fingerprint: str) -> None:
        self.client.set_tag(parent, "trainbench.done", fingerprint, synchronous=True)

    def run_id(
        self, child: str | None, name: str, start: int | None, under: str | None = None
    ) -> str:
        """Of the parent, or of the child with that key."""
        if known := self.known.get(child):
            if under and known.data.tags.get("mlflow.parentRunId") != under:  # that was deleted
                self.client.set_tag(
                    known.info.run_id, "mlflow.parentRunId", under, synchronous=True
                )
            return str(known.info.run_id)
        tags = {
            "trainbench.id": self.identity,
            "trainbench.log": child,
            "mlflow.parentRunId": under,
        }
        tags = {key: value for key, value in tags.items() if value}
        created = self.client.create_run(self.experiment, start, tags, name[:KEY_CHARACTERS])
        return str(created.info.run_id)

    def log(
        self,
        run_id: str,
        readings: Iterable[Reading],
        parameters: Mapping[str, Any],
        tags: Mapping[str, Any],
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        self.client.log_batch(
            run_id,
            # MLflow would store an infinity as the largest float, which looks like a number.
            [
                Metric(_key(key), value if math.isfinite(value) else math.nan, time_ms, step)
                for key, value, time_ms, step in readings
                if value is not None
            ],
            [Param(key, text) for key, text in _texts(parameters)],
            [RunTag(key, text) for key, text in _texts(tags)],
            synchronous=True,
        )


def _is_still_at(published: str | None, folder: Path, identity: str) -> bool:
    """Whether the job was published from another folder, which has not been moved to this one."""
    for name in PLAN_FILES if published else ():
        with suppress(OSError):
            plan = Path(str(published), name)
            return identity in plan.read_text(errors="replace") and not folder.samefile(plan.parent)
    return False


def _texts(tree: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
    return {_key(key): text[:VALUE_CHARACTERS] for key, text in flattened(tree)}.items()


def _key(name: str) -> str:
    return re.sub(r"[^\w. -]", "_", name)[:KEY_CHARACTERS]
