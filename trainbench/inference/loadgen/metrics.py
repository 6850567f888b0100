"""The metrics of a benchmark, taken from its final test run, and the warnings that go with them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from trainbench.config.inference import Inference, Limit, Price, System
from trainbench.core.findings import Finding, note, warning
from trainbench.inference.analysis.cost import cost_of
from trainbench.inference.loadgen.logs import Metric
from trainbench.inference.loadgen.protocol import Measurement
from trainbench.inference.loadgen.slo import describe_failures, searches_for_qps
from trainbench.inference.result import MIN_LENGTH_RATIO, TestRun

MAX_SERVER_TO_OFFLINE = 1.05  # a higher ratio means that Offline did not saturate the SUT
MIN_FULL_TO_PROBE = 0.75  # a full run that reaches less of the best probe's QPS is unsteady
MIN_STREAMED_SHARE = 0.9  # of an answer's tokens; fewer get a warning
MAX_CLIENT_LAG = 0.1  # as a share of the tightest bound on latency or TTFT
MAX_CLIENT_CPU = 0.9  # as a share of one core


def metrics_of(config: Inference, final: TestRun, offline_qps: float | None) -> dict[str, Any]:
    """Return the fields of an InferenceResult that only a result that is not invalid has."""
    measured, summary = final.measurement, final.loadgen
    answered, tokens = measured.requests - measured.failed, measured.output_tokens
    qps, fields = measured.throughput, dict[str, Any]()
    if measured.offered_qps:
        qps = measured.offered_qps * answered / measured.requests
        fields["metric"] = Metric(name="rate", value=qps, unit="queries/s")
        if offline_qps and qps <= MAX_SERVER_TO_OFFLINE * offline_qps and not config.traffic.trace:
            fields["server_to_offline"] = qps / offline_qps
    elif measured.sessions:  # LoadGen's own figure would include the falling load at the end
        fields["metric"] = Metric(name="throughput", value=qps * (tokens or 0), unit="tokens/s")
        answered = measured.sessions.turns  # the energy is that of the whole test
    elif summary:
        fields["metric"] = summary.metric
        if config.scenario == "offline":
            fields["offline_qps"] = qps = summary.samples_per_s or qps
            if measured.one_token_answers and tokens:  # LoadGen counted 2 tokens for each of them
                fields["metric"] = summary.metric.replace(value=qps * tokens)
    if measured.joules:
        fields["joules_per_query"] = sum(measured.joules.values()) / answered
    if config.price != Price():
        fields["cost"] = cost_of(config.price, qps, tokens)
    return fields | {"qps": qps, "tokens_per_s": qps * tokens if tokens else None}


def caveats(config: Inference, final: TestRun, runs: Sequence[TestRun]) -> Iterator[Finding]:
    """Yield what a reader of the metrics should know about how they were measured."""
    final_qps = _offered_qps(final)
    # The slowest run that failed above the final QPS is what kept the search from going higher.
    failed_above = [r for r in runs if r.problem and _offered_qps(r) > (final_qps or math.inf)]
    for run in (final, *sorted(failed_above, key=_offered_qps)[:1]):
        if cause := client_bottleneck(run.measurement, config.limit):
            message = (
                f"In {run.name} the client was the bottleneck: {cause}. That delay counts as "
                "latency, so the system may do better. Give the client a free core."
            )
            yield warning("client_bottleneck", message)
            break
    if not final.problem:
        yield from _qps_caveats(config, final, runs, is_at_ceiling=not failed_above)
    yield from token_caveats(final.measurement, config.system)


def _offered_qps(run: TestRun) -> float:
    return run.measurement.offered_qps or 0


def client_bottleneck(measured: Measurement, limit: Limit) -> str | None:
    """Say how the client, and not the SUT, delayed the requests."""
    if (measured.client_cpu or 0) > MAX_CLIENT_CPU:
        return f"its event loop used {measured.client_cpu:.0%} of a core"
    bounds = [seconds for name, seconds in limit.seconds.items() if name != "tpot"]
    if bounds and measured.client_lag_s > MAX_CLIENT_LAG * min(bounds):
        lag_ms = measured.client_lag_s * 1000
        return f"it sent requests {lag_ms:,.1f} ms late at p{limit.percentile:g}"
    return None


def _qps_caveats(
    config: Inference, final: TestRun, runs: Sequence[TestRun], is_at_ceiling: bool
) -> Iterator[Finding]:
    qps = _offered_qps(final)
    best = max((_offered_qps(run) for run in runs if not run.problem), default=0)
    if 0 < qps < MIN_FULL_TO_PROBE * best:
        message = (
            f"A short probe met the SLO at {best:,.1f} queries/s, but a full run only at "
            f"{qps:,.1f}. The system is unsteady, or something else is running on the node."
        )
        yield warning("unsteady", message)
    offline = [run.measurement.throughput for run in runs if run.name.endswith("throughput")]
    if offline and qps > MAX_SERVER_TO_OFFLINE * offline[-1]:
        message = (
            f"The QPS is above the Offline throughput of {offline[-1]:,.1f}. Either "
            "system.concurrency limited the Offline run, or duration_s is too short to trust."
        )
        yield warning("above_offline", message)
    elif offline and is_at_ceiling and searches_for_qps(config):
        message = (
            "The SLO was met at every QPS up to the Offline throughput, where the search ends. "
            "For a server, a higher system.concurrency may raise that throughput."
        )
        yield note("at_ceiling", message)
    if final.measurement.failed:
        message = f"{describe_failures(final.measurement)}. They count as missing the SLO."
        yield warning("failed_requests", message)


def token_caveats(measured: Measurement, system: System) -> Iterator[Finding]:
    tokens, asked = measured.output_tokens, measured.asked_tokens
    if tokens and not measured.prompt_tokens and system.target.endswith(".Endpoint"):
        message = (
            "The server reports no usage, so each chunk counts as one token, as does each word of "
            "a synthetic prompt. If a chunk has several, tokens/s is too low and TPOT too high."
        )
        yield warning("no_usage", message)
    if tokens and asked and tokens < MIN_LENGTH_RATIO * asked:
        message = (
            f"Answers have {tokens:.1f} tokens on average, but the traffic asks for {asked:.1f}. "
            "Most servers generate the full length with system.extra.ignore_eos=true."
        )
        yield warning("short_answers", message)
    seen, sent = measured.prompt_tokens, measured.asked_prompt_tokens
    if seen and sent and seen < MIN_LENGTH_RATIO * sent:
        message = (
            f"The server counts {seen:.1f} tokens in a prompt on average, but {sent:.1f} were "
            "sent. It seems to truncate prompts, so raise its context length."
        )
        yield warning("short_prompts", message)
    if seen and sent and MIN_LENGTH_RATIO * seen > sent:
        message = (
            f"The server counts {seen:.1f} tokens in a prompt on average, but the traffic asks for "
            f"{sent:.1f}. Its chat template leaves no room: try system.api=completions."
        )
        yield warning("long_prompts", message)
    if measured.buffered_answers:
        message = (
            f"{measured.buffered_answers:,} of {measured.requests:,} answers arrived all at once, "
            "so their TPOT is an upper bound, taken over the whole request. The server or a "
            "proxy may be buffering the stream."
        )
        yield warning("buffered_answers", message)
    # A buffered answer counts as one streamed token, and has its own warning.
    streamed, unbuffered = (
        measured.streamed_tokens,
        1 - measured.buffered_answers / measured.requests,
    )
    is_partial = tokens and streamed and streamed < MIN_STREAMED_SHARE * unbuffered * tokens
    if is_partial and not measured.is_buffered:
        message = (
            f"The server counts {tokens:.1f} tokens in an answer on average, but only "
            f"{streamed:.1f} were streamed. TPOT counts the streamed tokens, and tokens/s all."
        )
        yield warning("unstreamed_tokens", message)
