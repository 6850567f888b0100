"""How fast the runs behind a score went, and what they used."""

from collections.abc import Iterable, Mapping
from statistics import fmean

from trainbench.core.findings import Finding, warning
from trainbench.rules.mllog import Log
from trainbench.rules.result import Performance, Result
from trainbench.rules.run import first, last, number, until_stop, value_of

GPU_METER = "gpu_energy_joules"
# Dense 16-bit tensor TFLOP/s, from the makers' data sheets. The first name that fits is taken.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "GB200": 2500,
    "GB300": 2500,
    "B200": 2250,
    "B300": 2250,
    "A100": 312,
    "L40S": 362,
}


def peak_flops_of(gpu: str) -> float | None:
    """In FLOP/s. None for a GPU that is not known, and for a slice of one."""
    words = set(gpu.replace("-", " ").split())
    fitting = (peak for name, peak in PEAKS.items() if set(name.split()) <= words)
    return next((1e12 * peak for peak in fitting if "MIG" not in words), None)


def with_performance(result: Result, logs: Mapping[str, Log], peak: float | None = None) -> Result:
    """`peak` is the FLOP/s of all devices together. Without a score, every timed run counts."""
    timed = [run for run in result.runs if run.seconds and run.log in logs]
    runs = [run for run in timed if run.counted] or timed
    chosen, seconds = [logs[run.log] for run in runs], sum(run.seconds or 0 for run in runs)
    counts = [_trained(log) for log in chosen]
    if not counts or not all(counts) or seconds <= 0:
        return result
    rate = sum(counts) / seconds
    tokens, flops = (
        number(value_of(chosen[0], f"{unit}_per_sample")) for unit in ("tokens", "flops")
    )
    energies = list(_numbers(chosen, GPU_METER))
    meters = [event.metadata for log in chosen if (event := first(log, GPU_METER))]
    performance = Performance(
        samples_per_s=rate,
        tokens_per_s=tokens and rate * tokens,
        flops_per_s=flops and rate * flops,
        utilisation=rate * flops / peak if flops and peak else None,
        peak_memory_bytes=max(_numbers(chosen, "peak_memory_bytes"), default=None),
        gpu_joules_per_run=fmean(energies) if len(energies) == len(chosen) else None,
        gpu_peak_watts=max(_of(meters, "peak_watts"), default=None),
        gpu_lowest_mhz=min(_of(meters, "lowest_mhz"), default=None),
        gpu_throttled_by=sorted(
            {why for one in meters for why in str(one.get("throttled_by", "")).split()}
        ),
    )
    return result.replace(performance=performance)


def throttling(result: Result) -> list[Finding]:
    """Reaching the power cap is what a busy GPU does. The other reasons are faults."""
    reasons = set(result.performance.gpu_throttled_by if result.performance else []) - {"power_cap"}
    message = f"GPUs were slowed down during the runs, by: {', '.join(sorted(reasons))}."
    return [warning("throttled", message)] if reasons else []


def _trained(log: Log) -> float:
    """Until the clock stopped. Some benchmarks log only epochs, and give no rate."""
    events = until_stop(log)
    ends = (last(events, key) for key in ("run_stop", "eval_accuracy"))
    return next(filter(None, (number(end.metadata.get("samples_count")) for end in ends if end)), 0)


def _numbers(logs: Iterable[Log], key: str) -> Iterable[float]:
    return filter(None, (number(value_of(log, key)) for log in logs))


def _of(meters: Iterable[Mapping[str, object]], key: str) -> Iterable[float]:
    return filter(None, (number(meter.get(key)) for meter in meters))
