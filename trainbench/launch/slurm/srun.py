"""Starts commands on the nodes of the current Slurm allocation, with or without a container."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from queue import Empty

from trainbench.config.launcher import Resources, Slurm
from trainbench.core.redaction import redact, secrets_in
from trainbench.launch.link import Link, Lost, Poll
from trainbench.launch.nodes import POLL_S, Deadline, Failure, Listener, TimeLimit
from trainbench.launch.protocol import Task

SETUP_DONE = "TRAINBENCH_SETUP_DONE"  # our batch script sets this after `launcher.setup`
# These are unset, or an allocation made for one task per GPU would confine our one task per
# node to one GPU's share of that node.
PER_TASK_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_CPU_BIND",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_LABELIO",
    "SLURM_UNBUFFEREDIO",
)
# Runs inside the container, so it uses nothing but the shell. The first argument is the workdir.
WITH_TORCH_VARIABLES = """
export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID NODE_RANK=$SLURM_NODEID GROUP_RANK=$SLURM_NODEID
[ -d "$1" ] && cd "$1"
shift
exec "${@//\\{local_rank\\}/$LOCAL_RANK}" </dev/null 2>&1
"""
LABELLED = re.compile(r" *(\d+): (.*)", re.DOTALL)


def settings_of(resources: Resources) -> Slurm:
    assert isinstance(resources.launcher, Slurm)
    return resources.launcher


def on_every_node(
    resources: Resources, command: Sequence[str], env: Mapping[str, str], tasks: int = 1
) -> Link:
    slurm = settings_of(resources)
    srun = [
        "srun",
        f"--nodes={resources.nodes}",
        f"--ntasks={resources.nodes * tasks}",
        f"--ntasks-per-node={tasks}",
        "--whole",
        "--overlap",  # a step that lingers on a failed node must not block the next
        "--cpu-bind=none",
        "--kill-on-bad-exit=1",
        "--input=all",
        "--export=ALL",
        *slurm.srun,
        *command,
    ]
    if slurm.setup and SETUP_DONE not in os.environ:
        script = "{\n" + "\n".join(slurm.setup) + f"\n}} </dev/null >&2\nexec {shlex.join(srun)}"
        srun = ["bash", "-ec", script]
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(PER_TASK_VARIABLES)
    }
    return Link(srun, {**inherited, **env}, name="srun")


def container_prefix(resources: Resources) -> list[str]:
    """The words between srun's own flags and a command, which run it in the container."""
    if (container := settings_of(resources).container) is None:
        return []
    if container.runtime == "pyxis":
        mounts = [f"--container-mounts={','.join(container.mounts)}"] if container.mounts else []
        # A named container's image is imported once, and not for each step.
        name = f"--container-name=trainbench-{os.environ.get('SLURM_JOB_ID')}"
        return [f"--container-image={container.image}", name, *mounts, *container.flags]
    gpus = ["--nv"] if resources.device == "cuda" else []
    binds = [f"--bind={mount}" for mount in container.mounts]
    return ["apptainer", "exec", *gpus, *binds, *container.flags, container.image]


def run_as_tasks(
    resources: Resources, task: Task, listener: Listener, poll: Poll, is_late: Deadline
) -> None:
    """Run a command as a Slurm step of its own, which pyxis and MPI both need."""
    assert task.rendezvous
    env = task.env | {name: values[0] for name, values in task.node_env.items()}
    env |= {
        "MASTER_ADDR": task.rendezvous.address,
        "MASTER_PORT": str(task.rendezvous.port),
        "WORLD_SIZE": str(resources.nodes * task.processes),
        "LOCAL_WORLD_SIZE": str(task.processes),
        "NNODES": str(resources.nodes),
    }
    container = container_prefix(resources)
    shell = ["bash", "-c", WITH_TORCH_VARIABLES, "trainbench", str(task.workdir)]
    command = ["--label", *container, *shell, *task.prefix, *task.command]
    link = on_every_node(resources, command, env, task.processes)
    secrets = secrets_in({**os.environ, **env})
    try:
        while not is_late():
            poll()
            try:
                item = link.inbox.get(timeout=POLL_S)
            except Empty:
                continue
            if isinstance(item, Lost):
                if item.code:
                    raise Failure(redact(item.reason, secrets), item.code)
                return
            if labelled := LABELLED.match(redact(item.decode(errors="replace"), secrets)):
                listener(int(labelled[1]), labelled[2])
        raise TimeLimit
    finally:
        link.close(at_once=True)
