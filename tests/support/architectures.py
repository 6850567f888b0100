"""Tiny configs of many architectures, as their config.json would have them."""

import json

SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}

ARCHITECTURES = {
    "gpt2": {"vocab_size": 256, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16}
    | {"bos_token_id": 1, "eos_token_id": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": SIZES,
    "qwen2": SIZES | {"tie_word_embeddings": True},
    "qwen3": SIZES,
    "mistral": SIZES | {"sliding_window": 4},
    "gemma2": SIZES | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5},
    "granite": SIZES | {"logits_scaling": 4.0},
    "phi3": SIZES,
    "bloom": {"vocab_size": 256, "hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mixtral": SIZES | EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": SIZES | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": SIZES | EXPERTS | {"num_local_experts": 4, "sliding_window": 4},
    # These are multimodal. Transformers has a causal class for the first one's text part only.
    "gemma3": {"text_config": SIZES | {"sliding_window": 4}, "vision_config": VISION},
    "qwen2_vl": {
        "text_config": SIZES | MROPE,
        "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
    },
}


def write_config(folder, model_type, **changes):
    path = folder / f"{model_type}.json"
    config = {"model_type": model_type} | ARCHITECTURES.get(model_type, SIZES) | changes
    path.write_text(json.dumps(config))
    return path
