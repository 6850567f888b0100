"""Which points cannot fit into memory, judged without starting them."""

from collections.abc import Iterable

from trainbench.config.memory import estimate
from trainbench.config.schema import Config
from trainbench.config.units import SIZE, parse_size, size_text
from trainbench.launch.topology import Survey

LARGEST_GPU_BYTES = 288 * 2**30  # the limit that applies while the nodes' GPUs are still unknown
# The estimate may be too high, so a point is skipped only if it is over the limit by this factor.
SAFE_EXCESS = 1.25


def bytes_per_rank(config: Config, surveys: Iterable[Survey]) -> float | None:
    """The memory of the smallest GPU or, on CPUs, a rank's share of the smallest node's."""
    on_gpus = config.device == "cuda"
    keys = ["gpu_memory"] if on_gpus else ["memory", "memory_limit"]
    facts = [survey.details | survey.system.hardware for survey in surveys]
    # A node whose GPUs differ names several sizes, and then none is taken as the limit.
    texts = [text for node in facts for key in keys if SIZE.fullmatch(text := node.get(key, ""))]
    if not (sizes := list(filter(None, map(parse_size, texts)))):
        return LARGEST_GPU_BYTES if on_gpus else None
    return float(min(sizes)) / (1 if on_gpus else config.local_ranks)


def why_too_large(config: Config, parameters: int | None, limit: float | None) -> str | None:
    """A sentence if the config cannot fit into `limit` bytes on each rank."""
    # The size that the benchmark states is dropped, since the user may have shrunk the model.
    needed = estimate(
        config.replace(benchmark=config.built_in.replace(parameters=None)), parameters
    )
    if not (needed and limit and needed.total > SAFE_EXCESS * limit):
        return None
    return (
        f"A rank would need about {size_text(needed.total)} of memory, and has at most "
        f"{size_text(limit)}. {config.memory_advice()}"
    )
