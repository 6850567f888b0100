"""Any causal language model that Transformers can build from a config, with random weights."""

import json
import math
import tempfile
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from pydantic import Field, model_validator

from trainbench.config.model import Attention, refuse_misspelt_sizes
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.importing import TARGET
from trainbench.data.text import TOKEN_TYPE, largest_token
from trainbench.training.deepspeed_internals import is_partitioning
from trainbench.workloads import transformers_internals
from trainbench.workloads.base import Splits
from trainbench.workloads.language import NextToken, TokenModel
from trainbench.workloads.tokens import token_splits

ONLY_CAUSAL = (
    "Only a causal language model can be named as the model. For others, write a workload."
)
# The tests show that these give the same losses when DeepSpeed splits their layers.
TENSOR_PARALLEL = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "granite")


class CausalLM(TokenModel):
    """The workload behind `benchmark.model`. It reads tokens.bin."""

    config: dict[str, Any] = Field(description="The content of the model's config.json.")
    code: dict[str, str] = Field(
        default_factory=dict, description="The model's own Python files, if they may run."
    )
    tokenized: bool = Field(False, description="Whether the tokens are a tokenizer's, not bytes.")
    attention: Attention | None = Field(None, description="The attention implementation.")
    _text_config: Any

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        self._check_model_type()
        try:
            with torch.device("meta"):
                self._text_config = self.decoder().config.get_text_config(decoder=True)
        except BadInput:
            raise
        except Exception as error:  # a model's code fails in any way on a config that is wrong
            cause = " ".join(str(error).split())[:300].rstrip(".")
            raise BadInput(
                f"Transformers cannot use this {self.config['model_type']} config: "
                f"{type(error).__name__}: {cause}."
            ) from error
        built = self._text_config
        known = {field.name: getattr(built, field.name, None) for field in fields(built)}
        refuse_misspelt_sizes(self.config, known, built.attribute_map)
        limit = getattr(self._text_config, "max_position_embeddings", None) or 0
        if 0 < limit < self.sequence and not getattr(self._text_config, "rope_parameters", None):
            raise BadInput(
                f"seq_len is {self.sequence:,}, and this model has only {limit:,} positions."
            )
        return self

    def vocabulary_size(self) -> int:
        return int(self._text_config.vocab_size)

    def model(self) -> torch.nn.Module:
        return self.model_on(torch.get_default_device(), torch.float32)

    def model_on(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        # Drawing billions of weights takes minutes on a CPU. `zero.Init` chooses its own device.
        with nullcontext() if is_partitioning() else device:
            lm = transformers_internals.build_like_transformers(lambda: self.decoder(dtype))
        attention = self.attention or _fastest_attention(lm, device)
        if attention not in transformers_internals.attentions_of(lm):
            raise BadInput(f"{self.config['model_type']} does not support attention={attention}.")
        lm.set_attn_implementation(attention)
        return OwnLoss(lm)

    def decoder(self, dtype: torch.dtype = torch.float32) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in (self.code | {"config.json": json.dumps(self.config)}).items():
                Path(folder, name).write_text(text, encoding="utf-8")
            trust: dict[str, Any] = {"trust_remote_code": bool(self.code)}
            config = transformers.AutoConfig.from_pretrained(folder, **trust)
            text_config = config.get_text_config(decoder=True)
            if _is_encoder(text_config):
                raise BadInput(f"{config.model_type} is an encoder-only model. {ONLY_CAUSAL}")
            text_config.use_cache = False
            causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            if self.code or (text_config is config and type(config) in causal):
                return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **trust)
        if type(text_config) in causal and not config.is_encoder_decoder:
            # A multimodal model ties its embedding if either of its configs says so.
            if getattr(config, "tie_word_embeddings", False):
                text_config.tie_word_embeddings = True
            return transformers.AutoModelForCausalLM.from_config(text_config, dtype=dtype, **trust)
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return _text_only(
                transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype, **trust)
            )
        raise BadInput(f"Transformers has no causal {config.model_type} model. {ONLY_CAUSAL}")

    def load(self, model: Any, folder: Path) -> None:
        largest = largest_token(folder) if self.tokenized else 255
        if largest >= self.vocabulary_size():
            raise BadInput(
                f"The text has the token {largest:,}, and the model's vocab_size is "
                f"{self.vocabulary_size():,}. Use the model's own tokenizer, or raise vocab_size."
            )

    def open(self, folder: Path) -> Splits:
        token_type = TOKEN_TYPE if self.tokenized else np.uint8
        return token_splits(folder / "tokens.bin", token_type, self.sequence, self.eval_sequences)

    def has_byte_tokens(self) -> bool:
        return not self.tokenized

    def compiled_parts(self, model: Any) -> list[torch.nn.Module]:
        # Models give their stack of layers many names, and it is always the outermost list.
        stacks = (one for one in model.lm.modules() if isinstance(one, torch.nn.ModuleList))
        return [*next(stacks, [model.lm]), model.losses]

    def divisible(self) -> dict[str, int]:
        if self._text_config.model_type not in TENSOR_PARALLEL:
            return {}
        return {"tensor_parallel": self._text_config.num_key_value_heads}

    def recompute(self, model: Any) -> None:
        if not model.lm.supports_gradient_checkpointing:
            raise BadInput(f"{self.config['model_type']} cannot recompute its activations.")
        super().recompute(model)

    def _check_model_type(self) -> None:
        kind, known = self.config.get("model_type"), transformers.CONFIG_MAPPING.keys()
        if self.code or kind in known:
            return
        if "auto_map" in self.config:
            raise BadInput(
                f"The model {kind} brings its own Python code. If you trust it, pass "
                "trust_remote_code=true to bench, or set benchmark.trust_remote_code."
            )
        raise BadInput(
            f"Transformers {transformers.__version__} has no model_type {kind}."
            + did_you_mean(str(kind), known)
        )


