"""Having the agents read their GPUs for as long as a run's clock goes."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainbench.config.launcher import MAX_PROCS_PER_NODE
from trainbench.rules.performance import GPU_METER
from trainbench.series.pool import TrainingPool
from trainbench.series.recorder import Recorder


@contextmanager
def metering(pool: TrainingPool, recorder: Recorder) -> Iterator[None]:
    if "gpu" not in pool.known_hardware():
        yield
        return
    config, nodes = pool.config, pool.nodes()
    gpus = config.local_ranks if config.device == "cuda" else MAX_PROCS_PER_NODE
    recorder.on_clock = lambda running: nodes.meter(gpus if running else 0)
    yield
    if recorder.stopped_ms is None or not (found := nodes.readings()):
        return
    joules = [one.joules for one in found if one.joules is not None]
    recorder.add(
        GPU_METER,
        sum(joules) if len(joules) == config.nodes else None,
        recorder.stopped_ms,
        peak_watts=max((one.peak_watts or 0 for one in found), default=0) or None,
        lowest_mhz=min(filter(None, (one.lowest_mhz for one in found)), default=None),
        throttled_by=" ".join(sorted({why for one in found for why in one.throttled_by})),
        note="from NVML; not an official power measurement",
    )
