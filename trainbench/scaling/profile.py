"""The profiler's arguments and result. The driver imports this, so it imports no torch."""

from collections.abc import Iterator

from trainbench.config.schema import Config
from trainbench.core.findings import Finding, warning
from trainbench.core.models import Frozen
from trainbench.data.cache import Prepared
from trainbench.network.spec import bus_factor
from trainbench.scaling.bench.spec import Launch

PROFILE = "trainbench.scaling.profiler:profile"
TRACE_FILE = "trace.json.gz"  # in the folder of a point
MAX_MISMATCH = 0.1  # parts that miss the step time by more than this share of it are reported


class ProfileSpec(Frozen):
    config: Config
    data: Prepared
    seconds: float  # about how long to profile for


class Traffic(Frozen):
    """The calls of one collective on groups of one size, in one step."""

    collective: str
    ranks: int
    calls: float
    bytes: float  # summed over the calls, with message sizes as nccl-tests defines them
    # The calls and bytes that each further gradient accumulation step adds.
    repeated_calls: float = 0
    repeated_bytes: float = 0


class Profile(Frozen):
    """Where a step's time goes. Times are means over the profiled steps, in seconds."""

    blocks: list[float]  # the step time in each block of untraced steps
    compute: float  # averaged over the ranks
    input: float  # waiting for the next batch
    stragglers: float  # how much longer the slowest rank of each step took than the mean rank
    communication: float  # the whole time in collectives, as if none overlapped with compute
    evaluation: float  # one whole evaluation
    evaluation_interval: int  # the samples between evaluations
    slowest_rank: int
    slowest_excess: float  # how much longer that rank's step is than the mean rank's
    by_rank: list[float] | None = None  # each rank's compute and input; 0.2.0 did not record it
    accumulation: int  # gradient accumulation steps
    traffic: list[Traffic]
    exposed: float | None = None  # communication that no compute hid, from a GPU's timeline
    lacks_timeline: bool = False  # it ran on GPUs, but torch.profiler gave no usable timeline
    launch: Launch | None = None  # the plain steps, in the form that `bench` stores

    @property
    def step(self) -> float:
        return sum(self.blocks) / len(self.blocks)

    @property
    def bytes_sent(self) -> float:
        """The bytes that each rank sends in a step, with bandwidth-optimal algorithms."""
        return sum(
            traffic.bytes * bus_factor(traffic.collective, traffic.ranks)
            for traffic in self.traffic
        )

    def own_seconds(self, ranks: int) -> list[float]:
        """Each rank's compute and input. Without `by_rank`, all but the slowest count as equal."""
        if self.by_rank:
            return self.by_rank
        mean = self.compute + self.input
        others = mean - self.slowest_excess / max(ranks - 1, 1)
        slowest = mean + self.slowest_excess
        return [slowest if rank == self.slowest_rank else others for rank in range(ranks)]

    def measured_parts(self) -> dict[str, float]:
        """The parts of a step as they were measured. Communication counts only if exposed."""
        rest = {"compute": self.compute, "stragglers": self.stragglers, "input": self.input}
        exposed = self.exposed
        if exposed is None:  # without a timeline, it is what the other parts leave of the step
            exposed = min(max(self.step - sum(rest.values()), 0), self.communication)
        return rest | {"communication": exposed}

    def parts(self) -> dict[str, float]:
        """The parts of a step, scaled to add up to it. `findings` reports a large correction."""
        measured = self.measured_parts()
        exposed = measured.pop("communication")
        if self.exposed is not None:  # otherwise it was derived from the step, and already fits
            exposed *= self.step / (exposed + sum(measured.values()))
        scale = (self.step - exposed) / sum(measured.values())
        parts = {name: seconds * scale for name, seconds in measured.items()}
        return parts | {"communication": exposed}

    def findings(self, point: str | None = None) -> list[Finding]:
        """The reasons to doubt the split of the step."""
        findings = list(self._mismatch(point))
        if self.lacks_timeline:
            message = (
                "torch.profiler recorded no usable GPU timeline, as happens while another profiler "
                "holds CUPTI. The step was split by waiting for each collective instead, which "
                "overstates compute."
            )
            findings.append(warning("no_timeline", message, point))
        return findings

    def _mismatch(self, point: str | None) -> Iterator[Finding]:
        measured = self.measured_parts()
        total = sum(measured.values())
        if abs(total - self.step) <= MAX_MISMATCH * self.step:
            return
        listed = ", ".join(f"{name} {1000 * seconds:,.1f}" for name, seconds in measured.items())
        cause = (
            "Profiling slowed the step, so compute is overstated and communication understated"
            if total > self.step
            else "The profiled steps missed a part of the time"
        )
        message = (
            f"The parts of a step add up to {1000 * total:,.1f} ms ({listed}), but a step takes "
            f"{1000 * self.step:,.1f} ms. {cause}, or the speed varied. The step time holds, but "
            "its split is scaled to fit, so that and the predictions are uncertain."
        )
        yield warning("split_mismatch", message, point)


class Profiled(Frozen):
    """What the slowest rank returns."""

    profile: Profile
    trace: str  # its trace, gzipped and in base64
