"""Every use of a private or undocumented part of DeepSpeed, each with its reason.

Import DeepSpeed from here, so that it is set up the same way everywhere.
tests/unit/test_library_internals.py fails when one of these parts changes. Run it before raising
the upper bound on DeepSpeed in pyproject.toml.
"""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from trainbench.core.importing import hiding

with hiding("mlflow"):  # DeepSpeed's autotuner would load it into every rank
    import deepspeed as deepspeed
    from deepspeed.moe.utils import configure_moe_param_groups, is_moe_param
    from deepspeed.runtime import constants
    from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError
    from deepspeed.runtime.zero import partition_parameters
    from deepspeed.sequence import layer as ulysses

Engine = Any  # DeepSpeed has no type annotations

# Mark the shared-memory operator as unavailable, since no setting switches it off. Otherwise each
# CPU run spends half a minute compiling it, and training never calls it. The table is replaced
# without being read, because reading it makes DeepSpeed probe every operator, which takes seconds.
deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}


def import_lazy_modules() -> None:
    """Import what ZeRO loads when an engine is built, so that forked ranks already have it."""
    # We never use Muon, and its torch.compile decorators would spend a second loading Inductor.
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def known_settings() -> set[str]:
    """A superset of the top-level keys of DeepSpeed's settings, which have no published schema."""
    return {value for value in vars(constants).values() if isinstance(value, str)}


def settings_error(settings: dict[str, Any]) -> Exception | None:
    """The error that DeepSpeed raises for these settings, if any.

    The public `initialize` reports it too, but needs a model and all the ranks.
    """
    try:
        DeepSpeedConfig(settings)
    except (DeepSpeedConfigError, ValueError, TypeError, AttributeError, AssertionError) as error:
        return error
    return None


def with_expert_groups(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Move the expert-parallel parameters, if any, to parameter groups of their own.

    ZeRO needs that, and DeepSpeed does it only for optimisers that it builds itself.
    """
    if not any(is_moe_param(parameter) for group in groups for parameter in group["params"]):
        return groups
    # The experts inherit the settings of their group, and DeepSpeed tells groups apart by name.
    named = [group | {"name": str(index)} for index, group in enumerate(groups)]
    return list(configure_moe_param_groups(named))


def inner_optimizer(engine: Engine) -> torch.optim.Optimizer:
    """The torch optimiser that has the state. `initialize` returns only ZeRO's wrapper of it."""
    # ZeRO builds a second Adagrad, and `engine.basic_optimizer` stays the unused first one.
    optimizer: torch.optim.Optimizer = getattr(engine.optimizer, "optimizer", engine.optimizer)
    return optimizer


def full_state_dict(engine: Engine) -> dict[str, torch.Tensor]:
    """The whole model's weights, on rank 0. Every rank must call this.

    The public `save_16bit_model` only writes a file, and does not join tensor-parallel shards.
    """
    if engine.zero_optimization_partition_weights() or engine.autotp_size() > 1:
        return dict(engine._consolidated_16bit_state_dict() or {})
    return {
        name: tensor.to("cpu", copy=True) for name, tensor in engine.module.state_dict().items()
    }


def all_to_all_in(group: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Ulysses' exchange, which sends entry i of a tensor's first dimension to the group's rank i.

    Unlike that of the public DistributedAttention, its gradient survives torch.compile.
    """
    ulysses.register_all_to_all_group(group)
    return partial(ulysses._dim_zero_all_to_all, group)


# ZeRO-3 keeps what it knows of a parameter in `ds_*` attributes. Its public accessors, such as
# `safe_get_local_fp32_param`, need an engine, and weights are set before it is built.


def is_partitioning() -> bool:
    """Whether the caller is inside `zero.Init`, which partitions new parameters at once."""
    return bool(partition_parameters.zero_init_context)


def is_partitioned(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "ds_tensor")


def full_shape(tensor: torch.Tensor) -> torch.Size:
    """The shape before partitioning. A partitioned parameter's own shape is empty."""
    return getattr(tensor, "ds_shape", tensor.shape)


def local_partition(tensor: Any) -> tuple[torch.Tensor, int] | None:
    """This rank's elements of the flattened tensor, and the index of the first of them.

    None if they cannot be written in place: they are on NVMe, quantised or have a second copy.
    """
    local = getattr(tensor, "ds_tensor", None)
    if local is None:
        return tensor.view(-1), 0
    has_copy = getattr(tensor, "ds_secondary_tensor", None) is not None
    if has_copy or len(local) != local.ds_numel or not local.is_floating_point():
        return None
    start = dist.get_rank(tensor.ds_process_group) * len(local)
    return local[: max(tensor.ds_numel - start, 0)], start


# Expert parallelism replaces a model's MoE blocks with DeepSpeed's, which do not return their
# routing. DeepSeek's load balancing needs it.


def expert_parallel_router(block: torch.nn.Module) -> Any:
    """The router of an MoE block that DeepSpeed has replaced, and None for any other block."""
    return getattr(block, "router", None)


def record_routing(
    router: Any, logits: list[torch.Tensor], chosen: list[torch.Tensor]
) -> list[RemovableHandle]:
    """Append the router's logits and chosen experts to the lists in each forward pass."""
    return [
        router.gate.register_forward_hook(lambda _, __, output: logits.append(output)),
        router.register_forward_hook(lambda _, __, output: chosen.append(output[1])),
    ]
