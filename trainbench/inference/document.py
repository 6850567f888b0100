"""Describes inference results as documents: one benchmark, or a ranking of several."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainbench.config.inference import BOUNDS, Bound, Inference, Limit, label
from trainbench.core.findings import gravest, warning
from trainbench.inference.analysis.cost import row_of
from trainbench.inference.loadgen.protocol import Measurement, SessionStats
from trainbench.inference.result import Cost, InferenceResult, TestRun, edited_files
from trainbench.report.document import (
    Block,
    Document,
    Facts,
    Plots,
    Row,
    Sections,
    Table,
    Text,
    cell,
    rerun_command,
    summary_of,
)
from trainbench.report.plots import logarithmic, plot
from trainbench.report.text import figure

if TYPE_CHECKING:
    from trainbench.jobs.plan import Origin


def inference_document(result: InferenceResult, plan: "Origin") -> Document:
    def details() -> Sections:
        return {
            "Latency": [_latency_plot([result])],
            "Tests": [Table([_test_row(test, result.config.limit) for test in result.steps])],
            "System": [Facts(result.node)],
            "To reproduce it": [rerun_command("infer", plan.overrides, plan.config_dirs)],
        }

    return replace(_result_document(result), details=details)


def ranking_document(results: Sequence[InferenceResult], *, comparable: bool = True) -> Document:
    """List the results in the given order. If they are `comparable`, they also share a plot."""
    rows = [row_of(result) for result in results]
    blocks: list[Block] = []
    if comparable:
        blocks = [basis_text(results[0].basis), _latency_plot(results)]
    edited = sorted({name for result in results for name in edited_files(result.files, results)})
    message = f"{', '.join(edited)} changed between these benchmarks, so the system did too."
    return replace(
        summary_of("Inference", [_result_document(result) for result in results]),
        sections={"Ranking": [*blocks, Table(rows)]},
        findings=[warning("files_changed", message)] if edited else [],
        csv_rows=lambda: rows,
    )


def basis_text(basis: Mapping[str, str]) -> Text:
    """Name the settings that all ranked results have in common."""
    return Text("; ".join(f"{name} {value}" for name, value in basis.items() if value))


def _result_document(result: InferenceResult) -> Document:
    metric, limit = result.metric, result.config.limit
    score, summary = "", gravest(result.findings)
    if metric:
        score, name = f"{figure(metric.value)} {metric.unit}", _metric_name(result, metric.name)
        summary = f"{name[0].upper()}{name[1:]}" + (f": {limit}." if limit.seconds else ".")
        if result.shortened:
            summary += " Shorter than MLPerf's 600 s."
    return Document(
        f"{result.name}, {result.scenario}",
        result.verdict,
        score=score,
        summary=summary,
        key_figures=_key_figures(result),
        findings=result.findings,
    )


def _metric_name(result: InferenceResult, stored_name: str) -> str:
    """A rate is a maximum only if it was searched for, and not given by qps= or by a trace."""
    is_searched = not (result.config.qps or result.config.traffic.trace)
    return "maximum QPS under the SLO" if stored_name == "rate" and is_searched else stored_name


def _key_figures(result: InferenceResult) -> dict[str, str]:
    lines, limit, metric = {}, result.config.limit, result.metric
    if (gate := result.accuracy) and gate.scores:
        lines["Accuracy"] = "; ".join(map(str, gate.scores))
    elif gate and gate.percent is not None:
        reached = f"{gate.percent:.2f}% of the reference ({gate.measure})"
        lines["Accuracy"] = f"{reached}, of {gate.target:g}% needed"
    elif gate and gate.score is not None:
        lines["Accuracy"] = f"{gate.score:.4f} ({gate.measure})"
    if not (metric and result.final):
        return lines
    if result.config.preset:
        lines["Division"] = f"{result.division}, {result.config.category}"
    if limit.seconds:
        lines["SLO"] = str(limit)
    sessions = result.final.measurement.sessions
    if result.scenario != "offline" or sessions:
        for name, spread in result.final.measurement.times.items():
            title = "Latency" if name == "latency" else label(name)
            median, tail = _milliseconds(spread.median), _milliseconds(spread.tail)
            lines[title] = f"median {median}, p{limit.percentile:g} {tail}"
    for stage, spread in result.final.measurement.stages.items():
        mean, median, tail = map(_milliseconds, (spread.mean, spread.median, spread.tail))
        lines[f"Stage {stage}"] = f"mean {mean}, median {median}, p{limit.percentile:g} {tail}"
    if sessions:
        lines |= _session_lines(sessions, result.final.measurement, result.config)
    rates = [f"{_metric_name(result, metric.name)} {figure(metric.value)} {metric.unit}"]
    if metric.unit not in ("queries/s", "samples/s"):
        rates.append(f"{figure(result.qps)} {'turns' if sessions else 'samples'}/s")
    if result.tokens_per_s and metric.unit != "tokens/s":
        rates.append(f"{figure(result.tokens_per_s)} tokens/s")
    if result.server_to_offline:
        rates.append(f"{result.server_to_offline:.0%} of Offline's {figure(result.offline_qps)}")
    lines["Metric"] = ", ".join(rates)
    if result.joules_per_query:
        sources = " and ".join(result.final.measurement.joules).upper()
        lines["Energy"] = f"{figure(result.joules_per_query)} J per query, by {sources}"
    return lines | cost_lines(result.cost)


def _session_lines(stats: SessionStats, measured: Measurement, config: Inference) -> dict[str, str]:
    lines = {
        "Sessions": f"{stats.count:,}, {config.system.concurrency:,} at a time, with "
        f"{stats.turns / stats.count:.1f} turns on average. The times above are those of a turn",
        "Session": f"median {figure(stats.latency.median)} s, p{config.limit.percentile:g} "
        f"{figure(stats.latency.tail)} s, with {figure(stats.delay_s)} s of delays on average",
        "Per user": f"{figure(stats.tokens_per_s_per_user)} tokens/s while waiting for an answer",
    }
    if measured.cached_tokens and measured.prompt_tokens:
        lines["Cached"] = f"{measured.cached_tokens / measured.prompt_tokens:.0%} of prompt tokens"
    return lines


def cost_lines(cost: Cost | None) -> dict[str, str]:
    if not cost:
        return {}
    lines, price = {}, cost.price
    if cost.per_request:
        parts = [f"{figure(cost.per_request * 1000)} per 1,000 requests"]
        if cost.per_million_tokens:
            parts.append(f"{figure(cost.per_million_tokens)} per million output tokens")
        parts.append(f"at {price.hourly:g} an hour and {price.utilisation:.0%} utilisation")
        lines["Cost"] = ", ".join(parts)
    if cost.gross_margin is not None:
        lines["Margin"] = f"{cost.gross_margin:.1%}"
    if cost.replicas:
        fleet = f", at {figure(cost.fleet_hourly)} an hour" if cost.fleet_hourly else ""
        lines["Replicas"] = f"{cost.replicas:,} for {price.target_qps:,g} requests a second{fleet}"
    return lines


def progress_line(test: TestRun, limit: Limit) -> str:
    """Return the line that is printed when a test has ended."""
    measured = test.measurement
    line = f"{test.name:<17}{measured.requests:>10,} requests in {measured.seconds:5.1f} s"
    line += f" {figure(measured.offered_qps or measured.throughput):>9}/s"
    if measured.offered_qps:
        bounded = [name for name in limit.seconds if name in measured.times]
        line += f"  {tails_line({name: measured.times[name].tail for name in bounded}, limit)}"
    return f"{line}  no: {test.problem}" if test.problem else line


def tails_line(tails: Mapping[Bound, float], limit: Limit) -> str:
    """Return text such as "p99 TTFT 120 ms, TPOT 8 ms"."""
    parts = (f"{label(name)} {_milliseconds(seconds)}" for name, seconds in tails.items())
    return f"p{limit.percentile:g} {', '.join(parts)}"


def _milliseconds(seconds: float) -> str:
    return f"{figure(1000 * seconds)} ms"


def _test_row(test: TestRun, limit: Limit) -> Row:
    measured = test.measurement
    row: dict[str, object] = {
        "Test": test.name,
        "Outcome": f"failed: {test.problem}" if test.problem else "passed",
        "Requests": measured.requests,
        "Seconds": cell(measured.seconds, "{:.1f}".format),
        "QPS": measured.offered_qps or measured.throughput,
    }
    if measured.offered_qps:
        for name, spread in measured.times.items():
            row[f"p{limit.percentile:g} {label(name)} (ms)"] = 1000 * spread.tail
    return row


def has_curve(result: InferenceResult) -> bool:
    """Whether latency was measured at two or more request rates."""
    return sum(bool(test.measurement.offered_qps) for test in result.steps) > 1


def _latency_plot(results: Sequence[InferenceResult]) -> Plots:
    curves = [result for result in results if has_curve(result)]
    return Plots([("latency", partial(plot_latency, curves))] if curves else [])


def plot_latency(results: Sequence[InferenceResult], path: Path) -> None:
    """Plot milliseconds if the SLO has one bound, and otherwise multiples of each bound."""
    limit = results[0].config.limit
    bounds = {bound: limit.seconds[bound] for bound in BOUNDS if bound in limit.seconds}
    is_single = len(bounds) == 1
    unit, slo_level = "/ its bound", 1.0
    if is_single:
        ((only_bound, seconds),) = bounds.items()
        unit, slo_level = f"{label(only_bound)} (ms)", 1000 * seconds
    with plot(path, "Latency against rate", "queries/s", f"p{limit.percentile:g} {unit}") as axes:
        for result in results:
            tested = (test.measurement for test in result.steps if test.measurement.offered_qps)
            points = sorted(tested, key=lambda measured: measured.offered_qps or 0)
            for bound, seconds in bounds.items():
                shown = [point for point in points if bound in point.times]
                axes.plot(
                    [point.offered_qps or 0 for point in shown],
                    [point.times[bound].tail / seconds * slo_level for point in shown],
                    marker="o",
                    label=result.name if is_single else f"{result.name}: {label(bound)}",
                )
        axes.axhline(slo_level, color="grey", linestyle="--", label="SLO")
        logarithmic(axes, "y")
