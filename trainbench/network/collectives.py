"""What the ranks of a network benchmark run: collectives, timed at each message size."""

import os
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from trainbench.config.launcher import Resources
from trainbench.config.study import Collective, Sweep
from trainbench.config.units import size_text
from trainbench.core.errors import BadInput
from trainbench.launch.heartbeat import Heartbeat
from trainbench.network.fabric import MIN_BANDWIDTH_BYTES
from trainbench.network.spec import ROW_MARK, VALUE_BYTES, Row, SweepSpec, aligned_size, row_of
from trainbench.training.group import join
from trainbench.training.stopwatch import Stopwatch
from trainbench.training.torch_internals import spin_gpu

PERIOD = 127  # test values repeat with this period, so sums over 65,536 ranks are exact in fp32
MIN_ITERATIONS, MAX_ITERATIONS = 4, 200
# These give a point's headline figures, which a single TCP stall must not decide.
HEADLINES, MIN_HEADLINE_ITERATIONS = ("all_reduce", "all_gather"), 16
# Without a max_size, a sweep goes at least to this size, and on until one call takes this long.
ALWAYS_SWEPT_BYTES, STOP_ABOVE_S = 2**22, 0.1
MAX_BYTES = {"cpu": 2**26, "cuda": 2**32}
MAX_FABRIC_BYTES = {"cpu": 2**24, "cuda": 2**32}  # enough to reach the links' full rate
BUFFERS_PER_MESSAGE = 8  # how many buffers of a message's size are needed to run and check it
CHECKED_AT_ONCE = 2**24  # counting wrong values needs eight bytes of memory for each
QUEUED_CALLS = 50  # few enough for a GPU's launch queue, which would otherwise block the host
HOLD_CYCLES_PER_CALL = 10**6  # about 0.5 ms, several times what Python needs to queue a call


class Operation(NamedTuple):
    run: Callable[[], object]
    output: torch.Tensor
    expected: Callable[[], torch.Tensor]  # what `output` must be after the first run


class Split(NamedTuple):
    """Equal groups of ranks that all run a collective at once. `group` is this rank's."""

    group: dist.ProcessGroup | None  # None stands for all ranks
    nodes: int  # how many nodes each group spans


def sweep(spec: SweepSpec) -> None:
    """Time each collective on all ranks, with the algorithms that NCCL would choose in training."""
    device, whole_job = join(spec.resources), Split(None, spec.resources.nodes)
    for row in _rows(spec.sweep, whole_job, device, MAX_BYTES[device.type]):
        if dist.get_rank() == 0:
            print(ROW_MARK + row.model_dump_json(), flush=True)


def sweep_fabric(spec: SweepSpec) -> list[Row] | None:
    """Time the links inside the nodes apart from those between them, as NCCL_TESTS_SPLIT does.

    A group of one rank per node has no NVLink to use. The bandwidth comes from all-gather, in which
    every rank must receive every other rank's share, so that no switch can save any bytes.
    """
    os.environ["NCCL_ALGO"] = "Ring"  # the latency per hop assumes it, and Tree has no all-gather
    os.environ.setdefault("NCCL_MNNVL_ENABLE", "0")  # NVLink can also join the nodes of a rack
    device, counts = join(spec.resources), spec.sweep
    latency = counts.replace(collectives=["all_reduce"], sizes=[VALUE_BYTES])
    bandwidth = counts.replace(collectives=["all_gather"], min_size=ALWAYS_SWEPT_BYTES)
    rows = [
        row
        for split in _splits(spec.resources, device)
        for settings in (latency, bandwidth)
        for row in _rows(settings, split, device, MAX_FABRIC_BYTES[device.type])
    ]
    return rows if dist.get_rank() == 0 else None


def time_all_reduce(device: torch.device, budget_s: float) -> Row:
    """Time one all-reduce of all ranks of a node, large enough to reach the links' full rate."""
    size = min(_largest(device), MAX_FABRIC_BYTES[device.type])
    return _measure_collective("all_reduce", size, Sweep(budget_s=budget_s), Split(None, 1), device)


def _splits(resources: Resources, device: torch.device) -> list[Split]:
    """The ranks of each node, and the same local rank of all nodes."""
    nodes = resources.nodes
    if nodes == 1 or resources.local_ranks == 1:
        return [Split(None, nodes)]
    mesh = init_device_mesh(device.type, (nodes, resources.local_ranks))
    return [Split(mesh.get_group(1), 1), Split(mesh.get_group(0), nodes)]


