"""GPT-OSS pretraining: every layer is an MoE, and every other has sliding-window attention."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from trainbench.workloads.language import Pretraining

# isort: split
# This comes after transformers_internals, which loads Transformers without torchao.
from transformers import GptOssConfig, GptOssForCausalLM


class GptOss(Pretraining):
    """`ffn` is the width of one expert."""

    head_dim: PositiveInt = Field(description="The size of an attention head.")
    window: PositiveInt = Field(description="The size of the sliding attention window.")
    experts: PositiveInt = Field(description="The number of experts.")
    top_k: PositiveInt = Field(description="The experts per token.")
    # Eager attention keeps all scores in memory. Flex attention does not, but needs a GPU.
    attention: Literal["eager", "flex_attention"] = Field(
        "eager", description="The attention implementation."
    )

    @model_validator(mode="after")
    def _has_enough_experts(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError("top_k must not exceed experts")
        return self

    def rotary_size(self) -> int:
        return self.head_dim

    def decoder(self) -> Any:
        settings: dict[str, Any] = {
            "head_dim": self.head_dim,
            "sliding_window": self.window,
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.top_k,
            "attn_implementation": self.attention,
        }
        return GptOssForCausalLM(GptOssConfig(**self.shape(), **settings))
