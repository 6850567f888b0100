"""A user's own training command, and the variables that it takes from a shell file."""

import os
import subprocess
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from trainbench.config.launcher import Environment, Variable, Words
from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen
from trainbench.core.redaction import redact

SOURCE_S = 30
SHELL_NOISE = {"_", "PWD", "OLDPWD", "SHLVL"}


class Command(Frozen):
    run: Annotated[Words, Field(min_length=1)] = Field(
        description="The command, as a string or a list of words."
    )
    per: Literal["rank", "node", "task"] = Field(
        "rank", description="Start it once per rank, once per node, or as an `srun` step for MPI."
    )
    workdir: Path = Field(Path(), description="Where it runs, relative to the config folder.")
    env: Environment = Field(default_factory=dict, description="Its environment variables.")
    env_file: Path | None = Field(None, description="A shell file that sets more variables.")
    seed_variable: Variable = Field("SEED", description="The variable that gets the run's seed.")
    time_limit_s: PositiveFloat | None = Field(
        None, description="The time limit of one run, including initialisation."
    )
    linger_s: PositiveFloat = Field(
        600, description="How long it may go on after `run_stop` without logging."
    )
    replay: bool = Field(
        False, description="Whether it prints recorded logs, whose timestamps are not checked."
    )
    outputs: list[str] = Field(
        default_factory=list, description="Patterns of the files that it writes."
    )


def variables_of(path: Path, given: dict[str, str]) -> dict[str, str]:
    """What a file such as config_DGXH100.sh sets, with defaults that the user's shell overrides."""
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
    # From a bare environment, names show up whose value the shell happens to hold already.
    bare: dict[str, str] = {name: before[name] for name in ("PATH", "HOME") if name in before}
    names = _sourced(path, bare, strict=False).keys() - bare.keys()
    return {
        name: value
        for name, value in sorted(after.items())
        if (name in names or before.get(name) != value)
        and name.isidentifier()
        and name not in SHELL_NOISE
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
            timeout=SOURCE_S,
        )
    except subprocess.TimeoutExpired as error:
        raise BadInput(f"Sourcing {path} took over {SOURCE_S} s.") from error
    # Bash carries on after a syntax error or a missing file, with half the variables set.
    complaints = [line for line in done.stderr.splitlines() if ": line " in line]
    if strict and (complaints or not done.stdout):
        reason = complaints[0] if complaints else done.stderr.strip() or "it calls exit"
        raise BadInput(redact(f"Cannot source {path}: {reason}"))
    return dict(entry.split("=", 1) for entry in done.stdout.split("\0") if "=" in entry)
