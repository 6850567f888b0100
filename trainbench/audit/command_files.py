"""Tells the files that a wrapped command needs from those that it writes, or never uses."""

import os
import re
from pathlib import Path

from trainbench.config.benchmark import Benchmark, Wrapped
from trainbench.config.file_kinds import is_script
from trainbench.config.named_files import searchable_text

SHELL_FILE = re.compile(r"[\w.+-]+\.sh\b")


def sourced_from(env_file: Path) -> list[Path]:
    """An env_file, and the shell files beside it that it names, directly or through others."""
    found = [env_file] if env_file.is_file() else []
    for path in found:  # the list grows as files are found
        names = SHELL_FILE.findall(path.read_text(errors="replace"))
        beside = dict.fromkeys(env_file.with_name(name) for name in names)
        found += [other for other in beside if other.is_file() and other not in found]
    return found


def output_folders(benchmark: Benchmark) -> list[Path]:
    """The folders that the command is told to write to, and that hold nothing but its outputs."""
    if not isinstance(benchmark, Wrapped):
        return []
    command = benchmark.command
    told = {*command.run, *command.env.values()}
    folders = (pattern.removesuffix("/*") for pattern in command.outputs if pattern[:1] == "/")
    needed = [command.workdir, *benchmark.pinned_files]
    return [
        Path(folder)
        for folder in folders
        if folder in told and not any(path.is_relative_to(folder) for path in needed)
    ]


def configs_of_other_systems(benchmark: Benchmark) -> set[Path]:
    """The config_*.sh that a reproduced submission has for its other results."""
    if not (isinstance(benchmark, Wrapped) and benchmark.published):
        return set()
    if benchmark.division != "closed":  # there, all of the files belong to the task's identity
        return set()
    command, pinned = benchmark.command, benchmark.pinned_files.keys()
    configs = {path for path in pinned if path.match("config_*.sh")}
    # A run script may build a config's name from a variable, such as DGXSYSTEM.
    values = [*command.run, *filter(None, command.env.values())]
    names = {name for value in values for name in (f"config_{value}.sh", value.split("/")[-1])}
    used = {path for path in configs if path.name in names}
    folders = {
        Path(os.path.normpath(command.workdir)),
        *(Path(word).parent for word in command.run),
    }
    used |= {path for path in pinned - configs if path.parent in folders and is_script(path)}
    names = {name for path in used for name in SHELL_FILE.findall(searchable_text(path))}
    used |= {path for path in configs if path.parent in folders and path.name in names}
    return configs - {sourced for path in used for sourced in sourced_from(path)}
