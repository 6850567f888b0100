from typing import Annotated

import typer

from trainbench.cli.options import ConfigDirs, Detach, Overrides

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print the config, or for Slurm the script, and stop.")
]


def run(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    dry_run: DryRun = False,
    detach: Detach = False,
) -> None:
    """Run one series, then score, check and publish it.

    Example: trainbench run benchmark=llama_tiny launcher=slurm nodes=2
    """
    from trainbench.conduct import dry_run as preview
    from trainbench.conduct.carry_on import conclude
    from trainbench.conduct.request import request_from
    from trainbench.conduct.start import start

    request = request_from(overrides, config_dir, dry=dry_run)
    if dry_run:
        preview.dry_run(request)
    else:
        raise typer.Exit(conclude(start(request, detach=detach)))
