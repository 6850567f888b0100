"""What a slow node costs a training job, by the scaling model fitted to the short training."""

from collections.abc import Mapping, Sequence

from trainbench.config.schema import Config
from trainbench.health.fleet import on_nodes
from trainbench.health.result import Fault, Training
from trainbench.launch.system import System
from trainbench.scaling.predict.describe import setup_of
from trainbench.scaling.predict.fit import fit
from trainbench.scaling.predict.model import step_seconds
from trainbench.scaling.predict.setup import Case, Measurement, Network

# The model's parameters for the work that memory bandwidth limits.
MEMORY_BOUND = ("activation_flops", "logit_flops", "weight_flops", "optimizer_flops")


def with_slowdowns(
    faults: Sequence[Fault],
    training: Training,
    config: Config,
    system: System,
    typical: Mapping[str, float],
) -> list[Fault]:
    """Add to each slow node by what factor it would lengthen the steps of a job on all nodes.

    `config` is that job, and `typical` has the healthy nodes' figures.
    """
    network, inside = Network(typical.get("send")), Network(typical.get("in_node"))
    measured = Case(setup_of(on_nodes(config, training.nodes), system), network)
    job = Case(setup_of(config, system), network)
    fitted = fit([Measurement("training", measured, training.step_seconds, inside=inside)])
    healthy = fitted.cluster_for(job.setup)

    def slowdown(figure: str | None, share: float) -> float | None:
        case, cluster = job, healthy
        if figure == "matmul":  # the slowest rank sets the pace of every step
            cluster = healthy._replace(slowness=healthy.slowness / share)
        elif figure == "memory":
            cluster = healthy._replace(**{k: getattr(healthy, k) / share for k in MEMORY_BOUND})
        elif figure == "in_node":
            cluster = healthy._replace(inside_bytes_per_s=healthy.inside_bytes_per_s * share)
        elif figure in ("send", "receive") and network.bytes_per_s:
            case = Case(job.setup, Network(bytes_per_s=network.bytes_per_s * share))
        else:
            return None
        return step_seconds(case, cluster) / step_seconds(job, healthy)

    return [
        fault.replace(slowdown=slowdown(fault.figure, fault.share))
        if fault.share and not fault.slowdown
        else fault
        for fault in faults
    ]
