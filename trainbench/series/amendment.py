"""Launcher settings that `resume` may change, because no time depends on them."""

from collections.abc import Sequence

from pydantic import Field, ValidationError

from trainbench.config.problems import describe
from trainbench.config.schema import Config
from trainbench.errors import BadInput
from trainbench.models import Stored

CHANGEABLE = ["time", "partition", "account", "qos", "constraint", "nodelist", "exclude", "array"]
CHANGEABLE += ["address", "placement_s", "retries", "start_s", "silence_s", "stall_s"]


class Amendment(Stored):
    launcher: dict[str, str | None] = Field(default_factory=dict)

    def with_overrides(self, overrides: Sequence[str]) -> "Amendment":
        changes = dict(self.launcher)
        for override in overrides:
            key, _, value = override.lstrip("+").partition("=")
            if key not in [f"launcher.{name}" for name in CHANGEABLE] or not value:
                raise BadInput(
                    f"A series keeps its plan, so resume cannot take {key}. It takes KEY=VALUE for "
                    f"launcher.{{{','.join(CHANGEABLE)}}}."
                )
            changes[key.removeprefix("launcher.")] = None if value == "null" else value
        return Amendment(launcher=changes)

    def applied_to(self, config: Config) -> Config:
        tree = config.model_dump()
        try:
            return Config.model_validate(tree | {"launcher": tree["launcher"] | self.launcher})
        except ValidationError as error:
            raise BadInput(describe(error)) from None
