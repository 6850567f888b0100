"""A scaling study in the terminal."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from trainbench.config.units import both_units, rate_text, size_text
from trainbench.report.terminal import (
    figure,
    finding_line,
    print_all,
    printable,
    seconds_text,
    table_of,
    with_interval,
)
from trainbench.scaling.forecast import Forecast
from trainbench.scaling.point import PARTS, ScalePoint
from trainbench.scaling.result import ScaleResult

NOT_TIME_TO_TRAIN = "Throughput only: this is not time to train."
HEADINGS = {part: part.capitalize() for part in PARTS}
HEADINGS |= {"communication": "Network", "convergence": "Extra samples", "training": "Throughput"}


def show(result: ScaleResult) -> None:
    label = [Text(NOT_TIME_TO_TRAIN, "bold yellow")] * (result.measure == "throughput")
    print_all([*tables(result), "", *map(finding_line, result.findings), *label])


def tables(result: ScaleResult) -> Iterator[RenderableType]:
    quick = result.measure == "throughput"
    for line in dict.fromkeys(point.line for point in result.points):
        points = [point for point in result.points if point.line == line]
        yield Text(f"\n{printable(line or points[0].benchmark)}", "bold")
        yield _speeds(points, quick)
        if profiled := [point for point in points if point.profile and point.shares]:
            yield "\nWhere the time goes:"
            yield _shares(profiled)
        if behind := [point for point in points if point.baseline not in (None, point.name)]:
            yield f"\nTime lost against perfect scaling from {printable(str(behind[0].baseline))}:"
            yield _losses(behind)
        own = (forecast for forecast in result.forecasts if forecast.line == line)
        for _, predicted in groupby(own, key=lambda forecast: forecast.like):
            yield from _predictions(list(predicted))


def _speeds(points: Sequence[ScalePoint], quick: bool) -> Table:
    rows = [
        {
            "Point": point.name,
            "Ranks": f"{point.ranks:,}",
            "Batch": point.global_batch_size and f"{point.global_batch_size:,}",
            "Time to train": point.seconds and seconds_text(point.seconds),
            point.unit.capitalize(): point.samples and figure(point.samples),
            f"{point.unit.capitalize()}/s": point.samples_per_s and figure(point.samples_per_s),
            "Speed-up (95%)": point.speedup and with_interval(point.speedup, "{:.2f}".format),
            "Efficiency (95%)": point.efficiency
            and with_interval(point.efficiency, "{:.0%}".format),
            "Result": None if quick and point.samples_per_s else point.status,
        }
        for point in points
    ]
    return table_of(rows)


def _shares(points: Sequence[ScalePoint]) -> Table:
    rows = [
        {"Point": point.name, "Step": seconds_text(point.step_seconds)}
        | {HEADINGS[part]: f"{point.shares[part]:.1%}" for part in PARTS if part in point.shares}
        | {
            "Sent a step": size_text(point.bytes_sent_per_step or 0),
            "Bus bandwidth": point.busbw_bytes_per_s and rate_text(point.busbw_bytes_per_s),
        }
        for point in points
    ]
    return table_of(rows)


def _losses(points: Sequence[ScalePoint]) -> Table:
    def amount(point: ScalePoint, share: float) -> str:
        of_time = f"{seconds_text(share * point.seconds)} " if point.seconds else ""
        return f"{of_time}({share:z.0%})" if of_time else f"{share:z.1%}"

    rows = [
        {"Point": point.name, "Efficiency (throughput x convergence)": _factors(point)}
        | {"Lost": amount(point, sum(point.lost.values()))}
        | {
            HEADINGS[part]: amount(point, share)
            for part, share in point.lost.items()
            if share or part != "evaluation"
        }
        for point in points
    ]
    return table_of(rows)


def _factors(point: ScalePoint) -> str | None:
    if point.convergence_efficiency in (None, 1):
        return None
    speed, samples = point.throughput_efficiency, point.convergence_efficiency
    return f"{speed:.0%} x {samples:.0%}"


def _predictions(forecasts: Sequence[Forecast]) -> Iterator[RenderableType]:
    by_time = forecasts[0].judged_by == "time to train"
    what = "time to train" if by_time else "time of a step"
    like = printable(forecasts[0].like)
    yield Text(f"\nPREDICTED {what} from {like}, with its range, by bus bandwidth:", "yellow")
    rows = []
    for same in zip(*(forecast.predictions for forecast in forecasts), strict=True):
        if any(shown := [one.seconds if by_time else one.step_seconds for one in same]):
            batch = f"{same[0].global_batch_size:,}{'*' * (by_time and same[0].beyond_rcp)}"
            cells = (one and with_interval(one, seconds_text) for one in shown)
            names = (rate_text(forecast.busbw_bytes_per_s) for forecast in forecasts)
            rows.append(
                {"Nodes": f"{same[0].nodes:,}", "Batch": batch}
                | dict(zip(names, cells, strict=True))
            )
    yield table_of(rows)
    if any(str(row["Batch"]).endswith("*") for row in rows):
        yield "* Above the largest batch whose convergence is known."
    yield from map(where_it_stops_paying, forecasts)


def where_it_stops_paying(forecast: Forecast) -> str:
    nodes, last = forecast.pays_up_to_nodes, forecast.predictions[-1].nodes
    at = f"At {'the measured ' * forecast.at_measured_bandwidth}"
    at += both_units(forecast.busbw_bytes_per_s)
    outcome = f"{'still pays at' if nodes == last else 'stops paying beyond'} {nodes:,}"
    is_guess = any(one.beyond_rcp for one in forecast.predictions if one.nodes <= 2 * nodes)
    basis = " at batches above the known" * (is_guess and forecast.judged_by == "time to train")
    return f"{at}, adding nodes {outcome}, by predicted {forecast.judged_by}{basis}."
