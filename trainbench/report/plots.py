"""Draws plots as SVG or PNG files, all in the same style."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainbench.core.files import write_atomically
from trainbench.report.document import Drawing
from trainbench.report.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LEGEND_CHARACTERS = 84  # how many fit across a plot, which decides the legend's columns
STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": "small",
    "lines.markersize": 4,
    "svg.fonttype": "none",  # text stays text, in the reader's fonts
    "svg.hashsalt": "trainbench",  # so that the same plot always gives the same bytes
    "text.parse_math": False,  # a $ in a name must not start a formula
}


def save_all(drawings: Iterable[Drawing], folder: Path) -> None:
    for name, draw in drawings:
        folder.mkdir(exist_ok=True)
        draw(folder / f"{name}.svg")


@contextmanager
def plot(
    path: Path, title: str, x: str, y: str, size: tuple[float, float] = (5.4, 3.9)
) -> Iterator["Axes"]:
    """Yield axes to draw on, then add a legend for whatever has a label and write the file."""
    import matplotlib.style
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", "tableau-colorblind10", STYLE]):
        figure = Figure(figsize=size, layout="constrained")
        axes = figure.add_subplot(title=printable(title), xlabel=x, ylabel=printable(y))
        yield axes
        handles, labels = axes.get_legend_handles_labels()
        if labels := [printable(label) for label in labels]:
            columns = min(max(LEGEND_CHARACTERS // (max(map(len, labels)) + 6), 1), 4)
            figure.legend(handles, labels, loc="outside lower center", ncols=columns)
        image = io.BytesIO()
        figure.savefig(image, format=path.suffix[1:], dpi=130, metadata={"Date": None})
    write_atomically(path, image.getvalue())


def logarithmic(axes: "Axes", which: str, base: int = 10) -> None:
    """Make the "x" or "y" axis logarithmic, with plain numbers as labels."""
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    getattr(axes, f"set_{which}scale")("log", base=base)
    axis = getattr(axes, f"{which}axis")
    low, high = sorted(axis.get_view_interval())
    if base == 10 and high < 100 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 5 * low else range(1, 10)))
    axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axis.set_minor_formatter(NullFormatter())
