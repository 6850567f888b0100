"""The profiler's arguments and result. The driver imports this, so it imports no torch."""

from trainbench.config.schema import Config
from trainbench.core.models import Frozen
from trainbench.data.cache import Prepared
from trainbench.network.spec import bus_factor

PROFILE = "trainbench.scaling.profiler:profile"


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
    accumulation: int  # gradient accumulation steps
    traffic: list[Traffic]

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

    def parts(self) -> dict[str, float]:
        """The parts of a step, scaled to add up to it. Communication counts only if exposed."""
        rest = {"compute": self.compute, "stragglers": self.stragglers, "input": self.input}
        exposed = min(max(self.step - sum(rest.values()), 0), self.communication)
        scale = (self.step - exposed) / sum(rest.values())
        parts = {name: seconds * scale for name, seconds in rest.items()}
        return parts | {"communication": exposed}
