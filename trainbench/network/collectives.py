"""What the ranks of a network benchmark run: collectives by size, and transfers between pairs."""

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
from trainbench.launch.heartbeat import Heartbeat
from trainbench.network.links import Pair, round_robin, slow_links
from trainbench.network.spec import ROW_MARK, Link, PairsSpec, Row, SweepSpec, row_of
from trainbench.training.group import join

VALUE_BYTES = 4
PERIOD = 127  # test values repeat with this period, so sums over 65,536 ranks are exact in fp32
MIN_ITERATIONS, MAX_ITERATIONS = 4, 200
MIN_HEADLINE_ITERATIONS = 16  # so that a single TCP stall does not decide the headline busbw
# Without a max_size, a sweep goes at least to this size, and on until one call takes this long.
ALWAYS_SWEPT_BYTES, STOP_ABOVE_S = 2**22, 0.1
MAX_BYTES = {"cpu": 2**26, "cuda": 2**32}
BUFFERS_PER_MESSAGE = 8  # how many buffers of a message's size are needed to run and check it
CHECKED_AT_ONCE = 2**24  # counting wrong values needs eight bytes of memory for each

PAIR_BYTES = {"cpu": 2**22, "cuda": 2**28}  # the default message size between two nodes
PAIR_MESSAGES = 3  # timed messages per link and repeat
MAX_PAIR_REPEATS, PAIR_BUDGET_S = 12, 8


class Stopwatch:
    """Times work on a device. On a GPU its marks are CUDA events, which do not block the host."""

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


class Operation(NamedTuple):
    run: Callable[[], object]
    output: torch.Tensor
    expected: Callable[[], torch.Tensor]  # what `output` must be after the first run


