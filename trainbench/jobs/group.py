"""A job that is made of other jobs, such as a suite of series."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from trainbench.config.launcher import Local, Resources
from trainbench.core.errors import BadInput
from trainbench.core.locks import owning
from trainbench.jobs.job import Job, PlanT
from trainbench.jobs.kinds import kind_at
from trainbench.report.terminal import show
from trainbench.tracking.record import Record

MemberT = TypeVar("MemberT", bound=Job[Any])


class Group(Job[PlanT], Generic[PlanT, MemberT]):
    """A job whose units are whole jobs, its members. Each has a subfolder, and they run in turn.

    Each member queues, retries and publishes on its own, so the group needs no nodes itself.
    """

    member_type: type[MemberT]
    stops_at_first_failure: ClassVar[bool] = False

    def __init__(
        self, path: Path, draft: PlanT | None = None, members: Sequence[MemberT] = ()
    ) -> None:
        super().__init__(path, draft)
        if members:
            self.members = list(members)

    @abstractmethod
    def member_names(self) -> list[str]:
        """The names of the members' folders, as the plan lists them."""

    @cached_property
    def members(self) -> list[MemberT]:
        return [self.member_type(self.path / name) for name in self.member_names()]

    def existing_members(self) -> list[MemberT]:
        return [member for member in self.members if member.plan_file.exists()]

    def prepare(self) -> None:
        for member in self.members:
            if member.draft_plan:
                member.prepare()

    @property
    def store(self) -> str | None:
        return next((member.store for member in self.existing_members()), None)

    def heading(self) -> str:
        return "\n".join(member.heading() for member in self.members)

    def estimates(self) -> list[str]:
        return [
            f"{member.path.name}: {text}" for member in self.members for text in member.estimates()
        ]

    def resolved_configs(self) -> list[dict[str, object]]:
        return [config for member in self.members for config in member.resolved_configs()]

    def warnings(self) -> list[str]:
        named = ((member.path.name, text) for member in self.members for text in member.warnings())
        return [f"{name}: {text}" for name, text in named]

    @property
    def resources(self) -> Resources:
        return Resources(launcher=Local(kind="local"))

    @property
    def total(self) -> int:
        return len(self.members)

    def remaining(self) -> list[int]:
        members = enumerate(self.members)
        return [
            index
            for index, member in members
            if not member.plan_file.exists() or member.remaining()
        ]

    def run_unit(self, unit: int) -> None:
        raise AssertionError("The life cycle runs each member as a job of its own.")

    def member_finished(self, member: MemberT) -> None:
        """Called before the next member starts. Raise an error to stop the group."""
        show(member.document())

    def activity(self) -> tuple[str, str]:
        running = (member for member in self.existing_members() if member.is_driven())
        lines = [f"{member.path.name}: {member.activity()[0]}" for member in running]
        return f"{self.progress()} done", "\n".join(lines)

    def has_result(self) -> bool:
        return any(member.has_result() for member in self.existing_members())

    def is_begun(self) -> bool:
        return any(member.is_begun() for member in self.existing_members())

    def record(self) -> Record:
        """MLflow gets the members as runs of their own, and no run for the group."""
        children = [member.record() for member in self.existing_members() if member.has_result()]
        return Record(self.path.name, self.path.name, children=children)

    def exit_code(self) -> int:
        return max(member.exit_code() for member in self.members)

    def check_unused(self) -> None:
        """Allow the folder to hold this kind of group, so that repeating a command continues it."""
        if kind_at(self.path) is not type(self):
            super().check_unused()
        for member in self.members:
            if member.draft_plan and not member.plan_file.exists():
                member.check_unused()

    def create(self) -> Self:
        super().create()
        with owning(self.lock(), self.busy_message):
            for member in self.members:
                if member.draft_plan:
                    if member.plan_file.exists():
                        self.member_type(member.path).discard_if_untried()
                    member.create()
        return self

    def discard_if_untried(self) -> None:
        if not self.is_begun():
            for member in self.existing_members():
                member.discard_if_untried()
        super().discard_if_untried()

    def amend(self, overrides: Sequence[str]) -> None:
        for member in self.existing_members():
            member.amend(overrides)

    def reopen(self) -> None:
        for member in self.existing_members():
            member.reopen()

    def check_complete(self) -> None:
        for member in self.members:
            if not member.plan_file.exists():
                raise BadInput(
                    f"{member.path} has no plan. Give the command that started the {self.kind} "
                    f"again, with out={self.path}."
                )


def without_groups(jobs: Iterable[Job[Any]]) -> Iterator[Job[Any]]:
    """The same jobs, with each group replaced by its members."""
    for job in jobs:
        yield from job.existing_members() if isinstance(job, Group) else [job]
