"""What is measured."""

import math
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    FiniteFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from trainbench.config.command import Command
from trainbench.config.launcher import Text
from trainbench.importing import TARGET
from trainbench.models import Frozen, digest
from trainbench.redaction import is_secret_name

MAX_RUNS = 1000
MAX_BATCH = 2**24
INIT_LIMIT_S = {"closed": 30 * 60, "open": 4 * 3600}
# DeepSpeed's settings that a key of the benchmark decides.
OUR_SETTINGS = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "deepspeed.max_micro_batch",
    "gradient_accumulation_steps": "deepspeed.accumulation",
    "gradient_clipping": "optimizer.clip",
    "optimizer": "optimizer",
    "scheduler": "optimizer",
    "zero_optimization.stage": "deepspeed.zero",
    "bf16.enabled": "deepspeed.precision",
    "bfloat16": "deepspeed.precision",
    "fp16.enabled": "deepspeed.precision",
}

Name = Annotated[str, Field(pattern=r"^\w[\w.+-]*$", max_length=200)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
NonNegative = Annotated[FiniteFloat, Field(ge=0)]


def _names_an_object(spec: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(spec.get(TARGET), str):
        raise ValueError(f"needs {TARGET}: module.Name")
    return spec


ObjectSpec = Annotated[dict[str, Any], AfterValidator(_names_an_object)]


class Source(Frozen):
    """One file, from a URL, from the user's package index or from disk."""

    file: Name
    sha256: Sha256
    url: str | None = None
    package: str | None = None
    path: Path | None = None


class Data(Frozen):
    name: Name
    sources: list[Source] = Field(min_length=1)
    prepare: ObjectSpec | None = None
    prepared: dict[str, Sha256] = Field(default_factory=dict)
    revision: Text | None = None  # of the user's own preparation

    @property
    def digest(self) -> str:
        """Of the content, wherever it comes from."""
        pins = {source.file: source.sha256 for source in self.sources}
        return digest([pins, self.prepare, *filter(None, [self.revision])])


class Target(Frozen):
    metric: Annotated[str, Field(pattern=r"^\w[\w .-]*$")] = "quality"
    value: FiniteFloat
    direction: Literal["min", "max"]

    def is_met_by(self, quality: float) -> bool:
        met = quality <= self.value if self.direction == "min" else quality >= self.value
        return met and math.isfinite(quality)

    def __str__(self) -> str:
        return f"{self.metric} {'<=' if self.direction == 'min' else '>='} {self.value:g}"


class Optimizer(Frozen):
    """AdamW with a linear warm-up, then a constant rate or a cosine decay."""

    lr: NonNegative = 1e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: Annotated[FiniteFloat, Field(gt=0)] = 1e-8
    weight_decay: NonNegative = 0.1
    clip: NonNegative = 1.0
    warmup_steps: int = Field(default=0, ge=0)
    decay_steps: int = Field(default=0, ge=0)
    end_lr: NonNegative = 0.0

    def lr_at(self, step: int) -> float:
        """The rate of a step, counting from 1."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if not self.decay_steps:
            return self.lr
        progress = min((step - self.warmup_steps) / self.decay_steps, 1)
        return self.end_lr + (self.lr - self.end_lr) * (1 + math.cos(math.pi * progress)) / 2


class DeepSpeed(Frozen):
    zero: int = Field(default=2, ge=0, le=3)
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    accumulation: PositiveInt | None = None
    max_micro_batch: PositiveInt | None = None
    file: Path | None = None  # the user's own JSON, read into the other fields when composing
    extra: dict[str, Any] = Field(default_factory=dict)  # passed to DeepSpeed as it stands

    @field_validator("extra")
    @classmethod
    def _only_what_has_no_key(cls, extra: dict[str, Any]) -> dict[str, Any]:
        for name, section in extra.items():
            inner = [f"{name}.{key}" for key in section] if isinstance(section, dict) else []
            if taken := next((key for key in (name, *inner) if key in OUR_SETTINGS), None):
                raise ValueError(f"{taken} would be ignored. Set benchmark.{OUR_SETTINGS[taken]}")
            if name in ("zero_optimization", "bf16", "fp16") and not isinstance(section, dict):
                raise ValueError(f"{name} must be a mapping")
            if secret := next(
                (key for key in inner if is_secret_name(key.partition(".")[2])), None
            ):
                raise ValueError(f"{secret} is a secret, and configs are stored with the results")
        return extra


class BaseBenchmark(Frozen):
    name: Name
    runs: int = Field(ge=3, le=MAX_RUNS)
    division: Literal["closed", "open"] = "closed"


class BuiltIn(BaseBenchmark):
    """A workload, trained by our loop."""

    workload: ObjectSpec
    revision: Text | None = None  # of the user's own workload
    data: Data
    target: Target
    eval_every: PositiveInt  # samples
    max_steps: PositiveInt
    global_batch_size: int = Field(ge=1, le=MAX_BATCH)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    deepspeed: DeepSpeed = Field(default_factory=DeepSpeed)
    compile: bool = False
    ruleset: ClassVar[None] = None

    @model_validator(mode="after")
    def _is_evaluated(self) -> Self:
        if self.max_steps < self.eval_steps:
            raise ValueError(
                f"max_steps is {self.max_steps}, but the first evaluation comes after "
                f"{self.eval_steps} steps. Raise max_steps or lower eval_every"
            )
        return self

    @property
    def eval_steps(self) -> int:
        return math.ceil(self.eval_every / self.global_batch_size)

    @property
    def rcp_subject(self) -> str:
        """Changes with model, data and target, but not with how the model is trained."""
        target = [self.target.value, self.target.direction, self.eval_every]
        return digest([self.workload, self.data.digest, target, *filter(None, [self.revision])])[
            :16
        ]


class Wrapped(BaseBenchmark):
    """Any command that prints MLLOG lines. With a ruleset, it is an official benchmark."""

    command: Command
    ruleset: Text | None = None
    hyperparameters: dict[str, bool | int | float | str] = Field(default_factory=dict)
    data: Data | None = None
    target: Target | None = None
    global_batch_size: int | None = Field(default=None, ge=1, le=MAX_BATCH)

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if bool(self.target) == bool(self.ruleset):
            raise ValueError("needs either a target of its own or the ruleset of an official one")
        return self

    @property
    def rcp_subject(self) -> str:
        """The model is not known, so the name stands for it."""
        if self.target is None:
            return f"mlperf-{self.ruleset}"
        target = [self.target.value, self.target.direction]
        return digest([self.name, self.data and self.data.digest, target])[:16]


def _kind_of(benchmark: Any) -> str:
    wraps = (
        "command" in benchmark if isinstance(benchmark, dict) else isinstance(benchmark, Wrapped)
    )
    return "command" if wraps else "workload"


Benchmark = Annotated[
    Annotated[BuiltIn, Tag("workload")] | Annotated[Wrapped, Tag("command")],
    Discriminator(_kind_of),
]
