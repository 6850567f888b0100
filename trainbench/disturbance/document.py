"""Shows the step times of a figure's runs: over time, and by rank."""

from functools import partial
from itertools import accumulate
from pathlib import Path

from trainbench.disturbance.drift import Pace
from trainbench.disturbance.monitoring import Monitored
from trainbench.disturbance.stragglers import Lag, pooled
from trainbench.report.document import Block, Plots, Row, Table, Text, cell
from trainbench.report.plots import plot
from trainbench.report.text import seconds_text

MAX_ROWS = 16
COLOURS = ("#006ba4", "#5f9ed1")


def step_time_blocks(monitored: Monitored | None) -> list[Block]:
    """There is nothing to show for a wrapped command, whose steps are not timed."""
    if not (monitored and (runs := [run for run in monitored.runs.values() if run.lags])):
        return []
    blocks: list[Block] = [Plots([("steps", partial(_draw, monitored.paces()))])]
    lags = sorted(pooled([run.lags for run in runs]), key=lambda lag: -lag.own_s / lag.steps)
    if len(runs[0].ranks) > 1:
        which = f"The {MAX_ROWS} slowest ranks" if len(lags) > MAX_ROWS else "The ranks"
        about = (
            f"{which}, by their own work in a step: input and compute, estimated from the part of "
            "it in which a rank does not wait for others."
        )
        blocks += [Text(about), Table([_row(lag) for lag in lags[:MAX_ROWS]])]
    return blocks


def _row(lag: Lag) -> Row:
    return {
        "Rank": lag.rank,
        "Host": lag.host,
        "Step": cell(lag.step_s / lag.steps, seconds_text),
        "Own work": cell(min(lag.own_s, lag.step_s) / lag.steps, seconds_text),
        "Delays a step by": cell(max(lag.cost_s, 0) / lag.step_s, "{:.1%}".format),
    }


def _draw(paces: list[Pace], path: Path) -> None:
    x_label = "Steps, one run after another"
    with plot(path, "Step time, without evaluations", x_label, "Milliseconds") as axes:
        before = 0.0
        for index, pace in enumerate(paces):
            before, *ends = accumulate(pace.work, initial=before)
            milliseconds = [1000 * seconds for seconds in pace.seconds]
            axes.plot(ends, milliseconds, color=COLOURS[index % 2], linewidth=0.8)
            before += sum(pace.work)
        axes.set_ylim(bottom=0)
