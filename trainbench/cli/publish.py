from pathlib import Path
from typing import Annotated

import typer

from trainbench.cli.audit import Ruleset


def publish(
    path: Annotated[
        Path, typer.Argument(metavar="DIR", help="A series, a study, or logs to audit.")
    ],
    ruleset: Ruleset = None,
) -> None:
    """Copy a series, a study or audited results to MLflow. Doing it again adds nothing twice.

    Example: trainbench publish results/my-series
    """
    from trainbench.inference.result import is_inference
    from trainbench.jobs import infer
    from trainbench.jobs.derive import publish_derived
    from trainbench.jobs.kinds import is_folder, kind_of, open_folder
    from trainbench.jobs.publishing import publish_audited
    from trainbench.series.handover import job_state

    if is_inference(path):
        infer.publish(path)
    elif is_folder(path):
        job_state(folder := open_folder(path))
        kind_of(folder).publish(folder)
    elif not publish_derived(path):
        publish_audited(path, ruleset)
