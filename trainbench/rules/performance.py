"""Computes throughput, MFU, memory and GPU energy from the logs of a result's runs."""

from collections.abc import Iterable, Mapping
from statistics import fmean

from trainbench.core.findings import Finding, warning
from trainbench.rules.mllog import Log
from trainbench.rules.result import Performance, Result
from trainbench.rules.run import first, last, number, until_stop, value_of

GPU_ENERGY_KEY = "gpu_energy_joules"
# Dense 16-bit tensor TFLOP/s, from the makers' data sheets. The first matching name is used.
PEAK_TFLOPS = {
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
    "MI300A": 981,
    "MI300X": 1307,
    "MI325X": 1307,
    "MI350X": 2307,
    "MI355X": 2517,
}


def peak_flops_of(gpu: str) -> float | None:
    """Return a GPU's peak FLOP/s, or None for an unknown GPU or a MIG slice."""
    words = set(gpu.replace("-", " ").split())
    if "MIG" in words:
        return None
    return next((1e12 * t for name, t in PEAK_TFLOPS.items() if set(name.split()) <= words), None)


def throughput(
    samples_per_s: float, tokens: float | None, flops: float | None, peak: float | None
) -> Performance:
    """The rates that follow from a sample's tokens and FLOPs, and the devices' peak FLOP/s."""
    return Performance(
        samples_per_s=samples_per_s,
        tokens_per_s=None if tokens is None else samples_per_s * tokens,
        flops_per_s=None if flops is None else samples_per_s * flops,
        utilisation=samples_per_s * flops / peak if flops and peak else None,
    )


def with_performance(result: Result, logs: Mapping[str, Log], peak: float | None = None) -> Result:
    """Add the performance of the counted runs, or of all timed runs if there is no score yet.

    `peak` is the peak FLOP/s of all devices together.
    """
    timed = [run for run in result.runs if run.seconds and run.log in logs]
    runs = [run for run in timed if run.counted] or timed
    run_logs, seconds = [logs[run.log] for run in runs], sum(run.seconds or 0 for run in runs)
    counts = [_samples_trained(log) for log in run_logs]
    if not counts or not all(counts) or seconds <= 0:
        return result
    rate = sum(counts) / seconds
    tokens = number(value_of(run_logs[0], "tokens_per_sample"))
    flops = _numbers(value_of(log, "flops_per_sample") for log in run_logs)
    energies = _numbers(value_of(log, GPU_ENERGY_KEY) for log in run_logs)
    memory = _numbers(value_of(log, "peak_memory_bytes") for log in run_logs)
    nvml = [event.metadata for log in run_logs if (event := first(log, GPU_ENERGY_KEY))]
    performance = throughput(rate, tokens, fmean(flops) if flops else None, peak).replace(
        peak_memory_bytes=max(memory, default=None),
        gpu_joules_per_run=fmean(energies) if len(energies) == len(run_logs) else None,
        gpu_peak_watts=max(_numbers(facts.get("peak_watts") for facts in nvml), default=None),
        gpu_lowest_mhz=min(_numbers(facts.get("lowest_mhz") for facts in nvml), default=None),
        gpu_throttled_by=sorted(
            {reason for facts in nvml for reason in str(facts.get("throttled_by", "")).split()}
        ),
    )
    return result.replace(performance=performance)


def throttling(performance: Performance | None) -> list[Finding]:
    """Warn if GPUs were throttled, except by the power cap, which any busy GPU reaches."""
    reasons = set(performance.gpu_throttled_by if performance else []) - {"power_cap"}
    message = f"GPUs were slowed down during the runs, by: {', '.join(sorted(reasons))}."
    return [warning("throttled", message)] if reasons else []


def _samples_trained(log: Log) -> float:
    """Count the samples up to run_stop. The count is 0 for a benchmark that logs only epochs."""
    events = until_stop(log)
    ends = (last(events, key) for key in ("run_stop", "eval_accuracy"))
    counts = _numbers(end.metadata.get("samples_count") for end in ends if end)
    return counts[0] if counts else 0


def _numbers(values: Iterable[object]) -> list[float]:
    """Keep the values that are usable numbers other than zero."""
    return [found for value in values if (found := number(value))]
