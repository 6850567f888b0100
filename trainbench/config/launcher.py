"""The settings of each launcher, and the resources that a job asks of it."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from trainbench.config.units import Rate
from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen
from trainbench.core.redaction import is_secret_name

MAX_NODES = 65_536
MAX_PROCS_PER_NODE = 256
CPU_PROCS_PER_NODE = 2


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _without_secrets(env: dict[str, str | None]) -> dict[str, str | None]:
    for name, value in env.items():
        if value and is_secret_name(name) and not value.isdigit():
            raise ValueError(
                f"{name} looks like a secret, and configs are stored with the results. "
                f"Export it in your shell and write `{name}: null` to pass it on"
            )
    return env


def _is_one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("Slurm takes no line break or control character here")
    return text


def _is_slurm_time(text: str) -> str:
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE", text):
        raise ValueError(
            f"{text!r} is not a Slurm time, such as 90 (minutes), 4:00:00 or 2-00:00:00"
        )
    return text


def _start_with_a_flag(words: list[str]) -> list[str]:
    if words and not words[0].startswith("-"):
        raise ValueError(f"{words[0]!r} is not a flag. Write flags whole, as in --switches=1")
    return [_is_one_line(word) for word in words]


Text = Annotated[str, BeforeValidator(_as_text)]
Lines = Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Words = Annotated[
    list[Text], BeforeValidator(lambda v: shlex.split(v) if isinstance(v, str) else v)
]
Flags = Annotated[Words, AfterValidator(_start_with_a_flag)]
OneLine = Annotated[Text, AfterValidator(_is_one_line)]
HostList = Annotated[
    OneLine, BeforeValidator(lambda v: ",".join(map(str, v)) if isinstance(v, list) else v)
]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Environment = Annotated[dict[Variable, Text | None], AfterValidator(_without_secrets)]


class BaseLauncher(Frozen):
    starts_tasks: ClassVar[bool] = False  # whether it supports benchmark.command.per=task

    env: Environment = Field(default_factory=dict)  # null passes on the driver's own value
    bind: Words = Field(default_factory=list)
    before_run: Lines = Field(default_factory=list)
    after_run: Lines = Field(default_factory=list)
    clear_cache: str | None = None
    interface: str | None = None
    peak_tflops: PositiveFloat | None = None  # of a device, at the precision in use
    min_busbw: Rate | None = None
    retries: int = Field(default=2, ge=0, le=100)
    start_s: PositiveFloat = 600
    silence_s: float = Field(default=60, ge=1)
    stall_s: float = Field(default=1800, ge=1)


class Local(BaseLauncher):
    kind: Literal["local"]


class Container(Frozen):
    runtime: Literal["pyxis", "apptainer"]
    image: str
    mounts: Lines = Field(default_factory=list)  # source:target
    flags: Words = Field(default_factory=list)


class Slurm(BaseLauncher):
    starts_tasks: ClassVar[bool] = True

    kind: Literal["slurm"]
    partition: OneLine | None = None
    account: OneLine | None = None
    qos: OneLine | None = None
    time: Annotated[Text, AfterValidator(_is_slurm_time)] | None = None
    gpus_per_node: int = Field(default=0, ge=0)
    gpu_type: OneLine | None = None
    cpus_per_node: PositiveInt | None = None
    memory: OneLine | None = None
    constraint: OneLine | None = None
    exclusive: bool = True
    nodelist: HostList | None = None
    exclude: HostList | None = None
    sbatch: Flags = Field(default_factory=list)
    srun: Flags = Field(default_factory=list)
    setup: Lines = Field(default_factory=list)
    container: Container | None = None
    python: str | None = None
    array: bool = False
    requeue: bool = True
    ray: bool = False

    @model_validator(mode="after")
    def _ray_is_bare(self) -> Self:
        if self.ray and self.container:
            raise ValueError("Ray inside Slurm does not run in a container. Drop one of the two")
        return self


def is_dashboard(address: str) -> bool:
    return address.startswith(("http://", "https://"))


class Ray(BaseLauncher):
    kind: Literal["ray"]
    address: Text | None = None
    gpus_per_node: int | None = Field(default=None, ge=0)
    cpus_per_node: PositiveInt | None = None
    resources: dict[str, PositiveFloat] = Field(default_factory=dict)  # of each node
    placement_s: PositiveFloat = 30


class Plugin(BaseLauncher):
    """A launcher from another package, which checks its own keys."""

    model_config = ConfigDict(extra="allow")
    kind: str


def _tag_of(settings: Any) -> str | None:
    kind = settings.get("kind") if isinstance(settings, dict) else getattr(settings, "kind", None)
    return kind if kind in (None, "local", "slurm", "ray") else "plug-in"


LauncherSettings = Annotated[
    Annotated[Local, Tag("local")]
    | Annotated[Slurm, Tag("slurm")]
    | Annotated[Ray, Tag("ray")]
    | Annotated[Plugin, Tag("plug-in")],
    Discriminator(_tag_of),
]


class Resources(Frozen):
    """The nodes and ranks that a job needs. A launcher is told nothing else about the job."""

    launcher: LauncherSettings
    nodes: int = Field(default=1, ge=1, le=MAX_NODES)
    procs_per_node: int | None = Field(default=None, ge=1, le=MAX_PROCS_PER_NODE)
    device: Literal["auto", "cpu", "cuda"] = "auto"

    @property
    def resources(self) -> "Resources":
        """These four fields alone, without those that a subclass adds."""
        return Resources(**{name: getattr(self, name) for name in Resources.model_fields})

    @property
    def local_ranks(self) -> int:
        return self.procs_per_node or CPU_PROCS_PER_NODE

    @property
    def ranks(self) -> int:
        return self.nodes * self.local_ranks

    @property
    def backend(self) -> str:
        return "nccl" if self.device == "cuda" else "gloo"

    def placed(self, gpus: int) -> Self:
        """Settle the device and the ranks per node, given the number of GPUs in a node."""
        if self.device == "cpu" or (self.device == "auto" and not gpus):
            return self.replace(device="cpu", procs_per_node=self.local_ranks)
        procs = self.procs_per_node or max(gpus, 1)
        if procs > gpus:
            raise BadInput(
                f"{procs} ranks per node need as many GPUs, and a node has {gpus}. "
                "Lower procs_per_node, or pass device=cpu."
            )
        return self.replace(device="cuda", procs_per_node=procs)


class JobConfig(Resources):
    """The keys that jobs have in common: their resources, and where their results go."""

    out: Path | None = None
    tracking: bool = True
    experiment: Text = Field(default="trainbench", min_length=1, max_length=200)
