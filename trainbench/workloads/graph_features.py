"""A graph's features in a job on several nodes, where each row is read from disk on one node only.

MLPerf's rules want that for R-GAT, and forbid the other nodes to cache the row.
"""

import os

import torch
import torch.distributed as dist

from trainbench.data.arrays import Array


def spans_nodes() -> bool:
    return dist.is_initialized() and dist.get_world_size() > _ranks_per_node()


def fetched_rows(features: Array, ids: torch.Tensor) -> torch.Tensor:
    """The rows with these ids, on the device of `ids`. All ranks must call this together.

    Each node owns an equal range of the rows. A rank asks the rank in its own position on the
    owning node, so the traffic stays on one rail.
    """
    ranks, per_node = dist.get_world_size(), _ranks_per_node()
    owning_nodes = ids * (ranks // per_node) // len(features)
    owners = owning_nodes * per_node + dist.get_rank() % per_node
    by_owner, asked = owners.argsort(), owners.bincount(minlength=ranks)
    dist.all_to_all_single(served := torch.empty_like(asked), asked)
    asked_counts, served_counts = asked.tolist(), served.tolist()
    wanted = _exchanged(ids[by_owner], asked_counts, served_counts)
    read = torch.from_numpy(features.take(wanted.cpu().numpy(), axis=0)).to(ids.device)
    received = _exchanged(read, served_counts, asked_counts)
    return torch.empty_like(received).index_copy_(0, by_owner, received)


def _exchanged(rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
    """An all-to-all. The lists have the numbers of rows to and from each rank."""
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows, received, sent)
    return result


def _ranks_per_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
