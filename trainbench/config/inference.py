"""The config of an inference benchmark."""

import os
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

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
MAX_QUICK_QPS = 100_000
TRANSFORMERS = "trainbench.inference.systems.transformers_system.for_task"
# Release 0.2.0 had a class for each task, and its stored configs name them.
FORMER_TARGETS = {
    "trainbench.inference.systems.embedding.Embedding": "feature-extraction",
    "trainbench.inference.systems.language.Language": "text-generation",
    "trainbench.inference.systems.vision.Vision": "image-classification",
    "trainbench.inference.systems.speech.Speech": "automatic-speech-recognition",
}

Scenario = Literal["offline", "server", "interactive", "single_stream", "multi_stream"]
Division = Literal["closed", "open", "network"]
Category = Literal["datacenter", "edge"]
Bound = Literal["latency", "ttft", "tpot"]
BOUNDS: tuple[Bound, ...] = ("latency", "ttft", "tpot")
Positive = Annotated[FiniteFloat, Field(gt=0, le=1e12)]
Parallel = Annotated[int, Field(ge=1, le=MAX_PARALLEL)]
Rate = Annotated[float, Field(ge=0.001, le=MAX_QUICK_QPS)]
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

    percentile: Annotated[float, AfterValidator(_is_percentile)] = Field(
        99, description="The SLO's percentile, 50 to 99.99; `single_stream` defaults to 90."
    )
    latency_ms: Positive | None = Field(
        None, description="The limit on a request's latency; `null` removes a preset's limit."
    )
    ttft_ms: Positive | None = Field(None, description="The limit on the time to first token.")
    tpot_ms: Positive | None = Field(None, description="The limit on the time per output token.")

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


class Limits(Frozen):
    """The SLO of each scenario, as a system's or a preset's file gives it."""

    limits: dict[Scenario, Limit | None]


def label(bound: Bound) -> str:
    return bound if bound == "latency" else bound.upper()


class Traffic(Frozen):
    data: Path | None = Field(None, description="A table of your prompts or files.")
    samples: int = Field(
        256, ge=2, le=MAX_SAMPLES, description="How many synthetic samples to make without `data`."
    )
    prompt_tokens: Lengths = Field(
        (128, 128), description="A synthetic prompt's length, or a range such as [32,512]."
    )
    output_tokens: Lengths = Field((64, 64), description="The output length, or a range.")
    trace: Path | None = Field(None, description="A table of arrival times to replay.")
    trace_unit: Literal["s", "ms", "us", "ns"] | None = Field(
        None, description="The unit of the trace's numeric timestamps."
    )
    trace_speed: Positive = Field(1, description="How much faster to replay the trace.")

    @model_validator(mode="after")
    def _has_a_second_token(self) -> Self:
        if self.output_tokens[0] < 2:
            raise ValueError("output_tokens must be 2 or more, or there is no time per token")
        return self


class System(Frozen):
    """The system under test. Any other keys are passed to the class that `_target_` names."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    target: str = Field(
        alias="_target_", description="The class, which gets all other keys as arguments."
    )
    max_batch: Parallel = Field(1, description="The largest batch that a worker takes.")
    max_wait_ms: float = Field(
        0, ge=0, le=60_000, description="How long a worker waits for its batch to fill."
    )
    workers: int = Field(1, ge=1, le=1024, description="The number of worker threads.")
    concurrency: Parallel = Field(
        256, description="The cap on open requests, except in Server, Interactive and traces."
    )
    timeout_s: Positive = Field(
        300, description="How long a request may go without a token, or wait for a whole answer."
    )
    loaded_samples: PositiveInt | None = Field(
        None, description="How many samples to keep in memory and use in timed runs, if not all."
    )
    serve: Words | None = Field(
        None, description="A command that starts the server, with `{host}` and `{port}` filled in."
    )
    reference: dict[str, Any] | None = Field(
        None, description="The keys in which the accuracy reference differs from the system."
    )
    agreement: Share = Field(
        0.99, description="How far timed answers must agree with untimed ones; `endpoint` sets 0.8."
    )

    @model_validator(mode="before")
    @classmethod
    def _rename_former_target(cls, fields: Any) -> Any:
        task = isinstance(fields, dict) and FORMER_TARGETS.get(str(fields.get(TARGET)))
        return fields | {TARGET: TRANSFORMERS, "task": task} if task else fields

    @model_validator(mode="after")
    def _refuse_secrets(self) -> Self:
        flags = [
            flag.lstrip("-").replace("-", "_")
            for flag, value in pairwise(" ".join(self.serve or []).split())
            if flag.startswith("-") and not value.startswith(("-", "$", '"$'))
        ]
        settings = dict(flattened(self.options | {"reference": self.reference}))
        key = os.environ.get(str(self.options.get("api_key_env")), "")
        stored = " ".join([*settings.values(), *(self.serve or [])])
        if len(key) >= SHORTEST_SECRET and key in stored:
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

    @property
    def is_server(self) -> bool:
        """Whether the model runs in a server, and not in trainbench's own process."""
        return bool(self.serve or self.options.get("url"))

    @property
    def shares_server_with_reference(self) -> bool:
        """Whether the reference is meant to be another model of the same server."""

        def server(system: System) -> object:
            url = urlsplit(str(system.options.get("url")).replace("//localhost", "//127.0.0.1"))
            return system.serve, url.netloc, url.path.partition("/v1")[0].rstrip("/")

        reference = self.as_reference()
        is_other = reference.options.get("model") != self.options.get("model")
        return self.is_server and is_other and server(reference) == server(self)

    def as_reference(self) -> "System":
        """The system that gives the reference answers. It is unbatched, to expose batching bugs."""
        changes = self.reference or {}
        inherited = {} if TARGET in changes else self.model_dump(exclude={"reference"})
        return System.model_validate(inherited | {"max_batch": 1, "workers": 1} | changes)


