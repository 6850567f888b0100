"""The Slurm launcher: one srun puts an agent on every node of the current allocation."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence

from trainbench.config.benchmark import Wrapped
from trainbench.config.launcher import Container, Slurm
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.launch import ray
from trainbench.launch.link import AGENT, Link

SETUP_DONE = "TRAINBENCH_SETUP_DONE"
# An allocation made for a task per GPU would hold our one task to one GPU's share of the node.
PER_TASK = (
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


def settings_of(config: Config) -> Slurm:
    assert isinstance(config.launcher, Slurm)
    return config.launcher


def in_allocation() -> bool:
    return "SLURM_JOB_ID" in os.environ


def count_gpus(config: Config, *, ask: bool) -> int:
    if settings_of(config).ray:
        ray.require_ray()
    held = int(os.environ.get("SLURM_JOB_NUM_NODES", config.nodes))
    if in_allocation() and held < config.nodes:
        raise BadInput(
            f"nodes is {config.nodes}, and this allocation has {held}. "
            "Lower nodes, or run the command outside the allocation to get a new one."
        )
    gpus = settings_of(config).gpus_per_node or int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    # Some sites hand out whole nodes and do not tell Slurm of their GPUs.
    return gpus or ((config.procs_per_node or 0) if config.device == "cuda" else 0)


def connect(config: Config, env: Mapping[str, str]) -> Link:
    slurm = settings_of(config)
    if slurm.ray:
        return ray.connect(config, env)
    # A command's container needs no trainbench, so its agents stay outside.
    container = None if isinstance(config.benchmark, Wrapped) else slurm.container
    python = slurm.python or ("python3" if container else sys.executable)
    return on_every_node(config, [*container_prefix(container, config), python, *AGENT], env)


def on_every_node(
    config: Config, command: Sequence[str], env: Mapping[str, str], tasks: int = 1
) -> Link:
    slurm = settings_of(config)
    srun = [
        "srun",
        f"--nodes={config.nodes}",
        f"--ntasks={config.nodes * tasks}",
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
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(PER_TASK)}
    return Link(srun, {**inherited, **env}, name="srun")


def container_prefix(container: Container | None, config: Config) -> list[str]:
    """What goes between srun's own flags and a command to run that in a container."""
    if container is None:
        return []
    if container.runtime == "pyxis":
        return _pyxis_flags(container)
    gpus = ["--nv"] if config.device == "cuda" else []
    binds = [f"--bind={mount}" for mount in container.mounts]
    return ["apptainer", "exec", *gpus, *binds, *container.flags, container.image]


def _pyxis_flags(container: Container) -> list[str]:
    mounts = [f"--container-mounts={','.join(container.mounts)}"] if container.mounts else []
    # With a name, the image is imported once and not for each step.
    name = f"--container-name=trainbench-{os.environ.get('SLURM_JOB_ID')}"
    return [f"--container-image={container.image}", name, *mounts, *container.flags]
