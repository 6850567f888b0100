from pathlib import Path
from typing import Annotated

import typer

from trainbench.cli.audit import Ruleset


def publish(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="A series, or logs to audit.")],
    ruleset: Ruleset = None,
) -> None:
    """Copy a series, or audited results, to MLflow. Doing it again adds nothing twice.

    Example: trainbench publish results/my-series
    """
    from trainbench.conduct.publishing import publish_audited, publish_series
    from trainbench.series.folder import Folder
    from trainbench.series.handover import job_state

    folder = Folder(path)
    if folder.plan_file.exists():
        job_state(folder)
        publish_series(folder)
    else:
        publish_audited(path, ruleset)
