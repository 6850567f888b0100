"""Runs Slurm's client commands."""

import logging
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from trainbench.core.errors import BadInput, InfrastructureError

TIMEOUT_S = 60
CONFIG_FILES = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
# The option of the script that each variable would override, where the two names differ.
OPTION_OF_VARIABLE = {
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_NO_REQUEUE": "requeue",
    "SBATCH_REQUEUE": "no-requeue",
    "SBATCH_ERROR": "output",
}

logger = logging.getLogger(__name__)


def run(
    command: list[str], script: str = "", cluster: str | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a command with the batch `script` as its input, on one `cluster` of several."""
    env = _environment(script) | ({"SLURM_CLUSTERS": cluster} if cluster else {})
    logger.debug("Running %s", shlex.join(command))
    try:
        return subprocess.run(
            command, input=script, capture_output=True, text=True, timeout=TIMEOUT_S, env=env
        )
    except FileNotFoundError as error:
        raise BadInput(
            f"{command[0]} is not on the PATH. Run this on a Slurm login node."
        ) from error
    except subprocess.TimeoutExpired as error:
        raise InfrastructureError(
            f"Slurm's {command[0]} gave no answer in {TIMEOUT_S} s."
        ) from error


def output_of(command: list[str], cluster: str | None = None) -> str:
    done = run(command, cluster=cluster)
    if done.returncode:
        raise InfrastructureError(f"Cannot reach Slurm: {' '.join(done.stderr.split())}")
    return done.stdout


def is_configured() -> bool:
    """Whether this machine has Slurm and its config. Without a config, Slurm searches DNS."""
    if not (sinfo := shutil.which("sinfo")):
        return False
    if chosen := os.environ.get("SLURM_CONF"):
        return Path(chosen).is_file()
    beside_programs = Path(sinfo).parent.parent / "etc/slurm.conf"
    return any(file.is_file() for file in (*map(Path, CONFIG_FILES), beside_programs))


def option_of(variable: str) -> str:
    """The option of sbatch that an SBATCH_* variable sets."""
    return OPTION_OF_VARIABLE.get(
        variable, variable.removeprefix("SBATCH_").lower().replace("_", "-")
    )


def _environment(script: str) -> dict[str, str]:
    """Our environment, without variables that override the script or hide jobs from squeue."""
    script_options = set(
        re.findall(r"--([\w-]+)", "".join(re.findall(r"(?m)^#SBATCH.*\n", script)))
    )
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
        and not (script and name == "SBATCH_WAIT")  # sbatch would block until the job ends
        and not (name.startswith("SBATCH_") and option_of(name) in script_options)
    }
