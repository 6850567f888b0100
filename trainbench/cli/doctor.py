from typing import Annotated

import typer

from trainbench.cli.options import ConfigDirs, Overrides


def doctor(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    nodes_only: Annotated[bool, typer.Option("--nodes-only", hidden=True)] = False,
) -> None:
    """Check data, store, nodes, versions, devices and network before a series queues.

    Example: trainbench doctor launcher=slurm nodes=2
    """
    from trainbench.jobs import doctor as checks
    from trainbench.jobs.request import request_from

    raise typer.Exit(checks.doctor(request_from(overrides, config_dir), nodes_only=nodes_only))
