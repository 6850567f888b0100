"""Every use of a private or undocumented part of Transformers, each with its reason.

tests/unit/test_library_internals.py fails when one of them changes. Run it before raising the
upper bound on Transformers in pyproject.toml.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from trainbench.core.importing import hiding
from trainbench.training.deepspeed_internals import is_partitioning
from trainbench.workloads.partitions import whole

with hiding("torchao"):  # Transformers would spend a second on loading it, for quantised models
    from transformers import (
        AttentionInterface,
        AttentionMaskInterface,
        PreTrainedModel,
        masking_utils,
    )
    from transformers.initialization import no_init_weights
    from transformers.integrations.deepspeed import initialize_weights_zero3
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

COUNTABLE = "countable"  # the name of the attention implementation whose FLOPs are counted
WRAPPED = "wrapped"  # the name of the implementation that `wrap_attention` registers


def build_and_initialise(build: Callable[[], Any]) -> Any:
    """Build a model whose random weights are the same whether ZeRO-3 partitions it or not.

    The public `init_weights` would draw into partitioned parameters, which are empty. So this
    suppresses it, and gathers and initialises one module at a time.
    """
    with no_init_weights():
        model = build()
    model.tie_weights()
    for module in [] if model.device.type == "meta" else model.modules():
        with whole(module):
            model._init_weights(module)
    return model


def build_like_transformers(build: Callable[[], Any]) -> Any:
    """Build any model with Transformers' own initialisation, even if ZeRO-3 partitions it.

    Transformers initialises partitioned weights only if its own Trainer has set DeepSpeed up.
    The layers' constructors still draw theirs, since some models rely on that.
    """
    with _replaced(PreTrainedModel, "init_weights", lambda self: None):
        model = build()
    model.tie_weights()
    if is_partitioning():
        initialize_weights_zero3(model)
    elif model.device.type != "meta":
        model.initialize_weights()
    return model


def unpacked_sequences() -> AbstractContextManager[None]:
    """Skip the search for packed sequences, which waits for the GPU in every forward pass.

    Our positions always count up by one, so it would find none.
    """
    return _replaced(masking_utils, "find_packed_sequence_indices", lambda position_ids: None)


@contextmanager
def _replaced(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, function)
    try:
        yield
    finally:
        setattr(owner, name, original)


def attentions_of(model: Any) -> set[str]:
    """The attention implementations that a model supports."""
    flags = {"sdpa": model._supports_sdpa, "flex_attention": model._supports_flex_attn}
    return {"eager", *(name for name, is_supported in flags.items() if is_supported)}


def wrap_attention(
    model: Any, wrapper: Callable[..., torch.Tensor], *, length_factor: int, kv_copies: int
) -> None:
    """Make each attention layer call `wrapper(attention, query, key, value)`.

    The wrapper gives the model's own attention `length_factor` times the tokens, so the masks are
    made for that length, and it repeats each key and value head `kv_copies` times.
    """
    name = model.config._attn_implementation
    own_attention, own_mask = AttentionInterface()[name], AttentionMaskInterface()[name]

    def attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
        def attend(*states: torch.Tensor) -> Any:
            return own_attention(module, *states, mask, **options)[0]

        return wrapper(attend, query, key, value), None

    def mask(*, q_length: int, kv_length: int, **options: Any) -> Any:
        lengths = {"q_length": q_length * length_factor, "kv_length": kv_length * length_factor}
        return own_mask(**lengths, **options)

    AttentionInterface.register(WRAPPED, attention)
    AttentionMaskInterface.register(WRAPPED, mask)
    model.set_attn_implementation(WRAPPED)
    for module in model.modules():
        if hasattr(module, "num_key_value_groups"):
            module.num_key_value_groups //= kv_copies


def use_countable_kernels(model: Any) -> None:
    """For counting FLOPs only: make attention call SDPA, whose mask shows which scores count.

    Soft-capping and sinks are left out, since they are not matmuls. The public setter would warn
    about a model that has only its own attention.
    """

    def attention(*args: Any, softcap: Any = None, s_aux: Any = None, **kwargs: Any) -> Any:
        return sdpa_attention_forward(*args, **kwargs)

    AttentionInterface.register(COUNTABLE, attention)
    AttentionMaskInterface.register(COUNTABLE, masking_utils.sdpa_mask)
    if model._can_set_attn_implementation():
        model.set_attn_implementation(COUNTABLE)
    for module in model.modules():
        if type(module).__name__ == "Llama4TextMoe":
            module.experts.forward = partial(_only_active_experts, module.experts, module.top_k)


def _only_active_experts(experts: Any, top_k: int, inputs: torch.Tensor) -> torch.Tensor:
    """The matmuls that Llama 4 needs. Transformers sends every token through all of its experts."""
    active = inputs[: len(inputs) // experts.num_experts * top_k]
    inner = (active @ experts.gate_up_proj[0])[:, : experts.expert_dim]
    outputs: torch.Tensor = inputs + (inner @ experts.down_proj[0]).sum()
    return outputs


# Transformers has DeepSeek-V3 only as it is served. Training also needs the layer that predicts a
# second token, which is built from unexported classes, and the routers' outputs.


class SecondTokenLayer(deepseek.DeepseekV3DecoderLayer):
    """DeepSeek's multi-token prediction (MTP) layer, with the names that its checkpoints use."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, config.num_hidden_layers)
        self.enorm, self.hnorm, norm = (
            deepseek.DeepseekV3RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(3)
        )
        self.eh_proj = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.shared_head = torch.nn.ModuleDict({"norm": norm})


def second_token_states(
    decoder: Any, hidden: torch.Tensor, next_tokens: torch.Tensor, positions: torch.Tensor
) -> Any:
    """Run the decoder's last layer, a SecondTokenLayer, which its own forward pass leaves out."""
    layer = decoder.layers[-1]
    joined = [layer.enorm(decoder.embed_tokens(next_tokens)), layer.hnorm(hidden)]
    # Without a mask, the attention is causal.
    states = layer(
        layer.eh_proj(torch.cat(joined, dim=-1)),
        position_embeddings=decoder.rotary_emb(hidden, positions),
    )
    return layer.shared_head.norm(states)


def record_routing(
    router: Any, logits: list[torch.Tensor], chosen: list[torch.Tensor]
) -> list[RemovableHandle]:
    """Append the router's logits and chosen experts to the lists in each forward pass."""
    return [
        router.register_forward_hook(lambda _, __, output: logits.append(output[0])),
        router.register_forward_hook(lambda _, __, output: chosen.append(output[2])),
    ]
