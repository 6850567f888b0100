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


class PowerMeter(Frozen):
    start: Lines = Field(
        min_length=1, description="Shell lines that print a power meter's readings during a run."
    )
    stop: Lines = Field(
        default_factory=list, description="Shell lines that stop the meter, if a signal does not."
    )
    per: Literal["node", "job"] = Field(
        "node", description="Run the meter on every node, or once for all, on the first."
    )
    timeout_s: float = Field(
        30, gt=0, le=600, description="How long the meter may take to start, and to stop."
    )
    conversion_eff: float | None = Field(
        None, gt=0, le=1, description="The power supplies' efficiency, if the readings are AC."
    )
    switch_watts: list[PositiveFloat] = Field(
        default_factory=list, description="The estimated power of each switch that is not measured."
    )


class BaseLauncher(Frozen):
    starts_tasks: ClassVar[bool] = False  # whether it supports benchmark.command.per=task

    env: Environment = Field(
        default_factory=dict, description="The ranks' variables; `null` passes on your own value."
    )
    bind: Words = Field(
        default_factory=list,
        description="Your own binding: a prefix such as `./bind.sh {local_rank}`.",
    )
    before_run: Lines = Field(
        default_factory=list, description="Shell lines to run on every node before each run."
    )
    after_run: Lines = Field(
        default_factory=list, description="Shell lines to run on every node after each run."
    )
    clear_cache: str | None = Field(
        None, description="A shell line that replaces the built-in eviction from the page cache."
    )
    power: PowerMeter | None = None
    interface: str | None = Field(
        None, description="The network interface for the rendezvous, by default detected."
    )
    peak_tflops: PositiveFloat | None = Field(
        None, description="A device's peak at the precision in use, for the MFU."
    )
    min_busbw: Rate | None = Field(
        None, description="The bandwidth between nodes that each must reach, such as 200GB/s."
    )
    retries: int = Field(2, ge=0, le=100, description="The retries of a run after faults.")
    start_s: PositiveFloat = Field(
        600, description="How long the nodes may take to start, and the ranks to join."
    )
    silence_s: float = Field(
        60, ge=1, description="The heartbeat timeout, for a silent node or a suspended rank."
    )
    stall_s: float = Field(
        1800, ge=1, description="After how long without progress a run counts as hung."
    )


class Local(BaseLauncher):
    kind: Literal["local"] = Field(description="Set by `launcher=local`.")


class Container(Frozen):
    runtime: Literal["pyxis", "apptainer"] = Field(description="The container runtime.")
    image: str = Field(description="The container image.")
    mounts: Lines = Field(default_factory=list, description="Bind mounts, as SOURCE:TARGET.")
    flags: Words = Field(default_factory=list, description="More flags for the runtime.")


class Slurm(BaseLauncher):
    starts_tasks: ClassVar[bool] = True

    kind: Literal["slurm"] = Field(description="Set by `launcher=slurm`.")
    partition: OneLine | None = Field(None, description="sbatch's `--partition`.")
    account: OneLine | None = Field(None, description="sbatch's `--account`.")
    qos: OneLine | None = Field(None, description="sbatch's `--qos`.")
    time: Annotated[Text, AfterValidator(_is_slurm_time)] | None = Field(
        None, description="sbatch's `--time`."
    )
    gpus_per_node: int | None = Field(
        None, ge=0, description="The GPUs to request on each node, by default one per rank."
    )
    gpu_type: OneLine | None = Field(None, description="The type of GPU to request in `--gres`.")
    cpus_per_node: PositiveInt | None = Field(
        None, description="The CPUs on each node, by default the GPUs' share or the whole node."
    )
    memory: OneLine | None = Field(
        None, description="sbatch's `--mem`, by default the GPUs' share or the whole node."
    )
    constraint: OneLine | None = Field(None, description="sbatch's `--constraint`.")
    exclusive: bool = Field(True, description="Whether to request whole nodes.")
    nodelist: HostList | None = Field(None, description="sbatch's `--nodelist`.")
    exclude: HostList | None = Field(None, description="sbatch's `--exclude`.")
    sbatch: Flags = Field(default_factory=list, description="More flags for sbatch.")
    srun: Flags = Field(default_factory=list, description="More flags for srun.")
    setup: Lines = Field(
        default_factory=list, description="Shell lines for the batch script, such as `module load`."
    )
    container: Container | None = None
    python: str | None = Field(None, description="The Python on the nodes, if not the current one.")
    array: bool = Field(False, description="Submit a job array, with one job per run.")
    requeue: bool = Field(True, description="Whether the job may be requeued.")
    ray: bool = Field(False, description="Start a private Ray cluster in the allocation.")

    @model_validator(mode="after")
    def _refuse_ray_in_container(self) -> Self:
        if self.ray and self.container:
            raise ValueError("Ray inside Slurm does not run in a container. Drop one of the two")
        return self


def is_dashboard(address: str) -> bool:
    return address.startswith(("http://", "https://"))


class Ray(BaseLauncher):
    kind: Literal["ray"] = Field(description="Set by `launcher=ray`.")
    address: Text | None = Field(
        None, description="The cluster's address; without it, a private cluster is started."
    )
    gpus_per_node: int | None = Field(
        None, ge=0, description="The GPUs to reserve on each node, by default as many as it has."
    )
    cpus_per_node: PositiveInt | None = Field(
        None, description="The CPUs to reserve on each node, by default the GPUs' share."
    )
    resources: dict[str, PositiveFloat] = Field(
        default_factory=dict, description="Custom resources that each node must have."
    )
    placement_s: PositiveFloat = Field(30, description="How long to wait for missing nodes.")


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
    nodes: int = Field(1, ge=1, le=MAX_NODES, description="The number of nodes.")
    procs_per_node: int | None = Field(
        None, ge=1, le=MAX_PROCS_PER_NODE, description="Ranks per node; one per GPU, else 2."
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="`auto` uses GPUs if the nodes have any."
    )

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

    @property
    def uses_cpus_by_default(self) -> bool:
        """Whether the job runs on CPUs only because Slurm knew of no GPUs."""
        launcher = self.launcher
        return (
            self.device == "cpu" and isinstance(launcher, Slurm) and launcher.gpus_per_node is None
        )

    def placed(self, gpus: int) -> Self:
        """Settle the device and the ranks per node, given the number of GPUs in a node."""
        if self.device == "cpu" or (self.device == "auto" and not gpus):
            launcher = self.launcher
            if self.device == "cpu" and isinstance(launcher, Slurm):  # record that CPUs were chosen
                launcher = launcher.replace(gpus_per_node=launcher.gpus_per_node or 0)
            return self.replace(device="cpu", procs_per_node=self.local_ranks, launcher=launcher)
        procs = self.procs_per_node or max(gpus, 1)
        if procs > gpus:
            raise BadInput(
                f"{procs} ranks per node need as many GPUs, and a node has {gpus}. "
                "Lower procs_per_node, or pass device=cpu."
            )
        return self.replace(device="cuda", procs_per_node=procs)


class JobConfig(Resources):
    """The keys that jobs have in common: their resources, and where their results go."""

    out: Path | None = Field(None, description="The job's folder, by default a new one.")
    tracking: bool = Field(True, description="Whether to publish to MLflow.")
    experiment: Text = Field(
        "trainbench", min_length=1, max_length=200, description="The MLflow experiment."
    )
