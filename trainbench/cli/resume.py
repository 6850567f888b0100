import typer

from trainbench.cli.options import AcceptChanges, Detach, Overrides, SeriesDir
from trainbench.core.errors import BadInput


def resume(
    path: SeriesDir,
    overrides: Overrides = None,
    detach: Detach = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Carry on a series or study that stopped, or follow its job. Finished runs are kept.

    Overrides may change where and how long it queues, but not what it measures.

    Example: trainbench resume results/my-series launcher.time=8:00:00
    """
    from trainbench.jobs.carry_on import carry_on, conclude
    from trainbench.jobs.kinds import open_folder
    from trainbench.series.handover import is_active

    folder = open_folder(path)
    if overrides:
        if is_active(folder):
            raise BadInput(f"The {folder.noun} is under way. Run `trainbench cancel {path}` first.")
        folder.amend(overrides)
    if not is_active(folder):
        folder.reopen()
    carry_on(folder, detach=detach, accept_changes=accept_changes)
    raise typer.Exit(conclude(folder))
