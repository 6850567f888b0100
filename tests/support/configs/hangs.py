"""Ranks that hang as they do on GPUs, by spinning."""

import hashlib
import os
import time
from functools import partial

import torch
import torch.distributed as dist

from trainbench.config.launcher import Resources
from trainbench.launch import heartbeat, stacks
from trainbench.training import group
from trainbench.training.torch_internals import flight_record


def spin_in_c():
    """Use a whole core in one call that releases the GIL, as a wait in NCCL does."""

    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)


def keep_busy(_):
    """Use enough of a core to count as working."""
    while True:
        hashlib.pbkdf2_hmac("sha256", b"", b"", 5000)
        time.sleep(0.01)


def in_first_collective(resources: Resources):
    if os.environ["RANK"] == "1":
        dist.all_reduce = keep_busy
    group.join(resources)


def in_a_python_loop(resources: Resources):
    group.join(resources)
    while os.environ["RANK"] == "1":
        print("still building", flush=True)
        time.sleep(0.05)
    dist.barrier()


def after_a_batch(resources: Resources):
    start_monitor = stacks.start_monitor
    stacks.start_monitor = lambda *_, **__: start_monitor(
        partial(flight_record, "gloo"), spins=True
    )
    group.join(resources)
    heartbeat.Heartbeat()()
    if os.environ["RANK"] == "1":
        spin_in_c()
    dist.broadcast(torch.ones(1), src=1)
