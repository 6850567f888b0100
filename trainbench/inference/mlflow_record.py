"""The tracking record of an inference benchmark."""

from pathlib import Path

from trainbench.compare.inference import inference_members
from trainbench.compare.tracked import figures_of_members
from trainbench.inference.job import Plan
from trainbench.inference.loadgen.logs import DETAIL, SUMMARY
from trainbench.inference.result import PLAN, PLOT, RESULT, InferenceResult, load_result
from trainbench.tracking.record import Record, Timeline, findings_tag


def inference_record(folder: Path) -> Record:
    result = load_result(folder)
    tags = result.model_dump(include={"kind", "scenario", "verdict", "shortened", "source", "node"})
    tags["findings"] = findings_tag(result.findings)
    tags |= {"division": result.division, "category": result.config.category}
    tags["benchmark"] = result.name
    tags["metric"] = result.metric.unit if result.metric else None
    is_unfinished = any(finding.code == "unfinished" for finding in result.findings)
    start_ms, end_ms = (int((folder / name).stat().st_mtime * 1000) for name in (PLAN, RESULT))
    members = inference_members(str(folder), result, None)
    return Record(
        Plan.load(folder / PLAN).id,
        f"{result.name}, {result.scenario}",
        result.config.experiment,
        folder=folder,
        status="unfinished" if is_unfinished else "finished",
        parameters=result.config.model_dump(mode="json"),
        tags=tags,
        metrics=_metrics_of(result),
        figures=figures_of_members(result.name, members, result.config.system.target),
        timeline=Timeline(start_ms, end_ms),
        files=[folder / name for name in (SUMMARY, DETAIL, PLOT) if (folder / name).exists()],
        texts={RESULT: (folder / RESULT).read_text()},
    )


def _metrics_of(result: InferenceResult) -> dict[str, float | None]:
    metrics = result.model_dump(
        include={"qps", "tokens_per_s", "offline_qps", "server_to_offline", "joules_per_query"}
    )
    if result.cost:
        costs = result.cost.model_dump(exclude={"price"})
        metrics |= {f"cost.{name}": value for name, value in costs.items()}
    if result.metric and result.final:
        metrics["metric"] = result.metric.value
        measured = result.final.measurement
        stages = [(f"stage.{name}", spread) for name, spread in measured.stages.items()]
        for name, spread in [*measured.times.items(), *stages]:
            metrics |= {f"{name}_{key}_s": value for key, value in spread.model_dump().items()}
        if sessions := result.final.measurement.sessions:
            metrics["tokens_per_s_per_user"] = sessions.tokens_per_s_per_user
            metrics |= {f"session_{key}_s": value for key, value in sessions.latency}
    if result.accuracy:
        metrics["accuracy_percent"] = result.accuracy.percent
        metrics |= {f"accuracy.{score.name}": score.value for score in result.accuracy.scores}
    return metrics
