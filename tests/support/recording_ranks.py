"""What the ranks run to record DeepSpeed's collectives, for tests/training/test_traffic.py."""

import inspect
import sys
from functools import partial, wraps
from unittest.mock import patch

import torch
import torch.distributed as dist

from trainbench.config.schema import Config
from trainbench.core.models import Frozen
from trainbench.training import gloo
from trainbench.training.group import join
from trainbench.training.loop import build_workload
from trainbench.training.torch_internals import wrap_collective
from trainbench.training.trainer import Trainer

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "reduce", "broadcast")
CALLS = []  # the collective, the group's size and the bytes, as nccl-tests counts them


class Cases(Frozen):
    configs: list[Config]
    as_on_nccl: Config
    ulysses: dict[str, int]


def record(cases: Cases):
    """The calls of one step of each config, and those of Ulysses' attention."""
    device = join(cases.configs[0])
    for collective in COLLECTIVES:
        for suffix in ("", "_single", "_tensor", "_into_tensor"):
            wrap_collective(collective + suffix, partial(_recorded, collective=collective))
    for name in ("all_to_all", "all_gather"):
        setattr(gloo, name, _recorded(getattr(gloo, name), collective=name))
    return {
        "ulysses": _ulysses(**cases.ulysses),
        "steps": [_step(config, device) for config in cases.configs],
        "as_on_nccl": _step_as_on_nccl(cases.as_on_nccl, device),
    }


def _step(config, device):
    from deepspeed.utils import groups

    before = dict(vars(groups))
    workload = build_workload(config)
    trainer = Trainer(workload, config, device)
    # ZeRO-3 learns the order of the layers in its first step.
    for _ in range(2 if config.built_in.deepspeed.zero == 3 else 1):
        CALLS.clear()
        trainer.train_on([workload.synthetic(trainer.micro)] * trainer.accumulation, lr=1e-3)
    vars(groups).update(before)  # DeepSpeed keeps its process groups for the next engine
    return {"calls": list(CALLS), "parameters": trainer.parameters}


def _step_as_on_nccl(config, device):
    with patch.object(dist, "get_backend", lambda group=None: "nccl"):
        return _step(config, device)


def _ulysses(size, micro_batch, seq_len, heads, kv_heads, head_dim, layers):
    from deepspeed.sequence.layer import DistributedAttention

    from trainbench.training.deepspeed_internals import deepspeed

    def attend(*tensors):
        by_head = (tensor.transpose(1, 2) for tensor in tensors)
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*by_head, enable_gqa=True).transpose(1, 2)

    deepspeed.init_distributed()
    attention = DistributedAttention(attend, dist.new_subgroups(size)[0], 2, 1)
    CALLS.clear()
    for _ in range(layers):
        shapes = [(micro_batch, seq_len // size, n, head_dim) for n in (heads, kv_heads, kv_heads)]
        attention(*(torch.randn(s, requires_grad=True) for s in shapes), 0).sum().backward()
    return list(CALLS)


def _recorded(function, collective):
    @wraps(function)
    def wrapper(*arguments, **options):
        given = inspect.signature(function).bind(*arguments, **options).arguments
        if (ranks := dist.get_world_size(given.get("group"))) > 1:
            # On gloo, the engine runs each reduce-scatter as an all-to-all.
            is_reduction = sys._getframe(1).f_globals["__name__"].endswith("zero_internals")
            name = "reduce_scatter" if is_reduction and collective == "all_to_all" else collective
            sent = given.get("input", given.get("sent"))
            size = _bytes(sent) if collective == "all_to_all" else 0
            CALLS.append((name, ranks, size or max(map(_bytes, given.values()))))
        return function(*arguments, **options)

    return wrapper


def _bytes(argument):
    if isinstance(argument, list):
        return sum(map(_bytes, argument))
    return argument.nbytes if isinstance(argument, torch.Tensor) else 0
