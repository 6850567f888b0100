"""One run of a built-in workload, from initialisation to the target."""

import math
import os
import random
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from pydantic import ValidationError

from trainbench.config.benchmark import BuiltIn
from trainbench.config.built_in import check_rules, logged_settings
from trainbench.config.revision import refuse_outdated
from trainbench.config.schema import OUT_OF_MEMORY, Config
from trainbench.core.errors import BadInput
from trainbench.core.importing import TARGET, resolve
from trainbench.core.models import first_problem
from trainbench.data.node import locate
from trainbench.training.clock import Clock
from trainbench.training.deepspeed_internals import full_state_dict
from trainbench.training.engine import check_settings
from trainbench.training.group import join
from trainbench.training.spec import RankSteps, TrainSpec
from trainbench.training.step_times import StepRecorder
from trainbench.training.trainer import Trainer, feed, read_batch
from trainbench.workloads import Splits, Workload
from trainbench.workloads.flops import flops_per_sample

# The CPU allocator, CUDA, NCCL, cuBLAS and cuDNN report an OOM as a plain RuntimeError.
OOM_MESSAGES = ("can't allocate memory", "out of memory", "_ALLOC_FAILED")
MAX_LISTED_PROBLEMS = 100


def train(spec: TrainSpec) -> RankSteps:
    """What each rank runs. The time to train starts at `clock.start()`."""
    config, benchmark, data_folder = spec.config, spec.config.built_in, locate(spec.data)
    save_to = benchmark.save if os.environ["TRAINBENCH_RUN_INDEX"] == "0" else None
    if save_to and os.environ["RANK"] == "0":
        check_writable(save_to)
    clock = Clock()
    device = join(config)
    with explain_oom(config):
        workload = build_workload(config)
        _seed(clock.seed)
        trainer = Trainer(workload, config, device, data_folder)
        _check_parameter_count(benchmark, trainer.parameters)
        workload.index(data_folder, clock.seed)
        trainer.warm_up()
        # Dropout differs between the ranks, except where they compute parts of the same tokens.
        _seed(clock.seed + 1 + trainer.rank // benchmark.deepspeed.tensor_parallel)
        _log_settings(clock, config, trainer)
        recorder = StepRecorder(trainer)
        clock.start()
        data = workload.open(data_folder)
        _check_data(benchmark, len(data.train), len(data.eval))
        _train_to_target(trainer, data, benchmark, clock, recorder)
    clock.log("peak_memory_bytes", peak_bytes(device))
    if save_to:
        _save(trainer, save_to, data_folder)
    if trainer.rank == 0:  # counted last, as no real batch may be read before the clock starts
        batch = read_batch(data.train, np.arange(trainer.micro) % len(data.train))
        clock.log("flops_per_sample", flops_per_sample(workload, batch, trainer.micro))
    return recorder.summary()


def _train_to_target(
    trainer: Trainer, data: Splits, benchmark: BuiltIn, clock: Clock, recorder: StepRecorder
) -> None:
    train_samples, batch_size = len(data.train), benchmark.global_batch_size
    clock.log("train_samples", train_samples)
    clock.log("eval_samples", len(data.eval))
    steps = feed(
        trainer, data.train, batch_size, clock.seed, stock_random=benchmark.must_equal_reference
    )
    optimizer = benchmark.optimizer.with_warmup_in_steps(train_samples / batch_size)
    last_step = benchmark.last_step(train_samples)
    for last_eval_step, eval_step in pairwise(chain([0], benchmark.evaluated_steps(train_samples))):
        losses = torch.zeros((), device=trainer.device)
        recorder.start()
        for step in range(last_eval_step + 1, min(eval_step, last_step) + 1):
            losses += recorder.step(steps, optimizer.lr_at(step))
            recorder.read_old_marks()
        if eval_step > last_step:
            reason = f"the limit of {last_step} steps was reached"
            clock.give_up(last_step * batch_size, reason)
            return
        samples = eval_step * batch_size
        loss = trainer.mean_over_ranks(losses) / (eval_step - last_eval_step)
        epoch = {"epoch_num": samples / train_samples} if benchmark.eval_epochs else {}
        clock.evaluating(samples, train_loss=loss, **epoch)
        if not math.isfinite(loss):
            clock.give_up(samples, "the training loss is not a finite number")
        seed = clock.seed << 32 | 1 << 31 | eval_step  # bit 31 sets it apart from any step's seed
        if clock.stopped or clock.stops_at(trainer.quality(data.eval, seed), samples, **epoch):
            return


def check(config: Config) -> None:
    """Raise BadInput for the mistakes in a config that cannot be found without torch."""
    workload = build_workload(config)
    if config.built_in.deepspeed.uses_zero_init and not workload.partitions:
        raise BadInput(
            f"{type(workload).__name__} is built whole on every rank. "
            "Set benchmark.deepspeed.partitioned to false."
        )
    for key, size in config.built_in.deepspeed.parallel_sizes().items():
        if (parts := workload.divisible().get(key, 1)) % size:
            allowed = f"a divisor of {parts}" if parts > 1 else "1"
            raise BadInput(f"benchmark.deepspeed.{key} is {size}, and this model needs {allowed}.")
    check_settings(config)
    check_rules(config, workload.hyperparameters())


def check_files(spec: TrainSpec) -> None:
    """Raise BadInput that names every problem which the workload finds in its data set's files."""
    workload, folder, problems = build_workload(spec.config), locate(spec.data), []
    try:
        for problem in workload.file_problems(folder):
            problems.append(problem)  # keep those found before an error
    except BadInput as error:
        problems.append(str(error))
    if problems:
        lines = [f"- {problem}" for problem in problems[:MAX_LISTED_PROBLEMS]]
        if more := len(problems) - len(lines):
            lines.append(f"There are {more:,} more problems.")
        name = spec.config.built_in.data.name
        raise BadInput("\n".join([f"The data set {name} in {folder} cannot be used:", *lines]))


def build_workload(config: Config) -> Workload:
    refuse_outdated(config.built_in)
    name = config.built_in.workload[TARGET]
    workload_class, options = resolve(config.built_in.workload)
    if not (isinstance(workload_class, type) and issubclass(workload_class, Workload)):
        raise BadInput(f"{name} is not a subclass of trainbench.workloads.Workload.")
    try:
        return workload_class(**options)
    except ValidationError as error:
        raise BadInput(
            f"benchmark.workload does not suit {name} ({first_problem(error)}). "
            f"Its options are: {', '.join(workload_class.model_fields) or 'none'}."
        ) from error
    except TypeError as error:
        raise BadInput(f"Cannot use {name}: {error}.") from error


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _check_parameter_count(benchmark: BuiltIn, found: int) -> None:
    wanted = benchmark.parameters
    if benchmark.must_equal_reference and wanted not in (None, found):
        raise BadInput(
            f"The model has {found:,} parameters, and that of {benchmark.name} has {wanted:,}. "
            "For another model, pass benchmark.division=open."
        )


def _check_data(benchmark: BuiltIn, train: int, held_out: int) -> None:
    if not train or not held_out:
        raise BadInput("The workload's open() gave no training or no evaluation samples.")
    wanted = benchmark.samples
    if benchmark.must_equal_reference and wanted and wanted != (train, held_out):
        raise BadInput(
            f"The data has {train:,} training and {held_out:,} evaluation samples, and that of "
            f"{benchmark.name} has {wanted[0]:,} and {wanted[1]:,}. For other data, pass "
            "benchmark.division=open."
        )


def _log_settings(clock: Clock, config: Config, trainer: Trainer) -> None:
    model_size = {
        "model_parameters": trainer.parameters,
        "tokens_per_sample": trainer.workload.tokens_per_sample(),
    }
    settings = trainer.workload.hyperparameters() | model_size
    settings |= logged_settings(config, uses_tf32=trainer.uses_tf32)
    for key, value in settings.items():
        clock.log(key, value)


def _save(trainer: Trainer, destination: Path, data_folder: Path) -> None:
    weights = full_state_dict(trainer.engine)
    weights |= trainer.workload.sharded_state(trainer.engine.module)
    if trainer.rank == 0:
        with atomic_directory(destination) as temporary:
            trainer.workload.save(weights, temporary, data_folder)


def peak_bytes(device: torch.device) -> int:
    """The highest peak memory of any rank: reserved memory on a GPU, resident size on a CPU."""
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    used = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else resident
    peak = torch.tensor(used, device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


def is_oom(error: BaseException) -> bool:
    is_named = any(message in str(error) for message in OOM_MESSAGES)
    return is_named or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def explain_oom(config: Config) -> Iterator[None]:
    """Turn an out-of-memory error into advice. It is bad input, since a retry would not help."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_oom(error):
            raise
        raise BadInput(f"{OUT_OF_MEMORY} {config.memory_advice()}") from error


def check_writable(folder: Path) -> None:
    """Check the folder of `benchmark.save` before the run, so that no trained model is lost."""
    if folder.resolve().is_mount():
        raise BadInput(f"benchmark.save names {folder}, a mount point. Name a folder inside it.")
    try:
        _make_temporary_folder(folder).rmdir()
    except OSError as error:
        raise BadInput(f"benchmark.save: cannot write {folder}: {error.strerror}.") from error


@contextmanager
def atomic_directory(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, and rename it to `folder` once it is completely written."""
    temporary = _make_temporary_folder(folder)
    yield temporary
    temporary.rename(folder.resolve())  # this fails if `folder` has files in it


def _make_temporary_folder(folder: Path) -> Path:
    temporary = Path(f"{folder.resolve()}.partial-{os.getpid()}")
    temporary.mkdir(parents=True)
    return temporary
