"""The models of a benchmark: a workload that our loop trains, or a command that we wrap."""

import math
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    FiniteFloat,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from trainbench.config.data import Data, Name, ObjectSpec, UserFiles, portable
from trainbench.config.engine import DeepSpeed
from trainbench.config.launcher import Environment, Text, Variable, Words
from trainbench.config.optimizer import Optimizer, Positive
from trainbench.config.published import Published
from trainbench.config.ruleset import follow_ruleset
from trainbench.core.files import expanded
from trainbench.core.importing import TARGET
from trainbench.core.models import Frozen
from trainbench.rules.evaluation_schedule import first_eval_step

MAX_RUNS = 1000
MAX_BATCH = 2**24
INIT_LIMIT_S = {"closed": 30 * 60, "open": 4 * 3600}
# The keys that say what is measured. The other keys say how it is trained.
TASK_KEYS = {"workload", "data", "target", "eval_every", "eval_epochs", "revision", "ruleset"}
# These variables choose devices and tune communication, so they do not change what a run learns.
SYSTEM_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NCCL_", "OMP_")

NewFolder = Annotated[Path, AfterValidator(lambda path: expanded(path).absolute())]


class Target(Frozen):
    metric: Annotated[str, Field(pattern=r"^\w[\w .-]*$")] = Field(
        "quality", description="The metric's name, for display."
    )
    value: FiniteFloat = Field(description="The quality at which a run stops.")
    direction: Literal["min", "max"] = Field(description="`min` if lower is better.")

    def is_met_by(self, quality: float) -> bool:
        met = quality <= self.value if self.direction == "min" else quality >= self.value
        return met and math.isfinite(quality)

    def __str__(self) -> str:
        return f"{self.metric} {'<=' if self.direction == 'min' else '>='} {self.value:g}"


class Command(Frozen):
    """A user's own training command."""

    run: Annotated[Words, Field(min_length=1)] = Field(
        description="The command, as a string or a list of words."
    )
    per: Literal["rank", "node", "task", "job"] = Field(
        "rank", description="Start it per rank, per node, as an `srun` step, or once for the job."
    )
    workdir: Path = Field(Path(), description="Where it runs, relative to the config folder.")
    env: Environment = Field(default_factory=dict, description="Its environment variables.")
    env_file: Path | None = Field(None, description="A shell file that sets more variables.")
    seed_variable: Variable = Field("SEED", description="The variable that gets the run's seed.")
    time_limit_s: PositiveFloat | None = Field(
        None, description="The time limit of one run, including initialisation."
    )
    linger_s: PositiveFloat = Field(
        600, description="How long it may go on after `run_stop` without logging."
    )
    replay: bool = Field(
        False, description="Whether it prints recorded logs, whose timestamps are not checked."
    )
    outputs: list[str] = Field(
        default_factory=list, description="Patterns of the files that it writes."
    )
    caches: list[str] = Field(
        default_factory=list, description="Patterns of files that a run may leave for the next."
    )


class BaseBenchmark(Frozen):
    """The keys that built-in and wrapped benchmarks share."""

    kind: ClassVar[str]  # the key that tells the two kinds apart in a config file
    name: Name = Field(description="The benchmark's name, which defaults to its file's name.")
    runs: int = Field(ge=3, le=MAX_RUNS, description="How many runs a score needs.")
    division: Literal["closed", "open"] = Field("closed", description="`open` has no RCP check.")
    ruleset: Text | None = Field(
        None, description="An MLPerf round, which makes this the official benchmark `name`."
    )
    revision: Text | None = Field(
        None, description="The version of your workload or command, by default a hash of its files."
    )
    user_files: UserFiles | None = None

    @property
    def env(self) -> dict[str, str | None]:
        """The environment variables that the benchmark sets. None passes on the shell's value."""
        return {}

    @property
    def output_patterns(self) -> list[str]:
        """The files that the user has declared to be outputs."""
        return []

    @property
    def cache_patterns(self) -> list[str]:
        """The outputs that the user has declared harmless for a later run to read."""
        return []

    @property
    def pinned_files(self) -> dict[Path, str]:
        """The fingerprints that the user's files had when the series was planned."""
        return self.user_files.files if self.user_files else {}

    def file_name(self, path: Path) -> str:
        """A short name for a pinned file, which stays the same if the config folder moves."""
        is_unique = sum(other.name == path.name for other in self.pinned_files) == 1
        return path.name if is_unique else str(path)

    def fingerprints_by_name(self) -> dict[str, str]:
        return {self.file_name(path): found for path, found in self.pinned_files.items()}

    @property
    def has_computed_revision(self) -> bool:
        """Whether the revision is a hash of the user's files, and not one that the user stated."""
        return bool(self.user_files and not self.user_files.revision_is_stated)


