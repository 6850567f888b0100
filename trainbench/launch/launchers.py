"""What every launcher module offers."""

from collections.abc import Mapping
from importlib import import_module
from typing import Protocol, cast

from trainbench.config.schema import Config
from trainbench.launch.link import Link


class LauncherModule(Protocol):
    def count_gpus(self, config: Config, *, ask: bool) -> int:
        """Per node, as far as is known before any node is held. `ask` allows a network call."""

    def connect(self, config: Config, env: Mapping[str, str]) -> Link:
        """Start one agent on each node, with these variables added to its environment."""


def launcher_of(config: Config) -> LauncherModule:
    return cast(LauncherModule, import_module(f"trainbench.launch.{config.launcher.kind}"))
