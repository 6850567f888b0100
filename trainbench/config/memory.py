"""Estimating the peak device memory of a rank, without importing torch.

A step has several moments at which memory may peak. Each is a sum of the tensors that are alive
then, and the estimate is the largest. tests/training/test_memory.py compares it with a rank's
real tensors. The allocator's slack and the memory of CUDA and NCCL themselves are not included.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainbench.config.deepspeed import LOWEST_STAGE, OFFLOADED, communication_settings
from trainbench.config.engine import DeepSpeed
from trainbench.config.model import shape_of
from trainbench.config.schema import Config
from trainbench.core.importing import TARGET
from trainbench.core.models import leaves

TRANSFORMER_KEYS = ("vocabulary", "hidden", "ffn", "layers", "heads", "sequence")
OPTIMIZER_STATES = {"adamw": 2, "adam": 2, "adagrad": 1}  # values kept per trainable parameter
FP32_BYTES = 4
FOUR_NORMS = ("gemma2", "gemma3", "gemma3_text")  # these have a norm after attention and MLP too
# Defaults of DeepSpeed's ZeRO-3, in parameters.
ZERO_3_DEFAULTS = {
    "stage3_max_live_parameters": 10**9,  # how many stay gathered until their next use
    "stage3_prefetch_bucket_size": 5 * 10**7,
    "sub_group_size": 10**9,  # how many the optimiser updates at a time
}


class Memory(NamedTuple):
    """The bytes that a rank has at its peak."""

    weights: float
    gradients: float
    optimizer: float
    activations: float | None  # estimated only for language models
    buffers: float  # gradient buckets, gathered weights and other temporary copies

    @property
    def total(self) -> float:
        return sum(part or 0 for part in self)


@dataclass(frozen=True)
class Sizes:
    """What memory depends on, for one rank's part of a model before ZeRO partitions it."""

    # In parameters:
    parameters: float
    trainable: float
    tables: float = 0  # those that the workload shards itself, and keeps in fp32
    largest_tensor: float = 0  # before tensor or expert parallelism splits it
    largest_module: float = 0  # the most that ZeRO-3 gathers for one call
    pinned_by_autograd: float = 0  # gathered weights that ZeRO-3 cannot free until the backward
    embedding: float = 0  # if it is trained
    is_tied: bool = False
    # In bytes of activations:
    at_loss: float | None = None  # as the backward pass starts
    at_last_layer: float | None = None
    at_first_layer: float | None = None


def estimate(config: Config, parameters: int | None = None) -> Memory | None:
    """None if the model's size is unknown. `parameters` is that size, if it has been counted."""
    options = shape_of(config.built_in.workload)
    stated = parameters or config.built_in.parameters
    if all(isinstance(options.get(key), int) and options[key] > 0 for key in TRANSFORMER_KEYS):
        # An override of our workloads' options would leave `benchmark.parameters` out of date.
        is_ours = config.built_in.workload[TARGET].startswith("trainbench.")
        sizes = Transformer(config, options).sizes(parameters if is_ours else stated)
    elif stated:
        embedding_size = options.get("bottom", [0])[-1]  # in DLRM, the bottom MLP's last width
        tables = sum(options.get("table_rows", [])) * embedding_size
        sizes = Sizes(stated - tables, stated - tables, tables / config.ranks)
    else:
        return None
    return max(_moments(config, sizes), key=lambda memory: memory.total)


