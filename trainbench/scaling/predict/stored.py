"""The predictions of `scale`, as `scale.json` holds them. Reading them needs no NumPy."""

from pydantic import Field

from trainbench.core.models import Frozen
from trainbench.core.statistics import Estimate
from trainbench.scaling.predict.training_time import LinearFit

MAX_RANGE = 2  # a prediction is of no use if its interval's ends differ by more than this factor
DEFAULT_SHOWN = 6  # how many sizes to show of a forecast from 0.2.0, which has no `shown_nodes`


def is_informative(step: Estimate) -> bool:
    return (step.high or 0) <= MAX_RANGE * (step.low or 0)


class ModelledPoint(Frozen):
    """A measured step time beside the model's."""

    name: str
    nodes: int
    measured_seconds: float
    model_seconds: float


class StepModel(Frozen):
    """A summary of a fit, near the point that is extrapolated from."""

    points: list[str]  # the names of the points that it was fitted to
    compute: LinearFit  # compute and input, as a function of the samples per rank
    evaluation: LinearFit  # as a function of 1 / ranks
    latency_seconds: float  # per hop
    slowdown: float  # how much longer the bytes take than the measured bandwidth allows
    overlap: float  # the share of communication that compute can hide
    straggling: float  # the share of compute that is added in waiting for the slowest rank
    residual: float = 0  # the largest relative error at a fitted point
    parameters: dict[str, Estimate] = Field(
        default_factory=dict
    )  # only those that the measurements narrow down
    modelled: list[ModelledPoint] = Field(default_factory=list)


class Prediction(Frozen):
    nodes: int
    ranks: int
    global_batch_size: int
    step_seconds: Estimate
    samples_per_s: float
    samples: float | None  # None where nothing is known of convergence at this batch size
    seconds: Estimate | None
    beyond_rcp: bool  # the batch is larger than any whose convergence is known


class Forecast(Frozen):
    """The predictions from one measured point at one bandwidth."""

    line: str  # the name of the group of points that differ only in size
    like: str = ""  # the name of the reference point, from which this is extrapolated
    busbw_bytes_per_s: float  # between nodes, per node
    at_measured_bandwidth: bool
    model: StepModel
    predictions: list[Prediction]
    pays_up_to_nodes: int
    judged_by: str  # "time to train" or "throughput"
    shown_nodes: list[int] = Field(default_factory=list)  # those asked for, or a short default
    measure_next: str | None = None  # what would help most, if an interval is too wide

    @property
    def shown(self) -> list[Prediction]:
        if not self.shown_nodes:
            return self.predictions[:DEFAULT_SHOWN]
        return [one for one in self.predictions if one.nodes in self.shown_nodes]
