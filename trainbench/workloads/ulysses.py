"""Ulysses sequence parallelism: neighbouring ranks each take a part of the same sequences.

Only attention needs other tokens. Before it, DeepSpeed's all-to-all gives each rank all tokens of
some heads, and after it, all heads of the rank's own tokens again. DeepSpeed's wrapper for
Transformers is not used, because it replaces a sliding window by a causal mask, and needs a fixed
batch size and values as wide as the keys.

The engine is not told of the split. ZeRO then shards over all ranks and averages their gradients,
so each rank backpropagates a loss whose mean over its group is the whole sequences' loss.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainbench.training.deepspeed_internals import all_to_all_in
from trainbench.workloads.tokens import IGNORED
from trainbench.workloads.transformers_internals import wrap_attention

# From logits, tokens and labels to each sequence's mean loss over its labelled tokens.
Losses = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class WholeSequences:
    """A rank that has all tokens of its sequences."""

    def part(self, tokens: Tensor) -> Tensor:
        """This rank's positions of a tensor whose dimensions are sequences and positions."""
        return tokens

    def positions(self, tokens: Tensor) -> Tensor:
        return self.part(torch.arange(tokens.shape[1], device=tokens.device)[None])

    def inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        """The arguments of a Transformers model."""
        return {"input_ids": tokens}

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the ranks that share the sequences."""
        return values

    def losses(self, of: Losses, logits: Tensor, tokens: Tensor, labels: Tensor | None) -> Tensor:
        """Each whole sequence's loss. The logits are of this rank's part, and the rest is whole."""
        return of(logits, tokens, labels)


class SplitSequences(WholeSequences):
    """One of `size` neighbouring ranks that share their sequences. It changes `lm`'s attention."""

    def __init__(self, lm: Any, size: int) -> None:
        self.size, self.index = size, dist.get_rank() % size
        self.group, _ = dist.new_subgroups(size)
        self.all_to_all = all_to_all_in(self.group)
        # Where the key and value heads do not divide among the ranks, several ranks get each.
        self.kv_copies = size // math.gcd(size, lm.config.num_key_value_heads)
        wrap_attention(lm, self._attend, length_factor=size, kv_copies=self.kv_copies)

    def part(self, tokens: Tensor) -> Tensor:
        return tokens.chunk(self.size, dim=1)[self.index].contiguous()

    def inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        return {"input_ids": self.part(tokens), "position_ids": self.positions(tokens)}

    def mean(self, values: Tensor) -> Tensor:
        total = values.detach().clone()
        dist.all_reduce(total, group=self.group)
        # The gradient stays this rank's own, because ZeRO averages it over the ranks.
        return total / self.size + (values - values.detach())

    def losses(self, of: Losses, logits: Tensor, tokens: Tensor, labels: Tensor | None) -> Tensor:
        if labels is None:  # a part's last token predicts the first token of the next part
            labels = tokens.roll(-1, 1)
            labels[:, -1] = IGNORED
        own = self.part(labels)
        # A part counts by its labelled tokens, of which a prompt has none.
        share = (own != IGNORED).sum(dim=1) / (labels != IGNORED).sum(dim=1).clamp(min=1)
        return self.mean(of(logits, self.part(tokens), own) * share * self.size)

    def _attend(self, attention: Callable[..., Tensor], *states: Tensor) -> Tensor:
        """The queries, keys and values have the dimensions batch, heads, tokens and width."""
        query, key, value = states
        if self.kv_copies > 1:
            repeat = partial(torch.repeat_interleave, repeats=self.kv_copies, dim=1)
            key, value = repeat(key), repeat(value)
        output = attention(*map(self._exchange, (query, key, value)))
        return self._exchange(output)  # attention returns the tokens before the heads

    def _exchange(self, states: Tensor) -> Tensor:
        """Divide dimension 1 among the ranks, and join their parts of dimension 2."""
        received = self.all_to_all(states.unflatten(1, (self.size, -1)).movedim(1, 0))
        return received.movedim(0, 2).flatten(2, 3)
