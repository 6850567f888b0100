"""One process of a task: forked by the agent, given torchrun's variables, then run."""

import ctypes
import os
import pkgutil
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, get_type_hints

from pydantic_core import to_json

from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen
from trainbench.launch import heartbeat, nccl, rendezvous, stacks
from trainbench.launch.binding import bind
from trainbench.launch.protocol import Phase, Task
from trainbench.launch.supervisor import die_with_parent

COMMAND_NOT_FOUND = 127
CUDA_SUCCESS = 0
PHASE_AFTER: dict[bytes, Phase | None] = {
    heartbeat.JOINING: "joining",
    heartbeat.INITIALISING: "initialising",
    heartbeat.WORK_DONE: None,
}


@dataclass
class Child:
    pid: int
    task: int
    rank: int
    output_fd: int
    heartbeat_fd: int  # this pipe carries heartbeats (white space), and then the return value
    output: bytearray = field(default_factory=bytearray)  # the unfinished last line
    return_json: bytearray = field(default_factory=bytearray)
    code: int | None = None  # once it has exited
    exited_at: float = 0.0
    last_output_at: float = 0.0
    phase: Phase | None = None
    spins: bool = False  # it busy-waits in NCCL, so its CPU time is no sign of progress

    def take_heartbeats(self) -> None:
        """Remove from `return_json` what came before the return value."""
        count = len(self.return_json) - len(self.return_json.lstrip())
        for sign in (bytes([byte]) for byte in self.return_json[:count]):
            self.phase = PHASE_AFTER.get(sign, self.phase)
            self.spins |= sign == heartbeat.PYTHON_ADVANCED
        del self.return_json[:count]


def build_validators(task: Task) -> None:
    """Build the pydantic validators of the task's function once, so that no fork has to."""
    if task.function and task.function.partition(":")[0] in sys.modules:
        with suppress(Exception):  # the child will report the error
            for hint in get_type_hints(pkgutil.resolve_name(task.function)).values():
                if isinstance(hint, type) and issubclass(hint, Frozen):
                    hint.model_rebuild()


def spawn(task: Task, node: int, nodes: int, local_rank: int, agent_fds: list[int]) -> Child:
    (output_fd, output_end), (heartbeat_fd, heartbeat_end) = os.pipe(), os.pipe()
    # A prefix such as numactl can only start a program, and not call a function.
    needs_new_python = bool(task.prefix) or _has_started_gpu_runtime()
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        try:
            _isolate_from_agent(output_end, [*agent_fds, output_fd, heartbeat_fd])
            os.set_inheritable(heartbeat_end, True)
            os.environ.update(_torchrun_variables(task, node, nodes, local_rank) | task.env)
            os.environ[heartbeat.VARIABLE] = str(heartbeat_end)
            if task.nccl_log == nccl.OUR_LOG:
                os.environ["NCCL_DEBUG_FILE"] = os.path.expandvars(nccl.OUR_LOG)
            if task.bindings and (bindings := task.bindings[node % len(task.bindings)]):
                bind(bindings[local_rank])
            if task.workdir:
                os.chdir(task.workdir)
            _run_task(task, local_rank, needs_new_python)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    for read_end, write_end in ((output_fd, output_end), (heartbeat_fd, heartbeat_end)):
        os.set_blocking(read_end, False)
        os.close(write_end)
    return Child(pid, task.id, node * task.processes + local_rank, output_fd, heartbeat_fd)


def _isolate_from_agent(output_end: int, agent_fds: list[int]) -> None:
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


def _torchrun_variables(task: Task, node: int, nodes: int, local_rank: int) -> dict[str, str]:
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
        if name := rendezvous.interface_toward(task.rendezvous.address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if nodes > 1 and "NCCL_SOCKET_IFNAME" not in nccl.settings():
                variables["NCCL_SOCKET_IFNAME"] = f"={name}"  # without "=", eth1 matches eth10
        os.environ.setdefault("PYTHONFAULTHANDLER", "1")  # a command then prints its stack if stuck
    return {name: str(value) for name, value in variables.items()}


def _run_task(task: Task, local_rank: int, needs_new_python: bool) -> NoReturn:
    command = task.command
    if task.function and not needs_new_python:
        call(task)
    if task.function:
        command = [sys.executable, "-P", "-m", "trainbench.launch.child"]
        os.dup2(os.memfd_create("task"), 0)
        os.pwrite(0, task.model_dump_json().encode(), 0)
    command = [word.replace("{local_rank}", str(local_rank)) for word in task.prefix] + command
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"Cannot start {command[0]}: {error.strerror}", flush=True)
        os._exit(COMMAND_NOT_FOUND)


def _has_started_gpu_runtime() -> bool:
    """Whether an import in the agent has started CUDA or ROCm, which a fork cannot use.

    Transformer Engine or a user's workload may do so, and torch does if amdsmi is missing on AMD.
    """
    with suppress(OSError):  # CUDA's driver is not loaded
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        # This call fails until cuInit has run, and in any fork, so only the agent can ask.
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == CUDA_SUCCESS:
            return True
    return any(os.path.realpath(file) == "/dev/kfd" for file in Path("/proc/self/fd").iterdir())


def call(task: Task) -> NoReturn:
    """Run the task's function, send its result to the agent, and exit."""
    code = 1
    try:
        stacks.enable()
        heartbeat.finish(to_json(_result_of(task)))
        code = 0
    except BadInput as error:
        heartbeat.finish(to_json(str(error)))
        code = error.exit_code
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)  # interpreter shutdown with a live process group can abort


def _result_of(task: Task) -> Any:
    function = pkgutil.resolve_name(str(task.function))
    if task.argument is None:
        return function()
    argument_type = next(iter(get_type_hints(function).values()))
    return function(argument_type.model_validate(task.argument))


if __name__ == "__main__":
    call(Task.model_validate_json(sys.stdin.read()))
