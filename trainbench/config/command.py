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
    run: Annotated[Words, Field(min_length=1)]
    per: Literal["rank", "node", "task"] = "rank"  # task: one srun of its own, as MPI needs
    workdir: Path = Path()
    env: Environment = Field(default_factory=dict)
    env_file: Path | None = None  # read into env when composing
    seed_variable: Variable = "SEED"
    time_limit_s: PositiveFloat | None = None
    linger_s: PositiveFloat = 600  # after run_stop, since the last MLLOG line
    replay: bool = False  # the command prints recorded logs, so their timestamps are not checked
    outputs: list[str] = Field(default_factory=list)  # patterns of the files that it writes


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
