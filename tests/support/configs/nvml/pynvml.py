"""A stand-in for NVML: made-up GPUs that draw 300 W each, of which the second is too hot.

There are two, or as many as FAKE_GPUS says, or the NVIDIA devices of the tree that
TRAINBENCH_SYSROOT names (see support/topologies.py).
"""

import os
import time
from pathlib import Path
from types import SimpleNamespace

NVML_CLOCK_SM, NVML_CLOCK_MEM = 1, 2


class NVMLError(Exception):
    pass


def addresses():
    if root := os.environ.get("TRAINBENCH_SYSROOT"):
        return sorted(gpu.name for gpu in Path(root).glob("proc/driver/nvidia/gpus/*"))
    return [f"00f0:{bus:02x}:00.0" for bus in range(int(os.environ.get("FAKE_GPUS", 2)))]


def pci_info(gpu):
    domain, bus, device = (int(part, 16) for part in addresses()[gpu][:-2].split(":"))
    return SimpleNamespace(domain=domain, bus=bus, device=device)


ANSWERS = {
    "nvmlInit": lambda: None,
    "nvmlShutdown": lambda: None,
    "nvmlDeviceGetEnforcedPowerLimit": lambda _: 1000 * int(os.environ.get("CAP", 700)),
    "nvmlDeviceGetCount": lambda: len(addresses()),
    "nvmlDeviceGetHandleByIndex": lambda index: index,
    "nvmlDeviceGetIndex": lambda gpu: gpu,
    "nvmlDeviceGetUUID": lambda gpu: f"GPU-{gpu}{gpu}{gpu}{gpu}-made-up",
    "nvmlDeviceGetHandleByUUID": lambda name: name,  # of a MIG slice, such as MIG-5 on GPU 5
    "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda name: int(name.removeprefix("MIG-")),
    "nvmlDeviceGetPciInfo": pci_info,
    "nvmlDeviceGetName": lambda _: "NVIDIA H100 80GB HBM3",
    "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(total=80 * 2**30),
    "nvmlSystemGetDriverVersion": lambda: "1.0",
    "nvmlDeviceGetTotalEnergyConsumption": lambda _: int(time.monotonic() * 300_000),
    "nvmlDeviceGetPowerUsage": lambda _: 300_000,
    "nvmlDeviceGetClockInfo": lambda gpu, _: 900 if gpu == 1 else 1980,
    "nvmlDeviceGetCurrentClocksThrottleReasons": lambda gpu: 0x20 if gpu == 1 else 0x4,
}


def unsupported(*_):
    raise NVMLError


def __getattr__(name):
    if not name.startswith("nvml"):
        raise AttributeError(name)
    return ANSWERS.get(name, unsupported)
