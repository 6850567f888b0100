"""`Job`: the base class that each kind of work implements to be started, resumed and published.

A job is a folder. Its plan is frozen there before anything runs, and its state is always read
from the files, so any process can continue the job.
"""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

from trainbench.config.launcher import Resources
from trainbench.core.errors import BadInput, TrainbenchError
from trainbench.core.locks import is_owned, owning
from trainbench.core.models import Stored
from trainbench.data.cache import Prepared
from trainbench.jobs.kinds import kind_at
from trainbench.jobs.plan import Amendment, JobPlan, Origin, Request
from trainbench.launch.launcher import DRIVER_LOG, Driver, Launcher, launcher_of
from trainbench.launch.pool import NodePool
from trainbench.report.document import Document
from trainbench.report.live import Display
from trainbench.report.text import plural
from trainbench.tracking.record import Record

# The files that the life cycle keeps in any job folder.
LIFE_CYCLE_FILES = ("cancel", "stop.json", "job.json", "job.sbatch", DRIVER_LOG, "amendment.json")
HIDDEN_FILES = (".lock*", ".ended.*", ".synced.*")

PlanT = TypeVar("PlanT", bound=Stored)


class Stop(Stored):
    """Why the job last stopped before it was finished, as `stop.json` holds it."""

    message: str
    exit_code: int


