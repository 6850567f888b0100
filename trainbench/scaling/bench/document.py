"""Describes the result of `bench` as a document, and as the rows of bench.csv."""

import shlex
from collections.abc import Iterator, Sequence

from trainbench.config.model import WORKLOAD
from trainbench.config.units import size_text
from trainbench.core.importing import TARGET
from trainbench.disturbance.document import step_time_blocks
from trainbench.disturbance.monitoring import Monitored
from trainbench.network.document import system_facts
from trainbench.report.document import (
    Block,
    Command,
    Document,
    Row,
    Table,
    Text,
    Tone,
    cell,
    interval_columns,
    rerun_command,
)
from trainbench.report.text import figure, plural, seconds_text, with_interval
from trainbench.scaling.bench.point import BenchPoint
from trainbench.scaling.bench.result import BenchResult

MAX_TIES_NAMED = 3
LABEL = "Throughput on synthetic batches. This is not a time to train."
STATUS_TEXTS = {"oom": "OOM", "failed": "failed", "pending": "pending"}


def bench_document(result: BenchResult, monitored: Monitored | None = None) -> Document:
    """`monitored` is what was observed of the winner's launches."""
    winner = result.winner
    points = [point for point in result.points if not point.is_trial]
    trials = [point for point in result.points if point.is_trial]
    names = dict.fromkeys(point.config.benchmark.name for point in points)
    verdict, tone = _verdict(result)
    sections: dict[str, list[Block]] = {}
    if trials:
        about = Text("The other settings that were tried. Each figure is from a short trial.")
        fastest_first = sorted(trials, key=lambda trial: trial.step_seconds or float("inf"))
        sections["Trials"] = [about, Table([_row(trial) for trial in fastest_first])]
    if len(points) > 1:
        ranked = sorted(points, key=lambda point: point.rank or len(points) + 1)
        sections["Ranking"] = [Table([_row(point) for point in ranked])]
    if winner and winner.values:
        sections["Winner"] = list(_winner_blocks(result, winner, points))
    return Document(
        ", ".join(names),
        verdict,
        tone,
        score=_speed(winner) if winner else "",
        summary=LABEL if winner else "",
        key_figures=_key_figures(winner) if winner else {},
        findings=result.findings,
        sections=sections,
        details=lambda: {
            "Step times": step_time_blocks(monitored),
            "System": [system_facts(winner.system, winner.hosts)] if winner else [],
            "To reproduce it": [rerun_command("bench", result.overrides, result.config_dirs)],
        },
        csv_rows=lambda: csv_rows(result),
    )


def _verdict(result: BenchResult) -> tuple[str, Tone]:
    if result.exit_code:
        return "points failed" if result.failure_code else "nothing fits", "invalid"
    return ("throughput only", "warning") if result.complete else ("unfinished", "provisional")


def _device(point: BenchPoint) -> str:
    return "GPU" if point.config.device == "cuda" else "node"


def _speed(point: BenchPoint) -> str:
    assert point.performance
    if point.performance.tokens_per_s:
        return f"{figure(point.performance.tokens_per_s)} tokens/s"
    return f"{figure(point.performance.samples_per_s)} samples/s"


def _key_figures(point: BenchPoint) -> dict[str, str]:
    found, device, launches = point.performance, _device(point), len(point.launch_seconds)
    assert found and point.step_interval and point.step_seconds
    speed = [_speed(point)]
    if point.tokens_per_s_per_device:
        speed.append(f"{figure(point.tokens_per_s_per_device)} tokens/s per {device}")
        speed.append(f"{figure(found.samples_per_s)} samples/s")
    percentiles = (f"{name} {seconds_text(time)}" for name, time in point.step_percentiles.items())
    basis = "one launch, so there is no interval"
    if launches > 1:
        basis = f"{launches} launches, which give the 95% interval"
    size = f"{point.parameters:,} parameters on {point.config.nodes} x {point.config.local_ranks}"
    length = f" of {point.tokens_per_sample:,} tokens" if point.tokens_per_sample else ""
    steps = f"{plural(point.steps, 'step')} after {point.warm_up_steps} of warm-up"
    lines = {
        "Work": f"{size} ranks, {plural(point.global_batch_size, 'sample')}{length} a step",
        "Step": ", ".join([with_interval(point.step_interval, seconds_text), *percentiles]),
        "Timed": f"{steps}, in {basis}",
        "Speed": ", ".join(speed),
    }
    if point.flops_per_s_per_device:
        lines["Compute"] = _compute(point, point.flops_per_s_per_device, found.utilisation)
    lines["Memory"] = f"{size_text(found.peak_memory_bytes or 0)} at the peak of the fullest rank"
    if joules := point.gpu_joules_per_step:
        watts = joules / point.step_seconds / point.devices
        lines["Energy"] = (
            f"{figure(joules)} J a step, {watts:.0f} W per GPU (not an official power measurement)"
        )
    if point.projected_seconds:
        lines["Projected"] = (
            f"{seconds_text(point.projected_seconds)} to train, if it converges like the RCP's "
            "reference runs, and without evaluation or data loading"
        )
    return lines | {"Measure": LABEL}


