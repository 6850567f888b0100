"""Reads and writes GPUs in Slurm's notation for generic resources (GRES)."""

import re
from collections import Counter

# The type of a MIG slice ends in its profile, as in 1g.10gb or nvidia_h100_3g.40gb.
MIG_TYPE = re.compile(r"\dg\.\d+gb")


def entries_of(text: str) -> list[str]:
    """Split a list such as `gres/gpu:h100:8(S:0,1),nic:2` into `gpu:h100:8` and `nic:2`."""
    entries = re.sub(r"\([^)]*\)", "", text).replace("=", ":").split(",")
    return [re.sub(r"^gres[:/]", "", entry) for entry in entries if entry]


def is_gpu(entry: str) -> bool:
    """Shards and MPS percentages are parts of a GPU that others use too, so they do not count."""
    return entry.partition(":")[0] == "gpu"


def gpus_in(text: str) -> Counter[str]:
    """The number of GPUs of each type in a list of GRES. Untyped GPUs have the type ""."""
    gpus = Counter[str]()
    for entry in filter(is_gpu, entries_of(text)):
        words = entry.split(":")[1:]
        count = int(words.pop()) if words and words[-1].isdecimal() else 1
        gpus[words[0] if words else ""] += count
    return +gpus


def preferred_types(gpus: Counter[str]) -> list[str]:
    """The types of the whole GPUs or, if there are none, those of the MIG slices."""
    return [kind for kind in gpus if not MIG_TYPE.search(kind)] or list(gpus)


def ranks_on(kind: str, count: int) -> int:
    """How many ranks can use this many GPUs of a node. NCCL does not run across MIG slices."""
    return min(count, 1) if MIG_TYPE.search(kind) else count


def gpu_entry(kind: str | None, count: int) -> str:
    return f"gpu:{kind}:{count}" if kind else f"gpu:{count}"
