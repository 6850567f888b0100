from pathlib import Path
from typing import Annotated

import typer

from trainbench.cli.audit import Ruleset
from trainbench.cli.options import ConfigDirs, Detach, DryStudy, Overrides

Results = Annotated[
    list[Path] | None,
    typer.Option(
        "--from",
        help="Use these studies, series or published logs, and run nothing.",
        metavar="DIR",
    ),
]


def scale(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    results: Results = None,
    ruleset: Ruleset = None,
    dry_run: DryStudy = False,
    detach: Detach = False,
) -> None:
    """Train at several sizes, say where the lost time goes, and predict larger ones.

    Example: trainbench scale launcher=slurm nodes=1,2,4
    """
    from trainbench.jobs.derive import run_or_derive

    raise typer.Exit(
        run_or_derive("scale", overrides, config_dir, results, ruleset, dry_run, detach)
    )