def _compute(point: BenchPoint, flops_per_s: float, mfu: float | None) -> str:
    rate = f"{_tflops(flops_per_s)} TFLOP/s per {_device(point)}"
    if not mfu:
        return f"{rate}, MFU unknown (set launcher.peak_tflops)"
    peak = f"{flops_per_s / mfu / 1e12:.4g} TFLOP/s"
    if (ranks := point.config.ranks // point.devices) > 1:
        peak += f" ({ranks} ranks x launcher.peak_tflops)"
    return f"{rate}, {mfu:.1%} MFU of a peak of {peak}"


def _tflops(flops_per_s: float) -> str:
    return figure(flops_per_s / 1e12)


def _row(point: BenchPoint) -> Row:
    found, step, device = point.performance, point.step_interval, _device(point)
    row: dict[str, object] = {
        "#": f"{point.rank} (tie)" if point.is_tied else point.rank,
        "Point": point.name,
        "Batch": point.global_batch_size,
    }
    if not (found and step):
        return row | {"Step (95%)": STATUS_TEXTS[point.status]}
    return row | {
        "Step (95%)": seconds_text(step.value)
        if point.is_trial
        else with_interval(step, seconds_text),
        "Samples/s": found.samples_per_s,
        f"Tokens/s per {device}": point.tokens_per_s_per_device,
        f"TFLOP/s per {device}": cell(point.flops_per_s_per_device, _tflops),
        "MFU": cell(found.utilisation, "{:.1%}".format),
        "Peak memory": cell(found.peak_memory_bytes, size_text),
        "Projected time to train": cell(point.projected_seconds, seconds_text),
    }


def _winner_blocks(
    result: BenchResult, winner: BenchPoint, points: Sequence[BenchPoint]
) -> Iterator[Block]:
    rivals = [point for point in points if point.rank and point is not winner]
    sentences = [f"The winner is {winner.name}."]
    if rivals:
        unit = "TFLOP/s" if result.ranked_by.startswith("flops") else "samples/s"
        sentences = [f"The winner by {unit} per {_device(winner)} is {winner.name}."]
    if ties := [point.name for point in rivals if point.is_tied]:
        more = f" and {len(ties) - MAX_TIES_NAMED} more" if len(ties) > MAX_TIES_NAMED else ""
        named = "; ".join(ties[:MAX_TIES_NAMED])
        sentences.append(f"Within the noise, it is a tie with {named}{more}.")
    elif rivals and len(winner.launch_seconds) == 1:
        sentences.append("One launch cannot show whether its lead is more than noise.")
    fastest = max([winner, *rivals], key=_total_rate)
    if fastest.devices != winner.devices:
        sentences.append(f"The most work in total is done by {fastest.name}: {_speed(fastest)}.")
    if result.procedure.tune:
        sentences.append("Its figures are from new launches after the search.")
    yield Text(" ".join(sentences))
    use = "a `trainbench bench` or `trainbench run` command"
    if winner.config.built_in.workload[TARGET] == WORKLOAD:
        use = (
            "this command, or to `trainbench run` with a benchmark that trains the model on your "
            "text (see docs/how-to/train-on-your-text.md)"
        )
    yield Text(f"Append its overrides to {use}:")
    yield Command(shlex.join(winner.overrides))


def _total_rate(point: BenchPoint) -> float:
    assert point.performance
    return point.performance.flops_per_s or point.performance.samples_per_s


def csv_rows(result: BenchResult) -> list[Row]:
    return [
        {"name": point.name, **point.values, "measure": result.measure}
        | {key: value for key, value in point if isinstance(value, str | int | float | None)}
        | interval_columns("step_seconds", point.step_interval)
        | {f"step_seconds_{name}": seconds for name, seconds in point.step_percentiles.items()}
        | (point.performance.model_dump(exclude={"gpu_throttled_by"}) if point.performance else {})
        | {"overrides": shlex.join(point.overrides)}
        for point in result.points
    ]
