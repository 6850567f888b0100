"""One side of a comparison, from a folder, an MLflow run or published logs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trainbench.audit.auditor import audit
from trainbench.audit.tree import RECORDED, described
from trainbench.config.identity import FOUND_FILES, Identity, identity_of
from trainbench.core.errors import BadInput
from trainbench.core.models import flattened
from trainbench.inference.plan import PLAN
from trainbench.inference.result import InferenceResult, is_inference, load_result
from trainbench.rules.result import Result
from trainbench.series.attempt import facts_of
from trainbench.series.changes import written_files
from trainbench.series.job import Series
from trainbench.series.plan import Plan
from trainbench.tracking.record import fetched
from trainbench.tracking.store import store_uri

RUN_ID = re.compile(r"(?:runs:/)?([0-9a-f]{32})/?")
# These differ between any two series, and decide nothing.
INCIDENTAL = {"out", "seed", "runs", "tracking", "experiment", "rcp", "name"}
# A system description's names for what a series records too.
DESCRIBED = RECORDED | {"number_of_nodes": "nodes", "accelerators_per_node": "procs_per_node"}


@dataclass(frozen=True)
class Side:
    name: str
    result: Result | InferenceResult
    facts: dict[str, str] = field(default_factory=dict)  # of the system and the config
    plan: Plan | None = None  # of a series
    is_unfinished: bool = False
    source: str = "logs"  # facts from unlike sources have few names in common
    outputs: set[str] = field(default_factory=set)  # files of its identity that its command writes

    @cached_property
    def identity(self) -> Identity | None:
        return identity_of(self.plan.config) if self.plan else None

    @property
    def benchmark(self) -> str:
        return self.result.benchmark if isinstance(self.result, Result) else "inference"


def sides_of(given: str | Path, ruleset: str | None) -> list[Side]:
    path = Path(given)
    if not path.exists():
        if run := RUN_ID.fullmatch(str(given)):
            return [_of_run(run[1])]
        raise BadInput(f"{given} is neither a folder nor the id of an MLflow run.")
    if (path / PLAN).is_file() or is_inference(path):
        return [_of_inference(str(path), load_result(path))]
    if (path / "study.json").exists():
        raise BadInput(
            f"{path} is a study. Compare the series of one point, in points/N/series, or put "
            "studies side by side with `trainbench scale --from`."
        )
    return [_of_place(path / result.path, result) for result in audit(path, ruleset)]


def _of_place(place: Path, result: Result) -> Side:
    if (folder := Series(place)).plan_file.exists():
        side = _of_series(str(place), result, folder.plan, facts_of(attempts := folder.attempts()))
        return replace(side, outputs=written_files(folder.plan, attempts))
    facts = {DESCRIBED.get(key, key): text for key, text in described(place).items()}
    return Side(str(place), result, facts)


def _of_series(name: str, result: Result, plan: Plan, system: Mapping[str, str]) -> Side:
    benchmark = plan.config.benchmark
    facts = identity_of(plan.config).files | {**system}
    facts |= _settings(plan.config.model_dump(mode="json", exclude=FOUND_FILES))
    is_unfinished = len(result.runs) < len(plan.seeds) and result.verdict != "invalid"
    result = result.replace(division=benchmark.division)
    return Side(name, result, facts, plan, is_unfinished, "series")


def _of_inference(name: str, result: InferenceResult) -> Side:
    facts = result.node | _settings(result.config.model_dump(mode="json"))
    return Side(name, result, facts, source="inference")


def _of_run(run_id: str) -> Side:
    with fetched(store_uri(), run_id, ["result.json", "plan.json"]) as (folder, tags):
        name = f"{tags.get('mlflow.runName')} (run {run_id[:8]})"
        if is_inference(folder):
            return _of_inference(name, load_result(folder))
        if not (folder / "result.json").is_file():
            raise BadInput(f"The MLflow run {run_id} has no result. Give that of a whole series.")
        result = Result.load(folder / "result.json")
        if not (folder / "plan.json").is_file():
            return Side(name, result)
        system = {k.removeprefix("system."): v for k, v in tags.items() if k.startswith("system.")}
        return _of_series(name, result, Plan.load(folder / "plan.json"), system)


def _settings(config: dict[str, Any]) -> dict[str, str]:
    return dict(flattened({key: value for key, value in config.items() if key not in INCIDENTAL}))
