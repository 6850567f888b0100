"""The result of an inference benchmark, as stored in result.json, and when results compare."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from trainbench.config.inference import Division, Inference, Price, Scenario
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, Verdict
from trainbench.core.models import Frozen, Stored, digest
from trainbench.inference.loadgen.logs import Metric, Summary
from trainbench.inference.loadgen.protocol import Measurement, Style

PLAN, TESTS, PLOT = "inference.json", "tests", "latency.svg"
SERVER_LOG, SYSTEM_LOG = "server.log", "system.log"
RESULT, ANSWERS, SERVICES = "result.json", "answers.json", "service_times.csv"
QUICK_RESULT = "quick.json"
# As in MLPerf's rules for language models, answers must be 90% as long as the reference's.
MIN_LENGTH_RATIO = 0.9


class Score(Frozen):
    """One of a data set's scores, with the range that its target allows."""

    name: str
    value: float
    reference: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def is_met(self) -> bool:
        """Both sides are rounded, so that a score exactly at its bound meets it."""
        value = round(self.value, 9)
        is_low = self.low is not None and value < round(self.low, 9)
        return not (is_low or (self.high is not None and value > round(self.high, 9)))

    def __str__(self) -> str:
        bounds = {"at least": self.low, "at most": self.high}
        needed = [f"{word} {bound:.6g}" for word, bound in bounds.items() if bound is not None]
        text = f"{self.name} is {self.value:.6g}"
        return f"{text}, and must be {' and '.join(needed)}" if needed else text


class AccuracyCheck(Frozen):
    target: float  # in percent of the reference's score
    measure: str  # accuracy.metric, a data set's first score, or "agreement" with the reference
    score: float | None = None
    reference: float | None = None
    scores: list[Score] = Field(default_factory=list)  # all of a data set's scores

    @property
    def percent(self) -> float | None:
        if self.score is None or not self.reference:
            return None
        return 100 * self.score / self.reference


class Cost(Frozen):
    """The cost of serving, in the currency of the price. Tokens are output tokens."""

    price: Price
    per_request: float | None = None
    per_million_tokens: float | None = None
    gross_margin: float | None = None  # as a share of the selling price
    replicas: int | None = None  # how many it takes to serve price.target_qps
    fleet_hourly: float | None = None


class TestRun(Frozen):
    """One of the test runs of a benchmark, such as the accuracy run or a probe."""

    name: str  # also the name of its folder under tests/
    measurement: Measurement
    loadgen: Summary | None = None
    problem: str | None = None  # why it failed, or None if it passed

    @property
    def passed(self) -> bool:
        return self.problem is None


class InferenceResult(Stored):
    kind: Literal["inference"] = "inference"
    name: str
    scenario: Scenario
    division: Division = "open"
    verdict: Verdict
    source: Literal["loadgen", "trace"]  # where the arrival times came from
    shortened: bool  # whether it ran for less than MLPerf's 600 s
    metric: Metric | None = None  # an invalid result has no metric, QPS or cost
    qps: float | None = None  # samples a second
    tokens_per_s: float | None = None
    offline_qps: float | None = None
    server_to_offline: float | None = None
    joules_per_query: float | None = None
    cost: Cost | None = None
    accuracy: AccuracyCheck | None = None
    client_bottleneck: bool = False
    findings: list[Finding]
    basis: dict[str, str] = Field(default_factory=dict)  # conditions that a comparison must share
    final: TestRun | None = None  # the run that the metric comes from
    steps: list[TestRun] = Field(default_factory=list)  # all test runs, in order
    style: Style | None = None
    node: dict[str, str] = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)  # fingerprints of the system's own files
    config: Inference

    @model_validator(mode="after")
    def _fill_basis(self) -> Self:
        """A result of 0.2.0 lacks these conditions, and had only one choice of each."""
        implied: dict[str, str] = {"division": self.division, "category": self.config.category}
        if self.config.dataset:  # a looser target would make a worse system valid
            implied["accuracy.targets"] = digest(self.config.accuracy.targets)[:12]
        for name, value in (
            implied
            | {"sampling": str(self.config.sampling.model_dump(exclude_defaults=True) or "")}
        ).items():
            self.basis.setdefault(name, value)
        return self

    @property
    def output_tokens(self) -> float | None:
        return self.final.measurement.output_tokens if self.final else None


def is_inference(folder: Path) -> bool:
    """Whether `result.json` is an inference result. It may have no plan, if it is from MLflow."""
    try:
        return bool(json.loads((folder / RESULT).read_bytes())["kind"] == "inference")
    except (OSError, ValueError, KeyError, TypeError):
        return False


def load_result(folder: Path) -> InferenceResult:
    if (folder / QUICK_RESULT).exists():
        raise BadInput(
            f"{folder} is a quick sweep, and this needs a result of `trainbench infer`. "
            "`trainbench compare` takes quick sweeps."
        )
    if not is_inference(folder):
        raise BadInput(f"{folder} has no result of `trainbench infer`, or it is unfinished.")
    return InferenceResult.load(folder / RESULT)


def require_checks_passed(result: InferenceResult, purpose: str) -> None:
    """Refuse a result that failed its accuracy or compliance checks. Missing the SLO is fine."""
    for finding in result.findings:
        if finding.level == "error" and finding.code in ("accuracy", "caching", "timed_answers"):
            raise BadInput(f"{result.name} cannot {purpose}. {finding.message}")


def unequal_lengths(results: Sequence[InferenceResult]) -> str | None:
    """Say so if answers or synthetic prompts differ too much in length to be the same work."""
    finals = [result.final.measurement for result in results if result.final]
    for what, counts in (
        ("answers", [final.output_tokens for final in finals]),
        ("prompts", [final.prompt_tokens for final in finals if final.asked_prompt_tokens]),
    ):
        lengths = list(filter(None, counts))
        if lengths and min(lengths) < MIN_LENGTH_RATIO * max(lengths):
            return (
                f"their {what} have from {min(lengths):.1f} to {max(lengths):.1f} tokens on "
                "average, so a request is not the same work."
            )
    return None


def edited_files(files: Mapping[str, str], others: Sequence[InferenceResult]) -> list[str]:
    """List those of our files that had another fingerprint in one of the other results."""
    return sorted(
        name
        for name, fingerprint in files.items()
        if any(other.files.get(name, fingerprint) != fingerprint for other in others)
    )
