"""Random ids that are spread as real ones are, for synthetic batches."""

import torch


def zipf_ids(count: int, *shape: int) -> torch.Tensor:
    """Ids below `count`, of which the k-th has a probability of about 1/k, as words have.

    Uniform ids would touch far more rows of an embedding, and load an MoE's experts more evenly.
    """
    ranks = (count + 1) ** torch.rand(shape, dtype=torch.float64)
    return (ranks.long() - 1).clamp(max=count - 1)
