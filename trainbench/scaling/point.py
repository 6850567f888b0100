"""One point of a scaling study, as `scale.json` holds it."""

from collections import Counter
from collections.abc import Sequence

from pydantic import Field

from trainbench.core.models import Frozen
from trainbench.core.statistics import Estimate, around
from trainbench.scaling.profile import Profile
from trainbench.series.attempt import System

SIZE_AXES = ("nodes", "procs_per_node")
# Where time goes. Without a profile, all but the last two are one part, `training`.
PARTS = ["compute", "communication", "stragglers", "input", "training", "evaluation"]
PARTS += ["convergence"]


class ScalePoint(Frozen):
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


def with_speedups(points: Sequence[ScalePoint]) -> list[ScalePoint]:
    """Each against the first of the smallest points of its line that have a figure.

    A point that is the only one of its line has no speed-up and no efficiency.
    """
    measured = sorted((one for one in points if one.samples_per_s), key=lambda one: one.ranks)
    baselines = {point.line: point for point in reversed(measured)}
    counts = Counter(point.line for point in measured)
    return [
        _against(one, baselines[one.line]) if one.samples_per_s and counts[one.line] > 1 else one
        for one in points
    ]


def _against(point: ScalePoint, base: ScalePoint) -> ScalePoint:
    assert point.samples_per_s and base.samples_per_s
    growth = point.ranks / base.ranks
    throughput = point.samples_per_s / base.samples_per_s / growth
    convergence = (
        round(base.samples / point.samples, 12) if base.samples and point.samples else None
    )
    needed = convergence or 1  # the share of this point's samples that the baseline needs too
    speedup = around(throughput * needed * growth, point.repeats, base.repeats)
    if point is base:
        speedup = Estimate(value=1)
    # Each part's cost per sample beyond the baseline's, over the samples that both need.
    ours, theirs = point.shares, base.shares
    if ours.keys() != theirs.keys():
        ours = theirs = {"training": 1.0}
    lost = {
        name: needed * (ours[name] - theirs[name] * throughput) for name in PARTS if name in ours
    }
    if convergence:
        lost["convergence"] = 1 - convergence
    return point.replace(
        baseline=base.name,
        speedup=speedup,
        efficiency=speedup.times(1 / growth),
        throughput_efficiency=throughput,
        convergence_efficiency=convergence,
        lost=lost,
        lost_seconds={name: share * point.seconds for name, share in lost.items()}
        if point.seconds
        else {},
    )
