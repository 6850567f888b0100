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
    from trainbench.audit.document import audit_document, audit_json
    from trainbench.report.formats import to_csv
    from trainbench.report.terminal import show

    if json and csv:
        raise BadInput("--json and --csv both write to standard output. Choose one.")
    results = auditor.audit(path, ruleset, bert_train_samples=bert_train_samples)
    if json or csv:
        sys.stdout.write(audit_json(results) if json else to_csv(audit_document(path, results)))
    else:
        show(audit_document(path, results))
    if any(result.verdict != "valid" for result in results):
        raise typer.Exit(1)
