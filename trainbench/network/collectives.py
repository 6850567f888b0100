"""Timing and checking collectives over a range of sizes."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from trainbench.config.study import Collective, Sweep
from trainbench.config.units import size_text
from trainbench.core.errors import BadInput
from trainbench.launch.pulse import Pulse
from trainbench.network.links import Pair, round_robin, slow_links
from trainbench.network.spec import ROW_MARK, Link, PairsJob, Row, SweepJob, row_of
from trainbench.training.group import join


class Stopwatch:
    """On a GPU the marks are events in the stream, so that taking one holds nothing up."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []

    def mark(self) -> None:
        if self._on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    def laps(self) -> list[float]:
        """The seconds between the marks so far, which are then forgotten."""
        if self._events:
            self._events[-1].synchronize()
        laps = [start.elapsed_time(end) / 1000 for start, end in pairwise(self._events)]
        laps += [end - start for start, end in pairwise(self._times)]
        self._events, self._times = [], []
        return laps


VALUE_BYTES = 4
PERIOD = 127  # sums of such values over 65,536 ranks are still exact in fp32
FEWEST, MOST = 4, 200  # iterations
FEWEST_FOR_HEADLINE = 16  # so that one of TCP's pauses does not decide the bus bandwidth
ALWAYS_REACHED = 2**22
LARGEST = {"cpu": 2**26, "cuda": 2**32}
LONG_S = 0.1
COPIES = 8
CHECKED_AT_ONCE = 2**24  # counting them takes eight bytes for each


class Operation(NamedTuple):
    run: Callable[[], object]
    output: torch.Tensor
    expected: Callable[[], torch.Tensor]  # after the first run


def sweep(job: SweepJob) -> None:
    config, settings, device = job.config, job.sweep, join(job.config)
    warnings.simplefilter("ignore", FutureWarning)  # torch 2.11 has only the older names
    sizes = list(_sizes(settings, device))
    for collective in settings.collectives:
        for size in sizes:
            try:
                row = _measure(collective, size, settings, config.nodes, device)
            except torch.OutOfMemoryError as error:
                raise BadInput(
                    f"{size_text(size)} do not fit on the GPU. Sweep smaller sizes."
                ) from error
            if dist.get_rank() == 0:
                print(ROW_MARK + row.model_dump_json(), flush=True)
            is_open_ended = not settings.sizes and not settings.max_size
            if is_open_ended and size >= ALWAYS_REACHED and row.seconds > LONG_S:
                break


def _sizes(settings: Sweep, device: torch.device) -> Iterator[int]:
    if settings.sizes:
        yield from sorted(set(settings.sizes))
        return
    size, largest = settings.min_size, settings.max_size or _largest(device)
    while size < largest:
        yield size
        size *= settings.factor
    yield max(largest, settings.min_size)


def _largest(device: torch.device) -> int:
    """A power of two that every rank has room for, with the copies that checking it takes."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 2**62
    least = torch.tensor(free // COPIES, device=device)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return min(LARGEST[device.type], 1 << int(least).bit_length() - 1)


def _measure(
    collective: Collective, size: int, settings: Sweep, nodes: int, device: torch.device
) -> Row:
    ranks = dist.get_world_size()
    parts = ranks if collective in ("all_gather", "reduce_scatter", "all_to_all") else 1
    count = max(size // VALUE_BYTES // parts, 1) * parts
    operation = _operation(collective, count, device)
    operation.run()  # the first warm-up
    differing = (operation.output != operation.expected()).split(CHECKED_AT_ONCE)
    wrong = torch.stack([part.sum() for part in differing]).sum()
    dist.all_reduce(wrong)
    # Every rank must arrive at the same number, so it comes from the slowest one's time.
    warm = _laps(operation, max(settings.warmups - 1, 1), device)[1].min()
    is_headline = collective == "all_reduce" and size >= ALWAYS_REACHED and warm < 1
    fewest = FEWEST_FOR_HEADLINE if is_headline else FEWEST
    iterations = settings.iterations or int(np.clip(settings.budget_s / warm, fewest, MOST))
    total, laps = _laps(operation, iterations, device)
    p50, p90, p99 = np.percentile(laps, [50, 90, 99]).tolist()
    row = row_of(collective, nodes, ranks, count * VALUE_BYTES, total / iterations)
    return row.replace(
        iterations=iterations, p50_seconds=p50, p90_seconds=p90, p99_seconds=p99, wrong=int(wrong)
    )


def _laps(operation: Operation, count: int, device: torch.device) -> tuple[float, np.ndarray]:
    """Back to back: the slowest rank's time for them all, and the slowest's for each."""
    watch, pulse = Stopwatch(device), Pulse()
    dist.all_reduce(torch.zeros(1, device=device))
    watch.mark()
    for _ in range(count):
        operation.run()
        watch.mark()
    laps = watch.laps()
    pulse()
    slowest = torch.tensor([sum(laps), *laps], dtype=torch.float64, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    times = slowest.cpu().numpy().clip(min=1e-9)  # on one GPU an operation may be nothing at all
    return float(times[0]), times[1:]


def _operation(collective: Collective, count: int, device: torch.device) -> Operation:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    share = count // ranks

    def values(owner: float, length: int, start: int = 0) -> torch.Tensor:
        """They differ by rank and by place, so that lost, doubled and misplaced ones all show."""
        period = (torch.arange(PERIOD, device=device) + start) % PERIOD
        return period.float().repeat(length // PERIOD + 1)[:length].add_(owner)

    def summed(length: int, start: int = 0) -> torch.Tensor:
        return values(0, length, start).mul_(ranks).add_(sum(r % PERIOD for r in range(ranks)))

    def joined(start: int) -> torch.Tensor:
        owners = torch.arange(ranks, device=device) % PERIOD
        return (values(0, share, start) + owners[:, None]).flatten()

    sent = values(rank % PERIOD, share if collective == "all_gather" else count)
    if collective == "all_reduce":
        return Operation(lambda: dist.all_reduce(sent), sent, lambda: summed(count))
    if collective == "broadcast":
        return Operation(lambda: dist.broadcast(sent, 0), sent, lambda: values(0, count))
    out = torch.full([share if collective == "reduce_scatter" else count], -1.0, device=device)
    if collective == "all_gather":
        return Operation(lambda: dist.all_gather_into_tensor(out, sent), out, lambda: joined(0))
    if collective == "reduce_scatter":
        return Operation(
            lambda: dist.reduce_scatter_tensor(out, sent), out, lambda: summed(share, rank * share)
        )
    if collective == "all_to_all":
        return Operation(
            lambda: dist.all_to_all_single(out, sent), out, lambda: joined(rank * share)
        )
    before, after = (rank - 1) % ranks, (rank + 1) % ranks

    def pass_on() -> None:
        if ranks == 1:
            out.copy_(sent)
            return
        both = [dist.P2POp(dist.irecv, out, before), dist.P2POp(dist.isend, sent, after)]
        for work in dist.batch_isend_irecv(both):
            work.wait()

    return Operation(pass_on, out, lambda: values(before % PERIOD, count))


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
        for pairs in round_robin(config.ranks // width, net.pair_rounds)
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
