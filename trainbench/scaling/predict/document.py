"""The document and the plots of `predict`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from trainbench.config.units import rate_text
from trainbench.core.statistics import Estimate
from trainbench.report.document import (
    Block,
    Cell,
    Document,
    Drawing,
    Plots,
    Row,
    Table,
    Text,
    cell,
    interval_columns,
)
from trainbench.report.plots import logarithmic, plot
from trainbench.report.text import plural, seconds_text
from trainbench.scaling.predict.answers import Answer, Answers
from trainbench.scaling.predict.text import (
    CANNOT_TELL,
    advice_text,
    modelled_blocks,
    network_text,
    parameter_table,
    rounded,
    time_text,
)

MAX_LISTED_POINTS = 10  # in the terminal; a report's details have them all
LOGARITHMIC_ABOVE = 5  # the ratio of an axis's ends
ESTIMATES = ("step_seconds", "efficiency", "seconds", "gpu_hours", "cost")


def answers_document(result: Answers) -> Document:
    fit_blocks: list[Block] = []
    for found in result.fits:
        fit_blocks += [Text(found.gpu, is_heading=True), parameter_table(found.parameters)]
        fit_blocks += modelled_blocks(found.modelled, MAX_LISTED_POINTS)
    many = [found for found in result.fits if len(found.modelled) > MAX_LISTED_POINTS]
    return Document(
        "Prediction",
        findings=result.findings,
        sections={
            "The fit": fit_blocks,
            "Predicted, with 80% intervals": list(_answer_blocks(result)),
            "Plots": [Plots(list(_drawings(result)))],
        },
        details=lambda: {
            "All measured jobs": [block for one in many for block in modelled_blocks(one.modelled)]
        },
        csv_rows=lambda: [_csv_row(answer) for answer in result.answers],
    )


def _answer_blocks(result: Answers) -> Iterator[Block]:
    answers = result.answers
    if result.like:
        yield Text(
            f"{answers[0].model}, with the other settings of {result.like}. Efficiency is the "
            f"throughput per GPU against that on {plural(result.baseline_nodes or 1, 'node')}."
        )
    has_networks = len({answer.network for answer in answers}) > 1
    rows = [_row(answer, with_network=has_networks) for answer in answers]
    slower = [i for i, answer in enumerate(answers) if result.like and not answer.is_best]
    if slower:
        rows = [{**row, "Best": "yes" * a.is_best} for row, a in zip(rows, answers, strict=True)]
    yield Table(rows, dimmed=slower)
    if any(answer.beyond_rcp and answer.seconds for answer in answers):
        yield Text("* Above the largest batch whose convergence is known.")
    if not all(answer.may_fit for answer in answers):
        text = "OOM: this does not fit into the GPU's memory. Try zero=3, recompute=true or tp."
        yield Text(text, "warning")
    yield from map(Text, result.conclusions)
    if result.measure_next:
        yield Text(advice_text(result.measure_next), "warning")


def _row(answer: Answer, *, with_network: bool) -> Row:
    def shown(estimate: Estimate | None, text: Callable[[Estimate], str]) -> Cell | None:
        return Cell(text(estimate), estimate.value) if estimate and answer.can_tell else None

    row: dict[str, object] = {"Row": answer.row, "Model": answer.row and answer.model}
    if with_network:
        row["Per node"] = cell(answer.bytes_per_s, partial(rate_text, bits=True))
        row["Latency"] = cell(answer.latency_seconds, seconds_text)
    is_starred = answer.beyond_rcp and answer.seconds
    return row | {
        "Nodes": answer.nodes,
        "Layout": answer.layout + ("" if answer.may_fit else " (OOM)"),
        "Batch": f"{answer.global_batch:,}{'*' if is_starred else ''}",
        "Step": shown(answer.step_seconds, time_text) or CANNOT_TELL,
        "Efficiency": shown(answer.efficiency, lambda share: rounded(share.times(100), "%")),
        "Time to train": shown(answer.seconds, time_text),
        "GPU-hours": shown(answer.gpu_hours, rounded),
        "Cost": shown(answer.cost, rounded),
    }


def _csv_row(answer: Answer) -> Row:
    row = answer.model_dump(exclude=set(ESTIMATES))
    for name in ESTIMATES:
        row |= interval_columns(name, getattr(answer, name))
    return row


def _drawings(result: Answers) -> Iterator[Drawing]:
    if best := [answer for answer in result.answers if answer.is_best and answer.can_tell]:
        yield "prediction", partial(_prediction, best, result.measured)
    yield "fit", partial(_fit, result)


def _prediction(best: Sequence[Answer], measured: Sequence[tuple[int, float]], path: Path) -> None:
    with plot(path, f"PREDICTED step time of {best[0].model}", "Nodes", "Seconds") as axes:
        for network in dict.fromkeys(answer.network for answer in best):
            line = [answer for answer in best if answer.network == network]
            steps = [answer.step_seconds for answer in line]
            below = [step.value - (step.low or 0) for step in steps]
            above = [(step.high or 0) - step.value for step in steps]
            label = f"best layout on {network_text(network)}"
            if len({answer.latency_seconds for answer in best}) > 1:
                label += f", {seconds_text(network.latency_seconds or 0)}"
            sizes, values = [answer.nodes for answer in line], [step.value for step in steps]
            axes.errorbar(sizes, values, [below, above], fmt="s--", capsize=3, label=label)
        if measured:
            axes.plot(*zip(*measured, strict=True), "o", color="black", alpha=0.6, label="measured")
        logarithmic(axes, "x", base=2)
        if axes.dataLim.y1 > LOGARITHMIC_ABOVE * axes.dataLim.y0:
            logarithmic(axes, "y")


def _fit(result: Answers, path: Path) -> None:
    points = [point for found in result.fits for point in found.modelled]
    with plot(path, "Measured step times against the model", "Model (s)", "Measured (s)") as axes:
        ends = [extreme(point.model_seconds for point in points) for extreme in (min, max)]
        axes.plot(ends, ends, ":", color="grey", label="no error")
        for label, spans_nodes in (("one node", False), ("several nodes", True)):
            if some := [point for point in points if (point.nodes > 1) == spans_nodes]:
                model = [point.model_seconds for point in some]
                axes.plot(model, [point.measured_seconds for point in some], "o", label=label)
        if ends[1] > LOGARITHMIC_ABOVE * ends[0]:
            logarithmic(axes, "x")
            logarithmic(axes, "y")
