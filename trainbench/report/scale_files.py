"""A scaling study as CSV, beside its plots."""

from pathlib import Path

from trainbench.core.files import write_atomically
from trainbench.core.models import Frozen
from trainbench.core.statistics import Estimate
from trainbench.report.plots import save_all
from trainbench.report.scale_plots import drawings
from trainbench.report.sheet import sheet_of
from trainbench.scaling.forecast import Forecast, Prediction
from trainbench.scaling.point import ScalePoint
from trainbench.scaling.result import ScaleResult


def write_files(result: ScaleResult, folder: Path) -> None:
    write_atomically(
        folder / "scale.csv", sheet_of([_row(p, result.measure) for p in result.points])
    )
    if result.forecasts:
        rows = [_predicted(f, one) for f in result.forecasts for one in f.predictions]
        write_atomically(folder / "predictions.csv", sheet_of(rows))
    save_all(drawings(result), folder / "plots")


def _row(point: ScalePoint, measure: str) -> dict[str, object]:
    plain = {key: value for key, value in point if not isinstance(value, dict | list | Frozen)}
    row = {"name": point.name, **point.values, "measure": measure} | plain
    for key in ("recipe", "profile", "speedup", "efficiency"):
        row.pop(key, None)
    row |= _ends("speedup", point.speedup) | _ends("efficiency", point.efficiency)
    row |= {f"share_{part}": share for part, share in point.shares.items()}
    return row | {f"lost_{part}": share for part, share in point.lost.items()}


def _predicted(forecast: Forecast, one: Prediction) -> dict[str, object]:
    row = {"like": forecast.like, "busbw_bytes_per_s": forecast.busbw_bytes_per_s}
    row |= one.model_dump(exclude={"step_seconds", "seconds"})
    return (
        row
        | _ends("predicted_step_seconds", one.step_seconds)
        | _ends("predicted_seconds", one.seconds)
    )


def _ends(name: str, estimate: Estimate | None) -> dict[str, object]:
    value, low, high = (estimate.value, estimate.low, estimate.high) if estimate else [None] * 3
    return {name: value, f"{name}_low": low, f"{name}_high": high}