def _moments(config: Config, sizes: Sizes) -> list[Memory]:
    """The memory in use at each moment that may be the peak."""
    settings, trainable = config.built_in.deepspeed, sizes.trainable
    zero = ZERO_3_DEFAULTS | settings.extra.get("zero_optimization", {})
    zero |= communication_settings(config)
    stage, value = settings.zero, _value_bytes(settings)
    sums_in_fp32 = ("data_types.grad_accum_dtype", "fp32") in leaves(settings.extra)
    gradient = FP32_BYTES if sums_in_fp32 else value

    def number(key: str) -> float:
        """A setting's value. DeepSpeed takes "auto" as its default, and refuses other text."""
        return float(
            zero[key] if isinstance(zero[key], int | float) else ZERO_3_DEFAULTS.get(key, 0)
        )

    def share(from_stage: int) -> float:
        # This holds for experts too: a rank has fewer, but fewer ranks share each of them.
        return 1 / config.zero_ranks if stage >= from_stage else 1

    weights = value * sizes.parameters * share(3) * _on_device(settings, "offload_param")
    weights += FP32_BYTES * sizes.tables

    states = OPTIMIZER_STATES[config.built_in.optimizer.name]
    has_fp32_copy = stage > 0 or value < FP32_BYTES
    on_device, owned = _on_device(settings, "offload_optimizer"), trainable * share(1)
    optimizer = FP32_BYTES * ((states + has_fp32_copy) * owned * on_device + states * sizes.tables)
    # The update needs fp32 gradients too, which ZeRO-3 makes for one sub-group at a time.
    updated = min(owned, number("sub_group_size")) if stage == 3 else owned
    update = FP32_BYTES * updated * on_device * has_fp32_copy

    gradients = gradient * trainable * share(2)
    earlier = gradients if stage == 3 or config.batches().accumulation > 1 else 0
    # ZeRO-1 and 2 copy a rank's share out of the buckets, and only then add it to the earlier ones.
    fresh = value * owned if stage == 2 or (stage == 1 and config.ranks > 1) else 0
    at_end = fresh + (earlier if stage == 2 else gradients)

    bucket = value * min(number("reduce_bucket_size"), trainable)
    if stage == 3:
        live = max(number("stage3_max_live_parameters"), sizes.largest_module)
        gathered = max(live + number("stage3_prefetch_bucket_size"), sizes.pinned_by_autograd)
        buffers = bucket + value * min(gathered, sizes.parameters)
    else:
        overlaps = bool(zero["overlap_comm"]) and bucket < value * trainable
        buffers = bucket * (1 + overlaps) if stage and config.ranks > 1 else 0

    # A tied weight gets a gradient from the output layer, one from the embedding, and their sum.
    embedding = value * sizes.embedding
    waiting = embedding * sizes.is_tied
    reordered = bucket if stage == 3 else 0  # ZeRO-3 copies a bucket to order it by rank
    in_layer = buffers + waiting + max(reordered, value * min(sizes.largest_module, trainable))
    in_embedding = bucket * (stage > 0) + embedding + 2 * waiting
    nothing = None if sizes.at_loss is None else 0
    return [
        # ZeRO-1 and 2 allocate their buckets only once the first gradient is ready.
        Memory(weights, earlier, optimizer, sizes.at_loss, buffers * (stage == 3)),
        Memory(weights, earlier, optimizer, sizes.at_last_layer, in_layer),
        Memory(weights, at_end, optimizer, sizes.at_first_layer, in_layer),
        Memory(weights, at_end, optimizer, nothing, in_embedding),
        Memory(weights, gradients, optimizer + update, nothing, bucket * (stage == 3)),
        Memory(weights, 0, 0, nothing, _initialisation(settings, sizes)),
    ]


def _initialisation(settings: DeepSpeed, sizes: Sizes) -> float:
    """The bytes that ZeRO-3 needs beside its partitions while it builds the model."""
    if settings.uses_zero_init:  # each tensor is made whole in fp32, and then cast
        return (FP32_BYTES + _value_bytes(settings)) * sizes.largest_tensor
    return _value_bytes(settings) * sizes.parameters if settings.zero == 3 else 0


def _value_bytes(settings: DeepSpeed) -> int:
    return FP32_BYTES if settings.dtype == "fp32" else 2


def _on_device(settings: DeepSpeed, part: str) -> float:
    """The share of the parameters, or of the optimiser's state, that is not offloaded."""
    options = settings.extra.get("zero_optimization", {}).get(part) or {}
    device = options.get("device", "cpu" if part in OFFLOADED[settings.offload] else "none")
    if device == "none" or settings.zero < LOWEST_STAGE[part]:
        return 1
    return 1 - ratio if isinstance(ratio := options.get("ratio"), int | float) else 0


