"""The bandwidth from each node to others, many pairs at a time and one direction at a time."""

from collections import defaultdict
from statistics import median

import torch
import torch.distributed as dist

from trainbench.launch.pulse import Pulse
from trainbench.network.links import Pair, rounds, slow_links
from trainbench.network.spec import Link, PairsJob
from trainbench.network.timing import Stopwatch
from trainbench.training.group import join

SIZES = {"cpu": 2**22, "cuda": 2**28}
MESSAGES = 3
MOST_LOOKS, LOOKING_S = 12, 8


def measure(job: PairsJob) -> list[Link] | None:
    """While some link seems slow, all are looked at again, so that they meet the same weather."""
    config, net, device = job.config, job.net, join(job.config)
    # Between nodes, each rank talks to its like on the other, so that every adapter is in use.
    width = config.local_ranks if config.nodes > 1 else 1
    size = net.pair_size or SIZES[device.type] // (width if device.type == "cpu" else 1)
    buffer = torch.zeros(size, dtype=torch.uint8, device=device)
    turns = [
        [(b, a) if back else (a, b) for a, b in pairs]
        for pairs in rounds(config.ranks // width, net.pair_rounds)
        for back in (False, True)
    ]
    rates: defaultdict[Pair, list[float]] = defaultdict(list)
    spent = 0.0  # from what all ranks know, so that all stop together
    for look in range(1, MOST_LOOKS + 1):
        for turn in turns:
            for pair, rate in (found := _rates(turn, buffer, width)).items():
                rates[pair].append(rate)
            spent += (1 + MESSAGES) * width * size / min(found.values())
        links = [
            Link(sender=a, receiver=b, bytes_per_s=median(looks), best_bytes_per_s=max(looks))
            for (a, b), looks in sorted(rates.items())
        ]
        if not slow_links(links, net.slow) or (look > 1 and spent > LOOKING_S):
            break
    return links if dist.get_rank() == 0 else None


def _rates(turn: list[Pair], buffer: torch.Tensor, width: int) -> dict[Pair, float]:
    """Timed by the receiver, since a send may return when its data has only been buffered."""
    end, place = divmod(dist.get_rank(), width)
    seconds = torch.zeros(dist.get_world_size() // width, device=buffer.device)
    watch = Stopwatch(buffer.device)
    for sender, receiver in (pair for pair in turn if end in pair):
        call, peer = (dist.isend, receiver) if end == sender else (dist.irecv, sender)
        for _ in range(1 + MESSAGES):  # the first makes the connection
            for work in dist.batch_isend_irecv([dist.P2POp(call, buffer, peer * width + place)]):
                work.wait()
            watch.mark()
        if end == receiver:
            seconds[end] = median(watch.laps())
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    Pulse()()
    slowest = seconds.tolist()
    return {pair: width * len(buffer) / slowest[pair[1]] for pair in turn}
