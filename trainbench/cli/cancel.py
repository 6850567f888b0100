from trainbench.cli.options import SeriesDir
from trainbench.errors import InfrastructureError


def cancel(path: SeriesDir) -> None:
    """Stop a series. Finished runs are kept, and `resume` carries on.

    Example: trainbench cancel results/my-series
    """
    from trainbench.series import handover
    from trainbench.series.folder import Folder

    folder = Folder(path)
    if not folder.remaining():
        print("The series has already finished.")
    elif not handover.is_active(folder):
        print("The series is not running.")
    elif handover.cancel(folder):
        print(f"Cancelled, with {len(folder.logs())} of {len(folder.plan.seeds)} runs finished.")
    else:
        raise InfrastructureError("The series was told to stop, and has not stopped yet.")
