"""Firmware, clocks, power caps and topology: what an upgrade changes without saying so."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pynvml

from trainbench.core.redaction import is_secret_name
from trainbench.launch.devices import gpu_handles

FILES = {
    "bios": "class/dmi/id/bios_version",
    "cpu_governor": "devices/system/cpu/cpu0/cpufreq/scaling_governor",
    "numa_nodes": "devices/system/node/online",
    "nic_firmware": "class/infiniband/*/fw_ver",
    "nic_rate": "class/infiniband/*/ports/*/rate",
    "nic_state": "class/infiniband/*/ports/*/state",
    "nic_numa_node": "class/infiniband/*/device/numa_node",
}
# The variables that tune communication, threads and the GPU's runtime, ...
TUNING = re.compile(
    r"(NCCL|TORCH_NCCL|RCCL|GLOO|OMP|GOMP|KMP|MKL|OPENBLAS|NVTE|CUBLAS|CUDNN)_[A-Z0-9_]+"
    r"|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING|MODULE_LOADING)|NVIDIA_TF32_OVERRIDE"
    r"|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|FI_PROVIDER|UCX_(TLS|NET_DEVICES)"
)
# ... without those that name a job, a host or a file to write, and so differ between allocations.
OF_ONE_JOB = re.compile(r"_(DEBUG|DUMP)\w*_FILE$|_COMM_ID$|_HOSTID$|_(RAS_ADDR|INIT_AT_FORK)$")
MOST_NVLINKS = 18
GPU_FACTS: dict[str, Callable[[Any], object]] = {
    "gpu_firmware": lambda gpu: pynvml.nvmlDeviceGetVbiosVersion(gpu),
    "gpu_power_cap": lambda gpu: f"{pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) // 1000} W",
    "gpu_max_clock": lambda gpu: _clocks(pynvml.nvmlDeviceGetMaxClockInfo, gpu),
    "gpu_set_clock": lambda gpu: _clocks(pynvml.nvmlDeviceGetApplicationsClock, gpu),
    "gpu_pcie": lambda gpu: (
        f"gen {pynvml.nvmlDeviceGetMaxPcieLinkGeneration(gpu)}, "
        f"{pynvml.nvmlDeviceGetCurrPcieLinkWidth(gpu)} lanes"
    ),
    "gpu_nvlinks": lambda gpu: sum(_is_up(gpu, link) for link in range(MOST_NVLINKS)),
}


def inventory(system: Path = Path("/sys")) -> dict[str, str]:
    """Whatever this node can tell. Where its devices differ, each kind is counted."""
    found = {}
    for name, pattern in FILES.items():
        with suppress(OSError):
            found[name] = _counted(path.read_text().strip() for path in system.glob(pattern))
    with gpu_handles() as gpus:
        for name, ask in GPU_FACTS.items():
            with suppress(pynvml.NVMLError):
                found[name] = _counted(str(ask(gpu)) for gpu in gpus)
    found["niceness"] = str(os.nice(0) or "")
    for name in sorted(filter(TUNING.fullmatch, os.environ)):
        if not OF_ONE_JOB.search(name) and not is_secret_name(name):
            found[name] = os.environ[name]
    return {name: text for name, text in found.items() if text}


def _counted(values: Iterable[str]) -> str:
    kinds = sorted(Counter(values).items())
    return ", ".join(f"{count} x {kind}" if count > 1 else kind for kind, count in kinds)


def _clocks(ask: Callable[[Any, int], int], gpu: Any) -> str:
    return f"{ask(gpu, pynvml.NVML_CLOCK_SM)} MHz, memory {ask(gpu, pynvml.NVML_CLOCK_MEM)} MHz"


def _is_up(gpu: Any, link: int) -> bool:
    with suppress(pynvml.NVMLError):
        return bool(pynvml.nvmlDeviceGetNvLinkState(gpu, link))
    return False
