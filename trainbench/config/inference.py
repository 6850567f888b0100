"""The config of an inference benchmark."""

import os
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveInt,
    model_validator,
)

from trainbench.config.launcher import LauncherSettings, Text, Words
from trainbench.core.importing import TARGET
from trainbench.core.models import Frozen, flattened
from trainbench.core.redaction import SHORTEST_SECRET, is_secret_name

OFFICIAL_DURATION_S = 600
MAX_SAMPLES = 1_000_000
MAX_TOKENS = 2**21
MAX_PARALLEL = 65_536

Scenario = Literal["offline", "server", "interactive", "single_stream", "multi_stream"]
Bound = Literal["latency", "ttft", "tpot"]
BOUNDS: tuple[Bound, ...] = ("latency", "ttft", "tpot")
Positive = Annotated[FiniteFloat, Field(gt=0, le=1e12)]
Parallel = Annotated[int, Field(ge=1, le=MAX_PARALLEL)]
Share = Annotated[float, Field(gt=0, le=1)]


def _is_percentile(value: float) -> float:
    if not 50 <= value <= 99.99:
        raise ValueError(f"{value:g} is not between 50 and 99.99. Write 95 for the 95th percentile")
    return value


def _is_ordered(span: tuple[int, int]) -> tuple[int, int]:
    if span[0] > span[1]:
        raise ValueError("write the shortest length first, as in [32,256]")
    return span


Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Lengths = Annotated[
    tuple[Tokens, Tokens],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value, value)),
    AfterValidator(_is_ordered),
]


class Limit(Frozen):
    """The latency SLO: bounds that a percentile of the queries must meet."""

    percentile: Annotated[float, AfterValidator(_is_percentile)] = 99
    latency_ms: Positive | None = None
    ttft_ms: Positive | None = None  # time to the first token
    tpot_ms: Positive | None = None  # time per output token after the first

    @property
    def fraction(self) -> float:
        return self.percentile / 100

    @property
    def seconds(self) -> dict[Bound, float]:
        """The bounds that are set, in seconds."""
        return {name: ms / 1000 for name in BOUNDS if (ms := getattr(self, f"{name}_ms"))}

    def __str__(self) -> str:
        bounds = (f"{label(name)} <= {s * 1000:,g} ms" for name, s in self.seconds.items())
        return f"p{self.percentile:g} {', '.join(bounds)}".strip()


def label(bound: Bound) -> str:
    return bound if bound == "latency" else bound.upper()


class Traffic(Frozen):
    data: Path | None = None
    samples: int = Field(default=256, ge=2, le=MAX_SAMPLES)  # synthetic, if there is no data
    prompt_tokens: Lengths = (128, 128)
    output_tokens: Lengths = (64, 64)
    trace: Path | None = None
    trace_unit: Literal["s", "ms", "us", "ns"] | None = None
    trace_speed: Positive = 1

    @model_validator(mode="after")
    def _has_a_second_token(self) -> Self:
        if self.output_tokens[0] < 2:
            raise ValueError("output_tokens must be 2 or more, or there is no time per token")
        return self


class System(Frozen):
    """The system under test. Any other keys are passed to the class that `_target_` names."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    target: str = Field(alias="_target_")
    max_batch: Parallel = 1
    max_wait_ms: float = Field(default=0, ge=0, le=60_000)
    workers: int = Field(default=1, ge=1, le=1024)
    concurrency: Parallel = 256  # queries in flight to an asynchronous system, except in Server
    timeout_s: Positive = 300
    loaded_samples: PositiveInt | None = None
    serve: Words | None = None
    reference: dict[str, Any] | None = None  # the keys in which the reference differs
    agreement: Share = 0.99  # the share of timed answers that must equal the untimed answers

    @model_validator(mode="after")
    def _refuse_secrets(self) -> Self:
        flags = [
            flag.lstrip("-").replace("-", "_")
            for flag, value in pairwise(" ".join(self.serve or []).split())
            if flag.startswith("-") and not value.startswith(("-", "$", '"$'))
        ]
        settings = dict(flattened(self.options | {"reference": self.reference}))
        key = os.environ.get(str(self.options.get("api_key_env")), "")
        if len(key) >= SHORTEST_SECRET and key in " ".join(
            [*settings.values(), *(self.serve or [])]
        ):
            raise ValueError("contains the API key itself, and configs are stored with the results")
        names = (
            name.rpartition(".")[2].replace("-", "_") for name, text in settings.items() if text
        )
        for name in [*flags, *names]:
            if is_secret_name(name) and not name.endswith("_env"):
                raise ValueError(
                    f"{name} looks like a secret, and configs are stored with the results. Keep "
                    "it in an environment variable, and name that in system.api_key_env"
                )
        return self

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def as_reference(self) -> "System":
        """The system that gives the reference answers. It is unbatched, to expose batching bugs."""
        changes = self.reference or {}
        inherited = {} if TARGET in changes else self.model_dump(exclude={"reference"})
        return System.model_validate(inherited | {"max_batch": 1, "workers": 1} | changes)


class Accuracy(Frozen):
    target: float = Field(default=99, ge=50, le=100)  # percent of the reference
    metric: Literal["similarity", "exact", "contains", "last_number"] = "similarity"
    reference_score: Share | None = None
    reference_run: Path | None = None


class Price(Frozen):
    hourly: Positive | None = None  # the price of one replica
    utilisation: Share = 1
    sell_per_request: Positive | None = None
    sell_per_million_tokens: Positive | None = None
    target_qps: Positive | None = None

    @model_validator(mode="after")
    def _sells_one_way(self) -> Self:
        if self.sell_per_request and self.sell_per_million_tokens:
            raise ValueError("give sell_per_request or sell_per_million_tokens, not both")
        return self


class Inference(Frozen):
    name: Text = Field(min_length=1, max_length=200)
    system: System
    scenario: Scenario = "server"
    limit: Limit = Limit()
    traffic: Traffic = Traffic()
    qps: Positive | None = None  # test this rate, and do not search
    duration_s: float = Field(default=OFFICIAL_DURATION_S, ge=0.1, le=86_400)
    samples_per_query: int = Field(default=8, ge=1, le=1024)
    accuracy: Accuracy = Accuracy()
    compliance: bool = True
    price: Price = Price()
    launcher: LauncherSettings
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: int | None = Field(default=None, ge=0, lt=2**32)
    out: Path | None = None
    tracking: bool = True
    experiment: Text = Field(default="trainbench", min_length=1, max_length=200)

    @property
    def has_arrivals(self) -> bool:
        return self.scenario in ("server", "interactive")

    @model_validator(mode="after")
    def _fits_the_scenario(self) -> Self:
        if self.has_arrivals and not self.limit.seconds:
            raise ValueError(
                f"scenario={self.scenario} needs a bound. Set limit.latency_ms, limit.ttft_ms or "
                "limit.tpot_ms, or choose a preset= that has this scenario"
            )
        if not self.has_arrivals and (self.qps or self.traffic.trace or self.limit.seconds):
            raise ValueError(
                f"scenario={self.scenario} takes no rate, trace or bound. Use scenario=server"
            )
        if self.qps and self.traffic.trace:
            raise ValueError("a trace has its own rate. Drop qps, and scale traffic.trace_speed")
        return self


class WhatIf(Frozen):
    """The settings that a simulation of a measured system may change."""

    limit: Limit = Limit()
    replicas: Parallel = 1
    workers: Parallel = 1  # per replica
    qps: Positive | None = None
    price: Price = Price()


class Pricing(Frozen):
    price: Price = Price()
