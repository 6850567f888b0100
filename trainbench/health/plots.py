"""The plots of an acceptance, which stay readable from two nodes to thousands."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from trainbench.health.result import Acceptance
from trainbench.report.plots import plot
from trainbench.report.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_NAMED_ROWS = 32  # more nodes than this are drawn as a grid, with one cell each
MAX_ROW_LABELS, MAX_LINES = 16, 8
LOWEST_SHADE = 0.4  # the share of the peers' figure that gets the darkest colour
DRAIN_COLOUR, UNMEASURED_COLOUR = "#b3261e", "#bdbdbd"


def _shade(axes: "Axes", shares: list[list[float]], label: str) -> None:
    from matplotlib import colormaps
    from matplotlib.ticker import PercentFormatter

    colours = colormaps["YlOrBr_r"].with_extremes(bad=UNMEASURED_COLOUR)
    image = axes.imshow(
        shares, colours, aspect="auto", interpolation="none", vmin=LOWEST_SHADE, vmax=1
    )
    axes.figure.colorbar(image, label=label, format=PercentFormatter(1, decimals=0))
    axes.grid(visible=False)


def by_figure(result: Acceptance, titles: Mapping[str, str], path: Path) -> None:
    """A row for each node, and a column for each figure."""
    figures = [name for name in titles if any(name in node for node in result.readings.values())]
    readings = [result.readings.get(host, {}) for host in result.hosts]
    shares = [[node[n].share if n in node else math.nan for n in figures] for node in readings]
    size = 5.4, 1.3 + 0.24 * max(len(shares), 4)
    with plot(path, "Each node against its peers", "", "", size) as axes:
        _shade(axes, shares, "")
        axes.set_xticks(range(len(figures)), [titles[name] for name in figures], fontsize="small")
        axes.set_yticks(range(len(shares)), map(printable, result.hosts))
        for host, label in zip(result.hosts, axes.get_yticklabels(), strict=True):
            if host in result.exclude:
                label.set(color=DRAIN_COLOUR, fontweight="bold")
        for y, row in enumerate(shares):
            for x, share in enumerate(row):
                text, colour = (
                    "-" if math.isnan(share) else f"{share:.0%}",
                    "w" if share < 0.6 else "k",
                )
                axes.text(x, y, text, ha="center", va="center", color=colour, fontsize="small")


def grid(result: Acceptance, path: Path) -> None:
    """A cell for each node, in the order of their names, so that a faulty rack shows."""
    hosts, drained = result.hosts, set(result.exclude)
    width = 2 ** math.ceil(math.log2(len(hosts)) / 2)
    # Storage is left out, because its noise would hide everything else.
    shares = [
        min((one.share for name, one in node.items() if name != "storage"), default=math.nan)
        for node in (result.readings.get(host, {}) for host in hosts)
    ]
    shares += [math.inf] * (-len(shares) % width)
    rows = [shares[start : start + width] for start in range(0, len(shares), width)]
    title = "Each node's lowest figure, against its peers"
    with plot(path, title, "Nodes after the first of the row", "", (5.4, 4.6)) as axes:
        _shade(axes, rows, "")
        labelled = range(0, len(rows), math.ceil(len(rows) / MAX_ROW_LABELS))
        names = [printable(hosts[row * width]) for row in labelled]
        axes.set_yticks(labelled, names, fontsize="small")
        places = [divmod(index, width) for index, host in enumerate(hosts) if host in drained]
        if places:
            y, x = zip(*places, strict=True)
            axes.scatter(
                x, y, 130, "none", edgecolors=DRAIN_COLOUR, linewidths=1.8, label="To drain"
            )


def spread(result: Acceptance, titles: Mapping[str, str], path: Path) -> None:
    """For each figure, all nodes from the slowest to the fastest."""
    from matplotlib.ticker import PercentFormatter, StrMethodFormatter

    x, y = "Nodes, the slowest first", "Share of the peers' figure"
    with plot(path, "How far the slowest nodes are behind", x, y, (5.4, 4.6)) as axes:
        for name, title in titles.items():
            if shares := sorted(one[name].share for one in result.readings.values() if name in one):
                axes.plot(range(1, len(shares) + 1), shares, label=title)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def burn_in(result: Acceptance, path: Path) -> None:
    """When each faulty node degraded, and how the healthy nodes' training speed held up."""
    from matplotlib.ticker import PercentFormatter

    unit, seconds = ("Hours", 3600) if result.seconds > 7200 else ("Minutes", 60)
    times = [moment.after_seconds / seconds for moment in result.timeline]
    with plot(path, "The burn-in over time", unit, "Share") as axes:
        rates = [moment.tokens_per_s_per_device or math.nan for moment in result.timeline]
        axes.plot(times, [rate / rates[0] for rate in rates], "k", label="Training, of its start")
        for host in result.exclude[:MAX_LINES]:
            shares = [moment.shares.get(host, 0) for moment in result.timeline]
            axes.plot(times, shares, "o-", label=f"{host}, of its peers")
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
