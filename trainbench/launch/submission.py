"""A driver that runs elsewhere: in the background, under Slurm or as a Ray job."""

from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from trainbench.core.models import Stored


class Submission(Stored):
    newest_format: ClassVar[int] = 2
    format: int = 2
    kind: Literal["process", "slurm", "ray"]
    id: str
    where: str  # the host, the batch script or the dashboard
    cluster: str | None = None  # of several that one Slurm serves
    folder: Path | None = None  # that it was started for


class JobState(NamedTuple):
    active: bool
    text: str
    waiting: bool = False
    unknown: bool = False  # nobody answers, so it is taken to be active
    hopeless: bool = False  # it can never start
    blocked: bool = False  # it cannot start until somebody repairs the cluster
