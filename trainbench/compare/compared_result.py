"""One result that takes part in a comparison, with what is known of its system and config."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainbench.audit.tree import SERIES_KEY_OF_FIELD, system_description_of
from trainbench.compare.run_details import RunDetails
from trainbench.config.identity import FOUND_FILES, Identity, identity_of
from trainbench.core.findings import Finding, Verdict
from trainbench.core.models import Stored, flattened
from trainbench.jobs.kinds import kind_at
from trainbench.rules.result import Result
from trainbench.series.changes import written_files
from trainbench.series.job import Series
from trainbench.series.plan import Plan

if TYPE_CHECKING:
    from trainbench.inference.result import InferenceResult

SYSTEM_FILE = "system_facts.json"  # a file of a series' MLflow run, which holds its SystemFacts
# These config keys differ between any two jobs, and do not affect the result.
INCIDENTAL = {"out", "seed", "runs", "tracking", "experiment", "rcp", "name"}
# Maps the fields of a published system description to a series' names for the same facts.
FACT_OF_FIELD = SERIES_KEY_OF_FIELD | {
    "number_of_nodes": "nodes",
    "accelerators_per_node": "procs_per_node",
}


class SystemFacts(Stored):
    """The facts that `compare` needs under their exact names, which MLflow's tags cannot keep."""

    facts: dict[str, str]


@dataclass(frozen=True)
class Figure:
    """A measured number other than a time to train, such as a throughput or a latency."""

    title: str
    measure: str  # what the value is, such as "busbw"
    value: float | None  # None if the result is invalid
    unit: str  # higher is better if it ends in "/s", and otherwise lower is
    work: Mapping[str, str]  # what must be equal on both sides for a ratio to mean something
    run_id: str | None = None  # equal for a result and its copy
    verdict: Verdict = "valid"
    findings: Sequence[Finding] = ()
    measurements: Sequence[float] = ()  # independent repeats within the job, in the value's unit
    model: str | None = None  # like `work`, but compared only if every side names one
    search_step: float = 1  # for a value found by a search, the factor between the last candidates
    needs_no_repeats: bool = False  # whether one measurement is enough to show a regression
    answer_length: float | None = None  # the mean length of the answers, in any one unit
    inference: "InferenceResult | None" = None  # the benchmark that the figure comes from
    answers_file: Path | None = None  # that benchmark's answers.json


@dataclass(frozen=True)
class Side:
    """One result of A (the baseline) or of B."""

    name: str
    result: Result | Figure
    facts: dict[str, str] = field(default_factory=dict)  # about the system and the config
    plan: Plan | None = None  # only a series has one
    source: str = "logs"  # sides from different sources are compared only in the facts they share
    outputs: set[str] = field(default_factory=set)  # the user's files that the command writes
    system: set[str] = field(default_factory=set)  # the facts that may differ between repeats
    details: RunDetails = field(default_factory=RunDetails)
    throughput: Figure | None = None  # used if the other side did not train to the target

    @cached_property
    def identity(self) -> Identity | None:
        return identity_of(self.plan.config) if self.plan else None

    @property
    def figure(self) -> Figure | None:
        return self.result if isinstance(self.result, Figure) else self.throughput

    @property
    def is_unfinished(self) -> bool:
        if not (self.plan and isinstance(self.result, Result)):
            return False
        return len(self.result.runs) < len(self.plan.seeds) and self.result.verdict != "invalid"


def side_of_folder(folder: Path, result: Result) -> Side:
    """Describe the result of a series, or of a set of logs, that is in `folder`."""
    if kind_at(folder) is Series:
        series = Series(folder)
        side = side_of_series(str(folder), result, series.plan, series.facts())
        outputs = written_files(series.plan, series.attempts())
        return replace(side, outputs=outputs, details=RunDetails.of(series))
    facts = {
        FACT_OF_FIELD.get(key, key): text for key, text in system_description_of(folder).items()
    }
    return Side(str(folder), result, facts)


def side_of_series(name: str, result: Result, plan: Plan, system: Mapping[str, str]) -> Side:
    facts = identity_of(plan.config).files | {**system} | plan.labels.facts
    facts |= settings_of(plan.config.model_dump(mode="json", exclude=FOUND_FILES))
    result = result.replace(division=plan.config.benchmark.division)
    return Side(name, result, facts, plan, "series")


def named_once(changed: Collection[str]) -> list[str]:
    """Drop `$NAME`, the hash of a variable, if `NAME` is there with the value itself."""
    return [name for name in changed if not (name[0] == "$" and name[1:] in changed)]


def settings_of(config: Mapping[str, Any]) -> dict[str, str]:
    """Flatten a config to dotted keys, without those that do not affect the result."""
    return dict(flattened({key: value for key, value in config.items() if key not in INCIDENTAL}))
