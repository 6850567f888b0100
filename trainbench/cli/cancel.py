from trainbench.cli.options import SeriesDir
from trainbench.core.errors import InfrastructureError


def cancel(path: SeriesDir) -> None:
    """Stop a series or study. Finished runs are kept, and `resume` carries on.

    Example: trainbench cancel results/my-series
    """
    from trainbench.jobs.kinds import open_folder
    from trainbench.series import handover

    folder = open_folder(path)
    if not folder.remaining():
        print(f"The {folder.noun} has already finished.")
    elif not handover.is_active(folder):
        print(f"The {folder.noun} is not running.")
    elif handover.cancel(folder):
        print(f"Cancelled, with {folder.progress()} finished.")
    else:
        raise InfrastructureError(f"The {folder.noun} was told to stop, and has not stopped yet.")
