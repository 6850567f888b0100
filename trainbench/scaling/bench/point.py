"""The figures of one point of `bench`, computed from its launches."""

from collections.abc import Sequence
from statistics import quantiles
from typing import Literal

from pydantic import Field

from trainbench.config.schema import Config
from trainbench.core.models import Frozen
from trainbench.core.statistics import Estimate, mean_with_interval
from trainbench.launch.system import System
from trainbench.rules.performance import throughput
from trainbench.rules.result import Performance
from trainbench.scaling.bench.plan import Measurement
from trainbench.scaling.bench.spec import Launch
from trainbench.series.job import peak_flops

PERCENTILES = (50, 90, 99)


class BenchPoint(Frozen):
    name: str
    values: dict[str, str]  # its value on each axis, and for each setting that was tuned
    status: Literal["ok", "oom", "failed", "pending"]
    message: str | None = None  # why it has no figures
    is_trial: bool = False  # a short trial of `tune=true`, which is not ranked
    rank: int | None = None  # 1 for the best point
    is_tied: bool = False  # whether noise could explain its distance from the best point
    overrides: list[str]  # those that make this point, for `bench` and for `run`

    step_seconds: float | None = None  # the mean of the launches' means
    step_interval: Estimate | None = None  # the same, with its 95% interval between launches
    step_percentiles: dict[str, float] = Field(default_factory=dict)  # of all timed steps
    launch_seconds: list[float] = Field(default_factory=list)  # the mean step of each launch
    steps: int = 0  # the timed steps of all launches
    warm_up_steps: int = 0
    performance: Performance | None = None
    tokens_per_s_per_device: float | None = None
    flops_per_s_per_device: float | None = None
    gpu_joules_per_step: float | None = None  # of all GPUs together
    projected_seconds: float | None = None  # the time to train by an RCP, without evaluation

    devices: int  # GPUs or, on CPUs, nodes, because the ranks of a node share its cores
    global_batch_size: int
    micro_batch: int
    accumulation: int
    parameters: int | None = None
    tokens_per_sample: int | None = None
    flops_per_sample: float | None = None
    hosts: list[str] = Field(default_factory=list)
    system: System | None = None
    variables: dict[str, str] = Field(default_factory=dict)  # hashes of those that the code reads
    config: Config


def performance_of(
    launches: Sequence[Launch], config: Config, system: System | None, step_seconds: float
) -> Performance:
    """The throughput, MFU and peak memory of these launches, at this mean time per step."""
    flops = next(filter(None, (launch.flops_per_sample for launch in launches)), None)
    found = throughput(
        config.built_in.global_batch_size / step_seconds,
        launches[0].tokens_per_sample,
        flops,
        peak_flops(config, [system] if system else []),
    )
    return found.replace(peak_memory_bytes=max(launch.peak_memory_bytes for launch in launches))


def with_figures(
    point: BenchPoint, measurements: Sequence[Measurement], flops_per_sample: float | None
) -> BenchPoint:
    """Add the figures of measurements that all have a launch."""
    launches = [
        one.launch.replace(flops_per_sample=flops_per_sample) for one in measurements if one.launch
    ]
    means = [launch.step_seconds for launch in launches]
    steps = [seconds for launch in launches for seconds in launch.seconds]
    # The steps of one launch are correlated, so only the launches count as independent
    # measurements for the interval.
    step = mean_with_interval(means)
    cuts = quantiles(steps * 2 if len(steps) == 1 else steps, n=100, method="inclusive")
    readings = [reading for one in measurements for reading in one.power]
    performance = performance_of(launches, point.config, point.system, step.value).replace(
        gpu_peak_watts=max(filter(None, (node.peak_watts for node in readings)), default=None),
        gpu_lowest_mhz=min(filter(None, (node.lowest_mhz for node in readings)), default=None),
        gpu_throttled_by=sorted({reason for node in readings for reason in node.throttled_by}),
    )
    joules = [node.joules for node in readings if node.joules]
    is_metered = len(joules) == point.config.nodes * len(launches)

    def per_device(rate: float | None) -> float | None:
        return rate / point.devices if rate else None

    return point.replace(
        status="ok",
        step_seconds=step.value,
        step_interval=step,
        step_percentiles={f"p{percent}": cuts[percent - 1] for percent in PERCENTILES},
        launch_seconds=means,
        steps=len(steps),
        warm_up_steps=sum(launch.warm_up_steps for launch in launches),
        performance=performance,
        tokens_per_s_per_device=per_device(performance.tokens_per_s),
        flops_per_s_per_device=per_device(performance.flops_per_s),
        gpu_joules_per_step=sum(joules) / len(steps) if is_metered else None,
        parameters=launches[0].parameters,
        tokens_per_sample=launches[0].tokens_per_sample,
        flops_per_sample=flops_per_sample,
    )
