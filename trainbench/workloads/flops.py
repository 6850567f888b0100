"""Counts the FLOPs of any workload, for the MFU.

The loss is computed once on a copy of the model that has shapes and no weights. The copy is never
sharded, compiled, quantised or recomputed, so none of those can change the count.

Only matmuls, convolutions and attention count. A multiply-add costs 2 FLOPs in the forward pass,
and 2 more for each of its two operands that gets a gradient. Attention counts the pairs of query
and key that its mask allows, and an MoE counts the experts that its tokens are routed to.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from trainbench.workloads.base import Batch, Workload
from trainbench.workloads.dispatch_internals import Weightless, gets_gradient, is_weight

aten = torch.ops.aten
# Each matmul operator, with the position of the first of its two operands.
MATMULS = {
    **dict.fromkeys([aten.mm, aten.bmm, aten.mv, aten.dot, aten._grouped_mm], 0),
    **dict.fromkeys([aten.addmm, aten.baddbmm, aten.addmv], 1),
}


def flops_per_sample(workload: Workload, batch: Batch, size: int) -> float | None:
    """The FLOPs of training on one of the batch's `size` samples, or None if they are unknown.

    This needs no other rank. It builds a model, which may reseed torch.
    """
    if stated := workload.flops_per_sample():
        return stated
    try:
        return count_flops(workload, batch) / size or None
    except Exception as error:  # a user's model may fail in any way without its weights
        cause = " ".join(str(error).split())[:200]
        print(
            f"There is no MFU, because the FLOPs of {type(workload).__name__} cannot be counted "
            f"({type(error).__name__}: {cause}). Define its flops_per_sample().",
            file=sys.stderr,
        )
        return None


def count_flops(workload: Workload, batch: Batch) -> float:
    counter = _Counter(workload.tokens_per_sample() if workload.causal else None)
    batch = {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in batch.items()
    }
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        with torch.device("meta"):
            model = workload.countable_model()
        with Weightless(counter.add_operator), counter, torch.compiler.set_stance("force_eager"):
            workload.loss(model.train(), batch)
    return counter.flops


class _Counter(TorchFunctionMode):
    """Attention is caught as a function, because it becomes plain matmuls on the meta device."""

    def __init__(self, causal_length: int | None) -> None:
        super().__init__()
        self.flops, self.causal_length = 0.0, causal_length

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is scaled_dot_product_attention:
            function = self._attention
        return function(*args, **kwargs or {})

    def add_operator(self, operator: Any, args: tuple[Any, ...], result: Any) -> None:
        if operator in MATMULS:
            left, right = args[MATMULS[operator] :][:2]
            share = self._unmasked_share(left, right, result)
            self._add(share * result.numel() * left.shape[-1], left, right)
        elif operator is aten.convolution:
            inputs, weight, is_transposed = args[0], args[1], args[6]
            positions = (inputs if is_transposed else result).numel()
            self._add(positions * math.prod(weight.shape[1:]), inputs, weight)

    def _unmasked_share(
        self, left: torch.Tensor, right: torch.Tensor, result: torch.Tensor
    ) -> float:
        """Older models compute all attention scores by a batched matmul, and then mask them."""
        length = self.causal_length
        has_scores = (length, length) in (left.shape[1:], result.shape[1:])
        if length and has_scores and not (is_weight(left) or is_weight(right)):
            return (length + 1) / (2 * length)
        return 1

    def _add(self, multiply_adds: float, *operands: torch.Tensor) -> None:
        self.flops += 2 * multiply_adds * (1 + sum(map(gets_gradient, operands)))

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        **_: Any,
    ) -> torch.Tensor:
        queries, keys = query.shape[-2], key.shape[-2]
        pairs = float(queries * keys)
        if is_causal:
            shorter = min(queries, keys)
            pairs = shorter * (shorter + 1) / 2 + (queries - shorter) * keys
        elif attn_mask is not None and not attn_mask.is_meta:
            pairs *= _allowed_share(attn_mask)
        pairs *= math.prod(query.shape[:-2])
        scores = query[..., :1] + key.sum()  # it gets a gradient if the real scores do
        self._add(pairs * query.shape[-1], query, key)
        self._add(pairs * value.shape[-1], scores, value)
        return (scores + value.sum()).expand(*query.shape[:-1], value.shape[-1]).contiguous()


def _allowed_share(mask: torch.Tensor) -> float:
    """A mask of floats is added to the scores, and blocks a pair by a hugely negative number."""
    allowed = mask > -1e4 if mask.is_floating_point() else mask
    return int(allowed.count_nonzero()) / mask.numel()
