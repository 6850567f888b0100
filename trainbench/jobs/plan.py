"""What the user asks for, what every plan records about that, and what `resume` may change."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import Field

from trainbench import __version__
from trainbench.config.folders import python_sources
from trainbench.config.launcher import JobConfig, Resources
from trainbench.core.command_line import split
from trainbench.core.errors import BadInput
from trainbench.core.files import expanded
from trainbench.core.models import Stored
from trainbench.core.redaction import redact
from trainbench.tracking.labels import Labels, commit_of, is_label
from trainbench.tracking.store import store_uri

# The launcher settings that `resume` may change, because no measurement depends on them.
AMENDABLE = (
    *("time", "partition", "account", "qos", "constraint", "nodelist", "exclude", "array"),
    *("address", "placement_s", "retries", "start_s", "silence_s", "stall_s", "min_busbw"),
)

ResourcesT = TypeVar("ResourcesT", bound=Resources)


@dataclass(frozen=True)
class Request:
    """The command line that asks for a job."""

    command: str
    overrides: list[str]  # without the labels
    config_dirs: list[Path]
    dry_run: bool = False
    labels: Labels = field(default_factory=Labels)

    @classmethod
    def of(
        cls,
        command: str,
        overrides: Sequence[str] | None,
        config_dirs: Sequence[Path | str] | None = None,
        *,
        dry_run: bool = False,
    ) -> Self:
        folders = [expanded(folder).absolute() for folder in config_dirs or []]
        settings = [word for word in overrides or [] if not is_label(word)]
        return cls(command, settings, folders, dry_run, Labels.from_overrides(overrides or []))

    @cached_property
    def sources(self) -> dict[str, str]:
        """The user's Python files, which are frozen into the plan."""
        return python_sources(self.config_dirs)

    def origin(self, *, tracking: bool, workdir: Path | None = None) -> dict[str, Any]:
        """The fields of `Origin` that come from the command line.

        The commit is that of a wrapped command's `workdir`, a config folder or the current folder.
        """
        code = filter(None, [workdir, *self.config_dirs, Path()])
        labels = self.labels.replace(commit=None if self.dry_run else commit_of(code))
        store = redact(store_uri(), []) if tracking else None
        return {
            "overrides": self.overrides,
            "config_dirs": self.config_dirs,
            "store": store,
            "labels": labels,
        }


class Origin(Stored):
    """The fields that every plan has: the job's id, and the command line that asked for it."""

    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    trainbench: str = __version__
    overrides: list[str] = Field(default_factory=list)
    config_dirs: list[Path] = Field(default_factory=list)
    store: str | None = None  # the tracking URI without its password, or None if not tracked
    labels: Labels = Field(default_factory=Labels)


class JobPlan(Origin):
    """The plan of a job that has one config."""

    config: JobConfig
    sources: dict[str, str] = Field(default_factory=dict)  # the user's Python files


class Amendment(Stored):
    """The launcher settings that `resume` has changed, as `amendment.json` holds them."""

    launcher: dict[str, str | None] = Field(default_factory=dict)

    def with_overrides(self, overrides: Sequence[str]) -> "Amendment":
        changes = dict(self.launcher)
        for override in overrides:
            key, value = split(override)
            if key not in [f"launcher.{name}" for name in AMENDABLE] or not value:
                raise BadInput(
                    f"The plan is frozen, so resume cannot take {key}. It takes KEY=VALUE for "
                    f"launcher.{{{','.join(AMENDABLE)}}}."
                )
            changes[key.removeprefix("launcher.")] = None if value == "null" else value
        return Amendment(launcher=changes)

    def applied_to(self, config: ResourcesT) -> ResourcesT:
        if not self.launcher:
            return config
        from trainbench.config.compose import validated  # Hydra is slow to import

        tree = config.resources.model_dump()
        changed = validated(Resources, tree | {"launcher": tree["launcher"] | self.launcher})
        return config.replace(launcher=changed.launcher)