class Transformer:
    """The sizes of a decoder, dense or MoE, from the options that the language workloads have."""

    def __init__(self, config: Config, options: dict[str, Any]) -> None:
        self.options, self.settings = options, config.built_in.deepspeed
        self.compiled, self.value = config.built_in.compile, _value_bytes(self.settings)
        self.tokens = config.batches().micro * options["sequence"] / config.sequence_parallel
        self.hidden, self.ffn, heads = options["hidden"], options["ffn"], options["heads"]
        self.is_lora = "rank" in options
        # The built-in GPT-OSS applies RMSNorm to each head's queries and keys.
        self.has_head_norms = config.built_in.workload_class.endswith(".GptOss")
        self.model_config = config.built_in.workload.get("config") or {}  # of a `model=`
        self.caps_scores = bool(self.model_config.get("attn_logit_softcapping"))
        # Only flex attention and eager attention can cap the scores, and the first needs a GPU.
        default = "eager" if self.caps_scores and config.device == "cpu" else None
        self.is_eager = (config.built_in.workload.get("attention") or default) == "eager"
        # The built-in DeepSeek has a shared expert, and a further layer for a second token.
        self.is_deepseek = "kv_rank" in options
        self.layers = options["layers"] + self.is_deepseek
        self.experts, self.top_k = options.get("experts", 0), options.get("top_k", 1)
        self.expert_ffn = options.get("expert_ffn", self.ffn)
        self.moe_layers = self.layers - options.get("dense_layers", 0) if self.experts else 0
        self.projections = 3 if options.get("gated", True) else 2  # the matrices of an MLP
        # The widths of attention's tensors. Only DeepSeek's keys are wider than its values.
        head, kv_heads = (
            options.get("head_dim", self.hidden / heads),
            options.get("kv_heads", heads),
        )
        key = head + options.get("rope_dim", 0)
        self.queries, self.outputs = heads * key, heads * head
        self.keys_and_values = kv_heads * (key + head)
        # Sequence parallelism copies the key and value heads until they divide among its ranks.
        self.kv_copies = config.sequence_parallel // math.gcd(config.sequence_parallel, kv_heads)
        self.is_split = config.sequence_parallel > 1

    def sizes(self, stated_parameters: int | None) -> Sizes:
        settings, hidden, is_tied = self.settings, self.hidden, bool(self.options.get("tied"))
        embedding = self.options["vocabulary"] * hidden
        mlp, expert = (self.projections * hidden * ffn for ffn in (self.ffn, self.expert_ffn))
        moe = self.experts * (expert + hidden) + self.is_deepseek * expert
        blocks = self.layers * self.attention_weights() + (self.layers - self.moe_layers) * mlp
        blocks += self.moe_layers * moe
        whole = blocks + (2 - is_tied) * embedding + (2 * self.layers + 1) * hidden
        parameters = (stated_parameters or whole) / settings.tensor_parallel
        widths = 2 * hidden + self.queries + self.keys_and_values + self.outputs
        adapters = self.layers * self.options.get("rank", 0) * widths
        stacked = self.experts * expert  # a layer's experts are one module, of two tensors
        # Layers that multiply by a transposed view of a weight keep all of it for the backward.
        keeps_views = settings.precision == "fp8" or settings.tensor_parallel > 1
        pinned = blocks if keeps_views else self.moe_layers * stacked
        parallel = settings.tensor_parallel * settings.expert_parallel
        return Sizes(
            parameters=parameters + adapters,
            trainable=adapters or parameters,
            largest_tensor=max(embedding, hidden * self.ffn, stacked * 2 / 3),
            largest_module=max(hidden * self.ffn, stacked) / parallel,
            pinned_by_autograd=0 if settings.recompute else pinned / parallel,
            embedding=0 if self.is_lora else embedding,
            is_tied=is_tied,
            **self.activations(),
        )

    def attention_weights(self) -> float:
        hidden, options = self.hidden, self.options
        if not self.is_deepseek:
            return float(hidden * (self.queries + self.keys_and_values + self.outputs))
        compressed = options["q_rank"] * (hidden + self.queries)
        compressed += options["kv_rank"] * (hidden + 2 * self.outputs)
        return float(compressed + hidden * self.outputs)

    def activations(self) -> dict[str, Any]:
        dense, moe = self.saved_per_token(is_moe=False), self.saved_per_token(is_moe=True)
        layer = moe if self.moe_layers else dense
        saved = self.moe_layers * moe + (self.layers - self.moe_layers) * dense
        recomputed = 0.0
        if self.settings.recompute:  # only each layer's input is kept
            saved, recomputed = self.layers * self.value * self.hidden, layer
        # A layer's backward pass also has two gradients as wide as its MLP, or those of a norm.
        width = self.top_k * self.expert_ffn if self.moe_layers else self.ffn
        in_mlp = 2 * self.value * width / self.settings.tensor_parallel
        backward = max(in_mlp, 0 if self.compiled else 3 * FP32_BYTES * self.hidden)
        # The loss has the log-probabilities and two gradients in fp32. Compiled, it has only the
        # logits and their gradient.
        loss = 2 * self.value if self.compiled else 3 * FP32_BYTES
        if self.model_config.get("final_logit_softcapping") and not self.compiled:
            loss += self.value  # the tanh of the logits
        logits = self.options["vocabulary"] * (loss + self.is_deepseek * FP32_BYTES)
        return {
            "at_loss": self.tokens * (saved + self.saved_by_norm() + logits),
            "at_last_layer": self.tokens * (saved + recomputed + backward),
            "at_first_layer": self.tokens * (layer + backward),
        }

    def saved_by_norm(self) -> float:
        """A norm saves its input and its output and, uncompiled, an fp32 copy."""
        if self.is_lora:  # frozen weights get no gradient, so less is saved
            return float(self.hidden * (FP32_BYTES + self.value))
        return float(self.hidden * (2 * self.value + (0 if self.compiled else FP32_BYTES)))

    def saved_per_token(self, *, is_moe: bool) -> float:
        """The bytes that one layer's forward pass saves for its backward pass."""
        attention = self.queries + self.kv_copies * self.keys_and_values + self.outputs
        attention += self.is_split * self.outputs  # saved both before and after the all-to-all
        # A gated MLP saves both projections, the activation and their product. torch.compile
        # recomputes the activation, and frozen weights do not need the product.
        pieces = 4 - (self.compiled or self.is_lora) if self.projections == 3 else 2
        if self.model_config.get("activation_function") == "gelu_new" and not self.compiled:
            pieces += 3  # GPT-2's GELU is written out as several operations
        mlp = pieces * self.ffn
        if is_moe:  # each chosen expert also has a copy of the token, and an output
            mlp = (self.top_k + self.is_deepseek) * (pieces * self.expert_ffn + 2 * self.hidden)
        split = self.value * (attention + mlp) + self.saved_scores()
        if self.has_head_norms:  # each saves its normalised input and, uncompiled, an fp32 copy
            normalised = self.queries + self.keys_and_values / 2
            split += normalised * (self.value + (0 if self.compiled else FP32_BYTES))
        norms = 4 if self.model_config.get("model_type") in FOUR_NORMS else 2
        return float(norms * self.saved_by_norm() + split / self.settings.tensor_parallel)

    def saved_scores(self) -> float:
        """The bytes of a token's attention scores, which only eager attention keeps."""
        if not self.is_eager:
            return 0
        # It keeps the softmax and a copy. Most models take it in fp32, but GPT-OSS does not.
        softmax = FP32_BYTES if self.model_config else self.value
        per_score = softmax + self.value * (1 + self.caps_scores)
        return float(per_score * self.options["heads"] * self.options["sequence"])
