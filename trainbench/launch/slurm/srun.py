"""Starts commands on the nodes of the current Slurm allocation, with or without a container."""

import os
import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from functools import partial
from queue import Empty

from trainbench.config.launcher import Resources
from trainbench.launch.link import Link, Lost
from trainbench.launch.nodes import Deadline, Failure, Listener
from trainbench.launch.pool import NodePool
from trainbench.launch.protocol import Task
from trainbench.launch.slurm import allocation, containers
from trainbench.launch.slurm.request import GPU_OPTIONS, options_in, settings_of

SETUP_DONE = "TRAINBENCH_SETUP_DONE"  # our batch script sets this after `launcher.setup`
# Variables that start with these are unset, or an allocation made for one task per GPU would
# confine our one task per node to one GPU's share of that node.
PER_TASK_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPUS",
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
{ ulimit -Sl hard; ulimit -Sn hard; } 2>/dev/null
[ -d "$1" ] && cd "$1"
shift
exec "${@//\\{local_rank\\}/$LOCAL_RANK}" </dev/null 2>&1
"""
# Binds a task to the CPUs of its local rank. Its memory then comes from their NUMA node.
BIND = 'cpus=({}); taskset --pid --cpu-list "${{cpus[SLURM_LOCALID]}}" $$ >/dev/null\n'
MELLANOX_DEVICES = "MELLANOX_VISIBLE_DEVICES"  # the adapters that enroot puts into a container
MELLANOX_VERBS = "/sys/bus/pci/drivers/mlx?_core/*/infiniband_verbs"


def on_every_node(
    resources: Resources, command: Sequence[str], env: Mapping[str, str], tasks: int = 1
) -> Link:
    slurm = settings_of(resources)
    srun = [
        shutil.which("srun") or "srun",  # `env` may hold a PATH that is meant for a container
        f"--nodes={resources.nodes}",
        f"--ntasks={resources.nodes * tasks}",
        f"--ntasks-per-node={tasks}",
        "--whole",
        "--overlap",  # a step that lingers on a failed node must not block the next
        *_gpu_flags(resources),
        "--cpu-bind=none",
        "--propagate=NONE",  # a login node's limits on locked memory and open files break RDMA
        "--kill-on-bad-exit=1",
        "--input=all",
        "--export=ALL",
        *slurm.srun,
        *command,
    ]
    if slurm.setup and SETUP_DONE not in os.environ:
        script = "{\n" + "\n".join(slurm.setup) + f"\n}} </dev/null >&2\nexec {shlex.join(srun)}"
        srun = ["bash", "-ec", script]
    return Link(srun, {**inherited_variables(), **env}, name="srun")


def inherited_variables() -> dict[str, str]:
    return {
        name: value for name, value in os.environ.items() if not name.startswith(PER_TASK_VARIABLES)
    }


def _gpu_flags(resources: Resources) -> list[str]:
    """The flags that give a step all the job's GPUs, and not just one task's or none at all."""
    if not GPU_OPTIONS.isdisjoint(options_in(settings_of(resources).srun)):
        return []
    if resources.device != "cuda" and not resources.uses_cpus_by_default:
        return []
    held = allocation.current()
    return [f"--gres={held.step_gres}"] if held.gpus_per_node else []


def in_container(
    resources: Resources,
    command: Sequence[str],
    env: Mapping[str, str],
    tasks: int = 1,
    flags: Sequence[str] = (),
) -> Link:
    """Like `on_every_node`, with more `flags`, and in the launcher's container if it has one."""
    container, words = settings_of(resources).container, list[str]()
    if container and container.runtime == "pyxis":
        words = containers.pyxis_flags(container, env)
        if MELLANOX_DEVICES not in os.environ and _nodes_have_mellanox(resources):
            env = {MELLANOX_DEVICES: "all", **env}
    elif container:
        words = containers.apptainer_prefix(container, resources.device)
        env = {**env, **containers.apptainer_variables(env)}
    return on_every_node(resources, [*flags, *words, *command], env, tasks)


def _nodes_have_mellanox(resources: Resources) -> bool:
    """On nodes with no such adapter, enroot's Mellanox hook would fail, or hide the other ones."""
    link = on_every_node(resources, ["sh", "-c", f"ls -d {MELLANOX_VERBS}"], {})
    deadline = time.monotonic() + resources.launcher.start_s
    try:
        while True:
            item = link.inbox.get(timeout=max(deadline - time.monotonic(), 0))
            if isinstance(item, Lost):
                return item.code == 0
    except Empty:
        raise Failure("srun started no step within launcher.start_s.") from None
    finally:
        link.close(at_once=True)


def binds(task: Task) -> bool:
    """Whether `run_as_tasks` can bind the ranks, which needs nodes that are all alike."""
    return len(task.bindings) == 1 and bool(task.bindings[0])


def task_script(task: Task) -> str:
    """The Bash script that does for each task what an agent would do for a rank."""
    from trainbench.launch import nccl  # slow to import

    script = nccl.SHELL_FILTER if task.nccl_log == nccl.OUR_LOG else ""
    if binds(task):
        script += BIND.format(" ".join(binding.cpus for binding in task.bindings[0]))
    return script + WITH_TORCH_VARIABLES


def run_as_tasks(
    resources: Resources, pool: NodePool, task: Task, listener: Listener, is_late: Deadline
) -> None:
    """Run a command as a Slurm step of its own, which pyxis and MPI both need."""
    from trainbench.launch.step import run_step  # psutil is slow to import

    assert task.rendezvous
    env = task.env | {name: values[0] for name, values in task.node_env.items()}
    env |= {
        "MASTER_ADDR": task.rendezvous.address,
        "MASTER_PORT": str(task.rendezvous.port),
        "WORLD_SIZE": str(resources.nodes * task.processes),
        "LOCAL_WORLD_SIZE": str(task.processes),
        "NNODES": str(resources.nodes),
    }
    shell = ["bash", "-c", task_script(task), "trainbench", str(task.workdir)]
    command = [*shell, *task.prefix, *task.command]
    start = partial(in_container, resources, command, tasks=task.processes, flags=["--label"])
    run_step(pool, start, env, listener, is_late, is_script=False)
