"""The plots of a scaling study."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainbench.config.units import rate_text
from trainbench.core.statistics import Estimate, around
from trainbench.report.plots import Drawing, logarithmic, plot
from trainbench.report.terminal import printable
from trainbench.scaling.forecast import Forecast
from trainbench.scaling.point import PARTS, ScalePoint
from trainbench.scaling.result import ScaleResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_LINES, MOST_BARS = 10, 60  # more are in the CSV, and no use in one picture
NAMES = {"communication": "exposed communication", "convergence": "extra samples"}
COLOURS = ["#5f9ed1", "#ff800e", "#c85200", "#595959", "#5f9ed1", "#ababab", "#7b52ab"]

Lines = dict[str, list[ScalePoint]]


def drawings(result: ScaleResult) -> Iterator[Drawing]:
    points = [point for point in result.points if point.samples_per_s]
    lines: Lines = {}
    for point in sorted(points, key=lambda point: point.ranks):
        lines.setdefault(point.line, []).append(point)
    sized = {name: line for name, line in lines.items() if line[0].ranks < line[-1].ranks}
    if sized := dict(list(sized.items())[:MOST_LINES]):
        yield "time", partial(_time, sized, result.measure == "throughput")
        yield "efficiency", partial(_efficiency, sized)
    if points:
        yield "split", partial(_split, points[:MOST_BARS])
    by_like: dict[str, list[Forecast]] = {}
    for forecast in result.forecasts:
        by_like.setdefault(forecast.like, []).append(forecast)
    for index, same in enumerate(list(by_like.values())[:MOST_LINES]):
        measured = sized.get(same[0].line) or [one for one in points if one.name == same[0].like]
        yield "prediction" + f"_{index}" * (len(by_like) > 1), partial(_prediction, same, measured)


def _time(lines: Lines, quick: bool, path: Path) -> None:
    def of(point: ScalePoint) -> Estimate:
        return around((point.samples_per_s if quick else point.seconds) or 0, point.repeats)

    title, unit = (
        ("Throughput (not time to train)", "Samples/s") if quick else ("Time to train", "Seconds")
    )
    with plot(path, title, _size_name(lines), unit) as axes:
        _curves(axes, lines, of)
        for index, line in enumerate(lines.values()):
            ideal = [
                of(line[0]).value * (one.ranks / line[0].ranks) ** (1 if quick else -1)
                for one in line
            ]
            label = None if index else "perfect scaling"
            axes.plot([_size(one, lines) for one in line], ideal, ":", color="grey", label=label)
        logarithmic(axes, "y")


def _efficiency(lines: Lines, path: Path) -> None:
    with plot(
        path,
        _title("Efficiency, with 95% intervals", next(iter(lines.values()))),
        _size_name(lines),
        "Per cent",
    ) as axes:
        _curves(axes, lines, lambda point: (point.efficiency or Estimate(value=0)).times(100))
        axes.set_ylim(bottom=0)


def _title(text: str, points: Sequence[ScalePoint]) -> str:
    return text + " (throughput only)" * (points[0].seconds is None)


def _size_name(lines: Lines) -> str:
    even = all(len({one.ranks / one.nodes for one in line}) == 1 for line in lines.values())
    return "Nodes" if even else "Ranks"


def _size(point: ScalePoint, lines: Lines) -> int:
    return point.nodes if _size_name(lines) == "Nodes" else point.ranks


def _curves(axes: "Axes", lines: Lines, of: Callable[[ScalePoint], Estimate]) -> None:
    for name, line in lines.items():
        found = list(map(of, line))
        errors = [
            [abs((end or one.value) - one.value) for end in (one.low, one.high)] for one in found
        ]
        axes.errorbar(
            [_size(point, lines) for point in line],
            [one.value for one in found],
            list(zip(*errors, strict=True)),
            fmt="o-",
            capsize=3,
            label=printable(name or line[0].benchmark),
        )
    logarithmic(axes, "x", base=2)


def _split(points: Sequence[ScalePoint], path: Path) -> None:
    """In time times ranks, so that perfect scaling would make all bars of a line equally long."""
    size = 5.4, 2.6 + 0.3 * len(points)
    with plot(
        path, _title("Where the time goes", points), "Time x ranks; the baseline is 1", "", size
    ) as axes:
        ends, several = [0.0] * len(points), len({one.benchmark for one in points}) > 1
        for part, colour in zip(PARTS, COLOURS, strict=True):
            widths = [_cost(point, part) for point in points]
            if any(widths):
                lefts = [end if width > 0 else 0 for end, width in zip(ends, widths, strict=True)]
                axes.barh(
                    range(len(points)),
                    widths,
                    0.7,
                    lefts,
                    color=colour,
                    label=NAMES.get(part, part),
                )
                ends = [end + max(width, 0) for end, width in zip(ends, widths, strict=True)]
        axes.set_yticks(
            range(len(points)),
            [printable(f"{one.benchmark} " * several + one.name) for one in points],
        )
        axes.invert_yaxis()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(False, axis="y")


def _cost(point: ScalePoint, part: str) -> float:
    if part == "convergence" and point.efficiency:
        return point.lost.get(part, 0) / point.efficiency.value
    return point.shares.get(part, 0) / (point.throughput_efficiency or 1)


def _prediction(forecasts: Sequence[Forecast], line: Sequence[ScalePoint], path: Path) -> None:
    by_time = forecasts[0].judged_by == "time to train"
    title = (
        f"PREDICTED {'time to train' if by_time else 'time of a step'}, from {forecasts[0].like}"
    )
    with plot(path, printable(title), "Nodes", "Seconds") as axes:
        for forecast in forecasts:
            found = {
                p.nodes: one
                for p in forecast.predictions
                if (one := p.seconds if by_time else p.step_seconds)
            }
            values, lows, highs = zip(
                *((v.value, v.low, v.high) for v in found.values()), strict=True
            )
            label = f"predicted at {rate_text(forecast.busbw_bytes_per_s)}"
            (drawn,) = axes.plot(list(found), values, "--", label=label)
            axes.fill_between(
                list(found), lows, highs, color=drawn.get_color(), alpha=0.12, linewidth=0
            )
        if measured := {
            p.nodes: t for p in line if (t := p.seconds if by_time else p.step_seconds)
        }:
            axes.plot(list(measured), list(measured.values()), "o", color="black", label="measured")
        logarithmic(axes, "x", base=2)
        logarithmic(axes, "y")
