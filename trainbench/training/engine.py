"""Building the DeepSpeed engine and its optimiser from a benchmark's settings."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch

from trainbench.config.deepspeed import OFFLOADED, communication_settings
from trainbench.config.engine import OUR_SECTIONS
from trainbench.config.optimizer import Optimizer
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.core.models import deep_merge
from trainbench.training import deepspeed_internals, torch_internals, zero_internals
from trainbench.training.deepspeed_internals import Engine, deepspeed
from trainbench.training.precision import check_precision

# Load these now, before the agent forks the ranks, so that no run loads them in its first step.
torch_internals.import_lazy_modules()
deepspeed_internals.import_lazy_modules()


def deepspeed_settings(config: Config) -> dict[str, Any]:
    settings, batches = config.built_in.deepspeed, config.batches()
    sections: dict[str, dict[str, Any]] = {
        "zero_optimization": {"stage": settings.zero},
        "bf16": {"enabled": settings.dtype == "bf16"},
        "fp16": {"enabled": settings.dtype == "fp16"},
        # This timer synchronises the device twice per micro-batch. Only steps_per_print needs it.
        "timers": {"throughput": {"enabled": "steps_per_print" in settings.extra}},
    }
    for part in OFFLOADED[settings.offload]:
        sections["zero_optimization"][part] = {
            "device": "cpu",
            "pin_memory": config.device != "cpu",
        }
    if settings.tensor_parallel > 1:
        sections["tensor_parallel"] = {"autotp_size": settings.tensor_parallel}
    if settings.expert_parallel > 1:
        sections["expert_parallel"] = {
            "enabled": True,
            "autoep_size": settings.expert_parallel,
            "moe_layer_pattern": r".*layers\.\d+\.mlp",
        }
    sections = {
        name: deep_merge(section, settings.extra.get(name, {}))
        for name, section in sections.items()
    }
    sections["zero_optimization"] |= communication_settings(config)
    # train_batch_size is left out: DeepSpeed would check it before the parallel groups exist.
    return settings.extra | {
        "train_micro_batch_size_per_gpu": batches.micro,
        "gradient_accumulation_steps": batches.accumulation,
        "gradient_clipping": config.built_in.optimizer.clip,
        "zero_force_ds_cpu_optimizer": False,
        **sections,
    }


def check_settings(config: Config) -> None:
    """Refuse what DeepSpeed would refuse later, and the misspelt keys that it would ignore."""
    check_precision(config)
    if config.sequence_parallel > 1 and config.built_in.workload.get("attention") == "eager":
        raise BadInput(
            "Sequence parallelism does not support eager attention. Set "
            "benchmark.workload.attention to sdpa or flex_attention."
        )
    known = deepspeed_internals.known_settings() | {"activation_checkpointing", *OUR_SECTIONS}
    for key in config.built_in.deepspeed.extra.keys() - known:
        if close := get_close_matches(key, known, n=1, cutoff=0.85):
            raise BadInput(f"DeepSpeed has no setting {key}. Did you mean {close[0]}?")
    if error := deepspeed_internals.settings_error(deepspeed_settings(config)):
        summary = " ".join(str(error).split("For further")[0].split())  # drop pydantic's link
        raise BadInput(f"DeepSpeed refuses its settings: {summary}") from error


def model_context(config: Config) -> AbstractContextManager[object]:
    """The context to create a model in: `zero.Init` if it is partitioned while it is built."""
    if not config.built_in.deepspeed.uses_zero_init:
        return nullcontext()
    partitioning: AbstractContextManager[object] = deepspeed.zero.Init(
        config_dict_or_path=deepspeed_settings(config)
    )
    return partitioning


def build_engine(model: torch.nn.Module, config: Config) -> Engine:
    # DeepSpeed builds the optimiser late, after tensor and expert parallelism replace parameters.
    optimizer = partial(optimizer_for, chosen=config.built_in.optimizer)
    settings = deepspeed_settings(config)
    zero = settings["zero_optimization"]
    # DeepSpeed allocates whole buckets, however small the model is.
    trainable = (weight for weight in model.parameters() if weight.requires_grad)
    size = sum(deepspeed_internals.full_shape(weight).numel() for weight in trainable)
    zero["reduce_bucket_size"] = min(int(float(zero["reduce_bucket_size"])), size or 1)
    if zero["stage"] < 3 and size <= zero["reduce_bucket_size"]:
        # A single bucket is sent after the backward pass. Overlap would only add DeepSpeed's wait
        # for the device in every micro-batch.
        zero["overlap_comm"] = False
    with zero_internals.partitioning_tensor_parallel_shards():
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    zero_internals.streamline(engine)
    return engine


def optimizer_for(
    parameters: Iterable[torch.nn.Parameter], chosen: Optimizer, *, fused: bool = True
) -> torch.optim.Optimizer:
    """Build one of torch's optimisers, because DeepSpeed's own would be compiled on first use."""
    by_decay = defaultdict(list)
    for parameter in parameters:
        if parameter.requires_grad:
            is_bias_or_norm = len(deepspeed_internals.full_shape(parameter)) <= 1
            has_weight_decay = chosen.decay_vectors or not is_bias_or_norm
            by_decay[chosen.weight_decay if has_weight_decay else 0.0].append(parameter)
    groups = [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()]
    groups = deepspeed_internals.with_expert_groups(groups)
    if chosen.name == "adagrad":
        return torch.optim.Adagrad(groups, chosen.lr, eps=chosen.eps)
    adam_class = torch.optim.AdamW if chosen.name == "adamw" else torch.optim.Adam
    return adam_class(groups, chosen.lr, chosen.betas, chosen.eps, fused=fused)
