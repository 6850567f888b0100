"""Describes a study as a document, and writes the CSV files and plots that it leaves."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from trainbench.config.units import both_units, rate_text, size_text
from trainbench.core.files import write_atomically
from trainbench.core.models import Frozen
from trainbench.network import document as net
from trainbench.network.result import NetResult
from trainbench.report.document import (
    Block,
    Document,
    Plots,
    Row,
    Table,
    Text,
    cell,
    interval_columns,
    rerun_command,
)
from trainbench.report.formats import csv_text
from trainbench.report.plots import save_all
from trainbench.report.text import figure, plural, seconds_text, with_interval
from trainbench.scaling.plots import drawings, prediction_title
from trainbench.scaling.point import PARTS, ScalePoint
from trainbench.scaling.predict.stored import Forecast, is_informative
from trainbench.scaling.predict.text import (
    CANNOT_TELL,
    advice_text,
    modelled_blocks,
    parameter_table,
    time_text,
)
from trainbench.scaling.result import ScaleResult

NOT_IN_CSV = ("recipe", "profile", "fabric", "setup", "performance", "speedup", "efficiency")
HEADINGS = {part: part.capitalize() for part in PARTS}
HEADINGS |= {"communication": "Network", "convergence": "Extra samples", "training": "Throughput"}


def study_document(result: NetResult | ScaleResult) -> Document:
    document = (
        net.net_document(result) if isinstance(result, NetResult) else _scale_document(result)
    )
    if result.exit_code:
        verdict = "points failed" if result.failure_code else "invalid"
        return replace(document, verdict=verdict, tone="invalid")
    if not result.complete:
        return replace(document, verdict="unfinished", tone="provisional")
    return document


def write_files(result: NetResult | ScaleResult, folder: Path) -> None:
    if isinstance(result, NetResult):
        tables = {"net.csv": net.csv_rows(result)}
        plots = list(net.drawings(result)) if result.rows else []
    else:
        tables = {"scale.csv": _point_rows(result), "predictions.csv": _prediction_rows(result)}
        plots = list(drawings(result))
    for name, rows in tables.items():
        if rows:
            write_atomically(folder / name, csv_text(rows))
    save_all(plots, folder / "plots")


def _scale_document(result: ScaleResult) -> Document:
    measured = [point for point in result.points if point.samples_per_s]
    compared = [point for point in measured if _has_baseline(point)]
    score, summary, system = plural(len(result.points), "point"), "", []
    if compared:
        shown = max(compared, key=lambda point: (point.ranks, -_efficiency(point)))
        score, summary = _against_baseline(shown, measured)
    elif measured:
        shown = max(measured, key=lambda point: point.ranks)
        score = f"{_main_figure(shown)} on {plural(shown.ranks, 'rank')}"
        summary = f"{shown.name} has no point to be compared with, so there is no efficiency."
    if measured:
        system.append(net.system_facts(shown.system, shown.hosts))
    if result.measure == "throughput":
        summary += " Throughput only: this is not time to train."
    statuses = {point.status for point in result.points} - {"valid"}
    return Document(
        f"Scaling of {result.points[0].benchmark}",
        " and ".join(sorted(statuses)) or "complete",
        tone="warning" if statuses == {"throughput"} else None,
        score=score,
        summary=summary.strip(),
        findings=result.findings,
        sections={"Plots": [Plots(list(drawings(result)))], "Figures": list(_blocks(result))},
        details=lambda: {
            "System": system,
            "To reproduce it": [rerun_command("scale", result.overrides, result.config_dirs)],
        },
        csv_rows=lambda: _point_rows(result),
    )


def _has_baseline(point: ScalePoint) -> bool:
    return point.baseline not in (None, point.name)


def _efficiency(point: ScalePoint) -> float:
    assert point.efficiency
    return point.efficiency.value


def _against_baseline(point: ScalePoint, points: Sequence[ScalePoint]) -> tuple[str, str]:
    """Return the score and the summary. Points of equal size have no scaling efficiency."""
    score = f"{_efficiency(point):.0%} efficiency on {point.ranks:,} ranks"
    if all(other.ranks == point.ranks for other in points if other.line == point.line):
        score = f"{_efficiency(point):.2f} times the baseline's speed"
    summary = f"{point.name} against {point.baseline}: {_main_figure(point)}."
    worst = max(point.lost, key=lambda part: point.lost[part])
    if point.lost[worst] > 0:
        summary += f" The largest loss: {HEADINGS[worst].lower()}."
    return score, summary


def _main_figure(point: ScalePoint) -> str:
    if point.seconds:
        return f"{seconds_text(point.seconds)} to train"
    return f"{figure(point.samples_per_s)} samples/s"


def _blocks(result: ScaleResult) -> Iterator[Block]:
    """Yield the tables of each line, which is a set of points that differ only in size."""
    for line in dict.fromkeys(point.line for point in result.points):
        points = [point for point in result.points if point.line == line]
        yield Text(line or points[0].benchmark, is_heading=True)
        yield Table([_speed_row(point, result.measure == "throughput") for point in points])
        if profiled := [point for point in points if point.profile and point.shares]:
            yield Text("Where the time goes:")
            yield Table([_shares_row(point) for point in profiled])
        if compared := [point for point in points if _has_baseline(point)]:
            yield Text(f"Time lost against perfect scaling from {compared[0].baseline}:")
            yield Table([_losses_row(point) for point in compared])
        forecasts = (forecast for forecast in result.forecasts if forecast.line == line)
        # `like` names the measured point from which a forecast is extrapolated.
        for _, of_one_point in groupby(forecasts, key=lambda forecast: forecast.like):
            yield from _prediction_blocks(list(of_one_point))


def _speed_row(point: ScalePoint, throughput_only: bool) -> Row:
    performance = point.performance
    row: dict[str, object] = {
        "Point": point.name,
        "Ranks": point.ranks,
        "Batch": point.global_batch_size,
        "Time to train": cell(point.seconds, seconds_text),
        point.unit.capitalize(): point.samples,
        f"{point.unit.capitalize()}/s": point.samples_per_s,
        "Tokens/s": performance.tokens_per_s if performance else None,
        "MFU": cell(performance.utilisation if performance else None, "{:.1%}".format),
        "Speed-up (95%)": None,
        "Efficiency (95%)": None,
        "Result": None if throughput_only and point.samples_per_s else point.status,
    }
    if point.speedup:
        row["Speed-up (95%)"] = with_interval(point.speedup, "{:.2f}".format)
    if point.efficiency:
        row["Efficiency (95%)"] = with_interval(point.efficiency, "{:.0%}".format)
    return row


def _shares_row(point: ScalePoint) -> Row:
    return {
        "Point": point.name,
        "Step": seconds_text(point.step_seconds),
        **{HEADINGS[part]: cell(point.shares.get(part), "{:.1%}".format) for part in PARTS},
        "Sent per step": size_text(point.bytes_sent_per_step or 0),
        "busbw per node" if point.nodes > 1 else "busbw in the node": cell(
            point.busbw_bytes_per_s, rate_text
        ),
    }


def _losses_row(point: ScalePoint) -> Row:
    def amount(share: float) -> str:
        if point.seconds:
            return f"{seconds_text(share * point.seconds)} ({share:z.0%})"
        return f"{share:z.1%}"

    factors = None
    if point.convergence_efficiency not in (None, 1):
        factors = f"{point.throughput_efficiency:.0%} x {point.convergence_efficiency:.0%}"
    losses = {part: share for part, share in point.lost.items() if share or part != "evaluation"}
    return {
        "Point": point.name,
        "Efficiency (throughput x convergence)": factors,
        "Lost": amount(sum(losses.values())),
        **{HEADINGS[part]: amount(share) for part, share in losses.items()},
    }


def _prediction_blocks(forecasts: Sequence[Forecast]) -> Iterator[Block]:
    """Yield a table with a row for each node count and a column for each forecast's bandwidth."""
    first, rows, has_footnote = forecasts[0], [], False
    by_time = first.judged_by == "time to train"
    yield Text("The fitted model:", is_heading=True)
    yield parameter_table(first.model.parameters)
    if first.model.modelled:
        yield from modelled_blocks(first.model.modelled)
    for predictions in zip(*(forecast.shown for forecast in forecasts), strict=True):
        row: dict[str, object] = {"Nodes": predictions[0].nodes}
        row["Batch"] = f"{predictions[0].global_batch_size:,}"
        if by_time and predictions[0].beyond_rcp:
            row["Batch"] = f"{row['Batch']}*"
            has_footnote = True
        for forecast, prediction in zip(forecasts, predictions, strict=True):
            time = prediction.seconds if by_time else prediction.step_seconds
            text = time_text(time) if time and is_informative(prediction.step_seconds) else None
            row[rate_text(forecast.busbw_bytes_per_s)] = text or CANNOT_TELL
        rows.append(row)
    heading = f"{prediction_title(first)}, with 80% intervals, by bandwidth per node:"
    yield Text(heading, "warning", is_heading=True)
    yield Table(rows)
    if has_footnote:
        yield Text("* Above the largest batch whose convergence is known.")
    for forecast in forecasts:
        yield Text(_where_scaling_stops_paying(forecast))
    if measure_next := next(filter(None, (one.measure_next for one in forecasts)), None):
        yield Text(advice_text(measure_next), "warning")


