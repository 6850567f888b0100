"""Describes a quick sweep as a document and as a tracking record."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainbench.config.inference import Loads
from trainbench.core.findings import Finding, has_error
from trainbench.inference.loadgen.protocol import Timing
from trainbench.inference.quick.result import Curve, Point
from trainbench.report.document import (
    Block,
    Cell,
    Document,
    Drawing,
    Plots,
    Row,
    Table,
    Text,
)
from trainbench.report.plots import logarithmic, plot
from trainbench.report.text import figure, seconds_text
from trainbench.tracking.record import Record, Status

NAMES: dict[Timing, str] = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "itl": "Inter-token",
    "latency": "End to end",
}
NOT_MLPERF = "A quick sweep is no MLPerf scenario, and checks no accuracy."


def quick_document(curves: Sequence[Curve], *, is_finished: bool) -> Document:
    findings = _findings(curves)
    verdict = "failed" if has_error(findings) else "complete" if is_finished else "unfinished"
    sections: dict[str, list[Block]] = {
        curve.config.name: [Table(list(map(_load_row, curve.points))), _latency_table(curve)]
        for curve in curves
    }
    score, summary = _conclusion(curves)
    return Document(
        "Quick sweep",
        verdict,
        score=score,
        summary=f"{summary} {NOT_MLPERF}".strip(),
        findings=findings,
        sections=sections | {"Throughput against latency": [Plots(drawings(curves))]},
        csv_rows=lambda: [
            {"name": curve.config.name, "concurrency": point.concurrency, "qps": point.qps}
            | point.measurement.model_dump(include={"requests", "failed"})
            | metrics_of(point)
            for curve in curves
            for point in curve.points
        ],
    )


def _findings(curves: Sequence[Curve]) -> list[Finding]:
    return [
        finding.replace(file=f"{curve.config.name} {finding.file or ''}".strip())
        if len(curves) > 1
        else finding
        for curve in curves
        for finding in curve.findings
    ]


def _conclusion(curves: Sequence[Curve]) -> tuple[str, str]:
    """The score and a sentence. Systems whose traffic or SLO differ get a sentence each."""
    sentences = []
    for curve in curves:
        limit = curve.config.limit
        within = f" within {limit}" if limit.seconds else ""
        of = f" of {curve.config.name}" if len(curves) > 1 else ""
        if best := curve.best:
            where = f"{_rate_text(best)} at {best.name}"
            sentences.append(f"The highest throughput{of}{within} was {where}.")
        else:
            sentences.append(f"No load{of} was served{within or ' without failures'}.")
    best = curves[0].best if len(curves) == 1 else None
    return _rate_text(best) if best else "", " ".join(sentences)


def _rate_text(point: Point) -> str:
    if point.tokens_per_s:
        return f"{figure(point.tokens_per_s)} tokens/s"
    return f"{figure(point.requests_per_s)} requests/s"


def progress_line(point: Point) -> str:
    line = f"{point.name:<17}{point.measurement.requests:>8,} requests, {_rate_text(point)}"
    if latency := point.percentiles.get("latency"):
        line += f", median {seconds_text(latency['p50'])}"
    return line


def _load_row(point: Point) -> Row:
    measured, cost = point.measurement, point.cost
    verdicts = {True: Cell("met", tone="valid"), False: Cell("missed", tone="warning"), None: None}
    return {
        "Load": point.name,
        "Requests": measured.requests,
        "Failed": measured.failed or None,
        "Tokens in": measured.prompt_tokens or measured.asked_prompt_tokens,
        "Tokens out": measured.output_tokens,
        "Requests/s": point.requests_per_s,
        "Tokens/s": point.tokens_per_s,
        "Goodput/s": point.goodput,
        "SLO": Cell("overloaded", tone="warning")
        if point.is_overloaded
        else verdicts[point.meets_slo],
        "Cost per 1,000": cost and cost.per_request and 1000 * cost.per_request,
        "Per million tokens": cost and cost.per_million_tokens,
    }


def _latency_table(curve: Curve) -> Block:
    rows = [
        {"Milliseconds": label if point is first else "", "Load": point.name}
        | {rank: 1000 * seconds for rank, seconds in point.percentiles[name].items()}
        for name, label in NAMES.items()
        if (first := next((one for one in curve.points if name in one.percentiles), None))
        for point in curve.points
        if name in point.percentiles
    ]
    return Table(rows) if rows else Text("")


def drawings(curves: Sequence[Curve]) -> list[Drawing]:
    measured = {name for curve in curves for point in curve.points for name in point.percentiles}
    shown = (name for name in NAMES if name in measured and name != "itl")
    return [(name, partial(_plot, curves, name)) for name in shown]


def _plot(curves: Sequence[Curve], name: Timing, path: Path) -> None:
    has_tokens = all(point.tokens_per_s for curve in curves for point in curve.points)
    unit = "output tokens/s" if has_tokens else "requests/s"
    with plot(path, f"{NAMES[name]} against throughput", unit, "milliseconds") as axes:
        for index, curve in enumerate(curves):
            points = [point for point in curve.points if name in point.percentiles]
            rates = [(p.tokens_per_s or 0) if has_tokens else p.requests_per_s for p in points]
            for rank, style in (("p99", "--"), ("p50", "-")):
                times = [1000 * point.percentiles[name][rank] for point in points]
                label = f"{curve.config.name} {rank}"
                axes.plot(rates, times, f"C{index % 10}o{style}", label=label)
            for point, place in zip(points, zip(rates, times, strict=True), strict=True):
                load = f"{point.concurrency or point.qps:g}"
                axes.annotate(load, place, (4, -10), textcoords="offset points", size="small")
        bounds = {curve.config.limit.seconds.get(name) for curve in curves if name != "itl"}
        for seconds in filter(None, bounds):
            axes.axhline(1000 * seconds, color="grey", linestyle=":", label="SLO")
        axes.set_xlim(left=0)
        logarithmic(axes, "y")


def metrics_of(point: Point) -> dict[str, float | None]:
    times = {
        f"{name}_{rank}_s": seconds
        for name, ranks in point.percentiles.items()
        for rank, seconds in ranks.items()
    }
    return times | {
        "requests_per_s": point.requests_per_s,
        "tokens_per_s": point.tokens_per_s,
        "goodput_per_s": point.goodput,
        "cost_per_request": point.cost.per_request if point.cost else None,
        "cost_per_million_tokens": point.cost.per_million_tokens if point.cost else None,
    }


def with_points(record: Record, curves: Sequence[Curve], loads: Loads) -> Record:
    """Give the record a child for each point, and the figures that `history` follows."""
    from trainbench.compare.quick import tracked_figures

    children = []
    for index, curve in enumerate(curves):
        settings = curve.config.model_dump(
            mode="json", include={"system", "traffic", "limit", "seed"}
        )
        for point in curve.points:
            name = f"{curve.config.name} {point.name}" if len(curves) > 1 else point.name
            status: Status = "failed" if point.measurement.failures else "finished"
            child = Record(f"{index} {point.name}", name, status=status, parameters=settings)
            children.append(replace(child, metrics=metrics_of(point)))
    return replace(record, children=children, figures=list(tracked_figures(curves, loads)))