class BuiltIn(BaseBenchmark):
    """A workload, trained by our loop."""

    kind: ClassVar[str] = "workload"
    workload: ObjectSpec = Field(description="The workload's class as `_target_`, and its options.")
    data: Data
    target: Target
    parameters: PositiveInt | None = Field(
        None, description="The model's size, which an official closed run must have."
    )
    samples: tuple[PositiveInt, PositiveInt] | None = Field(
        None, description="The lengths of both data splits, which an official closed run must have."
    )
    eval_every: PositiveInt | None = Field(
        None, description="Samples between evaluations, rounded up to whole steps."
    )
    eval_epochs: Positive | None = Field(
        None, description="Epochs between evaluations, such as 0.05, instead of `eval_every`."
    )
    max_steps: PositiveInt = Field(description="The step at which a run gives up.")
    max_epochs: PositiveInt | None = Field(
        None, description="A limit in epochs as well. It rounds `eval_epochs` down to whole steps."
    )
    global_batch_size: int = Field(ge=1, le=MAX_BATCH, description="The samples per step.")
    optimizer: Optimizer = Field(default_factory=Optimizer)
    deepspeed: DeepSpeed = Field(default_factory=DeepSpeed)
    compile: bool = Field(False, description="Whether to use `torch.compile`.")
    save: NewFolder | None = Field(None, description="A new folder for the first run's model.")

    @model_validator(mode="before")
    @classmethod
    def _follows_its_ruleset(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("ruleset"):
            follow_ruleset(fields := dict(fields))
        return fields

    @model_validator(mode="after")
    def _is_evaluated(self) -> Self:
        if bool(self.eval_every) == bool(self.eval_epochs):
            raise ValueError("needs either eval_every (samples) or eval_epochs, and the other null")
        return self

    @property
    def must_equal_reference(self) -> bool:
        """Whether the config must match MLPerf's reference, as in the closed division."""
        return bool(self.ruleset) and self.division == "closed"

    @property
    def workload_class(self) -> str:
        return str(self.workload[TARGET])

    @property
    def precision(self) -> str:
        return self.deepspeed.precision

    @property
    def task_keys(self) -> set[str]:
        return TASK_KEYS | {"max_epochs"} if self.max_epochs else TASK_KEYS

    @property
    def model_id(self) -> Any:
        """The value that represents the model in the benchmark's identity hashes."""
        return portable(self.workload, self.user_files)

    @property
    def format_1_model_id(self) -> tuple[Any, str | None]:
        """The model and its revision as release 0.2.0 hashed them, with module paths."""
        if self.user_files:
            return self.workload, self.user_files.format_1_revision
        return self.model_id, self.revision

    @property
    def evaluation_id(self) -> list[Any]:
        """The value that represents the evaluation interval in the identity hashes."""
        limit = [self.max_epochs] if self.max_epochs else []
        return [self.eval_every or [self.eval_epochs], *limit]

    def recipe(self) -> dict[str, Any]:
        """The settings that change how many samples a run needs, for an RCP table's provenance."""
        keys = {"eval_every", "eval_epochs", "optimizer"}
        settings = self.model_dump(mode="json", include=keys, exclude_none=True)
        return settings | {"precision": self.precision}

    @property
    def eval_steps(self) -> int:
        assert self.eval_every
        return math.ceil(self.eval_every / self.global_batch_size)

    def last_step(self, train_samples: int) -> int:
        """The step at which a run gives up. With `max_epochs`, a last partial batch is dropped."""
        if not self.max_epochs:
            return self.max_steps
        return min(self.max_steps, self.max_epochs * train_samples // self.global_batch_size)

    def evaluated_steps(self, train_samples: int) -> Iterator[int]:
        """The steps after which the model is evaluated."""
        if self.eval_epochs:
            interval = max(self.eval_epochs * train_samples / self.global_batch_size, 1)
            if self.max_epochs:  # rounded up, the last evaluation would fall beyond the limit
                interval = math.floor(round(interval, 6))
            return (math.ceil(round(number * interval, 6)) for number in count(1))
        if not self.ruleset:
            return count(self.eval_steps, self.eval_steps)
        first = first_eval_step(self.name, self.ruleset, self.global_batch_size, self.eval_steps)
        return count(first, self.eval_steps)


class Wrapped(BaseBenchmark):
    """Any command that prints MLLOG lines. With a ruleset, it is an official benchmark."""

    kind: ClassVar[str] = "command"
    # Only a built-in benchmark has these, so they are empty here.
    must_equal_reference: ClassVar[bool] = False
    workload_class: ClassVar[None] = None
    precision: ClassVar[None] = None
    parameters: ClassVar[None] = None
    save: ClassVar[None] = None
    evaluation_id: ClassVar[list[Any]] = []

    command: Command
    hyperparameters: dict[str, bool | int | float | str] = Field(
        default_factory=dict, description="Values by MLLOG key, checked against the rules first."
    )
    data: Data | None = None
    target: Target | None = None
    published: Published | None = None
    global_batch_size: int | None = Field(
        None, ge=1, le=MAX_BATCH, description="The samples per step."
    )

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if bool(self.target) == bool(self.ruleset):
            raise ValueError("needs either a target of its own or the ruleset of an official one")
        return self

    @property
    def env(self) -> dict[str, str | None]:
        return self.command.env

    @property
    def output_patterns(self) -> list[str]:
        return [*self.command.outputs, *self.command.caches]

    @property
    def cache_patterns(self) -> list[str]:
        return self.command.caches

    def file_name(self, path: Path) -> str:
        if path.is_relative_to(self.command.workdir):
            return str(path.relative_to(self.command.workdir))
        return super().file_name(path)

    @property
    def task_keys(self) -> set[str]:
        if not self.ruleset:
            return TASK_KEYS | {"name"}  # the name and the revision identify the model
        # In the closed division the rules fix the model, and its code is up to the submitter.
        return TASK_KEYS - {"revision"} if self.division == "closed" else TASK_KEYS

    @property
    def model_id(self) -> Any:
        return self.name

    @property
    def format_1_model_id(self) -> tuple[Any, str | None]:
        return self.name, None

    def recipe(self) -> dict[str, Any]:
        env = {name: v for name, v in self.env.items() if not name.startswith(SYSTEM_VARIABLES)}
        return {"command": self.command.run, "env": env, "hyperparameters": self.hyperparameters}


def _kind_of(benchmark: Any) -> str:
    if isinstance(benchmark, dict):
        return Wrapped.kind if "command" in benchmark else BuiltIn.kind
    return str(getattr(benchmark, "kind", BuiltIn.kind))


Benchmark = Annotated[
    Annotated[BuiltIn, Tag("workload")] | Annotated[Wrapped, Tag("command")],
    Discriminator(_kind_of),
]


RUN_VARIABLE = "TRAINBENCH_RUN"


class RunSpec(Frozen):
    """The description of a run, which each rank receives as JSON in RUN_VARIABLE."""

    benchmark: str
    division: str
    target: Target | None
    seed: int
    global_batch_size: int | None
    init_limit_s: float
