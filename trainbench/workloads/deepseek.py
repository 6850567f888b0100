"""DeepSeek-V3 pretraining.

This adds to Transformers' model what only training needs: multi-token prediction (MTP) of a second
token, and load balancing of the experts by an auxiliary loss and by router biases.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
import torch.distributed as dist
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from torch import nn

from trainbench.training import deepspeed_internals
from trainbench.workloads import transformers_internals
from trainbench.workloads.language import NextToken, Pretraining
from trainbench.workloads.tokens import IGNORED

# isort: split
# This comes after transformers_internals, which loads Transformers without torchao.
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM


class DeepSeek(Pretraining):
    q_rank: PositiveInt = Field(description="The rank of the query compression.")
    kv_rank: PositiveInt = Field(description="The rank of the key and value compression.")
    head_dim: PositiveInt = Field(description="A head's size, without its rotary part.")
    rope_dim: PositiveInt = Field(description="The size of a head's rotary part.")
    dense_layers: NonNegativeInt = Field(description="How many first layers have no experts.")
    experts: PositiveInt = Field(description="The number of routed experts.")
    expert_ffn: PositiveInt = Field(description="An expert's feed-forward size.")
    top_k: PositiveInt = Field(description="The experts per token.")
    groups: PositiveInt = Field(description="The number of groups of experts.")
    top_groups: PositiveInt = Field(description="The groups that a token may use.")
    balance_weight: NonNegativeFloat = Field(0.01, description="The balance loss's weight.")
    bias_rate: NonNegativeFloat = Field(1e-3, description="The update rate of the routers' biases.")
    second_token_weight: NonNegativeFloat = Field(
        0.1, description="The weight of the multi-token prediction loss."
    )

    @model_validator(mode="after")
    def _check_expert_groups(self) -> Self:
        size, rest = divmod(self.experts, self.groups)
        if rest or size < 2 or self.top_groups > self.groups or self.top_k > size * self.top_groups:
            raise ValueError(
                "experts must form groups of 2 or more, and top_groups must have top_k experts"
            )
        if self.dense_layers > self.layers:
            raise ValueError("dense_layers must not exceed layers")
        return self

    def rotary_size(self) -> int:
        return self.rope_dim

    def decoder(self) -> Any:
        settings: dict[str, Any] = {
            "q_lora_rank": self.q_rank,
            "kv_lora_rank": self.kv_rank,
            "qk_nope_head_dim": self.head_dim,
            "v_head_dim": self.head_dim,
            "qk_rope_head_dim": self.rope_dim,
            "first_k_dense_replace": self.dense_layers,
            "n_routed_experts": self.experts,
            "moe_intermediate_size": self.expert_ffn,
            "num_experts_per_tok": self.top_k,
            "n_group": self.groups,
            "topk_group": self.top_groups,
            "attn_implementation": "sdpa",
        }
        return DeepseekV3ForCausalLM(DeepseekV3Config(**self.shape(), **settings))

    def model(self) -> nn.Module:
        return TwoTokens(self.new_decoder(self._with_second_token), self)

    def _with_second_token(self) -> Any:
        lm = self.decoder()
        # Checkpoints store the MTP layer as one more decoder layer.
        lm.model.layers.append(transformers_internals.SecondTokenLayer(lm.config))
        return lm

    def pretrained(self, lm: Any) -> list[tuple[str, torch.Tensor]]:
        biases = [pair for pair in lm.named_buffers() if pair[0].endswith("correction_bias")]
        return super().pretrained(lm) + biases

    def after_step(self, model: Any) -> None:
        """Raise the router bias of under-used experts, and lower that of over-used experts."""
        dist.all_reduce(loads := model.loads)
        updates = self.bias_rate * (loads.sum(dim=1, keepdim=True) - self.experts * loads).sign()
        for router, update in zip(model.routers(), updates, strict=True):
            router.e_score_correction_bias += update
        loads.zero_()

    def divisible(self) -> dict[str, int]:
        return super().divisible() | {"expert_parallel": self.experts}

    def hyperparameters(self) -> dict[str, Any]:
        return super().hyperparameters() | {"moe_aux_loss_coeff": self.balance_weight}


class TwoTokens(NextToken):
    """In training, it adds the MTP and balance losses. Evaluation uses only the next token."""

    def __init__(self, lm: Any, workload: DeepSeek) -> None:
        super().__init__(lm)
        self.workload = workload
        loads = torch.zeros(len(self.routers()), workload.experts, dtype=torch.int64)
        self.loads = nn.Buffer(loads, persistent=False)  # tokens per expert in this step

    def moe_blocks(self) -> list[Any]:
        return [layer.mlp for layer in self.lm.model.layers[self.workload.dense_layers :]]

    def routers(self) -> list[Any]:
        blocks = self.moe_blocks()
        return [deepspeed_internals.expert_parallel_router(block) or block.gate for block in blocks]

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor | None = None) -> Any:
        if not self.training:
            return super().forward(tokens, labels)
        with self._routing() as (logits, chosen), transformers_internals.unpacked_sequences():
            hidden = self.lm.model(**self.sequences.inputs(tokens)).last_hidden_state
            loss = self.sequences.losses(self.losses, self.lm.lm_head(hidden), tokens, labels)
            mtp_loss = self._second_token_loss(hidden, tokens, labels)
        for load, experts in zip(self.loads, chosen, strict=True):
            load.index_add_(0, experts.flatten(), torch.ones_like(experts).flatten())
        imbalance = sum(self._balance_loss(layer.view(*hidden.shape[:2], -1)) for layer in logits)
        settings = self.workload
        return loss + settings.second_token_weight * mtp_loss + settings.balance_weight * imbalance

    def _second_token_loss(
        self, hidden: torch.Tensor, tokens: torch.Tensor, labels: torch.Tensor | None
    ) -> Any:
        next_tokens = tokens.roll(-1, 1)
        targets = (next_tokens if labels is None else labels).roll(-1, 1)
        targets[:, -2 if labels is None else -1 :] = IGNORED
        if labels is not None:  # as in Megatron. It has no label, but it counts in the balance loss
            next_tokens[:, -1] = 0
        states = transformers_internals.second_token_states(
            self.lm.model,
            hidden,
            self.sequences.part(next_tokens),
            self.sequences.positions(tokens),
        )
        return self.sequences.losses(self.losses, self.lm.lm_head(states), tokens, targets)

    def _balance_loss(self, logits: torch.Tensor) -> torch.Tensor:
        """Each sequence's auxiliary loss, which is 1 if its tokens use all experts evenly."""
        scores, top_k = logits.float().sigmoid(), self.workload.top_k
        is_chosen = torch.zeros_like(scores).scatter(2, scores.topk(top_k).indices, 1)
        shares = scores / scores.sum(dim=2, keepdim=True)
        means = self.sequences.mean(torch.stack([is_chosen.mean(dim=1), shares.mean(dim=1)]))
        return (means[0] * means[1]).sum(dim=1) * scores.shape[2] / top_k

    @contextmanager
    def _routing(self) -> Iterator[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """Record each router's logits and choices. The hooks are removed before recomputation."""
        logits: list[torch.Tensor] = []
        chosen: list[torch.Tensor] = []
        with ExitStack() as hooks:
            for block in self.moe_blocks():
                if router := deepspeed_internals.expert_parallel_router(block):
                    handles = deepspeed_internals.record_routing(router, logits, chosen)
                else:
                    handles = transformers_internals.record_routing(block.gate, logits, chosen)
                for handle in handles:
                    hooks.enter_context(handle)
            yield logits, chosen