class Job(ABC, Generic[PlanT]):
    """A job is divided into numbered units, such as runs. A finished unit is never repeated.

    A new kind sets the class variables, writes `draft` and the abstract methods, and is
    registered in `jobs.kinds`. The other methods have defaults that suit a `JobPlan`.
    """

    kind: ClassVar[str]  # its name in messages and in `status --json`
    unit: ClassVar[str] = "unit"  # what messages call a unit; methods take a unit's index
    plan_name: ClassVar[str]
    plan_type: type[PlanT]
    own_files: ClassVar[Sequence[str]] = ("result.json",)  # glob patterns of what it writes
    has_independent_units: ClassVar[bool] = False  # whether they can be a Slurm job array

    def __init__(self, path: Path, draft: PlanT | None = None) -> None:
        """Open the job in `path` or, given a `draft` of its plan, one that is not yet created."""
        self.path, self.draft_plan = path.absolute(), draft
        self.accepts_changes = False  # set by --accept-changes
        self.plan_file = self.path / self.plan_name
        self.amendment_file = self.path / "amendment.json"
        self.cancel_file = self.path / "cancel"
        self.stop_file = self.path / "stop.json"
        self.submission_file = self.path / "job.json"
        self.driver_log = self.path / DRIVER_LOG

    # Planning

    @classmethod
    def draft(cls, request: Request) -> "Job[Any]":
        """Compose and check a new job, without fetching, starting or writing anything."""
        raise NotImplementedError(f"No command starts a {cls.kind} directly.")

    def prepare(self) -> None:
        """Complete `draft_plan` with whatever a dry run must not do, such as fetching data."""

    def trial_pool(self, *, is_submitted: bool) -> NodePool | None:
        """Nodes on which to check the job before its folder is created or it joins a queue."""
        return None

    @property
    def plan(self) -> PlanT:
        return self.draft_plan or self.frozen_plan

    @cached_property
    def frozen_plan(self) -> PlanT:
        return self.plan_type.load(self.plan_file)

    @property
    def command(self) -> str:
        """The `trainbench` command that starts this kind of job."""
        return self.kind

    @property
    def name(self) -> str:
        """What the scheduler's queue calls the job."""
        return self.command

    @property
    def store(self) -> str | None:
        """The URI of the tracking store, or None if the job is not tracked."""
        return cast(Origin, self.plan).store

    def heading(self) -> str:
        """What the job is going to do, in a line or two."""
        resources = self.resources
        size = f"{resources.nodes} x {resources.local_ranks} ranks on {resources.device}"
        return f"{self.name}: {plural(self.total, self.unit)}, {size}"

    def warnings(self) -> list[str]:
        """What the user should know before the job starts."""
        return []

    def estimates(self) -> list[str]:
        """What a dry run adds to the heading, such as the memory that the job will need."""
        return []

    def resolved_configs(self) -> list[dict[str, object]]:
        """What a dry run prints where there is no batch script."""
        return [cast(JobPlan, self.plan).config.model_dump(mode="json")]

    # Resources

    @property
    def resources(self) -> Resources:
        """The nodes to ask for, with any launcher settings that `resume` has changed."""
        return self.amendment().applied_to(cast(JobPlan, self.plan).config.resources)

    @property
    def datasets(self) -> list[Prepared]:
        """The data that a launcher must take along if the nodes share no file system."""
        return []

    @property
    def launcher(self) -> Launcher:
        return launcher_of(self.resources)

    @cached_property
    def pool(self) -> NodePool:
        """The nodes on which `run_unit` works. They start when they are first used."""
        return NodePool(self.resources, getattr(self.plan, "sources", None))

    def driver(self) -> Driver:
        flags = ["--accept-changes"] if self.accepts_changes else []
        can_be_array = self.has_independent_units and not self.draft_plan
        units = self.remaining() if can_be_array else []
        return Driver(self.name, self.path, flags, units, self.datasets)

    # The work

    @property
    @abstractmethod
    def total(self) -> int:
        """The number of units."""

    @abstractmethod
    def remaining(self) -> list[int]:
        """The units still to do, in order, as the files in the folder show."""

    @abstractmethod
    def run_unit(self, unit: int) -> None:
        """Make one attempt at a unit. After an InfrastructureError it is tried on fresh agents."""

    def unit_name(self, unit: int) -> str:
        return f"{self.unit.capitalize()} {unit}"

    def unit_failed(self, unit: int, error: TrainbenchError) -> None:
        """Called when a unit has failed for good. If this returns, the next unit is started."""
        raise error

    def recover(self) -> None:
        """Tidy up after a driver that may have been killed."""

    def reopen(self) -> None:
        """Put the units that failed for good back among the remaining ones."""

    def gives_up_failed_nodes(self, message: str) -> bool:
        """Whether the job will go on without nodes that have failed with this error message."""
        return False

    def may_restart(self, restarts: int) -> bool:
        """Whether to requeue at the time limit. This is capped, as a unit may never fit into it."""
        return restarts < self.total * self.resources.launcher.retries

    # Progress

    @property
    def done(self) -> int:
        return self.total - len(self.remaining())

    def progress(self) -> str:
        return f"{self.done} of {plural(self.total, self.unit)}"

    def activity(self) -> tuple[str, str]:
        """For `status`: how far the running job is, and what it is doing right now."""
        return f"{self.progress()} done", ""

    def display(self) -> Display:
        return ProgressLines(self)

    def resume_advice(self) -> str:
        return ""

    # The result

    def has_result(self) -> bool:
        """Whether anything has been measured yet."""
        return self.done > 0

    def is_begun(self) -> bool:
        """Whether the folder holds anything worth keeping."""
        return self.has_result()

    @abstractmethod
    def result(self) -> Stored:
        """The result so far, computed from the files in the folder."""

    @abstractmethod
    def document(self) -> Document:
        """The result for people, from which the terminal output and every report are rendered."""

    @abstractmethod
    def record(self) -> Record:
        """The result for MLflow."""

    def save_result(self) -> Stored:
        result = self.result()
        result.save(self.path / "result.json")
        return result

    def finish(self) -> None:
        """Write the files that follow from a finished job's result. This may be called twice."""

    def exit_code(self) -> int:
        """The exit code of a finished job."""
        return int(self.document().plain_tone == "invalid")

    # The folder

    def check_unused(self) -> None:
        if existing := kind_at(self.path):
            raise BadInput(
                f"{self.path} already holds a job ({existing.kind}). Continue it with `trainbench "
                f"resume {self.path}`, or choose another out=."
            )
        names = (*self.own_files, *LIFE_CYCLE_FILES)
        if taken := next((path for name in names for path in self.path.glob(name)), None):
            raise BadInput(f"{taken} would be overwritten. Choose another out=.")
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir():
            raise BadInput(f"{nearest} is a file. Choose a folder as out=.")

    def create(self) -> Self:
        """Claim the folder, and freeze the draft there."""
        assert self.draft_plan
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with owning(self.lock(), f"{self.path} is already in use. Choose another out=."):
                self.check_unused()
                self.draft_plan.save(self.plan_file)
        except PermissionError as error:
            raise BadInput(f"You cannot write to {self.path}. Choose another out=.") from error
        self.draft_plan = None
        vars(self).pop("frozen_plan", None)
        return self

    def discard_if_untried(self) -> None:
        """Remove a job that measured nothing, so that a corrected command can use its folder."""
        if self.is_begun() or self.is_driven():
            return
        for pattern in (self.plan_name, *self.own_files, *LIFE_CYCLE_FILES, *HIDDEN_FILES):
            for path in list(self.path.glob(pattern)):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        with suppress(OSError):  # the folder stays if it has files of the user's
            self.path.rmdir()

    def amendment(self) -> Amendment:
        return Amendment.load(self.amendment_file) if self.amendment_file.exists() else Amendment()

    def amend(self, overrides: Sequence[str]) -> None:
        amendment = self.amendment().with_overrides(overrides)
        amendment.applied_to(self.resources)  # refuses bad values before they are stored
        amendment.save(self.amendment_file)

    def last_stop(self) -> Stop | None:
        return Stop.load(self.stop_file) if self.stop_file.exists() else None

    def note_stop(self, error: TrainbenchError) -> None:
        with suppress(OSError):  # the error may be that the disk is full
            Stop(message=str(error), exit_code=error.exit_code).save(self.stop_file)

    def lock(self) -> Path:
        return self.path / ".lock"

    def is_driven(self) -> bool:
        """Whether any process is doing the job's work right now."""
        return is_owned(self.lock())

    @property
    def busy_message(self) -> str:
        return f"{self.path} is being run by another process. See `trainbench status {self.path}`."


class ProgressLines(Display):
    """Prints a line whenever another unit is done."""

    def __init__(self, job: Job[PlanT]) -> None:
        super().__init__()
        self._progress, self._shown = job.progress, job.progress()

    def refresh(self) -> None:
        if (progress := self._progress()) != self._shown:
            self._shown = progress
            self._say(f"{progress} done")