class DatasetSettings(Frozen):
    """A preset's data set. Any other keys are passed to the class that `_target_` names."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    target: str = Field(alias="_target_", description="The class that reads and scores it.")
    path: Path | None = Field(None, description="The data set's file or folder on the node.")

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {}) | ({"path": self.path} if self.path else {})


class Sampling(Frozen):
    """How a language model chooses its tokens. The default is greedy decoding."""

    temperature: float = Field(0, ge=0, le=100, description="0 takes the likeliest token.")
    top_p: Share | None = Field(None, description="The probability mass to sample from.")
    top_k: PositiveInt | None = Field(None, description="How many tokens to sample from.")
    min_tokens: PositiveInt | None = Field(
        None, description="How many tokens must come before the end of the sequence."
    )
    beams: int = Field(1, ge=1, le=64, description="The width of a beam search, in process only.")
    skip_special_tokens: bool = Field(
        True, description="Whether to leave special tokens out of the answer's text."
    )

    @model_validator(mode="after")
    def _samples_or_searches(self) -> Self:
        if self.beams > 1 and self.temperature:
            raise ValueError("a beam search does not sample. Set temperature=0 or beams=1")
        return self


def _is_percentage(value: float) -> float:
    if value < 50:
        raise ValueError(f"{value:g} is below 50. It is in percent, so write 99 for 99%")
    return value


Percent = Annotated[Positive, AfterValidator(_is_percentage)]


class Target(Frozen):
    """What one of a data set's scores must reach."""

    reference: Positive | None = Field(
        None, description="The reference's score. If unset, `system.reference` is measured."
    )
    at_least: Percent | None = Field(
        None, description="In percent of the reference. With no bound set, `accuracy.target`."
    )
    at_most: Percent | None = Field(None, description="In percent of the reference.")
    between: tuple[FiniteFloat, FiniteFloat] | None = Field(
        None, description="A range of the score itself, in place of a reference."
    )
    optional: bool = Field(False, description="Whether the data set may leave this score out.")

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.between and self.between[0] > self.between[1]:
            raise ValueError("write the lower bound of `between` first, as in [10,120]")
        if self.at_least and self.at_most and self.at_least > self.at_most:
            raise ValueError("at_least is above at_most, so no score could meet both")
        return self


class Rules(Frozen):
    """What MLPerf Inference fixes about an official benchmark."""

    model: str  # its name in mlperf.conf
    samples: PositiveInt  # the size of the official data set
    datacenter: list[Scenario] = Field(default_factory=list)  # the scenarios of each category
    edge: list[Scenario] = Field(default_factory=list)
    targets: tuple[float, ...] = (99,)  # the accuracy targets that may be submitted, in percent
    speculative_decoding: list[Scenario] = Field(default_factory=list)  # where it is allowed
    other_weights: bool = False  # the default model has only the reference's architecture
    system_departure: str | None = None  # why the preset's own system is not in the closed division


class Preset(Frozen):
    """The record of which preset a config was composed from."""

    name: str
    rules: Rules | None = None  # a tiny variant or a user's own preset has none


class Accuracy(Frozen):
    target: float = Field(
        99, ge=50, le=100, description="The percentage of the reference's score to reach."
    )
    metric: Literal["similarity", "exact", "contains", "last_number"] = Field(
        "similarity", description="How answers are scored."
    )
    reference_score: Share | None = Field(None, description="The reference's known score.")
    reference_run: Path | None = Field(
        None, description="An earlier benchmark's folder to use as the reference."
    )
    targets: dict[str, Target] = Field(
        default_factory=dict, description="A preset's target for each of its data set's scores."
    )


