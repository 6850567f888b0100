"""What the user asked for, checked as far as that is possible without starting anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainbench.config.benchmark import BuiltIn, Wrapped
from trainbench.config.built_in import check_built_in
from trainbench.config.closed_division import check_closed_division
from trainbench.config.compose import compose
from trainbench.config.folders import python_sources
from trainbench.config.launcher import Local
from trainbench.config.schema import Config
from trainbench.config.wrapped import check_wrapped
from trainbench.core.command_line import given
from trainbench.core.errors import BadInput
from trainbench.core.files import expanded, out_folder
from trainbench.launch.launchers import launcher_of
from trainbench.tracking.store import store_uri


@dataclass(frozen=True)
class Request:
    config: Config
    overrides: list[str]
    config_dirs: list[Path]
    sources: dict[str, str]
    out: Path

    @property
    def store(self) -> str | None:
        return store_uri() if self.config.tracking else None


def request_from(
    overrides: Sequence[str] | None, config_dirs: Sequence[Path] | None, *, dry: bool = False
) -> Request:
    folders = [expanded(folder).absolute() for folder in config_dirs or []]
    config = compose(overrides or [], folders)
    config = config.placed(launcher_of(config).count_gpus(config, ask=not dry))
    if isinstance(config.benchmark, Wrapped):
        check_wrapped(config, config.benchmark)
    else:
        check_built_in(config)
        check_closed_division(config)
    out = out_folder(config.out, config.benchmark.name)
    return Request(config, list(overrides or []), folders, python_sources(folders), out)


def refuse_cpus_by_oversight(config: Config, overrides: Sequence[str]) -> None:
    is_full_size = isinstance(config.benchmark, BuiltIn) and config.benchmark.ruleset
    is_meant = given(overrides, "device") == "cpu" or isinstance(config.launcher, Local)
    if is_full_size and config.device == "cpu" and not is_meant:
        raise BadInput(
            f"{config.benchmark.name} would run on CPUs. Set launcher.gpus_per_node, or pass "
            "device=cpu if that is meant."
        )