def sweep(spec: SweepSpec) -> None:
    resources, settings, device = spec.resources, spec.sweep, join(spec.resources)
    warnings.simplefilter("ignore", FutureWarning)  # newer torch has renamed some collectives
    sizes = list(_sizes(settings, device))
    for collective in settings.collectives:
        for size in sizes:
            try:
                row = _measure_collective(collective, size, settings, resources.nodes, device)
            except torch.OutOfMemoryError as error:
                raise BadInput(
                    f"{size_text(size)} do not fit on the GPU. Sweep smaller sizes."
                ) from error
            if dist.get_rank() == 0:
                print(ROW_MARK + row.model_dump_json(), flush=True)
            is_open_ended = not settings.sizes and not settings.max_size
            if is_open_ended and size >= ALWAYS_SWEPT_BYTES and row.seconds > STOP_ABOVE_S:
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
    """The largest message size, a power of two, that fits in the memory of every rank."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 2**62
    size_limit = torch.tensor(free // BUFFERS_PER_MESSAGE, device=device)
    dist.all_reduce(size_limit, dist.ReduceOp.MIN)
    return min(MAX_BYTES[device.type], 1 << int(size_limit).bit_length() - 1)


def _measure_collective(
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
    # All ranks must run the same number of iterations, so it comes from the slowest rank's time.
    call_seconds = _time_calls(operation, max(settings.warmups - 1, 1), device)[1].min()
    is_headline = collective == "all_reduce" and size >= ALWAYS_SWEPT_BYTES and call_seconds < 1
    minimum = MIN_HEADLINE_ITERATIONS if is_headline else MIN_ITERATIONS
    iterations = settings.iterations or int(
        np.clip(settings.budget_s / call_seconds, minimum, MAX_ITERATIONS)
    )
    total, laps = _time_calls(operation, iterations, device)
    p50, p90, p99 = np.percentile(laps, [50, 90, 99]).tolist()
    row = row_of(collective, nodes, ranks, count * VALUE_BYTES, total / iterations)
    return row.replace(
        iterations=iterations, p50_seconds=p50, p90_seconds=p90, p99_seconds=p99, wrong=int(wrong)
    )


def _time_calls(operation: Operation, count: int, device: torch.device) -> tuple[float, np.ndarray]:
    """Run the operation back to back. Returns the total and each call's time, maxed over ranks."""
    watch, heartbeat = Stopwatch(device), Heartbeat()
    dist.all_reduce(torch.zeros(1, device=device))
    watch.mark()
    for _ in range(count):
        operation.run()
        watch.mark()
    laps = watch.laps()
    heartbeat()
    slowest = torch.tensor([sum(laps), *laps], dtype=torch.float64, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    times = slowest.cpu().numpy().clip(min=1e-9)  # on one GPU, a collective can take no time
    return float(times[0]), times[1:]


def _operation(collective: Collective, count: int, device: torch.device) -> Operation:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    share = count // ranks

    def values(owner: float, length: int, start: int = 0) -> torch.Tensor:
        """Values that differ by rank and position, so that lost or misplaced data is noticed."""
        period = (torch.arange(PERIOD, device=device) + start) % PERIOD
        return period.float().repeat(length // PERIOD + 1)[:length].add_(owner)

    def summed(length: int, start: int = 0) -> torch.Tensor:
        return values(0, length, start).mul_(ranks).add_(sum(r % PERIOD for r in range(ranks)))

    def concatenated(start: int) -> torch.Tensor:
        owners = torch.arange(ranks, device=device) % PERIOD
        return (values(0, share, start) + owners[:, None]).flatten()

    sent = values(rank % PERIOD, share if collective == "all_gather" else count)
    if collective == "all_reduce":
        return Operation(lambda: dist.all_reduce(sent), sent, lambda: summed(count))
    if collective == "broadcast":
        return Operation(lambda: dist.broadcast(sent, 0), sent, lambda: values(0, count))
    out = torch.full([share if collective == "reduce_scatter" else count], -1.0, device=device)
    if collective == "all_gather":
        return Operation(
            lambda: dist.all_gather_into_tensor(out, sent), out, lambda: concatenated(0)
        )
    if collective == "reduce_scatter":
        return Operation(
            lambda: dist.reduce_scatter_tensor(out, sent), out, lambda: summed(share, rank * share)
        )
    if collective == "all_to_all":
        return Operation(
            lambda: dist.all_to_all_single(out, sent), out, lambda: concatenated(rank * share)
        )
    previous_rank, next_rank = (rank - 1) % ranks, (rank + 1) % ranks

    def send_receive() -> None:
        if ranks == 1:
            out.copy_(sent)
            return
        both = [dist.P2POp(dist.irecv, out, previous_rank), dist.P2POp(dist.isend, sent, next_rank)]
        for work in dist.batch_isend_irecv(both):
            work.wait()

    return Operation(send_receive, out, lambda: values(previous_rank % PERIOD, count))


def measure(spec: PairsSpec) -> list[Link] | None:
    """Measure the links between pairs of nodes, many pairs at a time, in one direction at a time.

    While any link seems slow, all are measured again, so that all see the same conditions.
    """
    resources, net, device = spec.resources, spec.net, join(spec.resources)
    # Each rank sends to the same local rank of the other node, so that every adapter is in use.
    ranks_per_endpoint = resources.local_ranks if resources.nodes > 1 else 1
    divisor = ranks_per_endpoint if device.type == "cpu" else 1
    size = net.pair_size or PAIR_BYTES[device.type] // divisor
    buffer = torch.zeros(size, dtype=torch.uint8, device=device)
    rounds = [
        [(b, a) if is_reversed else (a, b) for a, b in pairs]
        for pairs in round_robin(resources.ranks // ranks_per_endpoint, net.pair_rounds)
        for is_reversed in (False, True)
    ]
    rates: defaultdict[Pair, list[float]] = defaultdict(list)
    spent_s = 0.0  # computed from shared results, so that all ranks stop together
    for repeat in range(1, MAX_PAIR_REPEATS + 1):
        for pairs in rounds:
            found = _measure_round(pairs, buffer, ranks_per_endpoint)
            for pair, rate in found.items():
                rates[pair].append(rate)
            spent_s += (1 + PAIR_MESSAGES) * ranks_per_endpoint * size / min(found.values())
        links = [
            Link(sender=a, receiver=b, bytes_per_s=median(repeats), best_bytes_per_s=max(repeats))
            for (a, b), repeats in sorted(rates.items())
        ]
        if not slow_links(links, net.slow) or (repeat > 1 and spent_s > PAIR_BUDGET_S):
            break
    return links if dist.get_rank() == 0 else None


def _measure_round(
    pairs: list[Pair], buffer: torch.Tensor, ranks_per_endpoint: int
) -> dict[Pair, float]:
    """Each pair's bytes per second. The receiver times it, as a send may only buffer its data."""
    endpoint, local_rank = divmod(dist.get_rank(), ranks_per_endpoint)
    seconds = torch.zeros(dist.get_world_size() // ranks_per_endpoint, device=buffer.device)
    watch = Stopwatch(buffer.device)
    for sender, receiver in (pair for pair in pairs if endpoint in pair):
        call, peer = (dist.isend, receiver) if endpoint == sender else (dist.irecv, sender)
        peer_rank = peer * ranks_per_endpoint + local_rank
        for _ in range(1 + PAIR_MESSAGES):  # the first only opens the connection
            for work in dist.batch_isend_irecv([dist.P2POp(call, buffer, peer_rank)]):
                work.wait()
            watch.mark()
        if endpoint == receiver:
            seconds[endpoint] = median(watch.laps())
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    Heartbeat()()
    slowest = seconds.tolist()
    return {pair: ranks_per_endpoint * len(buffer) / slowest[pair[1]] for pair in pairs}
