"""A command as Slurm tasks of its own, which pyxis and MPI both need."""

import os
import re
from queue import Empty

from trainbench.config.schema import Config
from trainbench.core.redaction import redact, secrets_in
from trainbench.launch import slurm
from trainbench.launch.link import Lost, Poll
from trainbench.launch.nodes import POLL_S, Deadline, Failure, Listener, TimeLimit
from trainbench.launch.protocol import Task

# Runs inside the container, so it uses nothing but the shell. The first argument is the workdir.
WITH_TORCH_VARIABLES = """
export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID NODE_RANK=$SLURM_NODEID GROUP_RANK=$SLURM_NODEID
[ -d "$1" ] && cd "$1"
shift
exec "${@//\\{local_rank\\}/$LOCAL_RANK}" </dev/null 2>&1
"""
LABELLED = re.compile(r" *(\d+): (.*)", re.DOTALL)


def run_tasks(
    config: Config, task: Task, listener: Listener, poll: Poll, is_late: Deadline
) -> None:
    assert task.rendezvous
    env = task.env | {name: values[0] for name, values in task.node_env.items()}
    env |= {
        "MASTER_ADDR": task.rendezvous.address,
        "MASTER_PORT": str(task.rendezvous.port),
        "WORLD_SIZE": str(config.nodes * task.processes),
        "LOCAL_WORLD_SIZE": str(task.processes),
        "NNODES": str(config.nodes),
    }
    container = slurm.container_prefix(slurm.settings_of(config).container, config)
    shell = ["bash", "-c", WITH_TORCH_VARIABLES, "trainbench", str(task.workdir)]
    command = ["--label", *container, *shell, *task.prefix, *task.command]
    link = slurm.on_every_node(config, command, env, task.processes)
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
