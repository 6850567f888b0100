"""Energy, power, clocks and throttling of a node's GPUs, read by the agent and not by the ranks."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

from trainbench.launch.hardware import visible_handles
from trainbench.launch.protocol import Metered

INTERVAL_S = 1
# NVML's throttle reasons, without those for an idle GPU and for clocks that were set on purpose.
REASONS = {0x4: "power_cap", 0x8: "hardware", 0x20: "heat", 0x40: "heat", 0x80: "power_brake"}


class Meter:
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


def meter_of(count: int) -> Meter | None:
    """Start a meter, or return None if NVML fails, because metering must never fail a run."""
    try:
        return Meter(count)
    except pynvml.NVMLError:
        return None
