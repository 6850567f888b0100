"""A rank function that trains the language models with whole and with split sequences."""

import numpy as np
import torch

from trainbench.config.schema import Config
from trainbench.core.importing import resolve
from trainbench.training.group import join
from trainbench.training.trainer import Trainer
from trainbench.workloads.tokens import IGNORED

SMALL = {"vocabulary": 256, "hidden": 16, "ffn": 16, "layers": 2, "heads": 4, "kv_heads": 2}
SMALL |= {"sequence": 16, "eval_sequences": 5, "init_std": 0.3}
EXPERTS = {"head_dim": 4, "experts": 4, "top_k": 2}
DEEPSEEK = EXPERTS | {"kv_heads": 4, "q_rank": 8, "kv_rank": 8, "rope_dim": 4, "dense_layers": 1}
DEEPSEEK |= {"expert_ffn": 8, "groups": 2, "top_groups": 1, "balance_weight": 1}
# Each case has a class, its options, whether its batches have labels, and its DeepSpeed settings.
CASES = {
    "llama": ("llama.Llama", {}, False, {"zero": 2}),
    "gpt_oss": ("gpt_oss.GptOss", EXPERTS | {"window": 5}, True, {"zero": 1, "expert_parallel": 2}),
    "deepseek": ("deepseek.DeepSeek", DEEPSEEK, True, {"zero": 0}),
    "lora": (
        *("lora.Lora", {"rank": 2, "alpha": 8, "dropout": 0}, True),
        {"zero": 3, "partitioned": True, "recompute": True},
    ),
}


class Sequences:
    """Sample i has i + 5 tokens of prompt, so the first of four parts has no label at all."""

    def __init__(self, has_labels):
        self.tokens = torch.randint(256, (5, 16), generator=torch.Generator().manual_seed(1))
        self.labels = self.tokens.roll(-1, 1) if has_labels else None
        if has_labels:
            self.labels[torch.arange(16) < torch.arange(5)[:, None] + 5] = IGNORED

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, indices):
        labels = {} if self.labels is None else {"labels": self.labels[indices]}
        return {"tokens": self.tokens[indices]} | labels


def curve(config, device, case, size):
    """The training losses of three steps, and then the loss of an evaluation."""
    name, options, has_labels, settings = CASES[case]
    workload_class, options = resolve(
        {"_target_": f"trainbench.workloads.{name}"} | SMALL | options
    )
    benchmark = config.built_in.replace(
        deepspeed=config.built_in.deepspeed.replace(**settings, sequence_parallel=size),
    )
    config, samples = config.replace(benchmark=benchmark), Sequences(has_labels)
    torch.manual_seed(0)
    trainer = Trainer(workload_class(**options), config, device)
    batches = trainer.read(samples, np.arange(4))
    losses = [trainer.mean_over_ranks(trainer.train_on(batches, lr=0.5)) for _ in range(3)]
    return [*losses, trainer.quality(samples)]


def curves(config: Config):
    """For each case, the curve with whole sequences, and then with each split of them."""
    device = join(config)
    sizes = [size for size in (1, 2, 4) if size <= config.ranks]
    return {case: [curve(config, device, case, size) for size in sizes] for case in CASES}
