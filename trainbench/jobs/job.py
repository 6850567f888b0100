"""What the folders of a series and of a study share: a frozen plan, one owner, and a job."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.core.locks import is_owned, owning
from trainbench.core.models import Stored
from trainbench.data.cache import Prepared
from trainbench.jobs.amendment import Amendment

PLANS = {"plan.json": "series", "study.json": "study"}
JOB_FILES = ["cancel", "stop.json", "job.json", "job.sbatch", "driver.log", "amendment.json"]


class Stop(Stored):
    """Why the driver last ended before the work did."""

    message: str
    exit_code: int


class Job(ABC):
    plan_name: ClassVar[str]
    own_files: ClassVar[list[str]]

    def __init__(self, path: Path) -> None:
        self.path, self.noun = path.absolute(), PLANS[self.plan_name]
        self.plan_file = self.path / self.plan_name
        self.amendment_file = self.path / "amendment.json"
        self.cancel_file = self.path / "cancel"
        self.stop_file = self.path / "stop.json"
        self.job_file = self.path / "job.json"
        self.driver_log = self.path / "driver.log"

    @property
    @abstractmethod
    def config(self) -> Config:
        """Of the nodes to ask for, with the launcher settings that `resume` has changed."""

    @property
    @abstractmethod
    def datasets(self) -> list[Prepared]: ...

    @abstractmethod
    def remaining(self) -> list[int]:
        """The runs, or points, still to do."""

    @abstractmethod
    def progress(self) -> str:
        """As in "3 of 10 runs"."""

    @abstractmethod
    def is_begun(self) -> bool: ...

    @abstractmethod
    def has_result(self) -> bool:
        """Whether anything has been measured yet."""

    @abstractmethod
    def may_restart(self, restarts: int) -> bool:
        """Not for ever: a run may be longer than the job's time limit."""

    @abstractmethod
    def recover(self) -> None:
        """Close what a dead driver left open."""

    @abstractmethod
    def save_result(self) -> Stored: ...

    def reopen(self) -> None:  # noqa: B027
        """Put what has failed back among the remaining."""

    def amendment(self) -> Amendment:
        return Amendment.load(self.amendment_file) if self.amendment_file.exists() else Amendment()

    def amend(self, overrides: Sequence[str]) -> None:
        amendment = self.amendment().with_overrides(overrides)
        amendment.applied_to(self.config)
        amendment.save(self.amendment_file)
        vars(self).pop("plan", None)

    def check_unused(self) -> None:
        if held := next((noun for name, noun in PLANS.items() if (self.path / name).exists()), ""):
            raise BadInput(
                f"{self.path} already holds a {held}. Carry it on with `trainbench resume "
                f"{self.path}`, or choose another out=."
            )
        names = (*self.own_files, *JOB_FILES)
        if taken := next((path for name in names for path in self.path.glob(name)), None):
            raise BadInput(f"{taken} would be overwritten. Choose another out=.")
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir():
            raise BadInput(f"{nearest} is a file. Choose a folder as out=.")

    def create(self, plan: Stored) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with owning(self.lock(), f"{self.path} is already in use. Choose another out=."):
                self.check_unused()
                plan.save(self.plan_file)
        except PermissionError as error:
            raise BadInput(f"You cannot write to {self.path}. Choose another out=.") from error

    def discard_if_untried(self) -> None:
        if self.is_begun() or self.is_driven():
            return
        locks = ".lock*", "attempts/.lock*"
        patterns = self.plan_name, *self.own_files, *JOB_FILES, ".ended.*", *locks
        paths = [path for pattern in patterns for path in self.path.glob(pattern)]
        for path in paths:
            if path.is_file():
                path.unlink()
        for folder in (*paths, self.path):
            with suppress(OSError):  # not empty: it holds files of the user's
                folder.rmdir()

    def lock(self, run: int | None = None) -> Path:
        """The folder's lock, or one run's: the tasks of a job array each own a run."""
        return self.path / (".lock" if run is None else f"attempts/.lock.{run}")

    @property
    def busy_message(self) -> str:
        return f"{self.path} is being run by another process. See `trainbench status {self.path}`."

    def is_driven(self) -> bool:
        return any(map(is_owned, [self.lock(), *self.path.glob("attempts/.lock.*")]))
