"""Two made-up GPUs that draw 300 W each, of which the second is too hot."""

import os
import time

NVML_CLOCK_SM, NVML_CLOCK_MEM = 1, 2


class NVMLError(Exception):
    pass


class Memory:
    total = 80 * 2**30


ANSWERS = {
    "nvmlInit": lambda: None,
    "nvmlShutdown": lambda: None,
    "nvmlDeviceGetEnforcedPowerLimit": lambda _: 1000 * int(os.environ.get("CAP", 700)),
    "nvmlDeviceGetCount": lambda: 2,
    "nvmlDeviceGetHandleByIndex": lambda index: index,
    "nvmlDeviceGetName": lambda _: "NVIDIA H100 80GB HBM3",
    "nvmlDeviceGetMemoryInfo": lambda _: Memory,
    "nvmlSystemGetDriverVersion": lambda: "1.0",
    "nvmlDeviceGetTotalEnergyConsumption": lambda _: int(time.monotonic() * 300_000),
    "nvmlDeviceGetPowerUsage": lambda _: 300_000,
    "nvmlDeviceGetClockInfo": lambda gpu, _: [1980, 900][gpu],
    "nvmlDeviceGetCurrentClocksThrottleReasons": lambda gpu: [0x4, 0x20][gpu],
}


def unsupported(*_):
    raise NVMLError


def __getattr__(name):
    if not name.startswith("nvml"):
        raise AttributeError(name)
    return ANSWERS.get(name, unsupported)
