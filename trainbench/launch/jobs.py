"""A driver that runs elsewhere: in the background, under Slurm or as a Ray job."""

from typing import Literal, NamedTuple

from trainbench.models import Stored


class Job(Stored):
    kind: Literal["process", "slurm", "ray"]
    id: str
    where: str  # the host, the batch script or the dashboard
    cluster: str | None = None  # of several that one Slurm serves


class JobState(NamedTuple):
    active: bool
    text: str
    waiting: bool = False
    unknown: bool = False  # nobody answers, so it is taken to be active
    hopeless: bool = False  # it can never start
    blocked: bool = False  # it cannot start until somebody repairs the cluster
