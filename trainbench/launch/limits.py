"""The ulimits of the agent, which its ranks inherit."""

import re
import resource

from trainbench.launch import sysfs

ULIMITS = {
    "memlock_bytes": resource.RLIMIT_MEMLOCK,
    "open_files": resource.RLIMIT_NOFILE,
    "processes": resource.RLIMIT_NPROC,
    "stack_bytes": resource.RLIMIT_STACK,
    "address_space_bytes": resource.RLIMIT_AS,
}
MAX_OPEN_FILES = 2**20  # some programs loop over every possible descriptor when they start
CAP_IPC_LOCK = 14


def raise_soft_limits() -> None:
    """Undo the low limits of a login node, which Slurm copies to the job.

    RDMA must lock its buffers in memory, and rank 0 holds a socket for every other rank.
    """
    for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NPROC, resource.RLIMIT_NOFILE):
        soft, hard = resource.getrlimit(limit)
        wanted = max(soft, min(hard, MAX_OPEN_FILES)) if limit == resource.RLIMIT_NOFILE else hard
        resource.setrlimit(limit, (wanted, hard))


def ulimits() -> dict[str, int | None]:
    soft = {name: resource.getrlimit(limit)[0] for name, limit in ULIMITS.items()}
    found = {name: None if n == resource.RLIM_INFINITY else n for name, n in soft.items()}
    # Kubernetes grants this capability in place of raising the limit.
    capabilities = re.search(r"CapEff:\s*(\w+)", sysfs.text_of(sysfs.path("proc/self/status")))
    if capabilities and int(capabilities[1], 16) >> CAP_IPC_LOCK & 1:
        found["memlock_bytes"] = None
    return found
