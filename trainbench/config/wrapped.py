"""Completing and checking a benchmark that wraps a command, before it joins any queue."""

import os
import subprocess
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Any

from trainbench.config.benchmark import Wrapped
from trainbench.config.launcher import Local, Slurm
from trainbench.config.ruleset import check_open_target, check_values, follow_ruleset
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.files import expanded
from trainbench.core.redaction import redact
from trainbench.rules.official import ruled_keys, target_of

# Submitters' config files state the job's size in these variables.
SIZE_VARIABLES = {"DGXNNODES": "nodes", "DGXNGPU": "procs_per_node"}
SET_BY_BASH = {"_", "PWD", "OLDPWD", "SHLVL"}
SOURCE_TIMEOUT_S = 30


def complete_wrapped(
    benchmark: dict[str, Any], tree: dict[str, Any], config_dir: Path, overridden: Collection[str]
) -> None:
    """Fill in, before validation, what the rules and the env_file supply."""
    if not isinstance(benchmark["command"], dict):
        benchmark["command"] = {"run": benchmark["command"]}
    command = benchmark["command"]
    for key in ("workdir", "env_file"):
        base = Path.cwd() if f"benchmark.command.{key}" in overridden else config_dir.absolute()
        if command.get(key) or key == "workdir":
            command[key] = base / expanded(command.get(key) or ".")
    stated = command.get("env") or {}
    if command.get("env_file") and isinstance(stated, dict):
        given = {name: str(value) for name, value in stated.items() if value is not None}
        sourced = _variables_of(command["env_file"], given)
        if unset := sourced.keys() & (stated.keys() - given.keys() - os.environ.keys()):
            raise BadInput(
                f"{min(unset)} is null, so it comes from your shell, where it is not set."
            )
        command["env"] = sourced | stated
    variables = command.get("env") if isinstance(command.get("env"), dict) else {}
    for variable in SIZE_VARIABLES.keys() & variables.keys():
        tree.setdefault(SIZE_VARIABLES[variable], variables[variable])
    if tree.get("device") == "cpu":  # otherwise a command sees whatever GPUs its nodes have
        command["env"] = {"CUDA_VISIBLE_DEVICES": ""} | variables
    if isinstance(values := benchmark.get("hyperparameters"), dict):
        benchmark["hyperparameters"] = {k: _expanded(k, v, variables) for k, v in values.items()}
        if "global_batch_size" in values:
            size = benchmark["hyperparameters"].pop("global_batch_size")
            benchmark.setdefault("global_batch_size", size)
    if benchmark.get("ruleset"):
        follow_ruleset(benchmark)


def _variables_of(path: Path, given: dict[str, str]) -> dict[str, str]:
    """The variables that a file such as config_DGXH100.sh sets when bash sources it."""
    if not path.is_file():
        raise BadInput(f"The env_file {path} does not exist.")
    content = path.read_bytes()
    if b"\r" in content or content.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise BadInput(
            f"{path} has Windows line ends or a byte order mark, which bash would take into the "
            "values. Save it as plain UTF-8 with Unix line ends."
        )
    before = {**os.environ, **given}
    after = _sourced(path, before)
    # Source it again in an empty environment, to find variables that already had the same value.
    empty_env: dict[str, str] = {name: before[name] for name in ("PATH", "HOME") if name in before}
    names = _sourced(path, empty_env, strict=False).keys() - empty_env.keys()
    return {
        name: value
        for name, value in sorted(after.items())
        if (name in names or before.get(name) != value)
        and name.isidentifier()
        and name not in SET_BY_BASH
    }


def _sourced(path: Path, env: dict[str, str], *, strict: bool = True) -> dict[str, str]:
    script = 'set -a; source "$0" >/dev/null; env -0'
    try:
        done = subprocess.run(
            ["bash", "-c", script, path],
            cwd=path.parent,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=SOURCE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired as error:
        raise BadInput(f"Sourcing {path} took over {SOURCE_TIMEOUT_S} s.") from error
    # Bash carries on after a syntax error or a missing file, with half the variables set.
    complaints = [line for line in done.stderr.splitlines() if ": line " in line]
    if strict and (complaints or not done.stdout):
        reason = complaints[0] if complaints else done.stderr.strip() or "it calls exit"
        raise BadInput(redact(f"Cannot source {path}: {reason}"))
    return dict(entry.split("=", 1) for entry in done.stdout.split("\0") if "=" in entry)


def _expanded(key: str, value: Any, variables: dict[str, Any]) -> Any:
    """A hyperparameter with its variables filled in, as a number if it is one."""
    if not isinstance(value, str):
        return value
    try:
        text = Template(value).substitute(variables)
    except (KeyError, ValueError) as error:
        raise BadInput(
            f"benchmark.hyperparameters.{key} is {value}, which neither the env_file nor "
            "command.env sets."
        ) from error
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def check_wrapped(config: Config, benchmark: Wrapped) -> None:
    command, launcher = benchmark.command, config.launcher
    for variable, key in SIZE_VARIABLES.items():
        if (stated := command.env.get(variable)) and stated != str(getattr(config, key)):
            raise BadInput(
                f"The command's {variable} is {stated}, and {key} is {getattr(config, key)}. "
                f"Drop {key}=, or use the config file of that size."
            )
    if command.per == "task" and not launcher.starts_tasks:
        raise BadInput("benchmark.command.per=task starts Slurm tasks. Use rank or node here.")
    if command.per == "job" and not isinstance(launcher, Local | Slurm):
        raise BadInput("benchmark.command.per=job needs launcher=slurm or launcher=local.")
    if command.per == "job" and (launcher.bind or getattr(launcher, "container", None)):
        raise BadInput(
            "With benchmark.command.per=job, the command starts its own containers and binds its "
            "own ranks. Use a launcher without `container` and `bind`."
        )
    if benchmark.ruleset:
        known = dict(benchmark.hyperparameters)
        if benchmark.division == "closed" and (unknown := known.keys() - ruled_keys()):
            key = min(unknown)
            raise BadInput(
                f"No rule knows the hyperparameter {key}.{did_you_mean(key, ruled_keys())}"
            )
        if benchmark.global_batch_size:
            known["global_batch_size"] = benchmark.global_batch_size
        check_values(benchmark.name, benchmark.ruleset, benchmark.division, known)
        official_target = target_of(benchmark.name, benchmark.ruleset)
        if benchmark.division == "open" and official_target:
            check_open_target(benchmark.name, benchmark.ruleset, official_target[1])
