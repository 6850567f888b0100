"""Rank functions of the GPU tests."""

import torch

from trainbench.config.schema import Config
from trainbench.training.group import join
from trainbench.training.loop import build_workload
from trainbench.training.trainer import Trainer


def warmed_up(config):
    """A trainer, and the batches of one step."""
    torch.manual_seed(0)
    trainer = Trainer(build_workload(config), config, join(config))
    trainer.warm_up()
    torch.manual_seed(1)  # weights that are drawn on a GPU leave the CPU's generator elsewhere
    return trainer, [trainer.workload.synthetic(trainer.micro)] * trainer.accumulation


def losses_on_one_batch(config: Config):
    trainer, batches = warmed_up(config)
    return [trainer.train_on(batches, config.built_in.optimizer.lr / 4).item() for _ in range(6)]


def peak_of_a_step_that_never_waits(config: Config):
    """The peak bytes of a GPU's tensors. Torch raises if the step makes the host wait for it."""
    trainer, batches = warmed_up(config)
    on_gpu = config.device == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()  # compiling tries kernels out on copies of tensors
        torch.cuda.set_sync_debug_mode("error")
    trainer.train_on(batches, lr=1e-4)
    return torch.cuda.max_memory_allocated() if on_gpu else None
