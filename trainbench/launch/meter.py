"""Meters a node while the clock runs: its GPUs' power and clocks, and what else runs on it.

The agent does this, and not the ranks.
"""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pynvml

from trainbench.launch import amd
from trainbench.launch.cores import CoreMeter
from trainbench.launch.hardware import visible_handles
from trainbench.launch.protocol import Load, Metered, Reading, SharedGpu, Task

INTERVAL_S = 1
# NVML's throttle reasons, without those for an idle GPU and for clocks that were set on purpose.
REASONS = {0x4: "power_cap", 0x8: "hardware", 0x20: "heat", 0x40: "heat", 0x80: "power_brake"}


class NvidiaMeter:
    """Samples the first `count` visible GPUs. A figure that a GPU does not offer stays None."""

    def __init__(self, count: int) -> None:
        self._handles = visible_handles()[:count]
        self._start_millijoules = self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        self._watts: list[float] = []
        self._clocks: list[int] = []
        self._reasons: set[str] = set()
        # How long each process's kernels ran, by the GPU's index and then by the process id.
        self.compute_seconds = defaultdict[int, dict[int, float]](dict)
        self._sampled_at = time.time()  # NVML stamps its samples with the wall clock
        self.due = time.monotonic() + INTERVAL_S

    def sample(self) -> None:
        self.due = time.monotonic() + INTERVAL_S
        self._sample_processes()
        self._watts += [
            milliwatts / 1000 for milliwatts in self._read(pynvml.nvmlDeviceGetPowerUsage)
        ]
        self._clocks += self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM)
        for bits in self._read(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons):
            self._reasons |= {name for bit, name in REASONS.items() if bits & bit}

    def stop(self) -> Metered:
        end_millijoules = self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
        return Metered(
            joules=(sum(end_millijoules) - sum(self._start_millijoules)) / 1000
            if end_millijoules and self._start_millijoules
            else None,
            peak_watts=max(self._watts, default=None),
            lowest_mhz=min(self._clocks, default=None),
            throttled_by=sorted(self._reasons),
        )

    def _sample_processes(self) -> None:
        since, self._sampled_at = self._sampled_at, time.time()
        for handle in self._handles:
            with suppress(pynvml.NVMLError):  # NVML also raises it if no process has computed
                percents = defaultdict(list)
                for sample in pynvml.nvmlDeviceGetProcessUtilization(handle, int(since * 10**6)):
                    percents[sample.pid].append(sample.smUtil)
                seconds = self.compute_seconds[pynvml.nvmlDeviceGetIndex(handle)]
                for pid in filter(None, percents):
                    share = sum(percents[pid]) / len(percents[pid]) / 100
                    seconds[pid] = seconds.get(pid, 0) + share * max(self._sampled_at - since, 0)

    def _read(self, query: Callable[..., int], *arguments: Any) -> list[int]:
        try:
            return [query(handle, *arguments) for handle in self._handles]
        except pynvml.NVMLError:
            return []


class AmdMeter:
    """Samples the power and the clock. AMD's files have no energy counter, so power is summed."""

    def __init__(self, devices: list[amd.Device]) -> None:
        # The partitions of a GPU share its sensors, so each GPU is read only once.
        self._gpus = list({device.folder: device for device in devices}.values())
        self._joules: float | None = 0.0
        self._watts: list[float] = []
        self._clocks: list[int] = []
        self._sampled_at = time.monotonic()
        self.due = self._sampled_at + INTERVAL_S

    def sample(self) -> None:
        now = time.monotonic()
        seconds, self._sampled_at, self.due = now - self._sampled_at, now, now + INTERVAL_S
        microwatts = (gpu.sensor("power1_average", "power1_input") for gpu in self._gpus)
        watts = [reading / 10**6 for reading in microwatts if reading]
        self._watts += watts
        if self._joules is not None:
            is_complete = len(watts) == len(self._gpus)
            self._joules = self._joules + seconds * sum(watts) if is_complete else None
        self._clocks += (hz // 10**6 for gpu in self._gpus if (hz := gpu.sensor("freq1_input")))

    def stop(self) -> Metered:
        lowest_mhz = min(self._clocks, default=None)  # of the run, and not of the idle time after
        self.sample()
        peak_watts = max(self._watts, default=None)
        return Metered(joules=self._joules, peak_watts=peak_watts, lowest_mhz=lowest_mhz)


def meter_of(count: int) -> NvidiaMeter | AmdMeter | None:
    """Start a meter, or return None if NVML fails, because metering must never fail a run."""
    if devices := amd.visible_devices()[:count]:
        return AmdMeter(devices)
    try:
        return NvidiaMeter(count)
    except pynvml.NVMLError:
        return None


class NodeMeter:
    """Meters the cores and the first `gpus` GPUs, from its creation until `stop`.

    `task` is the agent's latest. If it has no rendezvous, srun has started the ranks.
    """

    def __init__(self, gpus: int, task: Task) -> None:
        self._started = time.monotonic()
        self._has_one_process_per_gpu = bool(task.rendezvous and task.function)  # our own loop
        self.cores = CoreMeter(os.getpid(), os.sched_getaffinity(0), has_step=not task.rendezvous)
        self._gpus = meter_of(gpus) if gpus else None
        self._meters = [self.cores, self._gpus] if self._gpus else [self.cores]

    @property
    def due(self) -> float:
        return min(meter.due for meter in self._meters)

    def sample(self) -> None:
        for meter in self._meters:
            if time.monotonic() >= meter.due:
                meter.sample()

    def stop(self) -> Reading:
        seconds, power = time.monotonic() - self._started, self._gpus.stop() if self._gpus else None
        cores, shared = self.cores.stop(), list(self._shared_gpus())
        load = Load(host=socket.gethostname(), seconds=seconds, cores=cores, shared_gpus=shared)
        return Reading(load=load, power=power)

    def _shared_gpus(self) -> Iterator[SharedGpu]:
        by_gpu = self._gpus.compute_seconds if isinstance(self._gpus, NvidiaMeter) else {}
        for index, seconds in by_gpu.items():
            programs, times = set[str](), list[float]()
            if seconds.keys() & self.cores.ranks:
                others = seconds.keys() - self.cores.ranks
                programs = {self.cores.names[pid] for pid in others if pid in self.cores.names}
                times = [seconds[pid] for pid in others]
            elif self._has_one_process_per_gpu:
                # In a container NVML may give the host's process ids. One of them is ours, and
                # taking it for the busiest one can only understate the others.
                times = sorted(seconds.values())[:-1]
            if sum(times):
                yield SharedGpu(index=index, others_s=sum(times), programs=sorted(programs))
