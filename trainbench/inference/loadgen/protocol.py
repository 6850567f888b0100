"""What the driver sends to the node to run one test, and what the node sends back."""

from typing import Any, Literal, NamedTuple

from pydantic import Field

from trainbench.config.inference import Bound, DatasetSettings, Limit, Sampling, System, Traffic
from trainbench.core.models import Frozen
from trainbench.inference.samples import Sample

PROGRESS = "@progress "  # starts a heartbeat line, and is followed by the count of ended requests

PERCENTILES = (50, 90, 95, 99)

# The last three run without LoadGen. "repeats" is the compliance test for caching, and "steady" is
# one load of a quick sweep.
Kind = Literal[
    "accuracy", "offline", "server", "single_stream", "multi_stream", "repeats", "trace", "steady"
]
Timing = Bound | Literal["itl"]  # inter-token latency is the time between two chunks of a stream
Style = Literal["predict", "generate", "stream"]  # the method that the SUT implements


class LoadTest(Frozen):
    """The settings of one test run."""

    kind: Kind
    system: System
    traffic: Traffic
    # Without either of these, the SUT's own samples are sent, or else synthetic prompts.
    samples: list[Sample] | None = None
    dataset: DatasetSettings | None = None
    sampling: Sampling = Sampling()
    arrivals: list[float] = Field(default_factory=list)  # a trace's arrival times in seconds
    limit: Limit = Limit()  # the SLO
    duration_s: float = 0
    qps: float = 1  # the target QPS in Server, and the expected QPS in the other scenarios
    concurrency: int | None = None  # in a steady test, the requests in flight in place of a rate
    min_queries: int = 1
    whole_passes: bool = False  # whether each sample is sent equally often
    samples_per_query: int = 8
    max_failures: int = 0  # the test is aborted when more requests fail
    device: str = "auto"
    seed: int | None = None
    measure_energy: bool = True  # False if the SUT runs on another machine
    names_model: bool = False  # whether to find out which of a server's models answered
    remote_key: str | None = None  # set if the SUT has a process of its own, which asks for it

    @property
    def sets_its_own_load(self) -> bool:
        return self.kind in ("server", "trace", "steady")

    def loaded_samples(self, total: int) -> int:
        """How many of `total` samples are in memory at once: LoadGen's performance sample count."""
        return min(total, self.system.loaded_samples or total)


class LatencyStats(Frozen):
    """Latency, TTFT, TPOT or a stage's time of the successful requests, in seconds."""

    mean: float
    median: float
    tail: float  # at the SLO's percentile
    max: float


class SessionStats(Frozen):
    """The sessions of a test, whose requests are their turns."""

    count: int
    turns: int  # of all sessions together
    latency: LatencyStats  # from the first request to the last answer, with the delays in between
    delay_s: float  # the mean of a session's delays for tools and users
    tokens_per_s_per_user: float  # the output tokens over the sum of the turns' latencies


class Measurement(Frozen):
    """What was measured in one test run. Token counts are means per request."""

    requests: int
    failed: int = 0
    failures: dict[str, int] = Field(default_factory=dict)  # counts by reason
    given_up: bool = False  # whether the test was aborted
    seconds: float  # from the first arrival to the last answer
    offered_qps: float | None = None  # only in Server runs and traces
    times: dict[Bound, LatencyStats] = Field(default_factory=dict)
    stages: dict[str, LatencyStats] = Field(default_factory=dict)  # as the system reports them
    over: dict[Bound, int] = Field(default_factory=dict)  # requests that failed or missed a bound
    growth: float = 0  # seconds that the latency rose by in each second of the test
    client_lag_s: float = 0  # how late the client sent requests, at the SLO's percentile
    client_cpu: float | None = None  # the share of a core that the client's event loop used
    output_tokens: float | None = None
    streamed_tokens: float | None = None  # the output tokens that TPOT is computed from
    asked_tokens: float | None = None  # the output length that synthetic prompts asked for
    prompt_tokens: float | None = None  # as counted by the server
    asked_prompt_tokens: float | None = None  # the intended length of synthetic prompts
    cached_tokens: float | None = None  # prompt tokens that the server took from a cache
    one_token_answers: int = 0
    buffered_answers: int = 0  # answers whose tokens all arrived at once
    joules: dict[str, float] = Field(default_factory=dict)
    sessions: SessionStats | None = None

    @property
    def throughput(self) -> float:
        return (self.requests - self.failed) / self.seconds

    @property
    def is_buffered(self) -> bool:
        return self.buffered_answers > self.requests / 2


class LoadPoint(Frozen):
    """What was measured under one load of a quick sweep."""

    concurrency: int | None
    qps: float | None
    measurement: Measurement
    unanswered: int  # requests that were still waiting when the test gave up
    requests_per_s: float
    share_within_slo: float | None  # of the successful requests
    percentiles: dict[Timing, dict[str, float]]  # in seconds, by names such as "p99"


class ServiceTime(NamedTuple):
    """How long the SUT worked on one request, without the time in the harness's queue."""

    load: int  # the size of its batch, or the number of requests in flight at a server
    first_token_s: float
    seconds: float
    tokens: int  # the streamed tokens, or 0 if the SUT generates none


class Answer(Frozen):
    sample: int
    value: Any
    tokens: int


class Outcome(Frozen):
    """Everything that a test run sends back to the driver."""

    measurement: Measurement
    point: LoadPoint | None = None  # of a steady test
    style: Style
    sample_count: int
    samples_digest: str = ""  # only an accuracy run has this and the labels
    labels: list[Any] = Field(default_factory=list)
    files_digest: str = ""  # of the files that the samples name, in an accuracy or a steady test
    answers: list[Answer] = Field(default_factory=list)
    # Why a cache may have known the samples of a test that alters them, if it may have.
    unaltered: str | None = None
    models: list[str] = Field(default_factory=list)  # the names of the model that answered
    service_times: list[ServiceTime] = Field(default_factory=list)
    logs: dict[str, str] = Field(default_factory=dict)  # LoadGen's logs by file name
