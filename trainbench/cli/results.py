"""The commands that read finished results: audit, compare and export."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainbench.cli.options import Json, ReportFile, Ruleset, print_json, print_result
from trainbench.core.errors import BadInput

BertTrainSamples = Annotated[
    bool,
    typer.Option("--bert-train-samples", help="Take bert's convergence from train_samples."),
]
SIDE_HELP = "a job's folder, published logs, or an MLflow run's id"
STORED_HELP = "Or, from MLflow: @last, the last five pooled as @last:5, or @tags.KEY=VALUE."


def audit(
    path: Annotated[Path, typer.Argument(help="A log, a folder of logs, a submission or a round.")],
    ruleset: Ruleset = None,
    json: Annotated[bool, typer.Option("--json", help="Print a JSON list of results.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print one CSV row a result.")] = False,
    bert_train_samples: BertTrainSamples = False,
) -> None:
    """Score and check every result set under PATH, without writing there.

    Example: trainbench audit logs --ruleset 6.0.0
    """
    from trainbench.audit import auditor
    from trainbench.audit.document import audit_document
    from trainbench.report.formats import to_csv
    from trainbench.report.terminal import show

    if json and csv:
        raise BadInput("--json and --csv both write to standard output. Choose one.")
    results = auditor.audit(path, ruleset, bert_train_samples=bert_train_samples)
    if json:
        print_json(results)
    elif csv:
        sys.stdout.write(to_csv(audit_document(path, results)))
    else:
        show(audit_document(path, results))
    if any(result.verdict != "valid" for result in results):
        raise typer.Exit(1)


def compare(
    a: Annotated[str, typer.Argument(help=f"The baseline: {SIDE_HELP}. {STORED_HELP}")],
    b: Annotated[str, typer.Argument(help="The result under test, or a whole published round.")],
    tolerance: Annotated[
        str | None,
        typer.Option(help="Such as 3%. Exit with 1 unless the runs show that B is within it."),
    ] = None,
    changed: Annotated[
        list[str] | None,
        typer.Option(help="A variable or file that is under test, and leaves the work the same."),
    ] = None,
    ruleset: Ruleset = None,
    to: ReportFile = None,
    json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Say how much slower or faster B is than A, how surely, and what changed.

    Example: trainbench compare results/before results/after --tolerance 3%
    """
    from trainbench.compare import comparison as comparing
    from trainbench.compare.document import comparison_document

    fraction = None if tolerance is None else _fraction(tolerance)
    found = comparing.compare(a, b, tolerance=fraction, ruleset=ruleset, changed=changed or ())
    print_result(found, comparison_document(found), to, json)
    raise typer.Exit(found.exit_code)


def _fraction(text: str) -> float:
    try:
        amount = float(text.strip().removesuffix("%"))
    except ValueError as error:
        raise BadInput(f"--tolerance {text} is not a percentage, such as 3%.") from error
    return amount / 100 if text.strip().endswith("%") else amount


def export(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Series folders or folders of logs.")
    ],
    to: Annotated[Path, typer.Option(metavar="PACKAGE", help="The submitter's folder.")],
    ruleset: Ruleset = None,
    system: Annotated[
        Path | None, typer.Option(metavar="FILE", help="System description, as JSON or YAML.")
    ] = None,
    code: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Training code to copy into benchmarks/.")
    ] = None,
    rcp_bypass: Annotated[
        bool, typer.Option("--rcp-bypass", help="Leave a failed or missing RCP to the review.")
    ] = False,
    json: Json = False,
) -> None:
    """Write valid results as an MLPerf submission tree. Nothing is ever overwritten.

    Example: trainbench export logs --to Acme --ruleset 6.0.0 --system box.yaml
    """
    from trainbench.audit.export import export as write_package

    entries = write_package(
        folders, to, ruleset=ruleset, system_file=system, code=code, rcp_bypass=rcp_bypass
    )
    if json:
        print_json(
            [
                {"folder": to / entry.results, "result": entry.result, "warnings": entry.warnings}
                for entry in entries
            ]
        )
        return
    for entry in entries:
        print(f"{to / entry.results}: {entry.result.score_seconds:,.3f} s")
        if entry.result.ruleset is None:
            print(f"  {entry.result.benchmark} is not an official benchmark; the official tools")
            print("  will not score it.")
        for warning in entry.warnings:
            print(f"  {warning}")
