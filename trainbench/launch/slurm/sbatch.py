"""Writes, submits and watches the batch job in which a driver runs."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trainbench.config.launcher import Resources
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.files import bundled
from trainbench.core.ranges import ranges
from trainbench.launch.launcher import QueueState, Submission
from trainbench.launch.slurm import allocation, commands
from trainbench.launch.slurm.request import JobRequest, settings_of
from trainbench.launch.slurm.srun import SETUP_DONE

UNKNOWN_ID = "?"  # stands for a job's id until sbatch has answered
ENDED = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY"}
ENDED |= {"BOOT_FAIL", "DEADLINE", "SPECIAL_EXIT"}
# Pending reasons that say the request itself is over a limit, so that waiting will not help.
UNSCHEDULABLE = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|AccountNotAllowed"
    r"|QOSNotAllowed|DependencyNeverSatisfied|(QOS|Assoc)(Max\w+Per(Job|Node)\w*|Min\w+)"
)
UNREACHABLE = re.compile(r"contact slurm controller|timed out|temporarily|Socket|DNS SRV|config")
UNUSABLE_NODE = re.compile(r"down|drain|fail|inval|\*")


def render(
    resources: Resources,
    name: str,
    command: str,
    output: Path | None = None,
    array: Sequence[int] = (),
    *,
    may_ask: bool = True,
) -> str:
    """A batch script that runs a shell `command`, once for each index in `array` if given."""
    import jinja2

    slurm = settings_of(resources)
    options = {
        "job-name": f"trainbench-{name}",
        "nodes": resources.nodes,
        **JobRequest(resources, may_ask=may_ask).options(),
        "array": ranges(array) or None,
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


def submit(script: str, path: Path | None = None) -> Submission:
    """Submit the script saved at `path`. Without a path, only ask whether Slurm would take it."""
    flags = ["--parsable", str(path)] if path else ["--test-only"]
    done = commands.run(["sbatch", *flags], script)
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
    """The user's unfinished job whose script is `path`. Raises if Slurm does not answer."""
    listed = commands.output_of(["squeue", "-h", f"--user={os.getuid()}", "-o", "%F|%o"])
    ids = [line.split("|")[0] for line in listed.splitlines() if line.endswith(f"|{path}")]
    return Submission(kind="slurm", id=ids[0], where=str(path)) if ids else None


def _confirmed(job: Submission) -> Submission | None:
    """The job with its id, or None if sbatch never answered and no such job is in the queue."""
    return queued_job_of(Path(job.where)) if job.id == UNKNOWN_ID else job


def state_of(submitted: Submission, nodes: int) -> QueueState:
    """Ask squeue, since accounting may be off. A job that squeue has forgotten has ended."""
    try:
        if not (job := _confirmed(submitted)):
            return QueueState(active=False, text="job has left the queue")
        squeue = ["squeue", "-h", "--states=all", f"--jobs={job.id}", "-o", "%T|%P|%r|%o"]
        done = commands.run(squeue, cluster=job.cluster)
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
        succeeded = {row[0] for row in rows} == {"COMPLETED"}
        return QueueState(active=False, text=f"job {job.id} {ending}", succeeded=succeeded)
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
    sinfo = ["sinfo", "-h", "-N", f"--partition={partition}", "-o", "%N %T"]
    listed = commands.run(sinfo, cluster=job.cluster).stdout
    states = dict(line.split(None, 1) for line in listed.splitlines() if "CLUSTER:" not in line)
    usable = sum(not UNUSABLE_NODE.search(state) for state in states.values())
    return usable if usable < len(states) else None


def cancel(submitted: Submission) -> None:
    with suppress(InfrastructureError):  # the caller asks again for as long as the job is active
        if job := _confirmed(submitted):
            commands.run(["scancel", job.id], cluster=job.cluster)


def requeue_this_job() -> bool:
    return commands.run(["scontrol", "requeue", allocation.job_id()]).returncode == 0
