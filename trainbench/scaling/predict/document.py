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
OOM = Cell("(OOM)", tone="warning")
ESTIMATES = ("step_seconds", "efficiency", "seconds", "gpu_hours", "cost")


def answers_document(result: Answers) -> Document:
    fit_blocks: list[Block] = []
    for found in result.fits:
        fit_blocks += [Text(found.gpu, is_heading=True), parameter_table(found.parameters)]
        fit_blocks += modelled_blocks(found.modelled, MAX_LISTED_POINTS)
    many = [found for found in result.fits if len(found.modelled) > MAX_LISTED_POINTS]
    return Document(
        "Prediction",
        summary=_summary(result),
        findings=result.findings,
        sections={
            "Predicted, with 80% intervals": list(_answer_blocks(result)),
            "Plots": [Plots(list(_drawings(result)))],
            "The fit": fit_blocks,
        },
        details=lambda: {
            "All measured jobs": [block for one in many for block in modelled_blocks(one.modelled)]
        },
        csv_rows=lambda: [_csv_row(answer) for answer in result.answers],
    )


def _summary(result: Answers) -> str:
    """The answer for the largest size that has one, in a sentence."""
    known = [answer for answer in result.answers if answer.has_figures]
    if not result.like:
        return f"Rows with a prediction: {len(known):,} of {len(result.answers):,}."
    if not (best := [answer for answer in known if answer.is_best]):
        if any(answer.may_fit for answer in result.answers):
            return "The data cannot tell the step time at these sizes."
        return "None of these jobs fits into the GPU's memory."
    one = max(best, key=lambda answer: answer.nodes)
    networks = [answer.network for answer in result.answers]
    fabric = f" and {network_text(one.network, networks)}" if len(set(networks)) > 1 else ""
    text = f"On {plural(one.nodes, 'node')}{fabric}, a step of {one.model} takes "
    text += f"{time_text(one.step_seconds)}."
    if one.seconds:
        cost = f" and costs {rounded(one.cost)}" if one.cost else ""
        text += f" Training takes {time_text(one.seconds)}{cost}."
    return text


def _answer_blocks(result: Answers) -> Iterator[Block]:
    answers = result.answers
    if result.like:
        text = f"{answers[0].model}, with the other settings of {result.like}."
        if any(answer.has_figures for answer in answers):
            baseline = plural(result.baseline_nodes or 1, "node")
            text += f" Efficiency is the throughput per GPU against that on {baseline}."
        yield Text(text)
    has_networks = len({answer.network for answer in answers}) > 1
    has_choices = bool(result.like) and len({(a.nodes, a.network) for a in answers}) < len(answers)
    slower = [index for index, answer in enumerate(answers) if has_choices and not answer.is_best]
    names = [_name(answer, with_network=has_networks) for answer in answers]
    steps = [
        name
        | _step_cells(answer)
        | {"Best": "yes" * (has_choices and answer.is_best and answer.can_tell)}
        for name, answer in zip(names, answers, strict=True)
    ]
    yield Table(steps, dimmed=slower)
    # One table with all of these columns would be wider than a page.
    yield Table(
        [
            name | {"Layout": answer.layout if has_choices else None} | _training_cells(answer)
            for name, answer in zip(names, answers, strict=True)
            if answer.seconds and answer.has_figures
        ]
    )
    if any(answer.beyond_rcp and answer.seconds for answer in answers):
        yield Text("* Above the largest batch whose convergence is known.")
    if not all(answer.may_fit for answer in answers):
        text = "OOM: this does not fit into the GPU's memory. Try zero=3, recompute=true or tp."
        yield Text(text, "warning")
    yield from map(Text, result.conclusions)
    if result.measure_next:
        yield Text(advice_text(result.measure_next), "warning")


def _name(answer: Answer, *, with_network: bool) -> dict[str, object]:
    """The cells that say which answer a row is."""
    row: dict[str, object] = {"Row": answer.row, "Model": answer.row and answer.model}
    if with_network:
        row["Per node"] = cell(answer.bytes_per_s, partial(rate_text, bits=True))
        row["Latency"] = cell(answer.latency_seconds, seconds_text)
    return row | {"Nodes": answer.nodes}


def _step_cells(answer: Answer) -> dict[str, object]:
    is_starred = answer.beyond_rcp and answer.seconds
    row: dict[str, object] = {
        "Layout": answer.layout,
        "Batch": f"{answer.global_batch:,}{'*' if is_starred else ''}",
    }
    if not answer.has_figures:
        return row | {"Step": CANNOT_TELL if answer.may_fit else OOM, "Efficiency": None}
    return row | {
        "Step": _shown(answer.step_seconds, time_text),
        "Efficiency": _shown(answer.efficiency, lambda share: rounded(share.times(100), "%")),
    }


def _training_cells(answer: Answer) -> dict[str, object]:
    return {
        "Time to train": _shown(answer.seconds, time_text),
        "GPU-hours": _shown(answer.gpu_hours, rounded),
        "Cost": _shown(answer.cost, rounded),
    }


def _shown(estimate: Estimate | None, text: Callable[[Estimate], str]) -> Cell | None:
    return Cell(text(estimate), estimate.value) if estimate else None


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
        networks = list(dict.fromkeys(answer.network for answer in best))
        for network in networks:
            line = [answer for answer in best if answer.network == network]
            steps = [answer.step_seconds for answer in line]
            below = [step.value - (step.low or 0) for step in steps]
            above = [(step.high or 0) - step.value for step in steps]
            label = f"best layout on {network_text(network, networks)}"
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
