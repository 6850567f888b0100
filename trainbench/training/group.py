"""Setting up a rank's process and joining the process group."""

import ctypes
import math
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from trainbench.config.launcher import Resources
from trainbench.launch import heartbeat, stacks
from trainbench.training.torch_internals import flight_record, set_default_nccl_timeout

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt
LARGEST_FROM_HEAP_BYTES, KEPT_WHEN_FREED_BYTES = 2**25, 2**30
TIMEOUT_MARGIN_S = 120
UNREACHABLE_S = 30  # after this long, a rank says that it cannot reach rank 0


def join(resources: Resources) -> torch.device:
    """Join the process group, check that all ranks are in it, and return this rank's device."""
    on_gpu = resources.device == "cuda"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    heartbeat.send(heartbeat.JOINING)
    stacks.start_monitor(partial(flight_record, resources.backend), spins=on_gpu)
    if on_gpu:
        torch.cuda.set_device(device)
        # The agent sized the thread pool before this rank was bound to its share of the cores.
        torch.set_num_threads(min(torch.get_num_threads(), len(os.sched_getaffinity(0))))
    else:
        _tune_cpu_process()
    # Torch's timeout aborts the rank, so it must be longer than the watchdog's, which saves stacks.
    limits = resources.launcher
    timeout = timedelta(seconds=max(limits.start_s, limits.stall_s) + TIMEOUT_MARGIN_S)
    set_default_nccl_timeout(timeout)
    if os.environ["RANK"] != "0":
        _await_listener()
    dist.init_process_group(
        resources.backend, timeout=timeout, device_id=device if on_gpu else None
    )
    joined = torch.ones(1, device=device)
    dist.all_reduce(joined)
    if joined.item() != resources.ranks:
        raise RuntimeError(f"{joined.item():g} ranks joined, and {resources.ranks} were asked for")
    heartbeat.send(heartbeat.INITIALISING)
    return device


def _tune_cpu_process() -> None:
    # Use batch scheduling, or a waking gloo thread preempts the thread whose lock it then spins on.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Make malloc keep freed memory, or each step returns it to the kernel and faults it in again.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_FROM_HEAP_BYTES)
    libc.mallopt(M_TRIM_THRESHOLD, KEPT_WHEN_FREED_BYTES)


def _await_listener() -> None:
    """Wait until rank 0 listens for the rendezvous. Torch itself retries only once a second."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    complain_at, pause = time.monotonic() + UNREACHABLE_S, 0.002
    while True:  # the watchdog ends this wait after launcher.start_s
        with socket.socket() as probe:
            probe.settimeout(5)
            if probe.connect_ex(address) == 0:
                return
        if time.monotonic() > complain_at:
            complain_at = math.inf
            print(f"Rank 0 is not yet reachable at {address[0]}:{address[1]}.", flush=True)
        time.sleep(pause := min(pause * 1.5, 0.2))
