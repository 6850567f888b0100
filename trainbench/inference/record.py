"""What MLflow is told of an inference benchmark."""

from pathlib import Path

from trainbench.inference.loadgen.logs import DETAIL, SUMMARY
from trainbench.inference.plan import PLAN, PLOT, Plan
from trainbench.inference.result import RESULT, load_result
from trainbench.tracking.publish import notes_of
from trainbench.tracking.record import Record


def record_of(folder: Path) -> Record:
    result = load_result(folder)
    figures = result.model_dump(
        include={"qps", "tokens_per_s", "offline_qps", "server_to_offline", "joules_per_query"}
    )
    if result.cost:
        figures |= {f"cost.{k}": v for k, v in result.cost.model_dump(exclude={"price"}).items()}
    if result.metric and result.final:
        figures["metric"] = result.metric.value
        for name, spread in result.final.measurement.times.items():
            figures |= {f"{name}_{key}_s": value for key, value in spread.model_dump().items()}
    figures["accuracy_percent"] = result.accuracy and result.accuracy.percent
    tags = result.model_dump(include={"kind", "scenario", "verdict", "shortened", "source", "node"})
    tags["findings"] = notes_of(result.findings) or "none"
    start, end = (int((folder / name).stat().st_mtime * 1000) for name in (PLAN, RESULT))
    return Record(
        id=Plan.load(folder / PLAN).id,
        name=f"{result.name}, {result.scenario}",
        experiment=result.config.experiment,
        start_ms=start,
        end_ms=end,
        metrics=figures,
        parameters=result.config.model_dump(mode="json"),
        tags=tags | {"folder": folder.absolute(), "metric": result.metric and result.metric.unit},
        files=[
            path for name in (RESULT, SUMMARY, DETAIL, PLOT) if (path := folder / name).exists()
        ],
    )
