"""What the harness adds on the clock to a bare DeepSpeed loop, and what a larger corpus adds.

    python perf/overhead.py [OVERRIDES]

The two loops take turns on one engine, so both meet the same weather. The bare one draws its
samples with replacement, and logs nothing.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from trainbench.config.benchmark import RunSpec
from trainbench.config.compose import compose
from trainbench.data.cache import fetch
from trainbench.data.node import locate
from trainbench.launch.hardware import count_gpus
from trainbench.series.pool import TrainingPool
from trainbench.series.recorder import Recorder
from trainbench.training.spec import TrainSpec

TURNS, EVALUATIONS = 100, 4


def prepared(job: TrainSpec):
    from trainbench.training.group import join
    from trainbench.training.loop import build_workload
    from trainbench.training.trainer import Trainer

    trainer = Trainer(build_workload(job.config), job.config, join(job.config))
    trainer.warm_up()
    return trainer, trainer.workload.open(locate(job.data))


def ours(trainer, data, benchmark, seed: int) -> None:
    from trainbench.training.clock import Clock
    from trainbench.training.loop import _train_to_target
    from trainbench.training.step_times import StepRecorder

    never = benchmark.target.replace(value=0, direction="min")
    fields = {"benchmark": "b", "division": "open", "global_batch_size": None, "init_limit_s": 1e9}
    clock = Clock(RunSpec(target=never, seed=seed, **fields))
    _train_to_target(trainer, data, benchmark, clock, StepRecorder(trainer))


def in_turns(job: TrainSpec) -> list[list[float]]:
    import numpy as np
    import torch
    import torch.distributed as dist

    trainer, data = prepared(job)
    engine, benchmark, micro = trainer.engine, job.config.built_in, trainer.micro
    steps = EVALUATIONS * benchmark.eval_steps
    held_out = np.array_split(np.arange(len(data.eval)), trainer.ranks)[trainer.rank]
    held_out = data.eval[held_out]["tokens"].to(trainer.device).split(micro)
    indices = np.random.default_rng(trainer.rank).integers(len(data.train), size=(steps, micro))

    def bare(_: int) -> None:
        for step, chosen in enumerate(indices, start=1):
            tokens = data.train[chosen]["tokens"].to(trainer.device)
            for _ in range(trainer.accumulation):
                engine.backward(engine(tokens).mean())
                engine.step()
            if step % benchmark.eval_steps == 0:
                engine.eval()
                with torch.no_grad():
                    dist.all_reduce(loss := sum(engine(part).sum() for part in held_out))
                loss.item()
                engine.train()

    loops = [bare, lambda turn: ours(trainer, data, benchmark.replace(max_steps=steps), turn)]
    seconds = [[0.0, 0.0] for _ in range(TURNS)]
    for turn in range(TURNS):
        for which in (turn % 2, 1 - turn % 2):
            started = time.perf_counter()
            loops[which](turn)
            seconds[turn][which] = time.perf_counter() - started
    return seconds


def resident(job: TrainSpec) -> float:
    """MiB that are not mapped from files, after 200 steps."""
    trainer, data = prepared(job)
    # Not `replace`, which would refuse to stop before the first evaluation.
    ours(trainer, data, job.config.built_in.model_copy(update={"max_steps": 200}), 0)
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1024


def main() -> None:
    config = compose(sys.argv[1:])
    config = config.placed(count_gpus())
    data = fetch(config.built_in.data, {})
    sources = {"overhead.py": Path(__file__).read_text()}
    with tempfile.TemporaryDirectory() as scratch, TrainingPool(config, sources) as pool:
        with Recorder(Path(scratch)) as recorder:
            turns = pool.on_ranks(
                "overhead:in_turns", TrainSpec(config=config, data=data), recorder
            )[0]
        # The median, because one stall of a shared machine moves the mean by more than is measured.
        added = sorted(100 * (harness / bare - 1) for bare, harness in turns)
        rank = TURNS // 2 - round(TURNS**0.5)  # of the bounds of the median's 95% interval
        low, high = added[rank - 1], added[-rank]
        print(f"the harness adds {median(added):.2f}% ({low:.2f} to {high:.2f})")
        added_ms = 1000 * median(harness - bare for bare, harness in turns) / EVALUATIONS
        bare_ms = 1000 * median(bare for bare, _ in turns) / EVALUATIONS
        print(f"that is {added_ms:.2f} ms, on {bare_ms:.0f} ms from one evaluation to the next")
        for times in (1, 10):
            (folder := Path(scratch, f"times_{times}")).mkdir()
            (folder / "tokens.bin").write_bytes((data.folder / "tokens.bin").read_bytes() * times)
            job = TrainSpec(config=config, data=data.replace(folder=folder))
            print(
                f"corpus x {times}: {max(pool.on_ranks('overhead:resident', job)):.1f} MiB a rank"
            )


if __name__ == "__main__":
    main()
