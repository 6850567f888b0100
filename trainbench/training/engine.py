"""The DeepSpeed engine."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch

from trainbench.config.benchmark import SECTIONS
from trainbench.config.deepspeed import OFFLOADED
from trainbench.config.optimizer import Optimizer
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.core.importing import hiding
from trainbench.core.models import deep_merge
from trainbench.workloads.partitions import shape_of

with hiding("mlflow"):  # DeepSpeed's autotuner would load it into every rank
    import deepspeed
    from deepspeed.accelerator import get_accelerator
    from deepspeed.moe.utils import configure_moe_param_groups, is_moe_param
    from deepspeed.runtime import constants
    from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError

Engine = Any  # DeepSpeed has no type annotations

# Otherwise each CPU run compiles, for half a minute, an operator that training never calls.
deepspeed.ops.__compatible_ops__ = {**deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm": False}


def deepspeed_settings(config: Config) -> dict[str, Any]:
    chosen, batches = config.built_in.deepspeed, config.batches()
    sections: dict[str, dict[str, Any]] = {
        "zero_optimization": {"stage": chosen.zero},
        "bf16": {"enabled": chosen.precision == "bf16"},
        "fp16": {"enabled": chosen.precision == "fp16"},
    }
    for part in OFFLOADED[chosen.offload]:
        sections["zero_optimization"][part] = {
            "device": "cpu",
            "pin_memory": config.device != "cpu",
        }
    if chosen.tensor_parallel > 1:
        sections["tensor_parallel"] = {"autotp_size": chosen.tensor_parallel}
    if chosen.expert_parallel > 1:
        sections["expert_parallel"] = {
            "enabled": True,
            "autoep_size": chosen.expert_parallel,
            "moe_layer_pattern": r".*layers\.\d+\.mlp",
        }
    # No train_batch_size, which DeepSpeed would check against groups that are not yet there.
    return chosen.extra | {
        "train_micro_batch_size_per_gpu": batches.micro,
        "gradient_accumulation_steps": batches.accumulation,
        "gradient_clipping": config.built_in.optimizer.clip,
        "zero_force_ds_cpu_optimizer": False,
        **{name: deep_merge(ours, chosen.extra.get(name, {})) for name, ours in sections.items()},
    }


def check_settings(config: Config) -> None:
    """Refuse what DeepSpeed would refuse later, and the misspelt keys that it would ignore."""
    check_precision(config)
    known = {value for value in vars(constants).values() if isinstance(value, str)}
    known |= {"activation_checkpointing", *SECTIONS}
    for key in config.built_in.deepspeed.extra.keys() - known:
        if close := get_close_matches(key, known, n=1, cutoff=0.85):
            raise BadInput(f"DeepSpeed has no setting {key}. Did you mean {close[0]}?")
    try:
        DeepSpeedConfig(deepspeed_settings(config))
    except (DeepSpeedConfigError, ValueError, TypeError, AttributeError, AssertionError) as error:
        summary = " ".join(str(error).split("For further")[0].split())
        raise BadInput(f"DeepSpeed refuses its settings: {summary}") from error


def check_precision(config: Config) -> None:
    precision, accelerator = config.built_in.deepspeed.precision, get_accelerator()
    is_supported = {"fp16": accelerator.is_fp16_supported, "bf16": accelerator.is_bf16_supported}
    if precision in is_supported and not is_supported[precision]():
        raise BadInput(
            f"This {'CPU' if config.device == 'cpu' else 'GPU'} does not support {precision}. "
            "Choose another benchmark.deepspeed.precision or, in a DeepSpeed file, "
            f"switch {precision}.enabled off."
        )


def building(config: Config) -> AbstractContextManager[object]:
    """The context to create a model in."""
    if not config.built_in.deepspeed.partitions:
        return nullcontext()
    partitioning: AbstractContextManager[object] = deepspeed.zero.Init(
        config_dict_or_path=deepspeed_settings(config)
    )
    return partitioning


def build_engine(model: torch.nn.Module, config: Config) -> Engine:
    # As a function, since tensor and expert parallelism first replace parameters.
    optimizer = partial(optimizer_for, chosen=config.built_in.optimizer)
    return deepspeed.initialize(
        model=model, optimizer=optimizer, config=deepspeed_settings(config)
    )[0]


def optimizer_for(
    parameters: Iterable[torch.nn.Parameter], chosen: Optimizer, *, fused: bool = True
) -> torch.optim.Optimizer:
    """One of torch's, because one named in DeepSpeed's settings is compiled on first use."""
    by_decay = defaultdict(list)
    for parameter in parameters:
        if parameter.requires_grad:
            decays = chosen.decay_vectors or len(shape_of(parameter)) > 1
            by_decay[chosen.weight_decay * decays].append(parameter)
    groups = [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()]
    if any(is_moe_param(parameter) for group in by_decay.values() for parameter in group):
        # DeepSpeed gives the experts the settings of their group, which it tells apart by name.
        groups = configure_moe_param_groups([g | {"name": str(i)} for i, g in enumerate(groups)])
    if chosen.name == "adagrad":
        return torch.optim.Adagrad(groups, chosen.lr, eps=chosen.eps)
    kind = torch.optim.AdamW if chosen.name == "adamw" else torch.optim.Adam
    return kind(groups, chosen.lr, chosen.betas, chosen.eps, fused=fused)


def full_state_dict(engine: Engine) -> dict[str, torch.Tensor]:
    """The whole model, on rank 0. Every rank must ask."""
    if engine.zero_optimization_partition_weights() or engine.autotp_size() > 1:
        return dict(engine._consolidated_16bit_state_dict() or {})
    return {
        name: tensor.to("cpu", copy=True) for name, tensor in engine.module.state_dict().items()
    }
