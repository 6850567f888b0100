"""The fastest settings of a full-size language model that are sure to fit the GPUs' memory.

The shipped files have the most frugal settings. Recomputation costs another forward pass, a higher
ZeRO stage communicates in every micro-batch, and a small micro-batch does that more often.
"""

from itertools import product

from trainbench.config.memory import FP32_BYTES, estimate
from trainbench.config.schema import Config

Settings = dict[str, bool | int]  # by their keys under benchmark.deepspeed

# The estimate has never been compared with a GPU, and lacks the allocator's slack, CUDA and NCCL.
SAFETY_FACTOR, LIBRARY_BYTES = 1.2, 6 * 2**30
MAX_MICRO_BATCH_TOKENS = 32_768  # on one rank. Larger matmuls are no faster


def with_settings(config: Config, settings: Settings) -> Config:
    deepspeed = config.built_in.deepspeed.replace(**settings)
    return config.replace(benchmark=config.built_in.replace(deepspeed=deepspeed))


def can_choose(config: Config) -> bool:
    """Whether this is an official language model on GPUs that does not offload to save memory."""
    if not (config.origins and config.device == "cuda") or config.built_in.deepspeed.offload:
        return False
    memory = estimate(config)
    return bool(memory and memory.activations is not None and config.built_in.parameters)


def faster_settings(config: Config, gpu_bytes: float, host_bytes: float) -> Settings:
    """The changes to the settings that the user has left alone. `host_bytes` is a node's RAM."""
    current = config.built_in.deepspeed
    stated = {key.removeprefix("deepspeed.") for key in config.origins}
    recomputes = [current.recompute] if "recompute" in stated else [False, current.recompute]
    stages, micro_batches = [current.zero], [current.max_micro_batch or config.batches().micro]
    if not stated & {"zero", "partitioned"} and _can_lower_stage(config, host_bytes):
        stages = [*range(1, current.zero), current.zero]
    if not stated & {"max_micro_batch", "accumulation"}:
        micro_batches = [*_larger_micro_batches(config), *micro_batches]
    for recompute, zero, micro in product(recomputes, stages, micro_batches):
        settings = {"recompute": recompute, "zero": zero, "max_micro_batch": micro}
        memory = estimate(with_settings(config, settings))
        if memory and SAFETY_FACTOR * memory.total + LIBRARY_BYTES <= gpu_bytes:
            return {key: value for key, value in settings.items() if value != getattr(current, key)}
    return {}


def _can_lower_stage(config: Config, host_bytes: float) -> bool:
    """Below ZeRO-3, each rank of a node first builds the whole model in the node's RAM."""
    settings = config.built_in.deepspeed
    is_tuned = "zero_optimization" in settings.extra or settings.prefetch_size is not None
    if is_tuned or settings.tensor_parallel > 1 or settings.expert_parallel > 1:
        return False
    return FP32_BYTES * (config.built_in.parameters or 0) * config.local_ranks <= host_bytes / 2


def _larger_micro_batches(config: Config) -> list[int]:
    """The sizes that divide a replica's share of the batch, largest first."""
    micro, accumulation = config.batches()
    tokens = config.built_in.workload["sequence"] // config.sequence_parallel
    sizes = range(min(MAX_MICRO_BATCH_TOKENS // tokens, micro * accumulation), micro, -1)
    return [size for size in sizes if micro * accumulation % size == 0]


def settings_text(settings: Settings) -> str:
    """The settings as overrides, with which a user can repeat them."""
    pairs = (f"benchmark.deepspeed.{key}={str(value).lower()}" for key, value in settings.items())
    return " ".join(pairs)
