"""Describes a network sweep as a document, with its plots and its CSV rows."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from trainbench.config.units import both_units, rate_text, size_text
from trainbench.core.models import flattened
from trainbench.launch.system import System
from trainbench.network.links import typical_bandwidth
from trainbench.network.result import NetPoint, NetResult
from trainbench.network.spec import Link, Row
from trainbench.report.document import (
    Block,
    Cell,
    Document,
    Drawing,
    Facts,
    Plots,
    Table,
    Text,
    cell,
    rerun_command,
)
from trainbench.report.plots import logarithmic, plot
from trainbench.report.text import plural, printable, seconds_text

MAX_MATRIX_SIZE = 20  # a larger matrix of links is shown only as a heat map
MAX_SUSPECTS_NAMED = 10
MAX_TICK_LABELS = 40
MAX_LEGEND_ENTRIES = 16  # a longer legend leaves no room for the plot


def net_document(result: NetResult) -> Document:
    """Describe the measurements. `study_document` adds whether the sweep failed or is finished."""
    index = max(range(len(result.points)), key=lambda index: _prominence(result.points[index]))
    largest, fabric = result.points[index], result.fabric(index)
    has_slow_links = any(finding.code.startswith("slow_") for finding in result.findings)
    score, summary = plural(len(result.points), "point"), ""
    # If the logs are of many pairs of nodes, one pair's bandwidth must not become the headline.
    is_one_pair = index in _pairs_in_matrices(result)
    key_figures = {} if is_one_pair else fabric.descriptions()
    if key_figures:
        place, score = next(iter(key_figures.items()))
        summary = f"The bandwidth {place.lower()}, on {plural(largest.ranks, 'rank')}."
    if largest.busbw_bytes_per_s and not is_one_pair:
        busbw, ranks = both_units(largest.busbw_bytes_per_s), plural(largest.ranks, "rank")
        if not key_figures:
            score, summary = busbw, f"All-reduce bus bandwidth (busbw) on {ranks}."
        key_figures["busbw"] = f"{busbw} in all-reduce on {ranks}"
    links = sum(len(point.links) + len(point.cross_rail_links) for point in result.points)
    if result.suspects:
        others = len(result.suspects) - MAX_SUSPECTS_NAMED
        named = ", ".join(result.suspects[:MAX_SUSPECTS_NAMED])
        key_figures["Suspects"] = named + (f" and {others} more" if others > 0 else "")
    elif links and not has_slow_links:
        key_figures["Links"] = f"None of the {links} links measured is slow beside the others."
    return Document(
        "Network sweep",
        "slow links" if has_slow_links else "complete",
        score=score,
        summary=summary,
        key_figures=key_figures,
        findings=result.findings,
        sections={"Plots": [Plots(list(drawings(result)))], "Figures": list(_blocks(result))},
        details=lambda: {
            "System": [system_facts(largest.system, largest.hosts)],
            "To reproduce it": [rerun_command("net", result.overrides, result.config_dirs)],
        },
        csv_rows=partial(csv_rows, result),
    )


def _prominence(point: NetPoint) -> tuple[bool, int]:
    """The headline comes from the largest point that has a bandwidth."""
    return bool(point.busbw_bytes_per_s or (point.fabric and point.fabric.busbw)), point.ranks


def _pairs_in_matrices(result: NetResult) -> set[int]:
    """The indices of the imported two-node points that a matrix of links already shows."""
    hosts = {host for point in result.points if point.links for host in point.ends}
    return {
        index
        for index, point in enumerate(result.points)
        if point.files and point.nodes == 2 and hosts.issuperset(point.hosts)
    }


def system_facts(system: System | None, hosts: Sequence[str]) -> Facts:
    facts = system.software | system.hardware | system.summary() if system else {}
    return Facts(dict(flattened(facts | {"hosts": " ".join(hosts)})))


def _blocks(result: NetResult) -> Iterator[Block]:
    summed_up = _pairs_in_matrices(result)
    for index, point in enumerate(result.points):
        if index in summed_up:
            continue
        rows = [row for row in result.rows if row.point == index]
        if rows or point.failed_tests or point.links:
            size = f"{point.ranks} ranks on {plural(point.nodes, 'node')}, " if point.ranks else ""
            yield Text(f"{point.name}: {size}{point.backend}", is_heading=True)
        if len(result.points) > 1:
            for place, rate in result.fabric(index).descriptions().items():
                yield Text(f"{place}: {rate}")
        if point.busbw_bytes_per_s and len(result.points) > 1:
            yield Text(f"All-reduce busbw: {both_units(point.busbw_bytes_per_s)}")
        for test in point.failed_tests:
            yield Text(f"{test.collective or 'A test'}: {test.status}", "invalid")
        yield _collectives_table(rows)
        if point.links:
            yield from _link_blocks(point)


def _link_blocks(point: NetPoint) -> Iterator[Block]:
    if not (rates := [link.bytes_per_s for link in point.links if not link.failure]):
        yield Text("Every pair crashed or hung.", "invalid")
        return
    typical = typical_bandwidth(rates)
    yield Text(f"A typical link carries {both_units(typical)}.")
    if len(point.ends) <= MAX_MATRIX_SIZE:
        failed = " (x: crashed or hung)" if len(rates) < len(point.links) else ""
        yield Text(f"Bandwidth from the row to the column, in per cent of that{failed}:")
        yield _links_table(point, typical)
    if point.adapters and len(point.ends) <= MAX_MATRIX_SIZE:
        yield Text("The median bandwidth at which each local rank sends along its rail:")
        yield _ranks_table(point)


def _collectives_table(rows: Sequence[Row]) -> Table:
    return Table(
        [
            {
                "Collective": row.collective,
                "Groups": row.groups if row.groups > 1 else None,
                "Size": cell(row.bytes, size_text),
                "Mean": cell(row.seconds, seconds_text),
                "p50": cell(row.p50_seconds, seconds_text),
                "p99": cell(row.p99_seconds, seconds_text),
                "algbw": cell(row.algbw_bytes_per_s, rate_text),
                "busbw": cell(row.busbw_bytes_per_s, rate_text),
                "Errors": row.wrong,
                "In place": cell(row.in_place_seconds, seconds_text),
            }
            for row in rows
        ]
    )


def _links_table(point: NetPoint, typical: float) -> Table:
    links = {(link.sender, link.receiver): link for link in point.links}
    receivers, rows = range(len(point.ends)), []
    for sender, name in enumerate(point.ends):
        cells = {str(to): _share_cell(links.get((sender, to)), typical) for to in receivers}
        rows.append({"": f"{sender} {name}", **cells})
    return Table(rows)


def _share_cell(link: Link | None, typical: float) -> Cell:
    if link is None:
        return Cell("-", tone="note")
    share = link.bytes_per_s / typical
    text = "x" if link.failure else f"{100 * share:.0f}"
    if share < 0.5:
        return Cell(text, tone="invalid")
    return Cell(text, tone="warning" if share < 0.7 else None)


def _ranks_table(point: NetPoint) -> Table:
    rows = []
    for node, host in enumerate(point.ends):
        by_rank = zip(*(link.by_rank for link in point.links if link.sender == node), strict=True)
        cells = {str(rank): cell(median(rates), rate_text) for rank, rates in enumerate(by_rank)}
        rows.append({"": host, **cells})
    return Table(rows)


def csv_rows(result: NetResult) -> list[dict[str, object]]:
    """Return a row for each measurement, then a row without figures for each test that failed."""
    rows: list[dict[str, object]] = []
    for row in result.rows:
        point = result.points[row.point]
        rows.append({"name": point.name, **point.values, **row.model_dump(), "status": "ok"})
    for index, point in enumerate(result.points):
        empty = {"name": point.name, **dict.fromkeys(Row.model_fields)}
        place = {"nodes": point.nodes, "ranks": point.ranks, "point": index}
        rows += [{**empty, **place, **test.model_dump()} for test in point.failed_tests]
    return rows


def drawings(result: NetResult) -> Iterator[Drawing]:
    collectives = list(dict.fromkeys(row.collective for row in result.rows))
    is_single = len(result.points) == 1
    if not is_single:
        for name in collectives:
            yield f"bandwidth_{name}", partial(_plot_bandwidth, result, [name])
    elif collectives:  # with one point, one plot has room for every collective
        yield "bandwidth", partial(_plot_bandwidth, result, collectives)
    for index, point in enumerate(result.points):
        if point.links:
            yield "links" if is_single else f"links_{index}", partial(_plot_links, point)


def _plot_bandwidth(result: NetResult, collectives: list[str], path: Path) -> None:
    is_single = len(result.points) == 1
    curves: dict[str, list[Row]] = {}
    for row in result.rows:
        if row.collective in collectives:
            label = row.collective if is_single else result.points[row.point].name
            curves.setdefault(label, []).append(row)
    title = f"Bus bandwidth: {result.points[0].name if is_single else collectives[0]}"
    with plot(path, title, "Message size", "busbw") as axes:
        for label, rows in curves.items():
            sizes, rates = [row.bytes for row in rows], [row.busbw_bytes_per_s for row in rows]
            if len(curves) <= MAX_LEGEND_ENTRIES:
                axes.plot(sizes, rates, "o-", label=label)
            else:
                axes.plot(sizes, rates, ".-", color="C0", alpha=0.3, linewidth=0.7)
        logarithmic(axes, "x", base=2)
        axes.locator_params(axis="x", numticks=7)
        axes.xaxis.set_major_formatter(lambda size, _: size_text(size))
        axes.yaxis.set_major_formatter(lambda rate, _: rate_text(rate))
        axes.set_ylim(bottom=0)


def _plot_links(point: NetPoint, path: Path) -> None:
    import numpy as np

    size = len(point.ends)
    rates = np.full((size, size), np.nan)
    for link in point.links:
        rates[link.sender, link.receiver] = link.bytes_per_s
    with plot(path, f"Links: {point.name}", "Receiver", "Sender", (5.4, 4.2)) as axes:
        image = axes.imshow(rates, cmap="viridis", vmin=0, interpolation="none")
        axes.figure.colorbar(image).ax.yaxis.set_major_formatter(lambda rate, _: rate_text(rate))
        ticks = range(0, size, math.ceil(size / MAX_TICK_LABELS))
        names = [printable(point.ends[tick]) for tick in ticks]
        axes.set_xticks(ticks, names, rotation=90 if len("".join(names)) > 30 else 0)
        axes.set_yticks(ticks, names)
        axes.grid(False)
