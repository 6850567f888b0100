from typing import Annotated

import typer

from trainbench.cli.options import AcceptChanges, SeriesDir


def drive(
    path: SeriesDir,
    run: Annotated[int | None, typer.Option(help="Do only this run.")] = None,
    accept_changes: AcceptChanges = False,
) -> None:
    """What a batch script or a background process calls: do the runs here and now."""
    from trainbench.conduct.carry_on import conclude, drive_here
    from trainbench.conduct.publishing import publish_quietly
    from trainbench.series.folder import Folder

    folder = Folder(path)
    drive_here(folder, only=run, accept_changes=accept_changes)
    if not folder.remaining():
        publish_quietly(folder)
    raise typer.Exit(conclude(folder))
