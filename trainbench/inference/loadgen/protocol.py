"""One test, as the driver orders it and as the node reports it."""

from typing import Any, Literal, NamedTuple

from pydantic import Field

from trainbench.config.inference import Bound, Limit, System, Traffic
from trainbench.core.models import Frozen
from trainbench.inference.samples import Sample

MAX_REQUESTS = 50_000_000
PROGRESS = "@progress "  # starts the lines by which a test shows that it is alive

Kind = Literal["accuracy", "repeats", "offline", "server", "single_stream", "multi_stream", "trace"]
Style = Literal["predict", "generate", "stream"]  # the method that a system has


class ServiceTime(NamedTuple):
    """One request, from when work on it began."""

    load: int  # the size of its batch, or how many requests a server had in hand
    first_token_s: float
    seconds: float
    tokens: int  # those that were streamed, and 0 for a system without tokens


class LoadTest(Frozen):
    kind: Kind
    system: System
    traffic: Traffic
    samples: list[Sample] | None = None  # else the system's own, or made-up ones
    arrivals: list[float] = Field(default_factory=list)  # of a trace, one for each sample
    limit: Limit = Limit()
    duration_s: float = 0
    qps: float = 1  # the rate to offer in Server, and the one to expect elsewhere
    min_queries: int = 1
    whole_passes: bool = False  # whether each sample is sent equally often
    samples_per_query: int = 8
    tolerated_failures: int = 0  # beyond these the test is given up
    device: str = "auto"
    seed: int | None = None
    is_local: bool = True  # whether this node's energy is the system's


class Spread(Frozen):
    """Of the requests that succeeded, in seconds."""

    mean: float
    median: float
    tail: float  # at the limit's percentile
    max: float


class Measurement(Frozen):
    requests: int
    failed: int = 0
    failures: dict[str, int] = Field(default_factory=dict)  # by reason
    given_up: bool = False
    seconds: float  # from the first arrival to the last answer
    offered_qps: float | None = None
    times: dict[Bound, Spread] = Field(default_factory=dict)
    over: dict[Bound, int] = Field(default_factory=dict)  # failed requests included
    growth: float = 0  # seconds of latency gained with each second of the test
    client_lag_s: float = 0  # from the scheduled arrival to the hand-over, at the percentile
    client_cpu: float | None = None  # the share of a core that the event loop used
    output_tokens: float | None = None  # means
    streamed_tokens: float | None = None  # the output tokens that TPOT is taken over
    asked_tokens: float | None = None  # only of made-up prompts, whose lengths are meant exactly
    prompt_tokens: float | None = None
    asked_prompt_tokens: float | None = None
    cached_tokens: float | None = None  # prompt tokens that the server took from a cache
    one_token_answers: int = 0
    buffered_answers: int = 0  # that arrived all at once
    joules: dict[str, float] = Field(default_factory=dict)

    @property
    def throughput(self) -> float:
        return (self.requests - self.failed) / self.seconds

    @property
    def is_buffered(self) -> bool:
        return self.buffered_answers > self.requests / 2


class Answer(Frozen):
    sample: int
    value: Any
    tokens: int


class Outcome(Frozen):
    measurement: Measurement
    style: Style
    data: str  # a digest of the samples
    samples: int
    labels: list[Any] = Field(default_factory=list)
    answers: list[Answer] = Field(default_factory=list)
    services: list[ServiceTime] = Field(default_factory=list)
    logs: dict[str, str] = Field(default_factory=dict)  # LoadGen's, by file name
