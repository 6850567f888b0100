"""One point of a scaling study, as `scale.json` holds it."""

from pydantic import Field

from trainbench.core.models import Frozen
from trainbench.core.statistics import Estimate
from trainbench.scaling.profile import Profile
from trainbench.series.attempt import System

SIZE_AXES = ("nodes", "procs_per_node")
# Where time goes. Without a profile, all but the last two are one part, `training`.
PARTS = ["compute", "communication", "stragglers", "input", "training", "evaluation"]
PARTS += ["convergence"]


class Measured(Frozen):
    name: str
    values: dict[str, str] = Field(default_factory=dict)  # of the axes
    line: str = ""  # points of one line differ only in size, and are compared with each other
    recipe: str = ""  # points of one recipe train alike on alike hardware, and share a model
    benchmark: str
    nodes: int
    ranks: int
    global_batch_size: int | None = None
    weak: bool = False
    backend: str | None = None
    status: str  # the series' verdict, or "throughput", "failed" or "pending"
    hosts: list[str] = Field(default_factory=list)
    system: System | None = None
    seconds: float | None = None  # time to train; never set in quick mode
    samples: float | None = None  # to converge, normalised by the RCP like the time
    unit: str = "samples"  # or "epochs", where the benchmark counts those
    samples_per_s: float | None = None  # with evaluation
    repeats: list[float] = Field(default_factory=list)  # times whose spread gives the intervals
    shares: dict[str, float] = Field(default_factory=dict)  # of the time, by part
    bytes_sent_per_step: float | None = None  # by each rank
    busbw_bytes_per_s: float | None = None
    latency_seconds: float | None = None  # of the smallest all-reduce
    profile: Profile | None = None
    convergence: list[tuple[int, float]] = Field(default_factory=list)  # the RCP curve

    baseline: str | None = None
    speedup: Estimate | None = None
    efficiency: Estimate | None = None  # the product of the next two
    throughput_efficiency: float | None = None
    convergence_efficiency: float | None = None
    lost: dict[str, float] = Field(default_factory=dict)  # shares of the time: 1 - efficiency
    lost_seconds: dict[str, float] = Field(default_factory=dict)

    @property
    def step_seconds(self) -> float:
        """Without evaluation."""
        assert self.global_batch_size and self.samples_per_s
        return self.global_batch_size / self.samples_per_s * (1 - self.shares["evaluation"])
