"""Writes, submits and watches the batch job in which a driver runs."""

import logging
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from trainbench.config.launcher import Resources
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.files import bundled
from trainbench.launch.launcher import QueueState, Submission
from trainbench.launch.slurm.srun import SETUP_DONE, settings_of

COMMAND_TIMEOUT_S = 60
ENDED = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY"}
ENDED |= {"BOOT_FAIL", "DEADLINE", "SPECIAL_EXIT"}
# Pending reasons that say the request itself is over a limit, so that waiting will not help.
UNSCHEDULABLE = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|AccountNotAllowed"
    r"|QOSNotAllowed|DependencyNeverSatisfied|(QOS|Assoc)(Max\w+Per(Job|Node)\w*|Min\w+)"
)
# The option of the script that each variable would override, where the two names differ.
OPTION_OF_VARIABLE = {
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_NO_REQUEUE": "requeue",
    "SBATCH_REQUEUE": "no-requeue",
    "SBATCH_ERROR": "output",
}
UNREACHABLE = re.compile(r"contact slurm controller|timed out|temporarily|Socket|DNS SRV|config")
UNUSABLE_NODE = re.compile(r"down|drain|fail|inval|\*")

logger = logging.getLogger(__name__)


def render(
    resources: Resources,
    name: str,
    command: str,
    output: Path | None = None,
    array: Sequence[int] = (),
) -> str:
    """A batch script that runs a shell `command`, once for each index in `array` if given."""
    import jinja2

    slurm = settings_of(resources)
    gpus = ":".join(filter(None, ["gpu", slurm.gpu_type, str(slurm.gpus_per_node)]))
    options = {
        "job-name": f"trainbench-{name}",
        "nodes": resources.nodes,
        "cpus-per-task": slurm.cpus_per_node
        or (None if slurm.exclusive else resources.local_ranks),
        "gres": gpus if slurm.gpus_per_node else None,
        "mem": slurm.memory,
        "array": _ranges(array) or None,
        "output": output and str(output).replace("%", "%%"),
    } | slurm.model_dump(
        include={"partition", "account", "qos", "time", "constraint", "nodelist", "exclude"}
    )
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(bundled("slurm")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"directive": _directive, "shell": shlex.quote}
    return templates.get_template("series.sbatch.j2").render(
        options={name: value for name, value in options.items() if value is not None},
        slurm=slurm,
        setup_done=SETUP_DONE,
        command=command,
    )


def _directive(value: object) -> str:
    """Quote a value for sbatch's parser, which expands nothing but does read # and quotes."""
    text = str(value)
    if re.fullmatch(r"[\w@%+=:,./\[\]-]+", text):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _ranges(numbers: Sequence[int]) -> str:
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def submit(script: str, path: Path | None = None) -> Submission:
    """Submit the script saved at `path`. Without a path, only ask whether Slurm would take it."""
    done = _slurm(["sbatch", *(["--parsable", str(path)] if path else ["--test-only"])], script)
    if done.returncode:
        reason = " ".join(done.stderr.replace("sbatch: error: ", "").split())
        if UNREACHABLE.search(reason) and "node configuration" not in reason:
            raise InfrastructureError(f"Cannot reach Slurm: {reason}")
        raise BadInput(
            f"Slurm refuses the job: {reason}. Check nodes= and the launcher's settings."
        )
    number, _, cluster = done.stdout.strip().partition(";")
    return Submission(kind="slurm", id=number, where=str(path), cluster=cluster or None)


def queued_job_of(path: Path) -> Submission | None:
    """The user's pending or running job whose script is `path`, if squeue lists one."""
    listed = _slurm(["squeue", "-h", f"--user={os.getuid()}", "--states=PD,R,CF", "-o", "%F|%o"])
    ids = [line.split("|")[0] for line in listed.stdout.splitlines() if line.endswith(f"|{path}")]
    return Submission(kind="slurm", id=ids[0], where=str(path)) if ids else None


