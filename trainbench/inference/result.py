"""What `result.json` of an inference benchmark holds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from trainbench.config.inference import Inference, Price, Scenario
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, Verdict
from trainbench.core.models import Frozen, Stored
from trainbench.inference.loadgen.logs import Metric, Summary
from trainbench.inference.loadgen.protocol import Measurement, Style

RESULT, ANSWERS, SERVICES = "result.json", "answers.json", "service_times.csv"


class AccuracyCheck(Frozen):
    target: float
    measure: str  # the metric against the right answers, or "agreement" with the reference's
    score: float | None = None
    reference: float | None = None

    @property
    def percent(self) -> float | None:
        return (
            100 * self.score / self.reference if self.reference and self.score is not None else None
        )


class Cost(Frozen):
    """In the currency of the price. Tokens are output tokens."""

    price: Price
    per_request: float | None = None
    per_million_tokens: float | None = None
    gross_margin: float | None = None  # as a share of the selling price
    replicas: int | None = None  # for price.target_qps
    fleet_hourly: float | None = None


class TestRun(Frozen):
    """One test of a benchmark."""

    name: str  # of its folder under tests/
    measurement: Measurement
    loadgen: Summary | None = None
    problem: str | None = None  # why it does not hold


class InferenceResult(Stored):
    kind: Literal["inference"] = "inference"
    name: str
    scenario: Scenario
    verdict: Verdict
    source: Literal["loadgen", "trace"]  # of the arrivals
    shortened: bool  # under MLPerf's 600 s
    metric: Metric | None = None  # like the figures below, only if the verdict is not invalid
    qps: float | None = None  # samples a second
    tokens_per_s: float | None = None
    offline_qps: float | None = None
    server_to_offline: float | None = None
    joules_per_query: float | None = None
    cost: Cost | None = None
    accuracy: AccuracyCheck | None = None
    client_bottleneck: bool = False
    findings: list[Finding]
    basis: dict[str, str] = Field(default_factory=dict)  # what must be equal for a comparison
    final: TestRun | None = None
    steps: list[TestRun] = Field(default_factory=list)
    style: Style | None = None
    node: dict[str, str] = Field(default_factory=dict)
    config: Inference

    @property
    def output_tokens(self) -> float | None:
        return self.final.measurement.output_tokens if self.final else None


def is_inference(folder: Path) -> bool:
    path = folder / RESULT
    return path.is_file() and b'"kind": "inference"' in path.read_bytes()[:200]


def load_result(folder: Path) -> InferenceResult:
    if not is_inference(folder):
        raise BadInput(f"{folder} holds no result of `trainbench infer`, or it is unfinished.")
    return InferenceResult.load(folder / RESULT)


def require_checks_passed(result: InferenceResult, purpose: str) -> None:
    """One that only missed its bound still did the work that it was timed at."""
    for finding in result.findings:
        if finding.level == "error" and finding.code in ("accuracy", "caching", "timed_answers"):
            raise BadInput(f"{result.name} cannot {purpose}. {finding.message}")


Basis = Mapping[str, str]  # the conditions under which a figure was taken


def differences(bases: Sequence[Basis]) -> dict[str, list[str]]:
    """Each condition that is not the same for all, with the values that it takes."""
    names = dict.fromkeys(name for basis in bases for name in basis)
    values = {name: sorted({basis.get(name, "unknown") for basis in bases}) for name in names}
    return {name: found for name, found in values.items() if len(found) > 1}


def require_comparable(bases: Sequence[Basis], advice: str) -> None:
    if found := differences(bases):
        named = "; ".join(f"{name} ({' / '.join(values)})" for name, values in found.items())
        raise BadInput(f"These results cannot be compared. They differ in {named}. {advice}")
