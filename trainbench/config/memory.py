"""Estimating the device memory that a rank needs, without importing torch."""

from typing import Any, NamedTuple

from trainbench.config.deepspeed import LOWEST_STAGE, OFFLOADED
from trainbench.config.engine import DeepSpeed
from trainbench.config.schema import Config

TRANSFORMER_KEYS = ("vocabulary", "hidden", "ffn", "layers", "heads", "sequence")
OPTIMIZER_STATES = {"adamw": 2, "adam": 2, "adagrad": 1}  # values kept per trainable parameter
FP32_BYTES = 4


class Memory(NamedTuple):
    """Bytes per rank."""

    weights: float
    gradients: float
    optimizer: float
    activations: float | None  # estimated only for language models

    @property
    def total(self) -> float:
        return sum(part or 0 for part in self)


def estimate(config: Config, parameters: int | None) -> Memory | None:
    """None if the model's size is unknown. `parameters` is its size according to an RCP table."""
    benchmark, settings = config.built_in, config.built_in.deepspeed
    options = {"kv_heads": benchmark.workload.get("heads", 1), **benchmark.workload}
    is_language_model = all(
        isinstance(options.get(key), int) and options[key] > 0 for key in TRANSFORMER_KEYS
    )
    if is_language_model and "experts" not in options:
        parameters = _llama_parameters(options)
    if not (parameters := benchmark.parameters or parameters):
        return None
    value_bytes = 4 if settings.dtype == "fp32" else 2
    dense = parameters / settings.tensor_parallel
    # DLRM shards its embedding tables over the ranks itself, and keeps them in fp32.
    embedding_size = options.get("bottom", [0])[-1]  # the bottom MLP's last width
    tables = sum(options.get("table_rows", [])) * embedding_size / config.ranks
    dense -= tables * config.ranks
    is_lora = is_language_model and "rank" in options
    trainable = _adapter_parameters(options) if is_lora else dense
    states = OPTIMIZER_STATES[benchmark.optimizer.name]

    def shards(from_zero_stage: int) -> int:
        return config.replicas if settings.zero >= from_zero_stage else 1

    # For the update, ZeRO and mixed precision keep fp32 copies of the weights and the gradients.
    fp32_copies = 2 if settings.zero or value_bytes == 2 else 0
    optimizer = FP32_BYTES * (states + fp32_copies) * trainable / shards(1)
    weights = value_bytes * dense / shards(3)
    return Memory(
        weights=weights * (1 - _offloaded(settings, "offload_param")) + FP32_BYTES * tables,
        gradients=value_bytes * trainable / shards(2),
        optimizer=optimizer * (1 - _offloaded(settings, "offload_optimizer"))
        + FP32_BYTES * states * tables,
        activations=_activations(config, options, value_bytes) if is_language_model else None,
    )


def _offloaded(settings: DeepSpeed, part: str) -> float:
    """The share of the parameters, or of the optimiser's state, that is kept off the device."""
    options = settings.extra.get("zero_optimization", {}).get(part) or {}
    device = options.get("device", "cpu" if part in OFFLOADED[settings.offload] else "none")
    if device == "none" or settings.zero < LOWEST_STAGE[part]:
        return 0
    return ratio if isinstance(ratio := options.get("ratio"), int | float) else 1


def _llama_parameters(options: dict[str, Any]) -> int:
    hidden, embeddings = options["hidden"], 1 if options.get("tied") else 2
    layer = 2 * hidden * (hidden + _kv_width(options)) + 3 * hidden * options["ffn"] + 2 * hidden
    return int(options["layers"] * layer + (embeddings * options["vocabulary"] + 1) * hidden)


def _adapter_parameters(options: dict[str, Any]) -> int:
    """The size of the LoRA adapters on attention's fused QKV projection and output projection."""
    widths = 4 * options["hidden"] + 2 * _kv_width(options)
    return int(options["layers"] * options["rank"] * widths)


def _kv_width(options: dict[str, Any]) -> int:
    return int(options["hidden"] * options["kv_heads"] // options["heads"])


def _activations(config: Config, options: dict[str, Any], value_bytes: int) -> float:
    """The bytes that the forward pass of one micro-batch saves for the backward pass."""
    benchmark, hidden = config.built_in, options["hidden"]
    ffn = options.get("expert_ffn", options["ffn"]) * options.get("top_k", 1)
    attention = 2 * hidden + 2 * _kv_width(options)
    # torch.compile recomputes cheap operations, and fuses the loss into one pass over the logits.
    # A layer's two norms each save their input and output and, uncompiled, an fp32 copy.
    norms = value_bytes * 2 * hidden * 2 + (0 if benchmark.compile else FP32_BYTES * 2 * hidden)
    tensor_parallel_part = value_bytes * (attention + (3 if benchmark.compile else 4) * ffn)
    per_layer = norms + tensor_parallel_part / benchmark.deepspeed.tensor_parallel
    layers = options["layers"] * per_layer
    if benchmark.deepspeed.recompute:
        layers = per_layer + options["layers"] * value_bytes * hidden
    logits = options["vocabulary"] * (2 * value_bytes if benchmark.compile else 3 * FP32_BYTES)
    return float(config.batches().micro * options["sequence"] * (layers + logits))
