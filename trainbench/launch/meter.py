"""Energy, power, clocks and throttling of a node's GPUs, read by the agent and not by the ranks."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from trainbench.launch import amd
from trainbench.launch.hardware import visible_handles
from trainbench.launch.protocol import Metered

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
        self.due = time.monotonic() + INTERVAL_S

    def sample(self) -> None:
        self.due = time.monotonic() + INTERVAL_S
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
