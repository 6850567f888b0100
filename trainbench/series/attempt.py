"""The record of one try at a run, and of the system that it ran on."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import ClassVar, Literal

from pydantic import Field

from trainbench.config.identity import Difference
from trainbench.core.models import Frozen, Stored
from trainbench.launch.hardware import SETTINGS, System

Outcome = Literal["running", "finished", "failed", "interrupted"]
BEFORE_THE_STOP = "A rank failed before run_stop arrived, so it may not have done its share."


class Reads(Frozen):
    """What the nodes saw of the user's files during an attempt. The plan's own are left out."""

    files: dict[str, str]  # the fingerprint of each file that was read
    written: list[str]  # by the command or by a person, which is not known
    outputs: list[str]  # written by the command
    added: list[str]  # read, and newer than the series' first run
    missing: list[str]  # read by every earlier run, and gone when this one started
    is_complete: bool


class Attempt(Stored):
    newest_format: ClassVar[int] = 2
    format: int = 2
    run: int
    number: int  # from 1
    series: str | None = None  # the id of its plan
    plan_digest: str | None = None  # of the parts of the plan that decide the score
    started: datetime = Field(default_factory=lambda: datetime.now(UTC))
    outcome: Outcome = "running"
    reason: str | None = None
    hosts: list[str] = Field(default_factory=list)
    system: System | None = None
    files: dict[str, str] = Field(default_factory=dict)  # the user's, as the nodes found them
    reads: Reads | None = None  # None if the nodes were not watched to the end
    details: dict[str, str] = Field(default_factory=dict)  # of the first node; these may vary
    log_digest: str | None = None  # of its MLLOG, once it has finished

    @property
    def name(self) -> str:
        return f"{self.run}.{self.number}"

    def system_changes(self, earlier: "Attempt") -> list[Difference]:
        if not (self.system and earlier.system):
            return []
        if min(self.format, earlier.format) > 1:
            return self.system.differences(earlier.system)
        ours, theirs = (one._as_in_format_1() for one in (self, earlier))
        return ours.differences(theirs)

    def _as_in_format_1(self) -> System:
        """That format has the first node's settings, in `details`, and of the variables NCCL's."""
        assert self.system
        known = (key for key in self.details if key in SETTINGS or key.startswith("NCCL_"))
        settings = {key: self.details[key] for key in known}
        return self.system.replace(software=self.system.software | self.files, settings=settings)


def finished(attempts: Iterable[Attempt]) -> list[Attempt]:
    """Those that gave a run its log, in the order in which they started."""
    found = (one for one in attempts if one.outcome == "finished" and one.system)
    return sorted(found, key=lambda attempt: attempt.started)


def systems_of(attempts: Iterable[Attempt]) -> list[System]:
    return [one.system for one in finished(attempts) if one.system]


def facts_of(attempts: Iterable[Attempt]) -> dict[str, str]:
    """All that the last one to finish recorded of its nodes."""
    for one in reversed(finished(attempts)):
        assert one.system
        return one.details | one.system.facts | one.files | {"hosts": " ".join(one.hosts)}
    return {}
