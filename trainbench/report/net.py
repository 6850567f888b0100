"""A network sweep in the terminal, as CSV and as plots."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from trainbench.config.units import both_units, rate_text, size_text
from trainbench.core.files import write_atomically
from trainbench.network.links import typical_bandwidth
from trainbench.network.result import NetPoint, NetResult
from trainbench.network.spec import Row
from trainbench.report.plots import Drawing, logarithmic, plot, save_all
from trainbench.report.sheet import sheet_of
from trainbench.report.terminal import finding_line, print_all, printable, seconds_text, table_of

WIDEST_MAP = 16  # in the terminal
MOST_LABELS = 40
MOST_CURVES_NAMED = 16  # a longer legend leaves no room for the plot
SHADES = [(0.5, "white on red"), (0.7, "black on yellow"), (math.inf, "")]


def show(result: NetResult) -> None:
    print_all([*tables(result), *_conclusions(result)])


def tables(result: NetResult) -> Iterator[RenderableType]:
    for index, point in enumerate(result.points):
        rows = [row for row in result.rows if row.point == index]
        if rows or point.failed_tests:
            where = f"{point.ranks} ranks on {point.nodes} node{'s' * (point.nodes > 1)}, "
            heading = f"{printable(point.name)}: {where if point.ranks else ''}{point.backend}"
            yield Text(f"\n{heading}", "bold")
        if rows:
            yield _rows_table(rows)
        for test in point.failed_tests:
            yield Text(printable(f"{test.collective or 'A test'}: {test.status}"), "red")
        if point.links and len(point.ends) <= WIDEST_MAP:
            yield Text("\nFrom the row to the column, per cent of the typical link:")
            yield _links_table(point)


def _conclusions(result: NetResult) -> Iterator[RenderableType]:
    yield ""
    yield from map(finding_line, result.findings)
    for point in result.points:
        if point.busbw_bytes_per_s:
            rate = both_units(point.busbw_bytes_per_s)
            yield Text.assemble(
                printable(f"{point.name}: all-reduce bus bandwidth "), (rate, "bold")
            )
    swept = sum(len(point.links) for point in result.points)
    if swept and not any(found.code.startswith("slow_") for found in result.findings):
        yield f"None of the {swept} links measured is slow beside the others."


def _rows_table(rows: list[Row]) -> Table:
    return table_of(
        {
            "Collective": row.collective,
            "Size": size_text(row.bytes),
            "Mean": seconds_text(row.seconds),
            "p50": row.p50_seconds and seconds_text(row.p50_seconds),
            "p99": row.p99_seconds and seconds_text(row.p99_seconds),
            "Algorithm": rate_text(row.algbw_bytes_per_s),
            "Bus": rate_text(row.busbw_bytes_per_s),
            "Wrong": None if row.wrong is None else str(row.wrong),
            "In place": row.in_place_seconds and seconds_text(row.in_place_seconds),
        }
        for row in rows
    )


def _links_table(point: NetPoint) -> Table:
    usual = typical_bandwidth(link.bytes_per_s for link in point.links)
    shares = {(link.sender, link.receiver): link.bytes_per_s / usual for link in point.links}
    ends = range(len(point.ends))
    table = Table(
        "", *(Column(str(end), justify="right") for end in ends), box=None, pad_edge=False
    )
    for sender, name in enumerate(point.ends):
        cells = (shares.get((sender, receiver)) for receiver in ends)
        table.add_row(printable(f"{sender} {name}"), *map(_shaded, cells))
    return table


def _shaded(share: float | None) -> Text:
    if share is None:
        return Text("-", "dim")
    return Text(f"{100 * share:.0f}", next(style for below, style in SHADES if share < below))


def write_files(result: NetResult, folder: Path) -> None:
    if lines := list(_csv_lines(result)):
        write_atomically(folder / "net.csv", sheet_of(lines))
    if result.rows:
        save_all(drawings(result), folder / "plots")


def _csv_lines(result: NetResult) -> Iterator[dict[str, object]]:
    """A line for each row, and then one without figures for each test that failed."""
    for row in result.rows:
        point = result.points[row.point]
        yield {"name": point.name, **point.values, **row.model_dump(), "status": "ok"}
    for index, point in enumerate(result.points):
        for test in point.failed_tests:
            place = {"nodes": point.nodes, "ranks": point.ranks, "point": index}
            yield {"name": point.name} | dict.fromkeys(Row.model_fields) | place | test.model_dump()


def drawings(result: NetResult) -> Iterator[Drawing]:
    collectives = list(dict.fromkeys(row.collective for row in result.rows))
    if not collectives and not any(point.links for point in result.points):
        return
    # With one point, one plot has room for every collective.
    for chosen in [collectives] if len(result.points) == 1 else [[name] for name in collectives]:
        name = "bandwidth" if len(result.points) == 1 else f"bandwidth_{chosen[0]}"
        yield name, partial(_bandwidth, result, chosen)
    for index, point in enumerate(result.points):
        if point.links:
            yield "links" + f"_{index}" * (len(result.points) > 1), partial(_heat_map, point)


def _bandwidth(result: NetResult, collectives: list[str], path: Path) -> None:
    alone = len(result.points) == 1
    curves: dict[str, list[Row]] = {}
    for row in result.rows:
        if row.collective in collectives:
            label = row.collective if alone else result.points[row.point].name
            curves.setdefault(label, []).append(row)
    title = f"Bus bandwidth: {result.points[0].name if alone else collectives[0]}"
    with plot(path, printable(title), "Message", "Bus bandwidth") as axes:
        for label, rows in curves.items():
            sizes, rates = [row.bytes for row in rows], [row.busbw_bytes_per_s for row in rows]
            if len(curves) <= MOST_CURVES_NAMED:
                axes.plot(sizes, rates, "o-", label=printable(label))
            else:
                axes.plot(sizes, rates, ".-", color="C0", alpha=0.3, linewidth=0.7)
        logarithmic(axes, "x", base=2)
        axes.locator_params(axis="x", numticks=7)
        axes.xaxis.set_major_formatter(lambda size, _: size_text(size))
        axes.yaxis.set_major_formatter(lambda rate, _: rate_text(rate))
        axes.set_ylim(bottom=0)


def _heat_map(point: NetPoint, path: Path) -> None:
    import numpy as np

    rates = np.full([len(point.ends)] * 2, np.nan)
    for link in point.links:
        rates[link.sender, link.receiver] = link.bytes_per_s
    with plot(path, printable(f"Links: {point.name}"), "Receiver", "Sender", (5.4, 4.2)) as axes:
        image = axes.imshow(rates, cmap="viridis", vmin=0, interpolation="none")
        axes.figure.colorbar(image).ax.yaxis.set_major_formatter(lambda rate, _: rate_text(rate))
        ticks = range(0, len(point.ends), math.ceil(len(point.ends) / MOST_LABELS))
        names = [printable(point.ends[tick]) for tick in ticks]
        axes.set_xticks(ticks, names, rotation=90 * (len("".join(names)) > 30))
        axes.set_yticks(ticks, names)
        axes.grid(False)
