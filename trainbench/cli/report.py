from pathlib import Path
from typing import Annotated

import typer

from trainbench.cli.audit import Ruleset


def report(
    path: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A series, suite, study, inference result, or logs."),
    ],
    to: Annotated[Path | None, typer.Option(help="Instead of DIR/report.html.")] = None,
    ruleset: Ruleset = None,
) -> None:
    """Write one HTML file that needs no network, and attach it in MLflow.

    Example: trainbench report results/my-series
    """
    from trainbench.jobs import reporting

    print(reporting.report(path, to, ruleset))
