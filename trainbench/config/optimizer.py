"""The optimiser and the schedule of its learning rate."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from trainbench.core.models import Frozen

Fraction = Annotated[float, Field(ge=0, lt=1)]
NonNegative = Annotated[FiniteFloat, Field(ge=0)]
Positive = Annotated[FiniteFloat, Field(gt=0)]


class Optimizer(Frozen):
    """A linear warm-up, then a constant rate or, given `decay_steps`, a decay."""

    name: Literal["adamw", "adam", "adagrad"] = Field("adamw", description="The optimiser.")
    lr: NonNegative = Field(1e-3, description="The learning rate after the warm-up.")
    betas: tuple[Fraction, Fraction] = Field((0.9, 0.95), description="Adam's betas.")
    eps: Positive = Field(1e-8, description="The optimiser's epsilon.")
    weight_decay: NonNegative = Field(0.1, description="The weight decay.")
    decay_vectors: bool = Field(True, description="Whether to decay biases and norms too.")
    clip: NonNegative = Field(1.0, description="The limit of the gradient norm, or 0 for none.")
    warmup_steps: int = Field(0, ge=0, description="The warm-up's length in steps.")
    warmup_epochs: NonNegative = Field(0, description="The warm-up's length in epochs.")
    warmup_factor: Fraction = Field(0, description="The share of `lr` that the warm-up starts at.")
    decay: Literal["cosine", "polynomial"] = Field("cosine", description="The shape of the decay.")
    decay_steps: int = Field(0, ge=0, description="The decay's length, or 0 for no decay.")
    power: Positive = Field(1, description="The power of a polynomial decay.")
    end_lr: NonNegative = Field(0.0, description="The learning rate after the decay.")
    timing: Literal["megatron", "nemo"] | None = Field(
        None,
        description="`megatron` runs the schedule one step later, as torch's schedulers do. "
        "`nemo` warms up for one step more.",
    )

    @model_validator(mode="after")
    def _has_one_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_epochs:
            raise ValueError("set warmup_steps or warmup_epochs, and make the other 0")
        return self

    def with_warmup_in_steps(self, steps_per_epoch: float) -> Self:
        warmup_steps = self.warmup_steps or math.ceil(self.warmup_epochs * steps_per_epoch)
        return self.replace(warmup_steps=warmup_steps, warmup_epochs=0)

    def lr_at(self, step: int) -> float:
        """The learning rate at a step. The first step is 1."""
        if self.timing == "megatron":
            step -= 1
        warmup_steps = self.warmup_steps + 1 if self.timing == "nemo" else self.warmup_steps
        if step < warmup_steps:
            start = self.lr * self.warmup_factor
            return start + (self.lr - start) * step / warmup_steps
        if not self.decay_steps:
            return self.lr
        progress = min((step - warmup_steps) / self.decay_steps, 1)
        cosine = (1 + math.cos(math.pi * progress)) / 2
        remaining = cosine if self.decay == "cosine" else math.pow(1 - progress, self.power)
        return self.end_lr + (self.lr - self.end_lr) * remaining

    def logged(self) -> dict[str, Any]:
        """The hyperparameters under the MLLOG keys that the official rule files check."""
        specific: dict[str, Any] = {"epsilon": self.eps}
        if self.name == "adagrad":
            specific |= {"learning_rate_decay": 0, "initial_accumulator_value": 0}
        else:
            specific |= {"beta_1": self.betas[0], "beta_2": self.betas[1]}
        schedule: dict[str, Any] = {}
        if self.warmup_epochs:
            schedule["warmup_epochs"] = self.warmup_epochs
        else:
            schedule["warmup_steps"] = self.warmup_steps
            schedule["decay_start_step"] = self.warmup_steps if self.decay_steps else 0
            if self.decay_steps:
                schedule["training_steps"] = self.warmup_steps + self.decay_steps
            if not self.warmup_steps:
                schedule["warmup_epochs"] = 0
        schedule["decay_steps"] = self.decay_steps  # must be logged after the warm-up keys
        schedule["warmup_factor"] = self.warmup_factor
        shape = self.decay if self.decay_steps else "constant"
        schedule["decay_schedule"] = f"{shape} with linear warmup"
        decay_key = "opt_adamw_weight_decay" if self.name == "adamw" else "opt_weight_decay"
        return {
            "opt_name": self.name,
            "opt_base_learning_rate": self.lr,
            "opt_end_learning_rate": self.end_lr if self.decay_steps else self.lr,
            **{f"opt_learning_rate_{key}": value for key, value in schedule.items()},
            **{f"opt_{self.name}_{key}": value for key, value in specific.items()},
            decay_key: self.weight_decay,
            "opt_gradient_clip_norm": self.clip,
        }