class Price(Frozen):
    hourly: Positive | None = Field(None, description="The price of one replica per hour.")
    utilisation: Share = Field(1, description="The share of the maximum QPS that is used.")
    sell_per_request: Positive | None = Field(
        None, description="Your revenue per request, for the gross margin."
    )
    sell_per_million_tokens: Positive | None = Field(
        None, description="Your revenue per million output tokens, instead."
    )
    target_qps: Positive | None = Field(None, description="The QPS to count replicas for.")

    @model_validator(mode="after")
    def _sells_one_way(self) -> Self:
        if self.sell_per_request and self.sell_per_million_tokens:
            raise ValueError("give sell_per_request or sell_per_million_tokens, not both")
        return self


class Inference(Frozen):
    name: Text = Field(
        "", min_length=1, max_length=200, description="The name in rankings; the system's if unset."
    )
    system: System
    preset: Preset | None = None
    dataset: DatasetSettings | None = None
    sampling: Sampling = Sampling()
    scenario: Scenario = Field("server", description="The MLPerf scenario.")
    division: Division | None = Field(
        None, description="Insist on a division. By default, the result says which one it meets."
    )
    category: Category = Field(
        "datacenter", description="The default is `edge` in `single_stream` and `multi_stream`."
    )
    remote: bool = Field(
        False, description="Serve the system from a second node; `division=network` sets this."
    )
    limit: Limit = Limit()
    traffic: Traffic = Traffic()
    qps: Positive | None = Field(None, description="Test this rate instead of searching.")
    duration_s: float = Field(
        OFFICIAL_DURATION_S, ge=0.1, le=86_400, description="The minimum length of the final run."
    )
    samples_per_query: int = Field(
        8, ge=1, le=1024, description="The size of a multi-stream query."
    )
    accuracy: Accuracy = Accuracy()
    compliance: bool = Field(True, description="Whether to run the compliance tests.")
    price: Price = Price()
    launcher: LauncherSettings
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="`auto` uses a GPU if the node has one."
    )
    seed: int | None = Field(
        None, ge=0, lt=2**32, description="Replaces LoadGen's seeds, and seeds the prompts."
    )
    out: Path | None = Field(None, description="The job's folder, by default a new one.")
    tracking: bool = Field(True, description="Whether to publish to MLflow.")
    experiment: Text = Field(
        "trainbench", min_length=1, max_length=200, description="The MLflow experiment."
    )

    @property
    def has_arrivals(self) -> bool:
        return self.scenario in ("server", "interactive")

    @model_validator(mode="before")
    @classmethod
    def _with_dependent_defaults(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if "rules" in fields:
            raise ValueError("`rules` cannot be overridden. Only a preset's file can set them")
        is_edge = fields.get("scenario") in ("single_stream", "multi_stream")
        category = "edge" if is_edge else "datacenter"
        return {"category": category, "remote": fields.get("division") == "network"} | fields

    @model_validator(mode="after")
    def _has_one_source_of_samples(self) -> Self:
        if self.dataset and self.traffic.data:
            raise ValueError("the preset has its own data set, so drop traffic.data")
        if self.dataset and self.accuracy.reference_score:
            raise ValueError(
                "a preset has several scores. Set accuracy.targets.SCORE.reference in place of "
                "accuracy.reference_score"
            )
        if self.accuracy.targets and not self.dataset:
            raise ValueError("accuracy.targets needs a preset's data set. Set dataset.path")
        return self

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


class Quick(Inference):
    """One system of a quick sweep. The SLO is optional, and `scenario` only chooses it."""

    @model_validator(mode="after")
    def _fits_the_scenario(self) -> Self:
        if not self.has_arrivals:
            raise ValueError(
                f"a quick sweep has no scenario={self.scenario}. Give concurrency= or qps="
            )
        return self


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


class Loads(Frozen):
    """The loads of a quick sweep."""

    concurrency: Annotated[list[Parallel], BeforeValidator(_as_list)] = Field(
        [1, 4, 16, 64], min_length=1, description="How many requests to keep in flight."
    )
    qps: Annotated[list[Rate], BeforeValidator(_as_list)] = Field(
        default_factory=list, description="Rates of Poisson arrivals to test instead."
    )
    duration_s: float = Field(10, ge=0.1, le=3600, description="How long each load is measured.")

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if self.qps and self.concurrency != Loads().concurrency:
            raise ValueError("give concurrency or qps, not both")
        return self

    def each(self) -> list[tuple[int | None, float | None]]:
        """The concurrency and the rate of each load, from the lightest up."""
        if self.qps:
            return [(None, qps) for qps in sorted(set(self.qps))]
        return [(concurrency, None) for concurrency in sorted(set(self.concurrency))]


class WhatIf(Frozen):
    """The settings that a simulation of a measured system may change."""

    limit: Limit = Limit()
    replicas: Parallel = Field(1, description="The replicas to simulate.")
    workers: Parallel = Field(1, description="The workers of each replica.")
    qps: Positive | None = Field(None, description="A rate at which to predict the latency.")
    price: Price = Price()


class Pricing(Frozen):
    price: Price = Price()
