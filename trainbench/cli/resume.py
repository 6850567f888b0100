import typer

from trainbench.cli.options import AcceptChanges, Detach, SeriesDir


def resume(path: SeriesDir, detach: Detach = False, accept_changes: AcceptChanges = False) -> None:
    """Carry on a series that stopped, or follow its job. Finished runs are kept.

    Example: trainbench resume results/my-series
    """
    from trainbench.conduct.carry_on import carry_on, conclude
    from trainbench.series.folder import Folder

    folder = Folder(path)
    carry_on(folder, detach=detach, accept_changes=accept_changes)
    raise typer.Exit(conclude(folder))
