"""One launch of the ranks, as the driver sees it. Running out of memory is one of its outcomes."""

import signal

from trainbench.config.schema import Config
from trainbench.config.variables import may_change_the_work
from trainbench.core.errors import BadInput
from trainbench.disturbance.monitoring import Monitoring
from trainbench.launch.nodes import Failure
from trainbench.network.probe import check_network
from trainbench.scaling.bench.memory import bytes_per_rank, why_too_large
from trainbench.scaling.bench.plan import Measurement
from trainbench.scaling.bench.spec import (
    MEASURE,
    OOM_KILLS,
    OOM_MARK,
    START_MARK,
    STOP_MARK,
    LaunchSpec,
    Measured,
)
from trainbench.series.pool import TrainingPool


def without_rules(config: Config) -> Config:
    """Throughput is not scored, so the official rules do not limit its settings."""
    return config.replace(benchmark=config.built_in.replace(ruleset=None))


def launch_once(pool: TrainingPool, spec: LaunchSpec, parameters: int | None) -> Measurement:
    """Start the ranks and time their steps, unless the model is known not to fit."""
    config = without_rules(spec.config)
    if config.resources != pool.resources.resources or not pool.known_hardware():
        pool.switch_to(config)
    details = pool.surveys()[0].details.items()
    variables = {
        key: text for key, text in details if key[0] == "$" and may_change_the_work(key[1:])
    }
    found = Measurement(system=pool.system(), hosts=pool.nodes().hosts(), variables=variables)
    if reason := why_too_large(config, parameters, bytes_per_rank(config, pool.surveys())):
        return found.replace(is_oom=True, message=f"It was not started. {reason}")
    check_network(pool)
    with pool.between_hooks():
        found = _run_ranks(pool, spec.replace(config=config), found)
    found = found.replace(system=pool.system())  # it now knows which network the ranks used
    if not pool.nodes().last_task_ended_everywhere:  # a rank that lingers still holds its memory
        pool.close()
    return found


def _run_ranks(pool: TrainingPool, spec: LaunchSpec, found: Measurement) -> Measurement:
    config, nodes = spec.config, pool.nodes()
    has_gpus, oom_ranks = config.device == "cuda", list[int]()

    def listen(rank: int, line: str) -> None:
        if line.endswith(OOM_MARK):
            oom_ranks.append(rank)
        elif line.endswith(START_MARK):
            nodes.meter(config.local_ranks if has_gpus else 0)
        elif line.endswith(STOP_MARK):
            nodes.meter(None)

    kills_before = nodes.call(OOM_KILLS)
    try:
        ranks = [Measured.model_validate(rank) for rank in pool.on_ranks(MEASURE, spec, listen)]
    except (BadInput, Failure) as error:
        # The other ranks fail too when one of them does, and their errors may arrive first.
        if oom_ranks:
            cause = f"Rank {oom_ranks[0]} ran out of memory."
        elif _is_sigkill(error) and nodes.call(OOM_KILLS) != kills_before:
            cause = "The kernel killed a rank, because its node ran out of memory."
        else:
            raise
        return found.replace(is_oom=True, message=f"{cause} {config.memory_advice()}")
    readings = nodes.readings()
    monitoring = Monitoring(
        on_gpus=has_gpus,
        hosts=found.hosts,
        loads=[node.load for node in readings if node.load],
        ranks=[rank.steps for rank in ranks],
    )
    power = [node.power for node in readings if node.power]
    return found.replace(launch=ranks[0].launch, power=power, monitoring=monitoring)


def _is_sigkill(error: Exception) -> bool:
    return isinstance(error, Failure) and error.code == -signal.SIGKILL
