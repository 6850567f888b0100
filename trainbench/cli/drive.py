from typing import Annotated

import typer

from trainbench.cli.options import AcceptChanges, SeriesDir


def drive(
    path: SeriesDir,
    run: Annotated[int | None, typer.Option(help="Do only this run.")] = None,
    accept_changes: AcceptChanges = False,
    mirrored: Annotated[bool, typer.Option(help="As a Ray job, print the files.")] = False,
) -> None:
    """What a batch script or a background process calls: do the runs here and now."""
    from trainbench.jobs.carry_on import conclude, drive_here
    from trainbench.jobs.kinds import kind_of, open_folder
    from trainbench.series import ray_job

    folder = open_folder(path)
    if mirrored:  # this folder is a copy, so whoever follows the job publishes
        with ray_job.mirrored(folder):
            return drive_here(folder, accept_changes=accept_changes)
    drive_here(folder, only=run, accept_changes=accept_changes)
    if not folder.remaining():
        kind_of(folder).finish(folder)
    raise typer.Exit(conclude(folder))
