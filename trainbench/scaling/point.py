"""One point of a scaling study, with its speed-up, its efficiency and where its time was lost."""

from collections import Counter
from collections.abc import Sequence

from pydantic import Field

from trainbench.core.models import Frozen
from trainbench.core.statistics import Estimate, around
from trainbench.launch.system import System
from trainbench.network.fabric import Fabric
from trainbench.rules.result import Performance
from trainbench.scaling.predict.setup import Setup
from trainbench.scaling.profile import Profile

SIZE_AXES = ("nodes", "procs_per_node")
# Where the time goes. Without a profile, `training` stands for the four parts before it.
PARTS = ["compute", "communication", "stragglers", "input", "training", "evaluation", "convergence"]


class ScalePoint(Frozen):
    name: str
    values: dict[str, str] = Field(default_factory=dict)  # the value of each axis
    line: str = ""  # points of one line differ only in size, and are compared with each other
    recipe: str = ""  # a digest of settings and hardware; one step-time model is fitted per recipe
    benchmark: str
    nodes: int
    ranks: int
    global_batch_size: int | None = None
    weak: bool = False  # weak scaling: the global batch grows with the ranks
    backend: str | None = None
    status: str  # the series' verdict, or "throughput", "failed" or "pending"
    hosts: list[str] = Field(default_factory=list)
    system: System | None = None
    seconds: float | None = None  # time to train; never set in quick mode
    samples: float | None = None  # needed to converge, times the RCP factor as `seconds` is
    unit: str = "samples"  # or "epochs", where the benchmark counts those
    samples_per_s: float | None = None  # including the time of evaluations
    repeats: list[float] = Field(default_factory=list)  # repeated timings, for the intervals
    shares: dict[str, float] = Field(default_factory=dict)  # each part's share of the time
    bytes_sent_per_step: float | None = None  # per rank
    busbw_bytes_per_s: float | None = None  # between nodes, per node; on one node, inside it
    latency_seconds: float | None = None  # of the smallest all-reduce
    fabric: Fabric | None = None
    profile: Profile | None = None
    performance: Performance | None = None  # tokens/s, MFU and peak memory
    setup: Setup | None = None  # the job, as the model of step time sees it
    convergence: list[tuple[int, float]] = Field(default_factory=list)  # the RCP curve

    baseline: str | None = None
    speedup: Estimate | None = None
    efficiency: Estimate | None = None  # the product of the next two
    throughput_efficiency: float | None = None
    convergence_efficiency: float | None = None
    lost: dict[str, float] = Field(default_factory=dict)  # by part; they add up to 1 - efficiency
    lost_seconds: dict[str, float] = Field(default_factory=dict)

    @property
    def step_seconds(self) -> float:
        """The time of a training step, without evaluation."""
        assert self.global_batch_size and self.samples_per_s
        return self.global_batch_size / self.samples_per_s * (1 - self.shares["evaluation"])


def with_speedups(points: Sequence[ScalePoint]) -> list[ScalePoint]:
    """Compare each point with the baseline of its line: the first of its smallest measured points.

    The only measured point of a line gets no speed-up and no efficiency.
    """
    measured = sorted((p for p in points if p.samples_per_s), key=lambda point: point.ranks)
    baselines = {point.line: point for point in reversed(measured)}
    counts = Counter(point.line for point in measured)
    return [
        _with_speedup(point, baselines[point.line])
        if point.samples_per_s and counts[point.line] > 1
        else point
        for point in points
    ]


def _with_speedup(point: ScalePoint, base: ScalePoint) -> ScalePoint:
    assert point.samples_per_s and base.samples_per_s
    rank_ratio = point.ranks / base.ranks
    throughput = point.samples_per_s / base.samples_per_s / rank_ratio
    convergence = None
    if base.samples and point.samples:
        convergence = round(base.samples / point.samples, 12)
    needed = convergence or 1  # the share of this point's samples that the baseline needs too
    speedup = around(throughput * needed * rank_ratio, point.repeats, base.repeats)
    if point is base:
        speedup = Estimate(value=1)
    # A part's loss is its extra cost per sample over the baseline's, for the samples both need.
    shares, base_shares = point.shares, base.shares
    if shares.keys() != base_shares.keys():
        shares = base_shares = {"training": 1.0}
    lost = {
        name: needed * (shares[name] - base_shares[name] * throughput)
        for name in PARTS
        if name in shares
    }
    if convergence:
        lost["convergence"] = 1 - convergence
    lost_seconds = {}
    if point.seconds:
        lost_seconds = {name: share * point.seconds for name, share in lost.items()}
    return point.replace(
        baseline=base.name,
        speedup=speedup,
        efficiency=speedup.times(1 / rank_ratio),
        throughput_efficiency=throughput,
        convergence_efficiency=convergence,
        lost=lost,
        lost_seconds=lost_seconds,
    )
