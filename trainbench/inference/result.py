"""What `result.json` of an inference benchmark holds."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from trainbench.config.inference import Inference, Scenario
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, Verdict
from trainbench.core.models import Frozen, Stored
from trainbench.inference.checks import Gate
from trainbench.inference.cost import Cost
from trainbench.inference.logs import Metric, Summary
from trainbench.inference.trial import Measurement, Style

RESULT, ANSWERS, SERVICES = "result.json", "answers.json", "service_times.csv"


class Step(Frozen):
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
    accuracy: Gate | None = None
    client_bottleneck: bool = False
    findings: list[Finding]
    basis: dict[str, str] = Field(default_factory=dict)  # what must be equal for a comparison
    final: Step | None = None
    steps: list[Step] = Field(default_factory=list)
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


def require_honest(result: InferenceResult, purpose: str) -> None:
    """One that only missed its bound still did the work that it was timed at."""
    for finding in result.findings:
        if finding.level == "error" and finding.code in ("accuracy", "caching", "timed_answers"):
            raise BadInput(f"{result.name} cannot {purpose}. {finding.message}")
