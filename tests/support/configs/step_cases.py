"""What the step recorder makes of real steps."""

import itertools
import time

import torch.distributed as dist

from trainbench.config.schema import Config
from trainbench.training import step_times
from trainbench.training.group import join
from trainbench.training.loop import build_workload
from trainbench.training.trainer import Trainer

STEPS = 23


def recorded(config: Config):
    """Every rank's summary and the wall time, with small limits. The last rank reads slowly."""
    step_times.MAX_BLOCKS, step_times.MIN_BLOCKS, step_times.READ_EVERY = 7, 1, 5
    trainer = Trainer(build_workload(config), config, join(config))
    trainer.warm_up()
    recorder = step_times.StepRecorder(trainer)

    def steps():
        for batch in itertools.repeat(trainer.workload.synthetic(trainer.micro)):
            time.sleep(0.05 if trainer.rank == trainer.ranks - 1 else 0)
            yield [batch] * trainer.accumulation

    batches, started = steps(), time.perf_counter()
    recorder.start()
    for _ in range(STEPS):
        recorder.step(batches, 1e-4)
        recorder.read_old_marks()
    own, ranks = recorder.summary(), [None] * trainer.ranks
    seconds = time.perf_counter() - started
    dist.all_gather_object(ranks, own.model_dump())
    return {"ranks": ranks, "seconds": seconds}