def _where_scaling_stops_paying(forecast: Forecast) -> str:
    nodes, bandwidth = forecast.pays_up_to_nodes, both_units(forecast.busbw_bytes_per_s)
    if forecast.at_measured_bandwidth:
        bandwidth = f"the measured {bandwidth}"
    known = [one.nodes for one in forecast.predictions if is_informative(one.step_seconds)]
    if not known:
        return ""
    outcome = "still pays at" if nodes >= known[-1] else "stops paying beyond"
    size, basis = plural(min(nodes, known[-1]), "node"), f"the predicted {forecast.judged_by}"
    text = f"At {bandwidth}, scaling up {outcome} {size}, judged by {basis}."
    is_extrapolated = any(p.beyond_rcp for p in forecast.predictions if p.nodes <= 2 * nodes)
    if is_extrapolated and forecast.judged_by == "time to train":
        text += " This extrapolates to batch sizes whose convergence is not known."
    return text


def _point_rows(result: ScaleResult) -> list[dict[str, object]]:
    rows = []
    for point in result.points:
        scalars = {
            key: value
            for key, value in point
            if key not in NOT_IN_CSV and not isinstance(value, dict | list | Frozen)
        }
        rows.append(
            {"name": point.name, **point.values, "measure": result.measure, **scalars}
            | interval_columns("speedup", point.speedup)
            | interval_columns("efficiency", point.efficiency)
            | {
                key: getattr(point.performance, key, None)
                for key in ("tokens_per_s", "utilisation")
            }
            | {f"share_{part}": share for part, share in point.shares.items()}
            | {f"lost_{part}": share for part, share in point.lost.items()}
        )
    return rows


def _prediction_rows(result: ScaleResult) -> list[dict[str, object]]:
    return [
        {
            "like": forecast.like,
            "busbw_bytes_per_s": forecast.busbw_bytes_per_s,
            **prediction.model_dump(exclude={"step_seconds", "seconds"}),
            **interval_columns("predicted_step_seconds", prediction.step_seconds),
            **interval_columns("predicted_seconds", prediction.seconds),
        }
        for forecast in result.forecasts
        for prediction in forecast.predictions
    ]