def state_of(job: Submission, nodes: int) -> QueueState:
    """Ask squeue, since accounting may be off. A job that squeue has forgotten has ended."""
    try:
        done = _slurm(
            ["squeue", "-h", "--states=all", f"--jobs={job.id}", "-o", "%T|%P|%r|%o"], job=job
        )
    except BadInput:
        return QueueState(active=False, text="there is no Slurm on this machine")
    except InfrastructureError as error:
        return QueueState(active=True, text=str(error), unknown=True)
    if done.returncode and "Invalid job id" not in done.stderr:
        return QueueState(
            active=True, text=f"Slurm does not answer: {done.stderr.strip()}", unknown=True
        )
    # Ids are reused, so keep only the rows that end in the path of our script (`job.where`).
    rows = [line.split("|", 3) for line in done.stdout.splitlines() if line.endswith(job.where)]
    live = sorted((row for row in rows if row[0] not in ENDED), key=lambda row: row[0] == "PENDING")
    if not live:
        ending = f"ended as {rows[-1][0]}" if rows else "has ended"
        return QueueState(active=False, text=f"job {job.id} {ending}")
    state, partition, reason, _ = live[0]
    if state != "PENDING":
        return QueueState(active=True, text=f"job {job.id} is {state.lower()}")
    text = f"job {job.id} is pending" + ("" if reason == "None" else f": {reason}")
    if (usable := _usable_nodes(job, partition, reason)) is not None and usable < nodes:
        text += f"; {partition} has {usable} usable nodes of the {nodes} needed"
        return QueueState(active=True, text=text, waiting=True, blocked=True)
    return QueueState(
        active=True, text=text, waiting=True, unschedulable=bool(UNSCHEDULABLE.match(reason))
    )


def _usable_nodes(job: Submission, partition: str, reason: str) -> int | None:
    """How many of the partition's nodes are usable, or None if all of them are."""
    if reason in ("None", "Priority"):
        return None
    listed = _slurm(
        ["sinfo", "-h", "-N", f"--partition={partition}", "-o", "%N %T"], job=job
    ).stdout
    states = dict(line.split(None, 1) for line in listed.splitlines() if "CLUSTER:" not in line)
    usable = sum(not UNUSABLE_NODE.search(state) for state in states.values())
    return usable if usable < len(states) else None


def cancel(job: Submission) -> None:
    _slurm(["scancel", job.id], job=job)


def requeue_this_job() -> bool:
    return _slurm(["scontrol", "requeue", _this_job()]).returncode == 0


def _this_job() -> str:
    # The last task of an array has the array's own id, which would mean all of its tasks.
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array else os.environ["SLURM_JOB_ID"]


def _slurm_environment(script: str) -> dict[str, str]:
    """Our environment, without variables that override the script or hide jobs from squeue."""
    script_options = set(
        re.findall(r"--([\w-]+)", "".join(re.findall(r"(?m)^#SBATCH.*\n", script)))
    )
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
        and not (script and name == "SBATCH_WAIT")  # sbatch would block until the job ends
        and not (name.startswith("SBATCH_") and _option_of(name) in script_options)
    }


def _option_of(variable: str) -> str:
    return OPTION_OF_VARIABLE.get(
        variable, variable.removeprefix("SBATCH_").lower().replace("_", "-")
    )


def _slurm(
    command: list[str], script: str = "", job: Submission | None = None
) -> subprocess.CompletedProcess[str]:
    env = _slurm_environment(script) | (
        {"SLURM_CLUSTERS": job.cluster} if job and job.cluster else {}
    )
    logger.debug("Running %s", shlex.join(command))
    try:
        return subprocess.run(
            command,
            input=script,
            capture_output=True,
            text=True,
            timeout=COMMAND_TIMEOUT_S,
            env=env,
        )
    except FileNotFoundError as error:
        raise BadInput(
            f"{command[0]} is not on the PATH. Run this on a Slurm login node."
        ) from error
    except subprocess.TimeoutExpired as error:
        raise InfrastructureError(
            f"Slurm's {command[0]} gave no answer in {COMMAND_TIMEOUT_S} s."
        ) from error
