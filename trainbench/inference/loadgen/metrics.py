"""What the final test of a benchmark says: its figures, and what to know when reading them."""

from collections.abc import Iterator, Sequence
from typing import Any

from trainbench.config.inference import Inference, Price
from trainbench.core.findings import Finding, warning
from trainbench.inference.analysis.cost import cost_of
from trainbench.inference.loadgen.checks import SHORTEST_ANSWERS
from trainbench.inference.loadgen.logs import Metric
from trainbench.inference.loadgen.protocol import Measurement
from trainbench.inference.loadgen.slo import client_bottleneck, failures_in
from trainbench.inference.result import TestRun

STEADY = 0.75
MOSTLY_STREAMED = 0.9
SATURATED = 1.05


def figures_of(config: Inference, final: TestRun, offline_qps: float | None) -> dict[str, Any]:
    """Fields of the result."""
    measured, summary = final.measurement, final.loadgen
    answered = measured.requests - measured.failed
    qps, figures = measured.throughput, dict[str, Any]()
    if measured.offered_qps:
        # Nobody pays for a request that failed.
        qps = measured.offered_qps * answered / measured.requests
        figures["metric"] = Metric(name="rate", value=qps, unit="queries/s")
        # Beyond that, Offline was too short or too narrow to saturate the system.
        if offline_qps and qps <= SATURATED * offline_qps and not config.traffic.trace:
            figures["server_to_offline"] = qps / offline_qps
    elif summary:
        figures["metric"] = summary.metric
        if config.scenario == "offline":
            figures["offline_qps"] = qps = summary.samples_per_s or qps
            if measured.one_token_answers and measured.output_tokens:  # LoadGen counted 2 for each
                figures["metric"] = summary.metric.replace(value=qps * measured.output_tokens)
    if measured.joules:
        figures["joules_per_query"] = sum(measured.joules.values()) / answered
    if config.price != Price():
        figures["cost"] = cost_of(config.price, qps, measured.output_tokens)
    return figures | {
        "qps": qps,
        "tokens_per_s": measured.output_tokens and qps * measured.output_tokens,
    }


def remarks(config: Inference, final: TestRun, steps: Sequence[TestRun]) -> Iterator[Finding]:
    measured = final.measurement
    above = [
        step
        for step in steps
        if step.problem and (step.measurement.offered_qps or 0) > (measured.offered_qps or 1e18)
    ]
    nearest = sorted(above, key=lambda step: step.measurement.offered_qps or 0)[:1]
    for step in (final, *nearest):  # the one that kept the search from going higher counts too
        if strain := client_bottleneck(step.measurement, config.limit):
            message = (
                f"In {step.name} the client was the bottleneck: {strain}. That time is in the "
                "figures, so the system may do better. Give the client a free core."
            )
            yield warning("client_bottleneck", message)
            break
    best = max((step.measurement.offered_qps or 0 for step in steps if not step.problem), default=0)
    if not final.problem and (measured.offered_qps or best) < STEADY * best:
        message = (
            f"A short probe held {best:,.1f} queries/s, and full runs only "
            f"{measured.offered_qps:,.1f}. The system is unsteady, or something else is running."
        )
        yield warning("unsteady", message)
    offline = [step.measurement.throughput for step in steps if step.name.endswith("throughput")]
    if offline and not final.problem and (measured.offered_qps or 0) > SATURATED * offline[-1]:
        message = (
            f"The rate is above the Offline throughput of {offline[-1]:,.1f}. Either "
            "system.concurrency held Offline back, or duration_s is too short to trust."
        )
        yield warning("above_offline", message)
    elif (
        offline
        and config.has_arrivals
        and not (final.problem or config.qps or nearest or config.traffic.trace)
    ):
        message = (
            "Every rate held, up to the Offline throughput, where the search ends. For a server, "
            "a higher system.concurrency may raise that."
        )
        yield Finding(level="note", code="at_ceiling", message=message)
    if measured.failed and not final.problem:
        yield warning("failed_requests", f"{failures_in(measured)}, and count against the limit.")
    yield from _token_remarks(measured)


def _token_remarks(measured: Measurement) -> Iterator[Finding]:
    tokens, asked = measured.output_tokens, measured.asked_tokens
    if tokens and asked and tokens < SHORTEST_ANSWERS * asked:
        message = (
            f"Answers have {tokens:.1f} tokens on average, and the traffic asks for {asked:.1f}. "
            "Most servers keep to the length with system.extra.ignore_eos=true."
        )
        yield warning("short_answers", message)
    seen, sent = measured.prompt_tokens, measured.asked_prompt_tokens
    if seen and sent and seen < SHORTEST_ANSWERS * sent:
        message = (
            f"The server counts {seen:.1f} tokens in a prompt on average, and {sent:.1f} were "
            "sent. It seems to truncate them: raise its context length."
        )
        yield warning("short_prompts", message)
    if measured.buffered_answers:
        message = (
            f"{measured.buffered_answers:,} of {measured.requests:,} answers arrived all at once, "
            "so their TPOT is an upper bound, taken over the whole request. The server or a "
            "proxy may be buffering the stream."
        )
        yield warning("buffered_answers", message)
    streamed = measured.streamed_tokens
    if tokens and streamed and streamed < MOSTLY_STREAMED * tokens and not measured.is_buffered:
        message = (
            f"The server counts {tokens:.1f} tokens in an answer on average, and {streamed:.1f} "
            "were streamed one after another. TPOT is taken over those, and tokens/s over all."
        )
        yield warning("unstreamed_tokens", message)
