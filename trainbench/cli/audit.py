import sys
from pathlib import Path
from typing import Annotated

import typer

from trainbench.core.errors import BadInput

Ruleset = Annotated[
    str | None, typer.Option(help="Such as 5.1.0. Needed unless the benchmarks fit only one.")
]
BertTrainSamples = Annotated[
    bool,
    typer.Option("--bert-train-samples", help="Take bert's convergence from train_samples."),
]


def audit(
    path: Annotated[Path, typer.Argument(help="A log, a folder of logs, a submission or a round.")],
    ruleset: Ruleset = None,
    json: Annotated[bool, typer.Option("--json", help="Print a JSON list of results.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print one CSV row a result.")] = False,
    bert_train_samples: BertTrainSamples = False,
) -> None:
    """Score and check every result set under PATH, without writing there.

    Example: trainbench audit path/to/logs --ruleset 6.0.0
    """
    from trainbench.audit import auditor
    from trainbench.report import audit as report
    from trainbench.report.terminal import console

    if json and csv:
        raise BadInput("--json and --csv both write to standard output. Choose one.")
    results = auditor.audit(path, ruleset, bert_train_samples=bert_train_samples)
    if json or csv:
        sys.stdout.write(report.as_json(results) if json else report.as_csv(results))
    else:
        out = console()
        out.print(report.as_table(results), soft_wrap=False)
        for line in report.findings_and_summary(results):
            out.print(line)
    if any(result.verdict != "valid" for result in results):
        raise typer.Exit(1)
