"""Trains several models one after the other, in one start of the ranks."""

from pathlib import Path

import torch

from trainbench.config.schema import Config
from trainbench.training.group import join
from trainbench.training.loop import build_workload
from trainbench.training.trainer import Trainer
from trainbench.workloads.causal_lm import CausalLM as Any  # noqa: F401  (for the agent to preload)


def train_each(first: Config):
    """Three losses of each config in the folder `out`, on one batch that all ranks share."""
    device, found = join(first), {}
    for path in sorted(Path(first.out).glob("*.plan")):
        config = Config.model_validate_json(path.read_text())
        workload = build_workload(config)
        torch.manual_seed(0)
        batch = workload.synthetic(2)
        trainer = Trainer(workload, config, device)
        trainer.warm_up()
        found[path.stem] = [trainer.train_on([batch], lr=0.01).item() for _ in range(3)]
    return found
