"""How much memory a rank has used, and what to say when it runs out."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from trainbench.config.schema import Config
from trainbench.core.errors import BadInput

CPU_REFUSAL = "can't allocate memory"  # a plain RuntimeError


def peak_bytes(device: torch.device) -> int:
    """Of the rank that used most: what torch reserved on a GPU, or the resident size on a CPU."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    used = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else resident
    peak = torch.tensor(used, device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


@contextmanager
def explaining_shortage(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (
            isinstance(error, MemoryError | torch.OutOfMemoryError) or CPU_REFUSAL in str(error)
        ):
            raise
        raise BadInput(f"A rank ran out of memory. {config.memory_advice()}") from error
