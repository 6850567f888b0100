"""Inference benchmarks in the terminal, and the plot of latency against rate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.table import Column, Table
from rich.text import Text

from trainbench.config.inference import BOUNDS, Bound, Limit, label
from trainbench.inference.result import Cost, InferenceResult, TestRun
from trainbench.report.headline import verdict_text
from trainbench.report.plots import logarithmic, plot
from trainbench.report.terminal import console, figure, finding_line, printable


class Narrator:
    """A line for each test, and on a terminal a count while it runs."""

    def __init__(self) -> None:
        self._out = console(stderr=True)

    def say(self, text: str | Text) -> None:
        self._out.print(text)

    @contextmanager
    def during(self, name: str) -> Iterator[Callable[[int], None]]:
        with self._out.status(Text(name), refresh_per_second=2) as status:
            yield lambda count: status.update(Text(f"{name}: {count:,} requests"))

    def after(self, step: TestRun, limit: Limit) -> None:
        measured = step.measurement
        line = f"{step.name:<17}{measured.requests:>10,} requests in {measured.seconds:5.1f} s"
        line += f" {figure(measured.offered_qps or measured.throughput):>9}/s"
        if measured.offered_qps:
            tails = {name: spread.tail for name, spread in measured.times.items()}
            line += f"  {tails_line({n: tails[n] for n in limit.seconds if n in tails}, limit)}"
        problem = f"  no: {step.problem}" if step.problem else ""
        self._out.print(printable(line + problem), style="dim" if problem else None)


def tails_line(tails: Mapping[Bound, float], limit: Limit) -> str:
    parts = (f"{label(name)} {figure(seconds * 1000)} ms" for name, seconds in tails.items())
    return f"p{limit.percentile:g} {', '.join(parts)}"


def show_result(result: InferenceResult) -> None:
    out = console()
    out.print()
    for finding in result.findings:
        out.print(finding_line(finding))
    show_lines(dict(lines_of(result)))
    verdict = verdict_text(result.verdict, result.findings)
    out.print(
        Text.assemble(f"{'Result':<10}{printable(result.name)}, {result.scenario}: ", verdict)
    )


def show_lines(lines: Mapping[str, str]) -> None:
    for name, text in lines.items():
        console().print(f"{name:<10}{text}")


def lines_of(result: InferenceResult) -> Iterator[tuple[str, str]]:
    limit = result.config.limit
    if (gate := result.accuracy) and gate.percent is not None:
        yield (
            "Accuracy",
            f"{gate.percent:.2f}% of the reference ({gate.measure}), of {gate.target:g}% needed",
        )
    elif gate and gate.score is not None:
        yield "Accuracy", f"{gate.score:.4f} ({gate.measure})"
    if not (result.metric and result.final):
        return
    if limit.seconds:
        yield "Limit", str(limit)
    if result.scenario != "offline":
        for name, spread in result.final.measurement.times.items():
            median, tail = figure(spread.median * 1000), figure(spread.tail * 1000)
            title = label(name) if name != "latency" else "Latency"
            yield title, f"median {median} ms, p{limit.percentile:g} {tail} ms"
    metric = f"{result.metric.name} {figure(result.metric.value)} {result.metric.unit}"
    if result.metric.unit not in ("queries/s", "samples/s"):
        metric += f", {figure(result.qps)} samples/s"
    if result.tokens_per_s and result.metric.unit != "tokens/s":
        metric += f", {figure(result.tokens_per_s)} tokens/s"
    if result.server_to_offline:
        metric += f", {result.server_to_offline:.0%} of Offline's {figure(result.offline_qps)}"
    yield "Metric", metric
    if result.joules_per_query:
        sources = " and ".join(result.final.measurement.joules).upper()
        yield "Energy", f"{figure(result.joules_per_query)} J a query, by {sources}"
    if result.cost:
        yield from cost_lines(result.cost)


def cost_lines(cost: Cost) -> Iterator[tuple[str, str]]:
    price = cost.price
    if cost.per_request:
        tokens = cost.per_million_tokens
        per_tokens = f", {figure(tokens)} per million output tokens" if tokens else ""
        terms = f"{price.hourly:g} an hour and {price.utilisation:.0%} utilisation"
        yield (
            "Cost",
            f"{figure(cost.per_request * 1000)} per 1,000 requests{per_tokens}, at {terms}",
        )
    if cost.gross_margin is not None:
        yield "Margin", f"{cost.gross_margin:.1%}"
    if cost.replicas:
        fleet = f", at {figure(cost.fleet_hourly)} an hour" if cost.fleet_hourly else ""
        yield "Replicas", f"{cost.replicas:,} for {price.target_qps:,g} requests a second{fleet}"


def show_rows(rows: Sequence[Mapping[str, object]]) -> None:
    """Without the columns that are empty."""
    names = [name for name in rows[0] if any(row[name] not in (None, "") for row in rows)]
    is_text = {name: any(isinstance(row[name], str) for row in rows) for name in names}
    columns = (
        Column(
            name.replace("_", " "), justify="left" if is_text[name] else "right", overflow="fold"
        )
        for name in names
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        cells = (row[name] for name in names)
        table.add_row(
            *(figure(c) if isinstance(c, int | float | None) else printable(str(c)) for c in cells)
        )
    console().print(table, soft_wrap=False)


def has_curve(result: InferenceResult) -> bool:
    return sum(bool(step.measurement.offered_qps) for step in result.steps) > 1


def plot_latency(results: Sequence[InferenceResult], path: Path) -> None:
    """Each bounded time as a multiple of its bound, or in milliseconds where there is only one."""
    limit = results[0].config.limit
    bounds, only = limit.seconds, len(limit.seconds) == 1
    name = f"p{limit.percentile:g} {label(next(iter(bounds))) + ' (ms)' if only else '/ its bound'}"
    with plot(path, "Latency against rate", "queries/s", name) as axes:
        for result in results:
            tested = (step.measurement for step in result.steps if step.measurement.offered_qps)
            points = sorted(tested, key=lambda measured: measured.offered_qps or 0)
            for bound in (bound for bound in BOUNDS if bound in bounds):
                shown = [point for point in points if bound in point.times]
                scale = 1000 if only else 1 / bounds[bound]
                axes.plot(
                    [point.offered_qps or 0 for point in shown],
                    [point.times[bound].tail * scale for point in shown],
                    marker="o",
                    label=printable(result.name) + ("" if only else f": {label(bound)}"),
                )
        level = next(iter(bounds.values())) * 1000 if only else 1
        axes.axhline(level, color="grey", linestyle="--", label="limit")
        logarithmic(axes, "y")
