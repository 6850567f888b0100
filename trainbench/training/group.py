"""Setting up a rank's process and joining the process group."""

import ctypes
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from trainbench.config.launcher import Resources
from trainbench.training.torch_internals import set_default_nccl_timeout

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt
LARGEST_FROM_HEAP_BYTES, KEPT_WHEN_FREED_BYTES = 2**25, 2**30


def join(resources: Resources) -> torch.device:
    """Join the process group, check that all ranks are in it, and return this rank's device."""
    on_gpu = resources.device == "cuda"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    else:
        _tune_cpu_process()
    # Let NCCL time out a hang. A rank that waits in it keeps a core busy, so the watchdog cannot.
    timeout = timedelta(seconds=resources.launcher.stall_s)
    set_default_nccl_timeout(timeout)
    if os.environ["RANK"] != "0":
        _await_listener(resources.launcher.start_s)
    dist.init_process_group(resources.backend, device_id=device if on_gpu else None)
    joined = torch.ones(1, device=device)
    dist.all_reduce(joined)
    if joined.item() != resources.ranks:
        raise RuntimeError(f"{joined.item():g} ranks joined, and {resources.ranks} were asked for")
    return device


def _tune_cpu_process() -> None:
    # Use batch scheduling, or a waking gloo thread preempts the thread whose lock it then spins on.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Make malloc keep freed memory, or each step returns it to the kernel and faults it in again.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_FROM_HEAP_BYTES)
    libc.mallopt(M_TRIM_THRESHOLD, KEPT_WHEN_FREED_BYTES)


def _await_listener(limit_s: float) -> None:
    """Wait until rank 0 listens for the rendezvous. Torch itself retries only once a second."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    deadline, pause = time.monotonic() + limit_s, 0.002
    while time.monotonic() < deadline:
        with socket.socket() as probe:
            probe.settimeout(5)
            if probe.connect_ex(address) == 0:
                return
        time.sleep(pause := min(pause * 1.5, 0.2))
    raise TimeoutError(f"rank 0 was not reachable at {address[0]}:{address[1]}")
