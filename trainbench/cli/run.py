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
    """Run one series, then score, check and publish it. benchmark=a,b,c runs one of each.

    Example: trainbench run benchmark=llama_tiny launcher=slurm nodes=2
    """
    from trainbench.jobs import dry_run as preview
    from trainbench.jobs.carry_on import conclude
    from trainbench.jobs.request import request_from
    from trainbench.jobs.start import start
    from trainbench.jobs.suite import Suite, names_in

    if (names := names_in(overrides or [])) is not None:
        suite = Suite.of(names, overrides or [], config_dir or [], dry=dry_run)
        raise typer.Exit(suite.preview() if dry_run else suite.run(detach=detach))
    request = request_from(overrides, config_dir, dry=dry_run)
    if dry_run:
        preview.dry_run(request)
    else:
        raise typer.Exit(conclude(start(request, detach=detach)))
