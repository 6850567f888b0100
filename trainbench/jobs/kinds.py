"""What the commands that take a folder need from each kind of work."""

from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, cast

from trainbench.core.errors import BadInput
from trainbench.jobs.job import PLANS, Job
from trainbench.report.live import Display
from trainbench.series.pool import NodePool


class Kind(Protocol):
    """A module of this package, named like the kind. Each function takes that kind's folder."""

    def opened(self, path: Path) -> Job: ...

    def drive(
        self, folder: Any, pool: NodePool | None, only: int | None, accept_changes: bool
    ) -> None:
        """Do the work in this process."""

    def display(self, folder: Any) -> Display: ...

    def finish(self, folder: Any) -> None:
        """Write what is derived from the result, and publish it if it is tracked."""

    def publish(self, folder: Any) -> None: ...

    def show(self, folder: Any) -> int:
        """Print the result so far, and give its exit code."""

    def under_way(self, folder: Any) -> list[str]:
        """How far it is, and what it is doing."""

    def advice(self, folder: Any) -> str:
        """What else to know before resuming."""


def kind_of(folder: Job) -> Kind:
    return _named(folder.noun)


def is_folder(path: Path) -> bool:
    return any((path / name).is_file() for name in PLANS)


def open_folder(path: Path) -> Job:
    for name, noun in PLANS.items():
        if (path / name).is_file():
            return _named(noun).opened(path)
    raise BadInput(
        f"{path.absolute()} is not a series folder, nor a study's: it has no "
        f"{' or '.join(PLANS)}. Name the folder that trainbench printed."
    )


def _named(noun: str) -> Kind:
    return cast(Kind, import_module(f"trainbench.jobs.{noun}"))
