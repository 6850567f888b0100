"""The profiler: it runs real training steps, which are never scored, and splits up their time.

It alternates two kinds of block. Plain blocks run as training does, and give the step time. Traced
blocks wait for every collective to finish, which separates each rank's compute from communication.
Exposed communication is the plain step time minus the slowest rank's compute and input.
"""

import inspect
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial, wraps
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from trainbench.data.node import locate
from trainbench.network.collectives import Stopwatch
from trainbench.scaling.profile import Profile, ProfileSpec, Traffic
from trainbench.training.group import join
from trainbench.training.loop import build_workload, explain_oom
from trainbench.training.torch_internals import wrap_collective
from trainbench.training.trainer import Trainer, feed

BLOCKS = 6
WARM_UP_STEPS = 3
MAX_STEPS_PER_BLOCK = 200
SEED = 0

# The functions of torch.distributed that are traced, and the collective that each one runs.
COLLECTIVES = {
    "all_reduce": "all_reduce",
    "barrier": "all_reduce",
    "reduce": "reduce",
    "broadcast": "broadcast",
    "all_gather": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "all_gather_single": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "all_to_all": "all_to_all",
    "all_to_all_single": "all_to_all",
}


def profile(spec: ProfileSpec) -> Profile | None:
    with explain_oom(spec.config):
        found = _Profiler(spec).run()
    return found if dist.get_rank() == 0 else None


class _Profiler:
    def __init__(self, spec: ProfileSpec) -> None:
        config, benchmark, folder = spec.config, spec.config.built_in, locate(spec.data)
        self.seconds = spec.seconds
        self.device = join(config)
        self.tracer = Tracer(self.device)
        workload = build_workload(config)
        torch.manual_seed(SEED)
        self.trainer = Trainer(workload, config, self.device, folder)
        self.trainer.warm_up()
        self.tracer.micro_step = lambda: self.trainer.micro_step
        self.data = workload.open(folder)
        size, batch_size = len(self.data.train), benchmark.global_batch_size
        self.steps = feed(self.trainer, self.data.train, batch_size, SEED)
        optimizer = benchmark.optimizer.with_warmup_in_steps(size / batch_size)
        self.learning_rates = map(optimizer.lr_at, count(1))
        first, second = islice(benchmark.evaluated_steps(size), 2)
        self.evaluation_interval = (second - first) * batch_size
        self.calls: list[Call] = []

    def run(self) -> Profile:
        for _ in range(WARM_UP_STEPS):
            step_s, _ = self.plain_block(1)
        steps_per_block = int(np.clip(self.seconds / (2 * BLOCKS * step_s), 1, MAX_STEPS_PER_BLOCK))
        blocks, steps = [], []
        for _ in range(BLOCKS):  # alternating, so that a drift in speed affects both kinds alike
            blocks.append(self.plain_block(steps_per_block))
            self.barrier()
            steps += [self.traced_step() for _ in range(steps_per_block)]
        input_s = float(np.mean([wait for _, wait in blocks]))
        total_s, compute_s = np.transpose(steps)
        by_rank = torch.zeros(dist.get_world_size(), dtype=torch.float64)
        by_rank[dist.get_rank()] = compute_s.mean() + input_s
        by_rank = self.all_reduce(by_rank, dist.ReduceOp.SUM)
        slowest = self.all_reduce(compute_s + input_s).mean()
        compute = self.all_reduce([compute_s.mean()], dist.ReduceOp.SUM).item() / len(by_rank)
        total = self.all_reduce([total_s.mean() + input_s]).item()
        return Profile(
            blocks=[step for step, _ in blocks],
            compute=compute,
            input=max(by_rank.mean().item() - compute, 0),
            stragglers=max((slowest - by_rank.mean()).item(), 0),
            communication=max(total - slowest.item(), 0),
            evaluation=self.timed(lambda: self.trainer.quality(self.data.eval)),
            evaluation_interval=self.evaluation_interval,
            slowest_rank=int(by_rank.argmax()),
            slowest_excess=(by_rank.max() - by_rank.mean()).item(),
            accumulation=self.trainer.accumulation,
            traffic=self.traffic(len(steps)),
        )

    def plain_block(self, steps: int) -> tuple[float, float]:
        """The mean step time, and the part of it in which this rank's device waited for input."""
        watch = Stopwatch(self.device)

        def train() -> None:
            for _ in range(steps):
                watch.mark()
                batches = next(self.steps)
                watch.mark()
                self.trainer.train_on(batches, next(self.learning_rates))

        # Laps alternate between waiting for input and training.
        return self.timed(train) / steps, sum(watch.laps()[::2]) / steps

    def traced_step(self) -> tuple[float, float]:
        """One step's seconds on this rank, with and without its collectives."""
        batches = next(self.steps)
        calls: list[Call] = []
        self.tracer.calls = calls
        started = self.tracer.now()
        self.trainer.train_on(batches, next(self.learning_rates))
        seconds = self.tracer.now() - started
        self.tracer.calls = None
        self.calls += calls
        return seconds, seconds - sum(call.seconds for call in calls)

    def timed(self, work: Callable[[], object]) -> float:
        """The seconds that the slowest rank takes for the work."""
        self.barrier()
        started = self.tracer.now()
        work()
        return self.all_reduce([self.tracer.now() - started]).item()

    def barrier(self) -> None:
        self.all_reduce([0.0])

    def all_reduce(self, values: object, op: object = dist.ReduceOp.MAX) -> torch.Tensor:
        tensor = torch.as_tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, op)
        return tensor.cpu()

    def traffic(self, steps: int) -> list[Traffic]:
        sums: defaultdict[tuple[str, int], np.ndarray] = defaultdict(lambda: np.zeros(4))
        for call in self.calls:
            # Each further micro-batch would repeat the calls of the first.
            is_repeated = self.trainer.accumulation > 1 and call.micro_step == 0
            repeated = [1, call.bytes] if is_repeated else [0, 0]
            sums[call.collective, call.ranks] += [1, call.bytes, *repeated]
        names = "calls", "bytes", "repeated_calls", "repeated_bytes"
        return [
            Traffic(collective=name, ranks=ranks, **dict(zip(names, total / steps, strict=True)))
            for (name, ranks), total in sums.items()
        ]


class Call(NamedTuple):
    collective: str
    ranks: int
    bytes: int
    seconds: float
    micro_step: int


class Tracer:
    """Counts and times the collectives of a step, by wrapping the functions of torch.distributed.

    Create it before the engine, because DeepSpeed keeps references to some of those functions.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls: list[Call] | None = None  # set it to a list to switch tracing on
        self.micro_step: Callable[[], int] = lambda: 0
        for name, collective in COLLECTIVES.items():
            wrap_collective(name, partial(self._wrap, collective=collective))

    def now(self) -> float:
        """The time, read after the device has finished its queued work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def _wrap(self, function: Callable[..., Any], collective: str) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @wraps(function)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if self.calls is None:
                return function(*arguments, **options)
            started = self.now()
            if work := function(*arguments, **options):
                work.wait()
            given = signature.bind(*arguments, **options).arguments
            ranks = dist.get_world_size(given.get("group"))
            size = max(map(_size, given.values()), default=0)
            if ranks > 1:
                seconds = self.now() - started
                self.calls.append(Call(collective, ranks, size, seconds, self.micro_step()))
            return work

        return wrapper


def _size(argument: object) -> int:
    if isinstance(argument, list):
        return sum(map(_size, argument))
    return argument.nbytes if isinstance(argument, torch.Tensor) else 0
