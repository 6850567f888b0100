"""Replacements for the parts of DeepSpeed's ZeRO that send, copy or keep more than they must.

No setting reaches these parts, so this module overrides private methods. The weights after a step
are those of stock DeepSpeed, up to rounding. tests/training/test_zero.py checks that, and
tests/unit/test_library_internals.py fails when one of the methods changes.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from trainbench.training import gloo
from trainbench.training.deepspeed_internals import Engine, deepspeed, is_partitioned

# A gradient slice with the ranks that own it, and the fp32 accumulator that it is added to, if any.
Slice = tuple[frozenset[int], torch.Tensor, torch.Tensor | None]

CLIP_EPSILON = 1e-6  # DeepSpeed adds this to the gradient norm

StockZero: Any = deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer
AutoTP: Any = deepspeed.module_inject.auto_tp.AutoTP
groups: Any = deepspeed.utils.groups


def streamline(engine: Engine) -> None:
    """Switch a new engine to the fastest of the ZeRO classes below that supports its settings."""
    zero = engine.optimizer
    if dist.get_backend() == "gloo":
        deepspeed.runtime.comm.coalesced_collectives._torch_reduce_scatter_fn = _gloo_reduce_scatter
        deepspeed.runtime.zero.stage_1_and_2.all_gather_dp_groups = _gloo_gather_weights
    if type(zero) is not StockZero:
        return
    if not _has_plain_step(zero):
        zero.__class__ = ReduceScatterZero
        return
    zero.check_grad_overflow = False  # the gradient norm shows an overflow too
    if dist.get_world_size() > 1:
        zero.__class__ = FusedStepZero
    else:
        zero.__class__, zero.contiguous_gradients = OneRankZero, False


def skipped_steps(engine: Engine) -> torch.Tensor | int:
    """How many updates were skipped for an overflow. The count may be on the device."""
    skipped: torch.Tensor | int = getattr(engine.optimizer, "skipped_on_device", 0)
    return skipped + int(engine.skipped_steps)


@contextmanager
def partitioning_tensor_parallel_shards() -> Iterator[None]:
    """Make AutoTP hand each of its shards to ZeRO-3 as soon as it has cut it.

    AutoTP gathers each partitioned weight, and keeps its shard whole until the optimiser is built.
    For the 405B model those shards alone are 100 GB a rank.
    """
    replace = AutoTP._replace_with_config

    def replace_and_partition(autotp: Any, layer: torch.nn.Module, name: str) -> Any:
        source: Any = next(filter(is_partitioned, layer.parameters(recurse=False)), None)
        replacement = replace(autotp, layer, name)
        # The embedding and the output layer are left alone, because AutoTP may yet tie them.
        if source is not None and "layers" in name.split("."):
            shards = [one for one in replacement.parameters() if not is_partitioned(one)]
            for shard in shards:
                shard.ds_zero_partition_process_group = groups.get_data_parallel_group()
            source.convert_to_zero_parameters(param_list=shards)
        return replacement

    AutoTP._replace_with_config = replace_and_partition
    try:
        yield
    finally:
        AutoTP._replace_with_config = replace


def _has_plain_step(zero: Any) -> bool:
    """Whether the step is fused Adam on fp32 weights, with no loss scaling or other parallelism."""
    return bool(
        zero.optimizer.defaults.get("fused")
        and zero.compute_grad_norm
        and zero.dtype != torch.float16
        and zero.model_parallel_group is None
        and not (zero.cpu_offload or zero.has_moe_layers)
        and not (zero.use_separate_grad_accum or zero.low_precision_master_weights_and_grads)
    )


class ReduceScatterZero(StockZero):  # type: ignore[misc]
    """ZeRO-1 or 2 that on gloo sends each summed gradient only to the rank that owns it.

    DeepSpeed all-reduces the gradients, which doubles their traffic. On NCCL that stays. A bucket
    has only a few owners, so it would take NCCL's reduce, which is a chain through every rank, and
    which may be slower than an all-reduce over trees or NVLink's switches.
    """

    def allreduce_and_scatter(
        self, bucket: list[Slice], dtype: torch.dtype, process_group: Any, **options: Any
    ) -> None:
        if dist.get_backend(process_group) != "gloo":
            super().allreduce_and_scatter(bucket, dtype, process_group=process_group, **options)
            return
        rank, by_owner = dist.get_rank(process_group), defaultdict(list)
        for (owner,), gradient, accumulator in bucket:
            by_owner[owner].append((gradient, accumulator))
        shares = {
            owner: self.flatten([gradient for gradient, _ in slices]).to(dtype)
            for owner, slices in sorted(by_owner.items())
        }
        _sum_by_all_to_all(shares, process_group)
        if own := by_owner.get(rank):
            sums = shares[rank].split([gradient.numel() for gradient, _ in own])
            for (gradient, accumulator), summed in zip(own, sums, strict=True):
                self._add_to_grad_partition_buffer(accumulator, summed)
                gradient.copy_(summed)


class FusedStepZero(ReduceScatterZero):
    """A step that reads the gradients fewer times, and in bf16 never waits for the device.

    DeepSpeed scans them for overflow, copies them to fp64 for their norm, joins them, casts them
    and scales them. Here the norm is one pass and the cast another. Torch's fused Adam does the
    clipping and skips a step that has overflowed, as it does for torch's GradScaler.
    """

    skipped_on_device: torch.Tensor | int = 0  # the bf16 steps that overflowed

    def scaled_global_norm(self) -> torch.Tensor:
        gradients = [one for group in self.averaged_gradients.values() for one in group]
        norms = torch._foreach_norm(gradients, 2, dtype=torch.float64)
        squares = torch.stack(norms).square().sum().float()
        if dist.get_world_size(self.dp_process_group) > 1:
            dist.all_reduce(squares, group=self.dp_process_group)
        if self.dtype == torch.bfloat16:  # in fp32, DeepSpeed skips and counts them itself
            self.skipped_on_device = self.skipped_on_device + (~squares.isfinite()).long()
        return squares.sqrt()

    def _get_preflattened_grad_partition(self, group: int) -> torch.Tensor:
        gradients = [gradient.reshape(-1) for gradient in self.averaged_gradients[group]]
        joined = torch.empty_like(self.single_partition_of_fp32_groups[group])
        torch._foreach_copy_(joined.split([len(gradient) for gradient in gradients]), gradients)
        return joined

    def unscale_and_clip_grads(self, _gradients: object, norm: torch.Tensor) -> None:
        self.optimizer.found_inf = norm.isfinite().logical_not().float()
        if self.clip_grad:
            self.optimizer.grad_scale = ((norm + CLIP_EPSILON) / self.clip_grad).clamp(min=1)


class OneRankZero(FusedStepZero):
    """A single rank has nothing to reduce, so its gradients are not copied through buckets."""

    def reduce_independent_p_g_buckets_and_remove_grads(self, *_: object) -> None:
        pass

    def reduce_ipg_grads(self) -> None:
        pass


def _sum_by_all_to_all(shares: dict[int, torch.Tensor], group: Any) -> None:
    """Sum each share over the group, in place on the rank whose number is its key."""
    nothing = next(iter(shares.values())).new_empty(0)
    sent = [shares.get(owner, nothing) for owner in range(dist.get_world_size(group))]
    own = sent[dist.get_rank(group)]
    received = own.new_empty(len(sent), len(own))
    gloo.all_to_all(list(received), sent, group)
    torch.sum(received, dim=0, out=own)


def _gloo_reduce_scatter(whole: torch.Tensor, own: torch.Tensor, group: Any = None) -> None:
    """ZeRO-3's reduce-scatter. Gloo's own is an all-reduce, and so sends twice as much."""
    sent = whole.view(-1, len(own))
    received = torch.empty_like(sent)
    gloo.all_to_all(list(received), list(sent), group)
    torch.sum(received, dim=0, out=own)


def _gloo_gather_weights(groups_flat: list[torch.Tensor], dp_process_group: Any, **_: Any) -> None:
    """The all-gather that ends a step of ZeRO-1 or 2, for each parameter group."""
    for weights, group in zip(groups_flat, dp_process_group, strict=True):
        gloo.all_gather(list(weights.detach().view(dist.get_world_size(group), -1)), group)
