"""The keys under `benchmark.deepspeed`: how the training is distributed and executed."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from trainbench.core.models import Frozen
from trainbench.core.redaction import is_secret_name

# The DeepSpeed settings that we set ourselves, each with the benchmark's key that decides it.
OUR_SETTINGS = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "deepspeed.max_micro_batch",
    "gradient_accumulation_steps": "deepspeed.accumulation",
    "gradient_clipping": "optimizer.clip",
    "optimizer": "optimizer",
    "scheduler": "optimizer",
    "zero_optimization.stage": "deepspeed.zero",
    "tensor_parallel.autotp_size": "deepspeed.tensor_parallel",
    "expert_parallel.autoep_size": "deepspeed.expert_parallel",
    "bf16.enabled": "deepspeed.precision",
    "bfloat16": "deepspeed.precision",
    "fp16.enabled": "deepspeed.precision",
}
# The DeepSpeed sections, such as zero_optimization, in which we set some of the keys.
OUR_SECTIONS = {key.partition(".")[0] for key in OUR_SETTINGS if "." in key} | {"timers"}
# The keys that are settings of `zero_optimization`. If a key is not set, `extra` may set it.
COMMUNICATION_KEYS = {
    "overlap": "overlap_comm",
    "bucket_size": "reduce_bucket_size",
    "prefetch_size": "stage3_prefetch_bucket_size",
}
MAX_ELEMENTS = 10**11


class DeepSpeed(Frozen):
    zero: int = Field(2, ge=0, le=3, description="The ZeRO stage, 0 to 3.")
    precision: Literal["fp32", "bf16", "fp16", "fp8"] = Field(
        "fp32", description="The model's precision. `precision=` is short for this key."
    )
    accumulation: PositiveInt | None = Field(None, description="Gradient accumulation steps.")
    max_micro_batch: PositiveInt | None = Field(
        None, description="The largest micro-batch, from which accumulation is derived."
    )
    partitioned: bool = Field(
        False, description="Under ZeRO-3, shard the model as it is built, so no rank has all of it."
    )
    offload: Literal["optimizer", "all"] | None = Field(
        None, description="Keep the optimiser state, or under ZeRO-3 also the weights, in CPU RAM."
    )
    recompute: bool = Field(False, description="Use activation checkpointing.")
    overlap: bool | None = Field(
        None, description="Reduce gradients during the backward pass. By default on with GPUs."
    )
    bucket_size: int | None = Field(
        None,
        ge=1,
        le=MAX_ELEMENTS,
        description="Gradient elements per reduction. By default 1e8, and 5e8 under ZeRO-3.",
    )
    prefetch_size: int | None = Field(
        None,
        ge=0,
        le=MAX_ELEMENTS,
        description="Weight elements that ZeRO-3 gathers ahead of their use. By default 5e7.",
    )
    tensor_parallel: PositiveInt = Field(
        1, description="How many neighbouring ranks split each layer of a Llama and share samples."
    )
    expert_parallel: PositiveInt = Field(1, description="How many ranks share an MoE's experts.")
    sequence_parallel: PositiveInt | None = Field(
        None,
        description="How many neighbouring ranks share a language model's sequence. By default 1, "
        "or as many as it takes when the ranks outnumber the samples of a batch.",
    )
    file: Path | None = Field(
        None, description="Your own DeepSpeed JSON file, which is read into these keys."
    )
    extra: dict[str, Any] = Field(default_factory=dict, description="Other DeepSpeed settings.")

    @property
    def uses_zero_init(self) -> bool:
        """Whether the model is sharded as it is built. `partitioned` is ignored below ZeRO-3."""
        return self.partitioned and self.zero == 3

    @property
    def dtype(self) -> str:
        """The type of the weights, gradients and activations. FP8 is used only inside matmuls."""
        return "bf16" if self.precision == "fp8" else self.precision

    def parallel_sizes(self) -> dict[str, int]:
        """The size of each kind of group that the settings ask for, by its key."""
        keys = ("tensor_parallel", "expert_parallel", "sequence_parallel")
        return {key: getattr(self, key) or 1 for key in keys}

    @model_validator(mode="after")
    def _splits_heads_once(self) -> Self:
        if self.tensor_parallel > 1 and (self.sequence_parallel or 1) > 1:
            raise ValueError("sequence_parallel needs tensor_parallel=1, as both split the heads")
        return self

    @model_validator(mode="after")
    def _can_use_fp8(self) -> Self:
        if self.precision == "fp8" and self.tensor_parallel > 1:
            raise ValueError(
                "fp8 needs tensor_parallel=1, because DeepSpeed's tensor-parallel layers have no "
                "FP8 matmuls"
            )
        return self

    @model_validator(mode="after")
    def _can_offload(self) -> Self:
        if self.zero < (min_stage := {None: 0, "optimizer": 1, "all": 3}[self.offload]):
            raise ValueError(f"offload={self.offload} needs ZeRO stage {min_stage} at least")
        return self

    @field_validator("extra")
    @classmethod
    def _refuse_our_settings_and_secrets(cls, extra: dict[str, Any]) -> dict[str, Any]:
        for name, section in extra.items():
            inner = [f"{name}.{key}" for key in section] if isinstance(section, dict) else []
            for key in (name, *inner):
                if key in OUR_SETTINGS:
                    raise ValueError(f"{key} would be ignored. Set benchmark.{OUR_SETTINGS[key]}")
            if name in OUR_SECTIONS and not isinstance(section, dict):
                raise ValueError(f"{name} must be a mapping")
            for key in inner:
                if is_secret_name(key.partition(".")[2]):
                    raise ValueError(f"{key} is a secret, and configs are stored with the results")
        return extra
