"""Llama pretraining."""

from typing import Any

import torch

from trainbench.training.deepspeed_internals import is_partitioning
from trainbench.workloads.language import NextToken, Pretraining

# isort: split
# This comes after transformers_internals, which loads Transformers without torchao.
from transformers import LlamaConfig, LlamaForCausalLM


class Llama(Pretraining):
    def decoder(self) -> Any:
        return LlamaForCausalLM(LlamaConfig(**self.shape()))

    def model(self) -> torch.nn.Module:
        if self.scaled_init or is_partitioning():
            return super().model()
        # The RCP table of llama_tiny was measured with Transformers' own order of initialisation.
        return NextToken(self.decoder())

    def divisible(self) -> dict[str, int]:
        return super().divisible() | {"tensor_parallel": self.kv_heads}
