"""Real training steps that are never scored, in blocks of two kinds.

Plain blocks run as training does, and give the step's time. Traced blocks wait for each collective
by itself, and give each rank's own time. What the slowest rank's own time leaves unexplained of a
plain step is the communication that nothing overlapped.
"""

import inspect
import time
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from trainbench.data.node import locate
from trainbench.network.collectives import Stopwatch
from trainbench.scaling.profile import Profile, ProfileJob, Traffic
from trainbench.training.group import join
from trainbench.training.loop import build_workload, explain_oom
from trainbench.training.trainer import Trainer, feed

BLOCKS = 6
SETTLING_STEPS = 3
MOST_STEPS = 200  # in a block
SEED = 0


def profile(job: ProfileJob) -> Profile | None:
    with explain_oom(job.config):
        found = _Profiler(job).run()
    return found if dist.get_rank() == 0 else None


class _Profiler:
    def __init__(self, job: ProfileJob) -> None:
        self.job, self.device, folder = job, join(job.config), locate(job.data)
        self.tracer, benchmark = Tracer(self.device), job.config.built_in
        workload = build_workload(job.config)
        torch.manual_seed(SEED)
        self.trainer = Trainer(workload, job.config, self.device, folder)
        self.trainer.warm_up()
        self.tracer.micro_step = lambda: self.trainer.engine.micro_steps % self.trainer.accumulation
        self.data = workload.open(folder)
        size, batch_size = len(self.data.train), benchmark.global_batch_size
        self.steps = feed(self.trainer, self.data.train, batch_size, SEED)
        self.rates = map(benchmark.optimizer.given_epoch(size / batch_size).lr_at, count(1))
        first, second = islice(benchmark.evaluated_steps(size), 2)
        self.interval = (second - first) * batch_size
        self.calls: list[Call] = []

    def run(self) -> Profile:
        settled = [self.plain(1)[0] for _ in range(SETTLING_STEPS)][-1]
        length = int(np.clip(self.job.seconds / (2 * BLOCKS * settled), 1, MOST_STEPS))
        plain, traced = [], []
        for _ in range(BLOCKS):  # in turns, so that a drift in speed reaches both alike
            plain.append(self.plain(length))
            self.meet()
            traced += [self.traced() for _ in range(length)]
        waits = float(np.mean([wait for _, wait in plain]))
        whole, own = np.transpose(traced)
        by_rank = torch.zeros(dist.get_world_size(), dtype=torch.float64)
        by_rank[dist.get_rank()] = own.mean() + waits
        by_rank = self.reduced(by_rank, dist.ReduceOp.SUM)
        slowest = self.reduced(own + waits).mean()
        compute = self.reduced([own.mean()], dist.ReduceOp.SUM).item() / len(by_rank)
        return Profile(
            blocks=[step for step, _ in plain],
            compute=compute,
            input=max(by_rank.mean().item() - compute, 0),
            stragglers=max((slowest - by_rank.mean()).item(), 0),
            communication=max(self.reduced([whole.mean() + waits]).item() - slowest.item(), 0),
            evaluation=self.timed(lambda: self.trainer.quality(self.data.eval)),
            evaluation_interval=self.interval,
            slowest_rank=int(by_rank.argmax()),
            slowest_excess=(by_rank.max() - by_rank.mean()).item(),
            accumulation=self.trainer.accumulation,
            traffic=self.traffic(len(traced)),
        )

    def plain(self, length: int) -> tuple[float, float]:
        """A step's seconds, and those in which this rank's device stood waiting for input."""
        watch = Stopwatch(self.device)

        def train() -> None:
            for _ in range(length):
                watch.mark()
                batches = next(self.steps)
                watch.mark()
                self.trainer.train_on(batches, next(self.rates))

        return self.timed(train) / length, sum(watch.laps()[::2]) / length

    def traced(self) -> tuple[float, float]:
        """One step's seconds on this rank, with and without its collectives."""
        batches, calls = next(self.steps), list[Call]()
        self.tracer.calls, started = calls, self.tracer.now()
        self.trainer.train_on(batches, next(self.rates))
        self.tracer.calls, seconds = None, self.tracer.now() - started
        self.calls += calls
        return seconds, seconds - sum(call.seconds for call in calls)

    def timed(self, work: Callable[[], object]) -> float:
        self.meet()
        started = self.tracer.now()
        work()
        return self.reduced([self.tracer.now() - started]).item()

    def meet(self) -> None:
        self.reduced([0.0])

    def reduced(self, values: object, how: object = dist.ReduceOp.MAX) -> torch.Tensor:
        tensor = torch.as_tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, how)
        return tensor.cpu()

    def traffic(self, steps: int) -> list[Traffic]:
        sums: defaultdict[tuple[str, int], np.ndarray] = defaultdict(lambda: np.zeros(4))
        for call in self.calls:
            repeats = self.trainer.accumulation > 1 and call.micro_step == 0
            sums[call.collective, call.ranks] += [1, call.bytes, repeats, repeats * call.bytes]
        names = "calls", "bytes", "repeated_calls", "repeated_bytes"
        return [
            Traffic(collective=name, ranks=ranks, **dict(zip(names, total / steps, strict=True)))
            for (name, ranks), total in sums.items()
        ]


# torch.distributed's name, and the collective that it is.
FUNCTIONS = {name: name for name in ("all_reduce", "reduce", "broadcast")}
FUNCTIONS |= dict.fromkeys(
    ["all_gather", "all_gather_into_tensor", "all_gather_single"], "all_gather"
)
FUNCTIONS |= dict.fromkeys(
    ["reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"], "reduce_scatter"
)
FUNCTIONS |= dict.fromkeys(["all_to_all", "all_to_all_single"], "all_to_all")
FUNCTIONS["barrier"] = "all_reduce"


class Call(NamedTuple):
    collective: str
    ranks: int
    bytes: int
    seconds: float
    micro_step: int


class Tracer:
    """Make it before the engine, which keeps some of the functions that it finds."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls: list[Call] | None = None  # a list while it traces
        self.micro_step: Callable[[], int] = int
        for name, collective in FUNCTIONS.items():
            if hasattr(dist, name):
                setattr(dist, name, self._traced(getattr(dist, name), collective))

    def now(self) -> float:
        """Once the device has done all that it was given."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def _traced(self, function: Callable[..., Any], collective: str) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @wraps(function)
        def traced(*arguments: Any, **options: Any) -> Any:
            if self.calls is None:
                return function(*arguments, **options)
            started = self.now()
            if work := function(*arguments, **options):
                work.wait()
            given = signature.bind(*arguments, **options).arguments
            ranks, size = (
                dist.get_world_size(given.get("group")),
                max(map(_size, given.values()), default=0),
            )
            if ranks > 1:
                seconds = self.now() - started
                self.calls.append(Call(collective, ranks, size, seconds, self.micro_step()))
            return work

        return traced


def _size(argument: object) -> int:
    if isinstance(argument, list):
        return sum(map(_size, argument))
    return argument.nbytes if isinstance(argument, torch.Tensor) else 0