def describe(config: Config) -> tuple[dict[str, Any], int]:
    """The language model's numbers, flags and names, defaults included, and its parameter count."""
    options = {key: value for key, value in config.built_in.workload.items() if key != TARGET}
    with torch.device("meta"):
        lm = CausalLM(**options).decoder()
    settings = {
        key: value
        for key, value in lm.config.get_text_config(decoder=True).to_dict().items()
        if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
    }
    output = getattr(lm.get_output_embeddings(), "weight", None)
    settings["tie_word_embeddings"] = output is lm.get_input_embeddings().weight
    return settings, sum(map(torch.numel, lm.parameters()))


class OwnLoss(NextToken):
    """Trains on the model's own loss, in which our faster cross-entropy replaces Transformers'.

    The model still scales or soft-caps its logits, and adds its routers' losses.
    """

    def __init__(self, lm: Any) -> None:
        super().__init__(lm)
        lm.loss_function = self._cross_entropy
        self.takes_our_loss = True

    def _cross_entropy(self, logits: torch.Tensor, labels: torch.Tensor, *_: Any, **__: Any) -> Any:
        return self.losses(logits, labels, None)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor | None = None) -> Any:
        if self.training and self.takes_our_loss:
            with transformers_internals.unpacked_sequences():
                output = self.lm(input_ids=tokens, labels=tokens)
            # Our loss is one number per sequence. A few older models ignore it and return a mean.
            self.takes_our_loss = output.loss.dim() == 1
            return output.loss if self.takes_our_loss else self.losses(output.logits, tokens, None)
        return super().forward(tokens)


def _is_encoder(config: Any) -> bool:
    is_masked_lm = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    looks_ahead = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    return (
        (is_masked_lm and not is_decoder) or looks_ahead or not getattr(config, "is_causal", True)
    )


def _text_only(lm: Any) -> Any:
    """Remove a multimodal model's encoders, which text never reaches."""
    for name, part in list(lm.base_model.named_children()):
        if part is not lm.get_decoder():
            setattr(lm.base_model, name, None)
    return lm


def _fastest_attention(lm: Any, device: torch.device) -> str:
    """SDPA has no soft-capping and no sinks. Flex attention has both, but trains only on a GPU."""
    config, supported = lm.config.get_text_config(), transformers_internals.attentions_of(lm)
    if "sdpa" in supported and not getattr(config, "attn_logit_softcapping", None):
        return "sdpa"
    can_flex = device.type == "cuda" and not getattr(config, "attention_dropout", 0)
    return "flex_attention" if can_flex and "flex_attention" in supported else "eager"
