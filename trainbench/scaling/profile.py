"""Where a step's time goes. This is what the ranks are asked for, and it imports no torch."""

from trainbench.config.schema import Config
from trainbench.core.models import Frozen
from trainbench.data.cache import Prepared
from trainbench.network.spec import bus_factor

PROFILE = "trainbench.scaling.profiler:profile"


class ProfileJob(Frozen):
    config: Config
    data: Prepared
    seconds: float


class Traffic(Frozen):
    """The calls of one collective on groups of one size, in one step."""

    collective: str
    ranks: int
    calls: float
    bytes: float  # of all those calls, as nccl-tests counts a message
    # The part of both that comes again with each further accumulation step.
    repeated_calls: float = 0
    repeated_bytes: float = 0


class Profile(Frozen):
    """Means over the profiled steps, in seconds."""

    blocks: list[float]  # a step, as it runs in training, in each block of steps
    compute: float  # of the mean rank
    input: float
    stragglers: float  # how much longer the slowest rank of each step took
    communication: float  # with nothing to overlap it
    evaluation: float  # one
    evaluation_interval: int  # samples
    slowest_rank: int
    slowest_excess: float  # over the mean rank
    accumulation: int
    traffic: list[Traffic]

    @property
    def step(self) -> float:
        return sum(self.blocks) / len(self.blocks)

    @property
    def bytes_sent(self) -> float:
        """By each rank in a step, if the library sends no more than it must."""
        return sum(one.bytes * bus_factor(one.collective, one.ranks) for one in self.traffic)

    def parts(self) -> dict[str, float]:
        """They add up to a step. Communication is exposed where the rest does not explain it."""
        rest = {"compute": self.compute, "stragglers": self.stragglers, "input": self.input}
        exposed = min(max(self.step - sum(rest.values()), 0), self.communication)
        fit = (self.step - exposed) / sum(rest.values())
        return {name: seconds * fit for name, seconds in rest.items()} | {"communication": exposed}
