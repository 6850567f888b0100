"""GPT-OSS as MLPerf's reference trains it: Megatron's layers at the sizes of OpenAI's model.

Every layer is an MoE, and every other has sliding-window attention. Unlike OpenAI's network, it
applies RMSNorm to each head's queries and keys, and has no attention sinks, no biases and no clamp
in its SwiGLU. Transformers has exactly this network under the name Mellum.
"""

from typing import Any, Self

from pydantic import Field, PositiveInt, model_validator

from trainbench.config.model import Attention
from trainbench.workloads.language import Pretraining

# isort: split
# This comes after transformers_internals, which loads Transformers without torchao.
from transformers import MellumConfig, MellumForCausalLM

LAYER_TYPES = ("sliding_attention", "full_attention")  # in turn, from the first layer
REFERENCE_ROPE = {"rope_type": "default", "rope_theta": 150_000}


class GptOss(Pretraining):
    """`ffn` is the width of one expert."""

    head_dim: PositiveInt = Field(description="The size of an attention head.")
    window: PositiveInt = Field(description="The keys that a query sees in a sliding window.")
    experts: PositiveInt = Field(description="The number of experts.")
    top_k: PositiveInt = Field(description="The experts per token.")
    # Only flex attention skips the scores outside the window, and it needs a GPU.
    attention: Attention = Field("sdpa", description="The attention implementation.")

    @model_validator(mode="after")
    def _has_enough_experts(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError("top_k must not exceed experts")
        return self

    def rotary_size(self) -> int:
        return self.head_dim

    def decoder(self) -> Any:
        layer_types = [LAYER_TYPES[layer % 2] for layer in range(self.layers)]
        settings: dict[str, Any] = {
            "head_dim": self.head_dim,
            "layer_types": layer_types,
            "sliding_window": self.window,
            "rope_parameters": {kind: dict(self.rope or REFERENCE_ROPE) for kind in layer_types},
            "num_experts": self.experts,
            "moe_intermediate_size": self.ffn,
            "num_experts_per_tok": self.top_k,
            "norm_topk_prob": True,  # which equals a softmax over the chosen experts' logits
            "attn_implementation": self.attention,
        }
        return MellumForCausalLM(MellumConfig(**self.shape() | settings))

    def divisible(self) -> dict[str, int]:
        return super().divisible() | {"expert_parallel": self.experts}
