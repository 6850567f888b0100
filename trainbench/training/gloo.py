"""All-to-all and all-gather for gloo that use both directions of a link at once.

Gloo sends a message only after the receiver has said that it is ready. Its own versions of these
collectives send before they receive, so the later rank's "ready" waits behind its own data, and the
two directions take turns. Here every rank posts its receives first.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def all_to_all(received: list[torch.Tensor], sent: list[torch.Tensor], group: Any) -> None:
    """Exchange tensors. Both lists have one for each rank of the group, which may be empty."""
    rank = dist.get_rank(group)
    received[rank].copy_(sent[rank])
    _exchange(received, sent, group)


def all_gather(parts: list[torch.Tensor], group: Any) -> None:
    """Fill in the other ranks' parts. This rank's part is already in its place."""
    _exchange(parts, [parts[dist.get_rank(group)]] * len(parts), group)


def _exchange(received: Sequence[torch.Tensor], sent: Sequence[torch.Tensor], group: Any) -> None:
    rank, ranks = dist.get_rank(group), len(sent)
    # Each rank begins with another peer, so that no rank gets all the first messages.
    peers = [(rank + offset) % ranks for offset in range(1, ranks)]
    works = [dist.irecv(received[p], group=group, group_src=p) for p in peers if len(received[p])]
    works += [dist.isend(sent[p], group=group, group_dst=p) for p in peers if len(sent[p])]
    for work in filter(None, works):
        work.wait()
