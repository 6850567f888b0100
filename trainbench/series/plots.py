"""The plots of one training result: quality, convergence and time per run."""

import math
from collections.abc import Mapping
from pathlib import Path

from trainbench.config.benchmark import Target
from trainbench.report.plots import plot
from trainbench.report.text import figure
from trainbench.rules import rcp
from trainbench.rules.mllog import Log
from trainbench.rules.official import MAX_EPOCHS
from trainbench.rules.rcp_table import RcpTable
from trainbench.rules.result import Result
from trainbench.rules.run import evaluation_seconds, first, quality_curve, until_stop

COUNTED, DROPPED, LIMIT = "#006ba4", "#ababab", "#c85200"
MAX_CURVE_POINTS = 400


def quality(result: Result, logs: Mapping[str, Log], target: Target | None, path: Path) -> None:
    metric = target.metric if target else "eval_accuracy"
    metadata = (event.metadata for log in logs.values() if (event := first(log, "eval_accuracy")))
    unit = "Samples" if "samples_count" in next(metadata, {}) else "Epochs"
    with plot(path, "Quality against the target", unit, metric) as axes:
        labelled = set()
        for run in sorted(result.runs, key=lambda run: run.counted):
            curve = quality_curve(Log(until_stop(logs[run.log])))
            stride = math.ceil(len(curve) / MAX_CURVE_POINTS) or 1
            curve = curve[::-stride]  # backwards, so that the last evaluation is always kept
            label = "counted runs" if run.counted else "runs not counted"
            axes.plot(
                [point.samples for point in curve],
                [point.quality for point in curve],
                marker="o" if len(curve) < 3 else "",
                color=COUNTED if run.counted else DROPPED,
                linewidth=1,
                label=None if label in labelled else label,
            )
            labelled.add(label)
        if target:
            axes.axhline(
                target.value, color=LIMIT, linestyle="--", label=f"target {target.value:g}"
            )
        axes.xaxis.set_major_formatter(lambda count, _: figure(count))
        axes.locator_params(axis="x", nbins=5)


def convergence(result: Result, table: RcpTable, rules: rcp.Rules, path: Path) -> None:
    points = rcp.prune(rcp.references(table, rules.drop))
    sizes = [point.batch_size for point in points]
    limits = [rcp.lowest_acceptable_mean(p, rules.runs) - rules.rcp_allowance for p in points]
    runs = [run for run in result.runs if run.converged and run.samples and run.global_batch_size]
    title = "Convergence against the RCP"
    unit = "Epochs" if result.ruleset and points[-1].mean < MAX_EPOCHS else "Samples"
    with plot(path, title, "Global batch size", f"{unit} to the target") as axes:
        axes.plot(sizes, [point.mean for point in points], "o-", color="#595959", label="reference")
        axes.plot(sizes, limits, "--", marker="_", color=LIMIT, label="lowest acceptable mean")
        batches = [run.global_batch_size or 0 for run in runs]
        axes.plot(batches, [run.samples or 0 for run in runs], "x", color="#5f9ed1", label="runs")
        if batches and result.rcp.mean:
            axes.plot(
                batches[0], result.rcp.mean, "D", color=COUNTED, markersize=7, label="their mean"
            )
        axes.yaxis.set_major_formatter(lambda count, _: figure(count))


def times(result: Result, logs: Mapping[str, Log], path: Path) -> None:
    with plot(path, "Time on the clock", "Run, in launch order", "Seconds") as axes:
        positions, seconds = range(len(result.runs)), [run.seconds or 0 for run in result.runs]
        evaluating = [evaluation_seconds(logs[run.log]) for run in result.runs]
        for counted, colour, label in (
            (True, COUNTED, "training"),
            (False, DROPPED, "not counted"),
        ):
            if shown := [
                position for position in positions if result.runs[position].counted == counted
            ]:
                axes.bar(
                    shown, [seconds[i] - evaluating[i] for i in shown], color=colour, label=label
                )
        if any(evaluating):
            bottoms = [whole - part for whole, part in zip(seconds, evaluating, strict=True)]
            axes.bar(positions, evaluating, bottom=bottoms, color="#ffbc79", label="evaluation")
        if result.score_seconds:
            axes.axhline(result.score_seconds, color=LIMIT, linestyle="--", label="score")
        axes.locator_params(axis="x", integer=True)
        axes.grid(False, axis="x")
