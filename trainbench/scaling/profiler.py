"""The profiler: it runs real training steps, which are never scored, and splits up their time.

Plain steps run as training does, and give the step time. On GPUs, a few more run under
torch.profiler, and the device's timeline gives the split. A CPU has no such timeline, so there
plain blocks alternate with blocks that wait for every collective to finish.
"""

import json
from base64 import b64encode
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, schedule

from trainbench.data.node import locate
from trainbench.scaling import timeline
from trainbench.scaling.bench.timing import StepTimer
from trainbench.scaling.profile import Profile, Profiled, ProfileSpec
from trainbench.scaling.tracer import Call, Tracer, traffic_of
from trainbench.training.group import join
from trainbench.training.loop import build_workload, explain_oom
from trainbench.training.trainer import Trainer, feed

BLOCKS = 6
MAX_STEPS_PER_BLOCK = 200
TRACED_S, MAX_TRACED_STEPS = 1, 5  # how much of a GPU's timeline to record
SEED = 0


def profile(spec: ProfileSpec) -> Profiled | None:
    """The slowest rank returns the result, because its trace is the one worth reading."""
    with explain_oom(spec.config):
        found, trace = _Profiler(spec).run()
    if dist.get_rank() != found.slowest_rank:
        return None
    return Profiled(profile=found, trace=b64encode(timeline.packed(trace)).decode())


class Parts(NamedTuple):
    """The seconds of a mean step. Only `own_compute` differs between the ranks."""

    own_compute: float
    stragglers: float
    communication: float
    exposed: float | None = None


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
        workload.index(folder, SEED)
        self.data = workload.open(folder)
        size, batch_size = len(self.data.train), benchmark.global_batch_size
        self.steps = feed(self.trainer, self.data.train, batch_size, SEED)
        optimizer = benchmark.optimizer.with_warmup_in_steps(size / batch_size)
        self.learning_rates = map(optimizer.lr_at, count(1))
        first, second = islice(benchmark.evaluated_steps(size), 2)
        self.evaluation_interval = (second - first) * batch_size
        self.timer = StepTimer(self.trainer, self.steps, self.learning_rates)

    def run(self) -> tuple[Profile, dict[str, Any]]:
        """The profile, and this rank's Chrome trace."""
        step_s, on_gpu = self.timer.warm_up(), self.device.type == "cuda"
        steps_per_block = int(np.clip(self.seconds / (2 * BLOCKS * step_s), 1, MAX_STEPS_PER_BLOCK))
        blocks, serial = [], []
        for _ in range(BLOCKS):  # alternating, so that a drift in speed affects both kinds alike
            blocks.append(self.timer.time(steps_per_block * (2 if on_gpu else 1)))
            if not on_gpu:
                serial += self.serial_steps(steps_per_block)
        launch = self.timer.summary([step for block in blocks for step in block.seconds])
        input_s = fmean(block.input_s for block in blocks)
        # Trace after the plain steps, because launches stay slower once CUPTI is attached.
        traced_steps = int(np.clip(TRACED_S / step_s, 1, MAX_TRACED_STEPS)) if on_gpu else 1
        trace, calls = self.trace(traced_steps)
        parts = self.timeline_parts(trace, traced_steps, input_s) if on_gpu else None
        parts = parts or self.serial_parts(serial or self.serial_steps(BLOCKS), input_s)
        by_rank = torch.zeros(dist.get_world_size(), dtype=torch.float64)
        by_rank[dist.get_rank()] = parts.own_compute + input_s
        by_rank = self.all_reduce(by_rank, dist.ReduceOp.SUM)
        found = Profile(
            blocks=[fmean(block.seconds) for block in blocks],
            compute=self.mean(parts.own_compute),
            input=self.mean(input_s),
            stragglers=parts.stragglers,
            communication=parts.communication,
            exposed=parts.exposed,
            lacks_timeline=on_gpu and parts.exposed is None,
            evaluation=self.timed(lambda: self.trainer.quality(self.data.eval)),
            evaluation_interval=self.evaluation_interval,
            slowest_rank=int(by_rank.argmax()),
            slowest_excess=(by_rank.max() - by_rank.mean()).item(),
            by_rank=by_rank.tolist(),
            accumulation=self.trainer.accumulation,
            traffic=traffic_of(calls, traced_steps, self.trainer.accumulation),
            launch=launch,
        )
        return found, trace

    def trace(self, steps: int) -> tuple[dict[str, Any], list[Call]]:
        """Record steps with torch.profiler, and count their collectives without waiting for any."""
        # Recording the host's operators would slow the launches, and open gaps on a GPU.
        activity = ProfilerActivity.CUDA if self.device.type == "cuda" else ProfilerActivity.CPU
        first, *others = islice(self.steps, 1 + steps)  # input is timed in the plain steps
        once = schedule(wait=0, warmup=1, active=1, repeat=1)
        with torch.profiler.profile(activities=[activity], schedule=once) as profiler:
            with self.tracer.recording(waits=False):  # any recompiling happens in this step
                self.trainer.train_on(first, next(self.learning_rates))
            self.barrier()  # so that every rank records exactly the same collectives
            profiler.step()
            with self.tracer.recording(waits=False) as calls:
                for batches in others:
                    self.trainer.train_on(batches, next(self.learning_rates))
        with TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/trace.json")
            text = Path(folder, "trace.json").read_text(errors="replace")
        return json.loads(text, strict=False), calls  # kernel names may hold control characters

    def timeline_parts(self, trace: dict[str, Any], steps: int, input_s: float) -> Parts | None:
        """Split a step by the trace, or return None if a rank's trace is empty or incomplete."""
        own = timeline.timeline_of(trace["traceEvents"])
        collectives = len(own.collectives)
        most, minus_fewest, is_empty = self.all_reduce([collectives, -collectives, not own.compute])
        if is_empty or most != -minus_fewest:
            return None
        # The 0 keeps the tensor from being empty on a single rank, which has no collectives.
        *shortest, _ = self.all_reduce([*own.collective_seconds, 0], dist.ReduceOp.MIN).tolist()
        split = timeline.split(own, shortest)
        waiting_for_input = self.all_reduce([input_s]).item() - self.mean(input_s)
        return Parts(
            own_compute=split.compute / steps,
            stragglers=self.mean(split.waiting / steps) + waiting_for_input,
            communication=self.mean(split.communication / steps),
            exposed=self.mean(split.exposed / steps),
        )

    def serial_steps(self, steps: int) -> list[tuple[float, float]]:
        """Wait for every collective, and return each step's seconds with and without them."""
        self.barrier()
        times = []
        for batches in islice(self.steps, steps):
            with self.tracer.recording(waits=True) as calls:
                started = self.tracer.now()
                self.trainer.train_on(batches, next(self.learning_rates))
                seconds = self.tracer.now() - started
            times.append((seconds, seconds - sum(call.seconds for call in calls)))
        return times

    def serial_parts(self, steps: list[tuple[float, float]], input_s: float) -> Parts:
        total_s, compute_s = np.transpose(steps)
        slowest = self.all_reduce(compute_s + input_s).mean().item()
        total = self.all_reduce([total_s.mean() + input_s]).item()
        # Neither difference can be negative, except by rounding.
        return Parts(
            own_compute=compute_s.mean(),
            stragglers=max(slowest - self.mean(compute_s.mean() + input_s), 0),
            communication=max(total - slowest, 0),
        )

    def mean(self, value: float) -> float:
        """The mean over the ranks."""
        return self.all_reduce([value], dist.ReduceOp.SUM).item() / dist.get_world_size()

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
