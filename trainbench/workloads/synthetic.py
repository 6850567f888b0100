"""Random ids that are spread as real ones are, for synthetic batches."""

import torch

LARGE_PRIME = 2_654_435_761  # multiplying by it scatters neighbouring numbers over a range


def zipf_ids(count: int, *shape: int) -> torch.Tensor:
    """Ids below `count`, of which the k-th has a probability of about 1/k, as words have.

    Uniform ids would touch far more rows of an embedding, and load an MoE's experts more evenly.
    """
    ranks = (count + 1) ** torch.rand(shape, dtype=torch.float64)
    return (ranks.long() - 1).clamp(max=count - 1)


def multi_hot_ids(rows: int, samples: int, per_sample: int) -> torch.Tensor:
    """Rows of an embedding table, made as DLRM's reference makes them from Criteo's clicks.

    A sample has one category, some of which are popular. Its other ids follow from that one.
    """
    slots = zipf_ids(rows, samples, 1) * per_sample + torch.arange(per_sample)
    return (slots % rows * LARGE_PRIME % rows).int()
