"""Real training steps that are never scored, in blocks of two kinds.

Plain blocks run as training does, and give the step's time. Traced blocks wait for each collective
by itself, and give each rank's own time. What the slowest rank's own time leaves unexplained of a
plain step is the communication that nothing overlapped.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import count, islice

import numpy as np
import torch
import torch.distributed as dist

from trainbench.data.node import locate
from trainbench.network.timing import Stopwatch
from trainbench.scaling.profile import Profile, ProfileJob, Traffic
from trainbench.scaling.tracer import Call, Tracer
from trainbench.training.feed import feed
from trainbench.training.group import join
from trainbench.training.loop import workload_of
from trainbench.training.memory import explaining_shortage
from trainbench.training.trainer import Trainer

BLOCKS = 6
SETTLING_STEPS = 3
MOST_STEPS = 200  # in a block
SEED = 0


def profile(job: ProfileJob) -> Profile | None:
    with explaining_shortage(job.config):
        found = _Profiler(job).run()
    return found if dist.get_rank() == 0 else None


class _Profiler:
    def __init__(self, job: ProfileJob) -> None:
        self.job, self.device, folder = job, join(job.config), locate(job.data)
        self.tracer, benchmark = Tracer(self.device), job.config.built_in
        workload = workload_of(job.config)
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
