"""The plots of a scaling study."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainbench.config.units import rate_text
from trainbench.core.statistics import Estimate, around
from trainbench.report.document import Drawing
from trainbench.report.plots import logarithmic, plot
from trainbench.report.text import printable
from trainbench.scaling.point import PARTS, ScalePoint
from trainbench.scaling.predict.stored import Forecast, is_informative
from trainbench.scaling.result import ScaleResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LINES, MAX_BARS = 10, 60  # more would make a plot unreadable; the CSV file has them all
LABELS = {"communication": "exposed communication", "convergence": "extra samples"}
COLOURS = ["#5f9ed1", "#ff800e", "#c85200", "#595959", "#5f9ed1", "#ababab", "#7b52ab"]

Lines = dict[str, list[ScalePoint]]  # the points of a line differ only in size, smallest first


def drawings(result: ScaleResult) -> Iterator[Drawing]:
    points = [point for point in result.points if point.samples_per_s]
    lines: Lines = {}
    for point in sorted(points, key=lambda point: point.ranks):
        lines.setdefault(point.line, []).append(point)
    growing = [name for name, line in lines.items() if line[0].ranks < line[-1].ranks]
    if lines := {name: lines[name] for name in growing[:MAX_LINES]}:
        yield "time", partial(_time, lines, result.measure == "throughput")
        yield "efficiency", partial(_efficiency, lines)
    if points:
        yield "split", partial(_time_breakdown, points[:MAX_BARS])
    by_reference: dict[str, list[Forecast]] = {}
    for forecast in result.forecasts:
        by_reference.setdefault(forecast.like, []).append(forecast)
    for index, (reference, forecasts) in enumerate(list(by_reference.items())[:MAX_LINES]):
        measured = lines.get(forecasts[0].line) or [p for p in points if p.name == reference]
        name = f"prediction_{index}" if len(by_reference) > 1 else "prediction"
        yield name, partial(_prediction, forecasts, measured)


def _time(lines: Lines, throughput_only: bool, path: Path) -> None:
    def value_of(point: ScalePoint) -> Estimate:
        value = point.samples_per_s if throughput_only else point.seconds
        return around(value or 0, point.repeats)

    title, unit, exponent = "Time to train", "Seconds", -1
    if throughput_only:
        title, unit, exponent = "Throughput (not time to train)", "Samples/s", 1
    with plot(path, title, _size_name(lines), unit) as axes:
        _curves(axes, lines, value_of)
        for index, line in enumerate(lines.values()):
            first = value_of(line[0]).value
            ideal = [first * (point.ranks / line[0].ranks) ** exponent for point in line]
            label = None if index else "perfect scaling"
            axes.plot(_sizes(line, lines), ideal, ":", color="grey", label=label)
        logarithmic(axes, "y")


def _efficiency(lines: Lines, path: Path) -> None:
    title = _title("Efficiency, with 95% intervals", next(iter(lines.values())))
    with plot(path, title, _size_name(lines), "Per cent") as axes:
        _curves(axes, lines, lambda point: (point.efficiency or Estimate(value=0)).times(100))
        axes.set_ylim(bottom=0)


def _title(text: str, points: Sequence[ScalePoint]) -> str:
    return f"{text} (throughput only)" if points[0].seconds is None else text


def _size_name(lines: Lines) -> str:
    """Sizes are given in nodes, unless the number of ranks per node varies within a line."""
    is_uniform = all(len({p.ranks / p.nodes for p in line}) == 1 for line in lines.values())
    return "Nodes" if is_uniform else "Ranks"


def _sizes(line: Sequence[ScalePoint], lines: Lines) -> list[int]:
    in_nodes = _size_name(lines) == "Nodes"
    return [point.nodes if in_nodes else point.ranks for point in line]


def _curves(axes: "Axes", lines: Lines, value_of: Callable[[ScalePoint], Estimate]) -> None:
    for name, line in lines.items():
        estimates = [value_of(point) for point in line]
        values = [estimate.value for estimate in estimates]
        below = [abs(e.value - (e.low or e.value)) for e in estimates]
        above = [abs((e.high or e.value) - e.value) for e in estimates]
        label = name or line[0].benchmark
        axes.errorbar(_sizes(line, lines), values, [below, above], fmt="o-", capsize=3, label=label)
    logarithmic(axes, "x", base=2)


def _time_breakdown(points: Sequence[ScalePoint], path: Path) -> None:
    """Bars show time multiplied by ranks, so with perfect scaling they would be equally long."""
    title, size = _title("Where the time goes", points), (5.4, 2.6 + 0.3 * len(points))
    names = [point.name for point in points]
    if len({point.benchmark for point in points}) > 1:
        names = [f"{point.benchmark} {point.name}" for point in points]
    with plot(path, title, "Time x ranks; the baseline is 1", "", size) as axes:
        bars, ends = range(len(points)), [0.0] * len(points)
        for part, colour in zip(PARTS, COLOURS, strict=True):
            widths = [_cost(point, part) for point in points]
            if any(widths):
                lefts = [end if width > 0 else 0 for end, width in zip(ends, widths, strict=True)]
                axes.barh(bars, widths, 0.7, lefts, color=colour, label=LABELS.get(part, part))
                ends = [end + max(width, 0) for end, width in zip(ends, widths, strict=True)]
        axes.set_yticks(bars, [printable(name) for name in names])
        axes.invert_yaxis()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(False, axis="y")


def _cost(point: ScalePoint, part: str) -> float:
    """The part's time multiplied by ranks, where the baseline's whole time is 1."""
    if part == "convergence" and point.efficiency:
        return point.lost.get(part, 0) / point.efficiency.value
    return point.shares.get(part, 0) / (point.throughput_efficiency or 1)


def prediction_title(forecast: Forecast) -> str:
    what = "time to train" if forecast.judged_by == "time to train" else "step time"
    return f"PREDICTED {what} from {forecast.like}" if forecast.like else f"PREDICTED {what}"


def _prediction(forecasts: Sequence[Forecast], line: Sequence[ScalePoint], path: Path) -> None:
    by_time = forecasts[0].judged_by == "time to train"
    with plot(path, prediction_title(forecasts[0]), "Nodes", "Seconds") as axes:
        for forecast in forecasts:
            most = max((p.nodes for p in forecast.shown), default=0)
            times = {
                p.nodes: p.seconds if by_time else p.step_seconds
                for p in forecast.predictions
                if p.nodes <= most and is_informative(p.step_seconds)
            }
            known = [(nodes, t.value, t.low, t.high) for nodes, t in times.items() if t]
            if not known:
                continue
            sizes, values, lows, highs = zip(*known, strict=True)
            label = f"predicted at {rate_text(forecast.busbw_bytes_per_s)}"
            (curve,) = axes.plot(sizes, values, "--", label=label)
            axes.fill_between(sizes, lows, highs, color=curve.get_color(), alpha=0.12, linewidth=0)
        measured = {p.nodes: p.seconds if by_time else p.step_seconds for p in line}
        if dots := {nodes: seconds for nodes, seconds in measured.items() if seconds}:
            axes.plot(list(dots), list(dots.values()), "o", color="black", label="measured")
        logarithmic(axes, "x", base=2)
        logarithmic(axes, "y")
