"""Warms up and times training steps on the ranks, for `bench` and for the profiler of `scale`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, count, cycle
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import torch
import torch.distributed as dist

from trainbench.config.schema import Config
from trainbench.scaling.bench import settling
from trainbench.scaling.bench.spec import (
    OOM_MARK,
    START_MARK,
    STOP_MARK,
    Launch,
    LaunchSpec,
    Measured,
)
from trainbench.training.group import join
from trainbench.training.loop import build_workload, check, is_oom, peak_bytes
from trainbench.training.step_times import StepRecorder
from trainbench.training.trainer import Trainer, check_size
from trainbench.training.zero_internals import skipped_steps
from trainbench.workloads import Batch
from trainbench.workloads.flops import flops_per_sample

SEED = 0
# Synthetic micro-batches are made once and then repeated. With too few, an MoE's router collapses.
DISTINCT_BATCHES, MAX_BATCHES_BYTES = 16, 2**30
# The shortest time to measure for. On GPUs it is longer, as NVML's energy counter is coarse.
SHORTEST_WINDOW_S = {"cpu": 0.3, "cuda": 2.0}


class Timed(NamedTuple):
    seconds: list[float]  # of each step, and the same on every rank
    input_s: float  # how long this rank's device waited for input in a step, on average


class StepTimer:
    """Takes the same steps as a series does. All ranks must call the same methods in turn."""

    def __init__(
        self, trainer: Trainer, batches: Iterator[list[Batch]], learning_rates: Iterator[float]
    ) -> None:
        self._trainer, self._batches, self._learning_rates = trainer, batches, learning_rates
        self.recorder = StepRecorder(trainer)
        self._loss = torch.zeros((), device=trainer.device)
        self._steps_taken = 0
        self._skipped = 0  # the updates that were skipped in the steps that were timed last
        self.last_warm_up_block: list[float] = []

    def warm_up(self) -> float:
        """Take steps until their time settles, and return that time."""
        self.last_warm_up_block = settling.warm_up(lambda steps: self.time(steps).seconds)
        self.recorder.forget()
        return median(self.last_warm_up_block)

    def time(self, steps: int) -> Timed:
        """Time consecutive steps. Nothing between them waits for the device or for other ranks."""
        skipped = skipped_steps(self._trainer.engine)
        self._highest([0.0])  # a barrier, so that the ranks start together
        self.recorder.start()
        for _ in range(steps):
            self._loss = self.recorder.step(self._batches, next(self._learning_rates))
        taken = self.recorder.read()
        self._steps_taken += steps
        self._skipped = int(skipped_steps(self._trainer.engine) - skipped)
        # A step ends when its last rank does. Taking each step's longest time instead would count
        # a delay twice: on the rank that had it, and in the next step on those that waited.
        ends = self._highest(list(accumulate(step.whole for step in taken)))
        seconds = ends.diff(prepend=ends.new_zeros(1)).tolist()
        return Timed(seconds, fmean(step.input for step in taken))

    def summary(self, seconds: list[float], *, counts_flops: bool = True) -> Launch:
        """Describe the launch, given the times of its last steps. Only rank 0 counts FLOPs."""
        trainer = self._trainer
        has_bad_loss = not math.isfinite(self._loss.item())
        return Launch(
            seconds=seconds,
            warm_up_steps=self._steps_taken - len(seconds),
            is_settled=settling.is_steady(seconds),
            skipped_steps=self._skipped,
            is_loss_finite=not self._highest([float(has_bad_loss)]).item(),
            peak_memory_bytes=peak_bytes(trainer.device),
            parameters=trainer.parameters,
            tokens_per_sample=trainer.workload.tokens_per_sample(),
            flops_per_sample=self._flops() if counts_flops and trainer.rank == 0 else None,
        )

    def _flops(self) -> float | None:
        workload, micro = self._trainer.workload, self._trainer.micro
        return flops_per_sample(workload, workload.synthetic(micro), micro)

    def _highest(self, values: list[float]) -> torch.Tensor:
        tensor = torch.tensor(values, dtype=torch.float64, device=self._trainer.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.cpu()


def measure(spec: LaunchSpec) -> Measured:
    """What each rank of `bench` runs."""
    config, benchmark = spec.config, spec.config.built_in
    device = join(config)
    check(config)
    with _reporting_oom():
        torch.manual_seed(SEED)
        trainer = Trainer(build_workload(config), config, device)
        torch.manual_seed(SEED + 1 + trainer.replica)  # each replica has its own batches
        # Without the data, the length of an epoch is unknown. It only shapes the learning rate.
        optimizer = benchmark.optimizer.with_warmup_in_steps(benchmark.max_steps)
        timer = StepTimer(trainer, _synthetic_steps(trainer), map(optimizer.lr_at, count(1)))
        step_s = timer.warm_up()

        def take_metered_steps(steps: int) -> list[float]:
            _tell_driver(START_MARK)
            seconds = timer.time(steps).seconds
            _tell_driver(STOP_MARK)
            return seconds

        usual = settling.default_steps(step_s, SHORTEST_WINDOW_S[device.type])
        steps = spec.steps or (math.ceil(usual / 2) if spec.is_trial else usual)
        seconds, is_settled = settling.steady_window(
            take_metered_steps, steps, timer.last_warm_up_block
        )
        launch = timer.summary(seconds, counts_flops=spec.counts_flops)
    return Measured(
        launch=launch.replace(is_settled=is_settled) if trainer.rank == 0 else None,
        steps=timer.recorder.summary(),
    )


def _synthetic_steps(trainer: Trainer) -> Iterator[list[Batch]]:
    """Batches stay on the host, so that a step includes their copy to the device."""
    first = trainer.workload.synthetic(trainer.micro)
    check_size(first, trainer.micro, trainer.workload.synthetic)
    distinct = min(
        MAX_BATCHES_BYTES // sum(part.nbytes for part in first.values()), DISTINCT_BATCHES
    )
    batches = cycle(
        [first, *(trainer.workload.synthetic(trainer.micro) for _ in range(distinct - 1))]
    )
    while True:
        yield [next(batches) for _ in range(trainer.accumulation)]


def _tell_driver(mark: str) -> None:
    if dist.get_rank() == 0:
        print(mark, flush=True)


@contextmanager
def _reporting_oom() -> Iterator[None]:
    """Tell the driver of an OOM, which `bench` records as the point's result and does not retry."""
    # If the node itself runs out, the kernel should kill a rank, and not the agent or the driver.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        yield
    except Exception as error:
        if is_oom(error):
            print(OOM_MARK, flush=True)
        raise


def count_parameters(config: Config) -> int | None:
    """The model's size, from a copy without weights. It needs neither a GPU nor other ranks."""
    workload = build_workload(config)
    try:
        with torch.device("meta"):
            model = workload.model()
            return sum(map(torch.numel, [*model.parameters(), *workload.sharded_parameters(model)]))
    except (RuntimeError, NotImplementedError, ValueError):  # a user's model may need real values
        return None
