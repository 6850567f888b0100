"""Forking one process of a task, with torchrun's variables."""

import os
import signal
import sys
import traceback
from dataclasses import dataclass, field
from typing import NoReturn

from trainbench.launch import network, pulse
from trainbench.launch.call import call
from trainbench.launch.processes import die_with_parent
from trainbench.launch.protocol import Task

COMMAND_NOT_FOUND = 127


@dataclass
class Child:
    pid: int
    task: int
    rank: int
    output_fd: int
    pulse_fd: int
    output: bytearray = field(default_factory=bytearray)  # the unfinished last line
    value: bytearray = field(default_factory=bytearray)
    code: int | None = None  # once it has exited
    exited: float = 0.0
    printed: float = 0.0


def spawn(task: Task, node: int, nodes: int, local_rank: int, agent_fds: list[int]) -> Child:
    (output_fd, output_end), (pulse_fd, pulse_end) = os.pipe(), os.pipe()
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        try:
            _detach(output_end, [*agent_fds, output_fd, pulse_fd])
            os.set_inheritable(pulse_end, True)
            os.environ.update(_variables(task, node, nodes, local_rank) | task.env)
            os.environ[pulse.VARIABLE] = str(pulse_end)
            if task.workdir:
                os.chdir(task.workdir)
            _become(task, local_rank)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    for ours, theirs in ((output_fd, output_end), (pulse_fd, pulse_end)):
        os.set_blocking(ours, False)
        os.close(theirs)
    return Child(pid, task.id, node * task.processes + local_rank, output_fd, pulse_fd)


def _detach(output_end: int, agent_fds: list[int]) -> None:
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    os.setsid()
    die_with_parent(signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output_end, 1)
    os.dup2(output_end, 2)
    for descriptor in (*agent_fds, output_end):
        os.close(descriptor)


def _variables(task: Task, node: int, nodes: int, local_rank: int) -> dict[str, str]:
    rank, world = node * task.processes + local_rank, nodes * task.processes
    variables: dict[str, object] = {"NODE_RANK": node, "GROUP_RANK": node, "NNODES": nodes}
    variables |= {name: values[node % len(values)] for name, values in task.node_env.items()}
    if task.rendezvous:
        variables |= {
            "RANK": rank,
            "WORLD_SIZE": world,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": task.processes,
            "MASTER_ADDR": task.rendezvous.address,
            "MASTER_PORT": task.rendezvous.port,
        }
        if "SLURM_PROCID" in os.environ:  # these would describe the agent, not the rank
            variables |= {"SLURM_PROCID": rank, "SLURM_LOCALID": local_rank, "SLURM_NTASKS": world}
            variables["SLURM_NTASKS_PER_NODE"] = task.processes
        if name := network.interface_toward(task.rendezvous.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    return {name: str(value) for name, value in variables.items()}


def _become(task: Task, local_rank: int) -> NoReturn:
    command = task.command
    if task.function and not task.prefix:
        call(task)
    if task.function:  # a prefix such as numactl needs a program to start, so this one starts cold
        command = [sys.executable, "-P", "-m", "trainbench.launch.call"]
        os.dup2(os.memfd_create("task"), 0)
        os.pwrite(0, task.model_dump_json().encode(), 0)
    command = [word.replace("{local_rank}", str(local_rank)) for word in task.prefix] + command
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"Cannot start {command[0]}: {error.strerror}", flush=True)
        os._exit(COMMAND_NOT_FOUND)
