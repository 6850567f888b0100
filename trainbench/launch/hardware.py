"""A node's cores, GPUs, firmware and tuning variables, read without starting torch or CUDA."""

import os
import platform
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import pynvml

from trainbench import __version__
from trainbench.config.launcher import Resources
from trainbench.core.redaction import is_secret_name
from trainbench.launch import rendezvous
from trainbench.launch.system import SETTINGS, Survey, System

LIBRARIES = ("torch", "deepspeed", "transformers", "nvidia-nccl-cu12", "nvidia-nccl-cu13")
SYSFS_FACTS = {
    "bios": "class/dmi/id/bios_version",
    "cpu_governor": "devices/system/cpu/cpu0/cpufreq/scaling_governor",
    "numa_nodes": "devices/system/node/online",
    "nic_firmware": "class/infiniband/*/fw_ver",
    "nic_rate": "class/infiniband/*/ports/*/rate",
    "nic_state": "class/infiniband/*/ports/*/state",
    "nic_numa_node": "class/infiniband/*/device/numa_node",
}
# Environment variables that tune communication, threads or the GPU's runtime.
TUNING = re.compile(
    r"(NCCL|TORCH_NCCL|RCCL|GLOO|OMP|GOMP|KMP|MKL|OPENBLAS|NVTE|CUBLAS|CUDNN)_[A-Z0-9_]+"
    r"|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING|MODULE_LOADING)|NVIDIA_TF32_OVERRIDE"
    r"|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|FI_PROVIDER|UCX_(TLS|NET_DEVICES)"
)
# These name a job, a host or an output file, so they differ between any two allocations.
PER_ALLOCATION = re.compile(r"_(DEBUG|DUMP)\w*_FILE$|_COMM_ID$|_HOSTID$|_(RAS_ADDR|INIT_AT_FORK)$")
MAX_NVLINKS = 18
GPU_FACTS: dict[str, Callable[[Any], object]] = {
    "gpu_firmware": lambda gpu: pynvml.nvmlDeviceGetVbiosVersion(gpu),
    "gpu_power_cap": lambda gpu: f"{pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) // 1000} W",
    "gpu_max_clock": lambda gpu: _clocks(pynvml.nvmlDeviceGetMaxClockInfo, gpu),
    "gpu_set_clock": lambda gpu: _clocks(pynvml.nvmlDeviceGetApplicationsClock, gpu),
    "gpu_pcie": lambda gpu: (
        f"gen {pynvml.nvmlDeviceGetMaxPcieLinkGeneration(gpu)}, "
        f"{pynvml.nvmlDeviceGetCurrPcieLinkWidth(gpu)} lanes"
    ),
    "gpu_nvlinks": lambda gpu: sum(_nvlink_is_up(gpu, link) for link in range(MAX_NVLINKS)),
}


def survey(resources: Resources) -> Survey:
    return survey_node(library_versions(), uses_gpus=resources.device == "cuda")


def survey_node(software: dict[str, str], *, uses_gpus: bool) -> Survey:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = {"cpu": cpu[1] if cpu else platform.machine()}
    details = {
        "cores": str(usable_cores()),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "kernel": platform.release(),
    }
    with suppress(OSError, KeyError):
        details["os"] = platform.freedesktop_os_release()["PRETTY_NAME"]
    gpu = describe_gpus()
    if gpu and uses_gpus:
        details["gpu_driver"] = gpu.pop("gpu_driver")
        hardware |= gpu
    elif gpu:
        details["unused_gpu"] = gpu["gpu"]
    details |= inventory()
    # The state of GPUs that the job does not use cannot change its time.
    keys = {key for key in SETTINGS if "gpu" in hardware or not key.startswith("gpu")}
    # Upper-case keys are tuning variables, such as NCCL_ALGO.
    settings = {key: text for key, text in details.items() if key in keys or key.isupper()}
    software = {"trainbench": __version__} | software
    return Survey(
        system=System(software=software, hardware=hardware, settings=settings),
        details=details,
        gpus=count_gpus(),
        interfaces=rendezvous.interfaces(),
    )


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        with suppress(ImportError):
            versions[library] = version(library)
    return versions


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # a container's quota, where there is one
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, max(int(quota) // int(period), 1))
    return cores


@contextmanager
def gpu_handles() -> Iterator[list[Any]]:
    """The NVML handle of every GPU that responds, whatever CUDA_VISIBLE_DEVICES says."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        yield []
        return
    handles = []
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):
                handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        yield handles
    finally:
        pynvml.nvmlShutdown()


def visible_handles() -> list[Any]:
    """The visible GPUs in CUDA's order. Leaves NVML initialised; raises without a driver."""
    pynvml.nvmlInit()
    all_indices = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
    names = filter(
        None, map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", all_indices).split(","))
    )
    by_index, by_uuid = pynvml.nvmlDeviceGetHandleByIndex, pynvml.nvmlDeviceGetHandleByUUID
    return [by_index(int(name)) if name.isdecimal() else by_uuid(name) for name in names]


def count_gpus() -> int:
    with gpu_handles() as handles:
        present, visible = len(handles), os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None or not present:
            return present
        return min(present, sum(name not in ("", "-1") for name in visible.split(",")))


def describe_gpus() -> dict[str, str]:
    with gpu_handles() as handles:
        if not handles:
            return {}
        handle = handles[0]
        return {
            "gpu": pynvml.nvmlDeviceGetName(handle),
            "gpu_memory": f"{pynvml.nvmlDeviceGetMemoryInfo(handle).total / 2**30:.0f} GiB",
            "gpu_driver": pynvml.nvmlSystemGetDriverVersion(),
        }


def inventory(system: Path = Path("/sys")) -> dict[str, str]:
    """Firmware, clocks, power caps and topology. Where devices differ, each kind is counted."""
    found = {}
    for name, pattern in SYSFS_FACTS.items():
        with suppress(OSError):
            found[name] = _counted(path.read_text().strip() for path in system.glob(pattern))
    with gpu_handles() as gpus:
        for name, ask in GPU_FACTS.items():
            with suppress(pynvml.NVMLError):
                found[name] = _counted(str(ask(gpu)) for gpu in gpus)
    found["niceness"] = str(os.nice(0) or "")
    for name in sorted(filter(TUNING.fullmatch, os.environ)):
        if not PER_ALLOCATION.search(name) and not is_secret_name(name):
            found[name] = os.environ[name]
    return {name: text for name, text in found.items() if text}


def _counted(values: Iterable[str]) -> str:
    kinds = sorted(Counter(values).items())
    return ", ".join(f"{count} x {kind}" if count > 1 else kind for kind, count in kinds)


def _clocks(ask: Callable[[Any, int], int], gpu: Any) -> str:
    return f"{ask(gpu, pynvml.NVML_CLOCK_SM)} MHz, memory {ask(gpu, pynvml.NVML_CLOCK_MEM)} MHz"


def _nvlink_is_up(gpu: Any, link: int) -> bool:
    with suppress(pynvml.NVMLError):
        return bool(pynvml.nvmlDeviceGetNvLinkState(gpu, link))
    return False
