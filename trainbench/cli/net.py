from pathlib import Path
from typing import Annotated

import typer

from trainbench.cli.options import ConfigDirs, Detach, DryStudy, Overrides

Outputs = Annotated[
    list[Path] | None,
    typer.Option(
        "--from",
        help="Read this file or folder of nccl-tests' output, and run nothing.",
        metavar="PATH",
    ),
]


def net(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    outputs: Outputs = None,
    dry_run: DryStudy = False,
    detach: Detach = False,
) -> None:
    """Time collectives over sizes and node counts, and find slow nodes and links.

    Example: trainbench net launcher=slurm nodes=2,4,8
    """
    from trainbench.jobs.derive import run_or_derive

    raise typer.Exit(run_or_derive("net", overrides, config_dir, outputs, None, dry_run, detach))
