"""The commands that only read: rank, what-if and published."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from trainbench.core.errors import BadInput
from trainbench.inference.analysis.cost import priced, ranked, results_under, row_of
from trainbench.inference.analysis.published import Row, comparable_rows, read_rows
from trainbench.inference.analysis.what_if import predict
from trainbench.inference.loadgen.logs import SUMMARY, read_summary
from trainbench.inference.show import cost_lines, plot_latency, show_lines, show_rows, tails_line
from trainbench.report.sheet import sheet_of
from trainbench.report.terminal import console, figure, printable


def rank(
    folders: Sequence[Path],
    overrides: Sequence[str],
    prices: Path | None,
    plot: Path | None,
    *,
    as_csv: bool,
) -> None:
    if not folders:
        raise BadInput("Name the folders of the benchmarks to rank.")
    results = ranked(priced(results_under(folders), overrides, prices))
    if plot:
        if plot.suffix not in (".svg", ".png") or not results[0].config.has_arrivals:
            raise BadInput("--plot writes an .svg or a .png of Server or Interactive benchmarks.")
        plot_latency(results, plot)
    _print(list(map(row_of, results)), as_csv, results[0].basis)


def what_if(source: Path, overrides: Sequence[str], *, as_json: bool) -> None:
    prediction = predict(source, overrides)
    if as_json:
        return print(prediction.model_dump_json(indent=2))
    given, limit = prediction.given, prediction.given.limit
    console().print("A prediction by simulation, and not a measurement.", style="yellow")
    lines = {"Workers": f"{given.workers:,} on each of {given.replicas:,} replicas, with one queue"}
    lines["Offline"] = f"{figure(prediction.offline_qps)} queries/s"
    if limit.seconds:
        found = f"{figure(prediction.qps)} queries/s meet" if prediction.qps else "no rate meets"
        lines["Rate"] = f"{found} {limit}"
    if given.qps:
        tails = tails_line(prediction.tails_s, limit) if prediction.tails_s else "overloaded"
        lines["Latency"] = f"at {given.qps:,g} queries/s: {tails}"
    if prediction.cost:
        lines |= dict(cost_lines(prediction.cost))
    if prediction.measured_qps:
        measured, simulated = figure(prediction.measured_qps), figure(prediction.simulated_qps or 0)
        lines["Check"] = f"where {measured} queries/s were measured, it predicts {simulated}"
    return show_lines(lines)


def published(path: Path, words: Sequence[str], *, as_csv: bool) -> int:
    """The exit code."""
    if not path.exists():
        raise BadInput(f"{path} does not exist.")
    if path.is_dir() or path.name.endswith(SUMMARY):
        if words:
            raise BadInput("Filters apply to a results table, and not to logs.")
        return _summaries(path, as_csv)
    if odd := [word for word in words if "=" not in word]:
        raise BadInput(f"Cannot use `{odd[0]}`. Filters look like scenario=server.")
    rows = comparable_rows(read_rows(path), dict(word.split("=", 1) for word in words))
    listed = [
        row.labels
        | {
            "used_model": row.labels["used_model"] * (row.basis["division"] == "open"),
            "accelerators": row.accelerators,
            "result": row.result,
            "per_accelerator_(derived)": row.per_accelerator,
            "note": _note_on(row),
        }
        for row in rows
    ]
    _print(listed, as_csv, rows[0].basis)
    return 0


def _note_on(row: Row) -> str:
    notes = ["inferred from another scenario"] if row.inferred else []
    if row.errors:
        notes.append(f"errors found by the submission checker: {row.errors}")
    return "; ".join(notes)


def _summaries(path: Path, as_csv: bool) -> int:
    files = sorted(path.rglob(f"*{SUMMARY}")) if path.is_dir() else [path]
    timed = [file for file in files if not (path.is_dir() and _is_untimed(file))]
    if not timed:
        raise BadInput(f"There is no {SUMMARY} of a performance run under {path}.")
    if skipped := len(files) - len(timed):
        console(stderr=True).print(
            f"Logs of accuracy runs have no metric, and are left out: {skipped}."
        )
    summaries = {file: read_summary(file) for file in timed}
    rows = [
        {
            "log": str(file.parent.relative_to(path) if path.is_dir() else file),
            "scenario": summary.scenario,
            "verdict": "valid" if summary.valid else "invalid",
            "metric": summary.metric.name,
            "value": summary.metric.value,
            "unit": summary.metric.unit,
            "problems": "; ".join([*summary.unmet, *summary.errors[:3]]),
        }
        for file, summary in summaries.items()
    ]
    _print(rows, as_csv, {})
    return int(not all(summary.valid for summary in summaries.values()))


def _is_untimed(summary: Path) -> bool:
    """That of an accuracy run only counts its warnings and errors."""
    with summary.open("rb") as file:
        start = file.read(1000)
    return b"encountered" in start and b"Results Summary" not in start


def _print(rows: Sequence[Mapping[str, object]], as_csv: bool, basis: Mapping[str, str]) -> None:
    if as_csv:
        return print(sheet_of(rows), end="")
    if basis:
        console().print(printable("; ".join(f"{k} {v}" for k, v in basis.items() if v)))
    return show_rows(rows)
