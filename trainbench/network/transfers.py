"""What the ranks of a pairwise test run: timed transfers between pairs of nodes."""

import os
from collections import defaultdict
from statistics import median

import numpy as np
import torch
import torch.distributed as dist

from trainbench.launch.heartbeat import Heartbeat
from trainbench.network.links import Round, has_slow_link, schedule
from trainbench.network.spec import Link, PairsSpec
from trainbench.training.group import join
from trainbench.training.stopwatch import Stopwatch

PAIR_BYTES = {"cpu": 2**22, "cuda": 2**28}  # the default message size between two nodes
PAIR_MESSAGES = 3  # timed messages per link and repeat
MAX_REPEATS, BUDGET_S = 12, 8
# With these, each transfer uses the adapters of its own two GPUs. The user's values come first.
NCCL_DEFAULTS = {
    "NCCL_PXN_DISABLE": "1",  # otherwise NCCL moves data over NVLink to the receiver's rail
    "NCCL_MNNVL_ENABLE": "0",  # otherwise the data stays on NVLink inside a rack
    "NCCL_NCHANNELS_PER_NET_PEER": "4",  # in a large job NCCL uses one, too few to fill an adapter
}


def measure(spec: PairsSpec) -> list[Link] | None:
    """Measure the links between pairs of nodes, many pairs at a time, in one direction at a time.

    While any link seems slow, all are measured again, so that all see the same conditions.
    """
    os.environ.update(NCCL_DEFAULTS | os.environ)
    resources, net, device = spec.resources, spec.net, join(spec.resources)
    ranks_each = resources.local_ranks if resources.nodes > 1 else 1
    size = net.pair_size or PAIR_BYTES[device.type] // (ranks_each if device.type == "cpu" else 1)
    buffer = torch.zeros(size, dtype=torch.uint8, device=device)
    rounds = schedule(resources.ranks // ranks_each, ranks_each, net.pair_rounds, spec.across_rails)
    # For each sender, receiver and rail shift: the rate of each rank in each repeat.
    rates: defaultdict[tuple[int, int, int], list[np.ndarray]] = defaultdict(list)
    spent_s = 0.0  # computed from shared results, so that all ranks stop together
    for repeat in range(1, MAX_REPEATS + 1):
        for transfers in rounds:
            seconds = _time_round(transfers, buffer, ranks_each)
            for sender, receiver in transfers.pairs:
                rates[sender, receiver, transfers.rail_shift].append(size / seconds[sender])
            spent_s += (1 + PAIR_MESSAGES) * seconds.max()
        links = [_link(*key, np.array(repeats)) for key, repeats in sorted(rates.items())]
        if not has_slow_link(links, net.slow) or (repeat > 1 and spent_s > BUDGET_S):
            break
    return links if dist.get_rank() == 0 else None


def _link(sender: int, receiver: int, rail_shift: int, rates: np.ndarray) -> Link:
    """`rates` has a row for each repeat and a column for each local rank."""
    ranks = rates.shape[1]
    whole_node = ranks * rates.min(axis=1)  # a collective runs at the pace of its slowest rank
    return Link(
        sender=sender,
        receiver=receiver,
        bytes_per_s=np.median(whole_node),
        best_bytes_per_s=whole_node.max(),
        by_rank=rates.max(axis=0).tolist() if ranks > 1 else [],
        rail_shift=rail_shift,
    )


def _time_round(transfers: Round, buffer: torch.Tensor, ranks_each: int) -> np.ndarray:
    """The seconds per message, by sending node and local rank.

    The receiver times it, because a send may only buffer its data.
    """
    endpoint, local_rank = divmod(dist.get_rank(), ranks_each)
    seconds = torch.zeros(dist.get_world_size(), dtype=torch.float64, device=buffer.device)
    for sender, receiver in transfers.pairs:
        if endpoint == sender:
            peer = receiver * ranks_each + (local_rank + transfers.rail_shift) % ranks_each
            _time_messages(dist.P2POp(dist.isend, buffer, peer))
        elif endpoint == receiver:
            peer = sender * ranks_each + (local_rank - transfers.rail_shift) % ranks_each
            seconds[peer] = _time_messages(dist.P2POp(dist.irecv, buffer, peer))
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    Heartbeat()()
    return seconds.cpu().numpy().reshape(-1, ranks_each)


def _time_messages(transfer: dist.P2POp) -> float:
    watch = Stopwatch(transfer.tensor.device)
    for _ in range(1 + PAIR_MESSAGES):  # the first only opens the connection
        for work in dist.batch_isend_irecv([transfer]):
            work.wait()
        watch.mark()
    return median(watch.laps())
