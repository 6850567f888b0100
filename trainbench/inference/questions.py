"""The inference commands that measure nothing: `rank`, `what-if` and `published`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic_core import to_json

from trainbench.core.errors import BadInput
from trainbench.core.findings import warning
from trainbench.inference.analysis.cost import has_results, priced, ranked, results_under
from trainbench.inference.analysis.endpoints import rank_points, read_points, reports_under
from trainbench.inference.analysis.published import comparable_rows, read_rows
from trainbench.inference.analysis.what_if import Prediction, predict
from trainbench.inference.document import (
    basis_text,
    cost_lines,
    plot_latency,
    ranking_document,
    tails_line,
)
from trainbench.inference.loadgen.logs import SUMMARY, read_summary
from trainbench.report.document import Document, Sections, Table, Text, summary_of
from trainbench.report.formats import to_csv
from trainbench.report.terminal import console, print_finding, show
from trainbench.report.text import figure


def rank(
    folders: Sequence[Path],
    overrides: Sequence[str],
    prices: Path | None,
    plot: Path | None,
    *,
    as_csv: bool = False,
    as_json: bool = False,
) -> None:
    if not folders:
        raise BadInput("Name the folders of the benchmarks to rank.")
    reports = {folder: reports_under(folder) for folder in folders}
    ours = [folder for folder in folders if not reports[folder] or has_results(folder)]
    theirs = list(dict.fromkeys(report for found in reports.values() for report in found))
    if not ours:
        if plot:
            raise BadInput("--plot does not draw the reports of MLCommons' endpoints tool.")
        _print(_endpoints_document(theirs, overrides, prices), as_csv, as_json)
        return
    if theirs:
        message = (
            f"Reports of MLCommons' endpoints tool are left out: {len(theirs)}. They have other "
            "traffic than trainbench's results, and count tokens differently. Rank them apart."
        )
        print_finding(warning("not_ranked", message, str(theirs[0])))
    results = ranked(priced(results_under(ours), overrides, prices))
    if plot:
        if plot.suffix not in (".svg", ".png") or not results[0].config.has_arrivals:
            raise BadInput("--plot writes an .svg or a .png of Server or Interactive benchmarks.")
        plot_latency(results, plot)
    _print(ranking_document(results), as_csv, as_json)


def _endpoints_document(
    reports: Sequence[Path], words: Sequence[str], prices: Path | None
) -> Document:
    ranking = rank_points(read_points(reports), words, prices)
    shown = [{key: row[key] for key in row if key != "folder"} for row in ranking.rows]
    caution = Text("The figures are the tool's own. Accuracy is shown, and not checked.", "warning")
    sections: Sections = {"Ranking": [basis_text(ranking.basis), Table(shown), caution]}
    return Document("MLCommons endpoints", sections=sections, csv_rows=lambda: ranking.rows)


def what_if(source: Path, overrides: Sequence[str], *, as_json: bool) -> None:
    prediction = predict(source, overrides)
    if as_json:
        print(prediction.model_dump_json(indent=2))
    else:
        show(prediction_document(prediction))


def prediction_document(prediction: Prediction) -> Document:
    given, limit = prediction.given, prediction.given.limit
    lines = {"Workers": f"{given.workers:,} on each of {given.replicas:,} replicas, with one queue"}
    lines["Offline"] = f"{figure(prediction.offline_qps)} queries/s"
    if limit.seconds:
        found = f"{figure(prediction.qps)} queries/s meet" if prediction.qps else "no rate meets"
        lines["Rate"] = f"{found} {limit}"
    if given.qps:
        tails = tails_line(prediction.tails_s, limit) if prediction.tails_s else "overloaded"
        lines["Latency"] = f"at {given.qps:,g} queries/s: {tails}"
    lines |= cost_lines(prediction.cost)
    if prediction.measured_qps:
        measured, simulated = figure(prediction.measured_qps), figure(prediction.simulated_qps or 0)
        lines["Check"] = f"where {measured} queries/s were measured, it predicts {simulated}"
    caution = Text("A prediction by simulation, and not a measurement.", "warning")
    return Document("What if", key_figures=lines, sections={"Method": [caution]})


def published(
    path: Path, filters: Sequence[str], *, as_csv: bool = False, as_json: bool = False
) -> int:
    """Print a results table or LoadGen's logs. Return the exit code: 1 if any log is invalid."""
    if not path.exists():
        raise BadInput(f"{path} does not exist.")
    if path.is_dir() or path.name.endswith(SUMMARY):
        if filters:
            raise BadInput("Filters apply to a results table, and not to logs.")
        document = _logs_document(path)
    else:
        document = _table_document(path, filters)
    _print(document, as_csv, as_json)
    return int(document.headline.tone == "invalid")


def _table_document(path: Path, filters: Sequence[str]) -> Document:
    if malformed := [word for word in filters if "=" not in word]:
        raise BadInput(f"Cannot use `{malformed[0]}`. Filters look like scenario=server.")
    found = comparable_rows(read_rows(path), dict(word.split("=", 1) for word in filters))
    rows = [
        {
            **row.labels,
            "used_model": row.labels["used_model"] if row.basis["division"] == "open" else "",
            "accelerators": row.accelerators,
            "result": row.result,
            "per_accelerator_(derived)": row.per_accelerator,
            "note": row.note,
        }
        for row in found
    ]
    sections: Sections = {"Results": [basis_text(found[0].basis), Table(rows)]}
    return Document("Published results", sections=sections, csv_rows=lambda: rows)


def _logs_document(path: Path) -> Document:
    files = sorted(path.rglob(f"*{SUMMARY}")) if path.is_dir() else [path]
    timed = [file for file in files if not (path.is_dir() and _is_accuracy_log(file))]
    if not timed:
        raise BadInput(f"There is no {SUMMARY} of a performance run under {path}.")
    if skipped := len(files) - len(timed):
        message = f"Logs of accuracy runs have no metric, and are left out: {skipped}."
        console(stderr=True).print(message)
    rows, parts = [], []
    for file in timed:
        summary = read_summary(file)
        name = str(file.parent.relative_to(path) if path.is_dir() else file)
        verdict = "valid" if summary.valid else "invalid"
        problems = "; ".join([*summary.unmet, *summary.errors[:3]])
        parts.append(Document(name, verdict, summary=problems))
        rows.append(
            {
                "log": name,
                "scenario": summary.scenario,
                "verdict": verdict,
                "metric": summary.metric.name,
                "value": summary.metric.value,
                "unit": summary.metric.unit,
                "problems": problems,
            }
        )
    document = summary_of("LoadGen logs", parts)
    return replace(document, sections={"Logs": [Table(rows)]}, csv_rows=lambda: rows)


def _is_accuracy_log(summary: Path) -> bool:
    """The summary of an accuracy run has no results. It only counts warnings and errors."""
    with summary.open("rb") as file:
        start = file.read(1000)
    return b"encountered" in start and b"Results Summary" not in start


def _print(document: Document, as_csv: bool, as_json: bool) -> None:
    """JSON is a list with an object for each row of the CSV."""
    if as_csv and as_json:
        raise BadInput("--json and --csv both write to standard output. Choose one.")
    if as_json:
        assert document.csv_rows
        print(to_json(document.csv_rows(), indent=2, inf_nan_mode="null").decode())
    elif as_csv:
        print(to_csv(document), end="")
    else:
        show(document)