def _rows(settings: Sweep, split: Split, device: torch.device, limit: int) -> Iterator[Row]:
    """`limit` is the largest size for a sweep whose settings name none."""
    warnings.simplefilter("ignore", FutureWarning)  # newer torch has renamed some collectives
    sizes, ranks = list(_sizes(settings, device, limit)), dist.get_world_size(split.group)
    is_open_ended = not settings.sizes and not settings.max_size
    for collective in settings.collectives:
        for size in dict.fromkeys(aligned_size(collective, size, ranks) for size in sizes):
            try:
                row = _measure_collective(collective, size, settings, split, device)
            except torch.OutOfMemoryError as error:
                raise BadInput(
                    f"{size_text(size)} do not fit on the GPU. Sweep smaller sizes."
                ) from error
            yield row
            is_large = size >= aligned_size(collective, ALWAYS_SWEPT_BYTES, ranks)
            if is_open_ended and is_large and row.seconds > STOP_ABOVE_S:
                break


def _sizes(settings: Sweep, device: torch.device, limit: int) -> Iterator[int]:
    if settings.sizes:
        yield from sorted(set(settings.sizes))
        return
    size, largest = settings.min_size, settings.max_size or min(_largest(device), limit)
    while size < largest:
        yield size
        size *= settings.factor
    yield max(largest, settings.min_size)


def _largest(device: torch.device) -> int:
    """The largest message size, a power of two, that fits in the memory of every rank."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 2**62
    size_limit = torch.tensor(free // BUFFERS_PER_MESSAGE, device=device)
    dist.all_reduce(size_limit, dist.ReduceOp.MIN)
    return 1 << int(size_limit).bit_length() - 1


def _measure_collective(
    collective: Collective, size: int, settings: Sweep, split: Split, device: torch.device
) -> Row:
    operation = _operation(collective, size // VALUE_BYTES, split.group, device)
    operation.run()  # the first warm-up
    differing = (operation.output != operation.expected()).split(CHECKED_AT_ONCE)
    wrong = torch.stack([part.sum() for part in differing]).sum()
    dist.all_reduce(wrong)
    # All ranks must run the same number of iterations, so it comes from the slowest rank's time.
    call_seconds = _time_calls(operation, max(settings.warmups - 1, 1), device)[1].min()
    is_headline = collective in HEADLINES and size >= MIN_BANDWIDTH_BYTES and call_seconds < 1
    minimum = MIN_HEADLINE_ITERATIONS if is_headline else MIN_ITERATIONS
    iterations = settings.iterations or int(
        np.clip(settings.budget_s / call_seconds, minimum, MAX_ITERATIONS)
    )
    total, laps = _time_calls(operation, iterations, device)
    p50, p90, p99 = np.percentile(laps, [50, 90, 99]).tolist()
    ranks = dist.get_world_size(split.group)
    return row_of(collective, split.nodes, ranks, size, total / iterations).replace(
        iterations=iterations,
        p50_seconds=p50,
        p90_seconds=p90,
        p99_seconds=p99,
        wrong=int(wrong),
        groups=dist.get_world_size() // ranks,
    )


def _time_calls(operation: Operation, count: int, device: torch.device) -> tuple[float, np.ndarray]:
    """Run the operation back to back. Returns the total and each call's time, maxed over ranks."""
    heartbeat, laps = Heartbeat(), []
    for done in range(0, count, QUEUED_CALLS):
        laps += time_queued(operation.run, min(QUEUED_CALLS, count - done), device)
        heartbeat()
    slowest = torch.tensor([sum(laps), *laps], dtype=torch.float64, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    times = slowest.cpu().numpy().clip(min=1e-9)  # on one GPU, a collective can take no time
    return float(times[0]), times[1:]


def time_queued(call: Callable[[], object], count: int, device: torch.device) -> list[float]:
    """Each call's seconds on the device, starting together with all other ranks.

    Python takes longer to start a small collective than a GPU takes to run it. So the GPU is held
    until all calls are queued, and then runs them without a gap.
    """
    watch, token = Stopwatch(device), torch.zeros(1, device=device)
    if device.type == "cuda":
        spin_gpu(HOLD_CYCLES_PER_CALL * (count + 1))
    dist.all_reduce(token)  # a barrier that does not block the host
    watch.mark()
    for _ in range(count):
        call()
        watch.mark()
    return watch.laps()


def _operation(
    collective: Collective, count: int, group: dist.ProcessGroup | None, device: torch.device
) -> Operation:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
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
        return Operation(lambda: dist.all_reduce(sent, group=group), sent, lambda: summed(count))
    out = torch.full([share if collective == "reduce_scatter" else count], -1.0, device=device)
    if collective == "all_gather":
        return Operation(
            lambda: dist.all_gather_into_tensor(out, sent, group), out, lambda: concatenated(0)
        )
    assert group is None, "only all-reduce and all-gather run in groups"
    if collective == "broadcast":
        return Operation(lambda: dist.broadcast(sent, 0), sent, lambda: values(0, count))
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
