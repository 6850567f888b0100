"""The forward pass of Megatron's GPT model as plain formulas, to compare our networks with."""

import math

import torch
from torch.nn.functional import cross_entropy, silu


def frequencies(head_dim, base, scales_rope):
    plain = base ** -(torch.arange(0, head_dim, 2).double() / head_dim)
    if not scales_rope:
        return plain
    # Llama 3.1 slows down by 8 what turns less than once in 8,192 positions, and blends up to 4.
    kept = ((8192 * plain / (2 * math.pi) - 1) / (4 - 1)).clamp(0, 1)
    return plain * (kept + (1 - kept) / 8)


def sequence_losses(
    weights, tokens, labels, *, head_dim, eps, base, scales_rope=False, qk_norm=False, left=None,
    top_k=None,
):  # fmt: skip
    """In every other layer, from the first, a query sees only itself and `left` keys before it."""
    unused, positions = dict(weights), torch.arange(tokens.shape[1])
    angles = positions[:, None] * frequencies(head_dim, base, scales_rope)
    distance = positions[:, None] - positions

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * unused.pop(f"{name}.weight")

    def linear(x, name):
        return x @ unused.pop(f"{name}.weight").T

    def heads(x, name):
        return linear(x, name).unflatten(-1, (-1, head_dim)).transpose(1, 2)

    def rotated(x):
        a, b = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def attention(x, name, is_windowed):
        q, k, v = (heads(x, f"{name}.{part}_proj") for part in "qkv")
        if qk_norm:
            q, k = norm(q, f"{name}.q_norm"), norm(k, f"{name}.k_norm")
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
        scores = rotated(q) @ rotated(k).mT / math.sqrt(head_dim)
        is_hidden = (distance < 0) | (distance > (left if is_windowed else math.inf))
        mixed = scores.masked_fill(is_hidden, -math.inf).softmax(-1) @ v
        return linear(mixed.transpose(1, 2).flatten(2), f"{name}.o_proj")

    def mlp(x, name):
        inner = silu(linear(x, f"{name}.gate_proj")) * linear(x, f"{name}.up_proj")
        return linear(inner, f"{name}.down_proj")

    def moe(x, name):
        logits = linear(x, f"{name}.gate")
        best = logits.topk(top_k)
        shares = torch.zeros_like(logits).scatter(-1, best.indices, best.values.softmax(-1))
        first, second = (unused.pop(f"{name}.experts.{n}_proj") for n in ("gate_up", "down"))
        gate, up = torch.einsum("bsh,efh->bsef", x, first).chunk(2, -1)
        return torch.einsum("bse,bsef,ehf->bsh", shares, silu(gate) * up, second)

    x = unused.pop("model.embed_tokens.weight")[tokens]
    for layer in range(sum(name.endswith("input_layernorm.weight") for name in weights)):
        name, is_windowed = f"model.layers.{layer}", left and layer % 2 == 0
        x = x + attention(norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", is_windowed)
        x = x + (moe if top_k else mlp)(norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
    logits = linear(norm(x, "model.norm"), "lm_head")
    assert not unused, f"Megatron's network has no {list(unused)}"
    return cross_entropy(logits.mT, labels, reduction="none").mean(1)
