"""Binds the calling process, and all that it starts, to some CPUs and to their memory."""

import ctypes
import os
import platform

from trainbench.core.ranges import parse_ranges
from trainbench.launch.protocol import Binding

SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}  # glibc has no wrapper for it
# A strict policy would get a rank killed when its NUMA node is full, as with offloading.
MPOL_PREFERRED = 1
MAX_NUMA_NODES = 1024


def bind(binding: Binding) -> None:
    os.sched_setaffinity(0, parse_ranges(binding.cpus))
    if number := SET_MEMPOLICY.get(platform.machine()):
        mask = (1 << binding.numa).to_bytes(MAX_NUMA_NODES // 8, "little")
        # A container may refuse this call. Memory then comes from the CPUs' node all the same,
        # unless the job has inherited another policy.
        ctypes.CDLL(None).syscall(number, MPOL_PREFERRED, mask, ctypes.c_ulong(MAX_NUMA_NODES))
