"""Launcher settings that `resume` may change, because no time depends on them."""

from collections.abc import Sequence

from pydantic import Field

from trainbench.config.schema import Config
from trainbench.core.command_line import split
from trainbench.core.errors import BadInput
from trainbench.core.models import Stored

CHANGEABLE = ["time", "partition", "account", "qos", "constraint", "nodelist", "exclude", "array"]
CHANGEABLE += ["address", "placement_s", "retries", "start_s", "silence_s", "stall_s"]
CHANGEABLE += ["min_busbw"]


class Amendment(Stored):
    launcher: dict[str, str | None] = Field(default_factory=dict)

    def with_overrides(self, overrides: Sequence[str]) -> "Amendment":
        changes = dict(self.launcher)
        for override in overrides:
            key, value = split(override)
            if key not in [f"launcher.{name}" for name in CHANGEABLE] or not value:
                raise BadInput(
                    f"The plan is frozen, so resume cannot take {key}. It takes KEY=VALUE for "
                    f"launcher.{{{','.join(CHANGEABLE)}}}."
                )
            changes[key.removeprefix("launcher.")] = None if value == "null" else value
        return Amendment(launcher=changes)

    def applied_to(self, config: Config) -> Config:
        if not self.launcher:
            return config
        from trainbench.config.compose import validated  # Hydra is slow to import

        tree = config.model_dump()
        return validated(Config, tree | {"launcher": tree["launcher"] | self.launcher})
