"""Has the agents meter their nodes from run_start to run_stop, and stores what they found."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainbench.config.launcher import MAX_PROCS_PER_NODE
from trainbench.disturbance.monitoring import Monitoring
from trainbench.launch.protocol import Metered
from trainbench.rules.performance import GPU_ENERGY_KEY
from trainbench.series.pool import TrainingPool
from trainbench.series.recorder import Recorder
from trainbench.training.spec import RankSteps


@contextmanager
def metering(pool: TrainingPool, recorder: Recorder, file: Path) -> Iterator[list[RankSteps]]:
    """Yield a list for the ranks' step times, which are saved in `file` with the nodes' load."""
    config, nodes, has_gpus = pool.config, pool.nodes(), "gpu" in pool.known_hardware()
    # A wrapped command may use all of a node's GPUs, whatever `device` says.
    gpus = config.local_ranks if config.device == "cuda" else MAX_PROCS_PER_NODE
    recorder.on_clock = lambda running: nodes.meter((gpus if has_gpus else 0) if running else None)
    ranks: list[RankSteps] = []
    yield ranks
    if recorder.stopped_ms is None:
        nodes.meter(None)
        return
    readings = nodes.readings()
    if power := [node.power for node in readings if node.power]:
        _log_power(recorder, power, config.nodes, recorder.stopped_ms)
    loads = [node.load for node in readings if node.load]
    Monitoring(on_gpus=has_gpus, hosts=nodes.hosts(), loads=loads, ranks=ranks).save(file)


def _log_power(recorder: Recorder, readings: list[Metered], nodes: int, time_ms: int) -> None:
    joules = [node.joules for node in readings if node.joules is not None]
    recorder.add(
        GPU_ENERGY_KEY,
        sum(joules) if len(joules) == nodes else None,
        time_ms,
        peak_watts=max((node.peak_watts or 0 for node in readings), default=0) or None,
        lowest_mhz=min(filter(None, (node.lowest_mhz for node in readings)), default=None),
        throttled_by=" ".join(sorted({why for node in readings for why in node.throttled_by})),
        note="from the GPUs' own sensors; not an official power measurement",
    )
