"""The result of a quick sweep, as stored in quick.json, and the findings that go with it."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from trainbench.config.inference import Quick
from trainbench.core.findings import Finding, error, note, warning
from trainbench.core.models import Frozen, Stored
from trainbench.inference.analysis.cost import cost_of
from trainbench.inference.loadgen.metrics import client_bottleneck, token_caveats
from trainbench.inference.loadgen.protocol import PERCENTILES, LoadPoint
from trainbench.inference.result import QUICK_RESULT, Cost
from trainbench.report.text import plural

RESULT = QUICK_RESULT
KEEPS_UP = 0.85  # a server that answers a lower share of the arrival rate is overloaded
MAX_CACHED_SHARE = 0.5  # of a prompt's tokens; a chat template or a system prompt may be cached


class Point(LoadPoint):
    """A measured load, with what follows from it."""

    tokens_per_s: float | None
    goodput: float | None  # the requests per second that met every bound of the SLO
    meets_slo: bool | None
    is_overloaded: bool
    cost: Cost | None

    @property
    def name(self) -> str:
        return load_name(self.concurrency, self.qps)


class Curve(Frozen):
    """One system under each load."""

    config: Quick
    points: list[Point]
    node: dict[str, str] = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)  # fingerprints of the system's own files
    data_sha256: str | None = None  # of the table that `traffic.data` names
    files_digest: str = ""  # of the files that the samples name
    findings: list[Finding]

    @property
    def best(self) -> Point | None:
        """The point with the highest throughput, of those that meet the SLO if there is one."""
        usable = (
            point
            for point in self.points
            if point.meets_slo is not False
            and not (point.is_overloaded or point.measurement.failures)
        )
        return max(usable, key=lambda point: point.requests_per_s, default=None)


class StoredCurve(Stored):
    curve: Curve


class QuickResult(Stored):
    kind: Literal["quick"] = "quick"
    scenario: None = None  # it is none of MLPerf's
    curves: list[Curve]


def load_name(concurrency: int | None, qps: float | None) -> str:
    return f"concurrency={concurrency}" if concurrency else f"qps={qps:g}"


def point_of(load: LoadPoint, config: Quick) -> Point:
    rate, tokens, share = load.requests_per_s, load.measurement.output_tokens, load.share_within_slo
    answered = 1 - load.measurement.failed / load.measurement.requests
    is_overloaded = bool(load.qps and (load.unanswered or rate < KEEPS_UP * answered * load.qps))
    meets_slo = None
    if config.limit.seconds:
        tails = load.measurement.times
        is_late = any(tails[n].tail > s for n, s in config.limit.seconds.items() if n in tails)
        meets_slo = not (is_late or is_overloaded or load.unanswered or load.measurement.failures)
    return Point(
        **dict(load),
        tokens_per_s=rate * tokens if tokens else None,
        goodput=None if share is None or is_overloaded else rate * share,
        meets_slo=meets_slo,
        is_overloaded=is_overloaded,
        cost=cost_of(config.price, rate, tokens) if rate and config.price.hourly else None,
    )


def findings_of(points: list[Point], config: Quick) -> Iterator[Finding]:
    """A problem that several points share is reported for the first of them."""
    by_code: dict[str, Finding] = {}
    for point in points:
        for finding in _findings_of_point(point, config):
            by_code.setdefault(finding.code, finding.replace(file=point.name))
    yield from by_code.values()
    enough = 100 // (100 - PERCENTILES[-1])
    if few := [point.name for point in points if point.measurement.requests < enough]:
        message = (
            f"With under {enough} requests, p{PERCENTILES[-1]} is just the slowest one "
            f"({', '.join(few)}). Raise duration_s if you need the tail."
        )
        yield note("few_requests", message)


def _findings_of_point(point: Point, config: Quick) -> Iterator[Finding]:
    measured = point.measurement
    if measured.failures:  # also those before and after the measured requests
        message = (
            f"{plural(sum(measured.failures.values()), 'request')} failed, {measured.failed:,} of "
            f"them among the measured ones. The commonest cause: {next(iter(measured.failures))}."
        )
        yield error("failed_requests", message)
    if point.is_overloaded:
        message = (
            f"The system answered only {point.requests_per_s:,.3g} requests a second. Its queue "
            "kept growing, so the latency depends on how long the test ran."
        )
        yield note("overloaded", message)
    if cause := client_bottleneck(measured, config.limit):
        message = f"The client was the bottleneck: {cause}. The system may do better."
        yield warning("client_bottleneck", message)
    if (measured.cached_tokens or 0) > MAX_CACHED_SHARE * (measured.prompt_tokens or 0):
        message = (
            f"The server took {measured.cached_tokens:,.0f} of a prompt's "
            f"{measured.prompt_tokens:,.0f} tokens from its cache, on average."
        )
        yield warning("cached_prompts", message)
    yield from token_caveats(measured, config.system)
