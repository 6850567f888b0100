"""The DeepSpeed engine."""

from difflib import get_close_matches
from typing import Any

import torch

from trainbench.config.schema import Config
from trainbench.errors import BadInput
from trainbench.importing import hiding

with hiding("mlflow"):  # DeepSpeed's autotuner would load it into every rank
    import deepspeed
    from deepspeed.runtime import constants
    from deepspeed.runtime.config import DeepSpeedConfig

Engine = Any  # DeepSpeed has no type annotations

# Otherwise each CPU run compiles, for half a minute, an operator that training never calls.
deepspeed.ops.__compatible_ops__ = {**deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm": False}


def settings_of(config: Config) -> dict[str, Any]:
    chosen, batches = config.built_in.deepspeed, config.batches()
    extra = chosen.extra
    return extra | {
        "train_batch_size": config.built_in.global_batch_size,
        "train_micro_batch_size_per_gpu": batches.micro,
        "gradient_accumulation_steps": batches.accumulation,
        "gradient_clipping": config.built_in.optimizer.clip,
        "zero_optimization": extra.get("zero_optimization", {}) | {"stage": chosen.zero},
        "bf16": extra.get("bf16", {}) | {"enabled": chosen.precision == "bf16"},
        "fp16": extra.get("fp16", {}) | {"enabled": chosen.precision == "fp16"},
        "zero_force_ds_cpu_optimizer": False,
    }


def check_settings(config: Config) -> None:
    """Refuse what DeepSpeed would refuse later, and the misspelt keys that it would ignore."""
    known = {value for value in vars(constants).values() if isinstance(value, str)}
    known |= {"zero_optimization", "activation_checkpointing"}
    for key in config.built_in.deepspeed.extra.keys() - known:
        if close := get_close_matches(key, known, n=1, cutoff=0.85):
            raise BadInput(f"DeepSpeed has no setting {key}. Did you mean {close[0]}?")
    try:
        alone = settings_of(config)
        del alone["train_batch_size"]  # it would be checked against this one process
        DeepSpeedConfig(alone)
    except (ValueError, TypeError, AssertionError) as error:
        summary = " ".join(str(error).split("For further")[0].split())
        raise BadInput(f"DeepSpeed refuses its settings: {summary}") from None


def build_engine(model: torch.nn.Module, config: Config) -> Engine:
    chosen = config.built_in.optimizer
    # One of torch's, because an optimiser named in DeepSpeed's settings is compiled on first use.
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad],
        lr=chosen.lr,
        betas=chosen.betas,
        eps=chosen.eps,
        weight_decay=chosen.weight_decay,
        fused=True,
    )
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings_of(config))[0]
