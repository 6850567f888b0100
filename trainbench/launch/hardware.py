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

import pynvml

from trainbench.core.redaction import is_secret_name
from trainbench.launch import amd, sysfs
from trainbench.launch.system import MIXED
from trainbench.launch.topology import Gpu, Slot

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
MIG_PREFIX = "MIG-"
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
    with gpu_handles() as handles:
        return _visible(handles)


def _visible(handles: list[Any]) -> list[Any]:
    variable = os.environ.get("CUDA_VISIBLE_DEVICES")
    if variable is None or not handles:
        return handles
    chosen = []
    for name in map(str.strip, variable.split(",")):
        if (handle := _named(name, handles)) is None:
            break  # CUDA also ignores everything from the first name that it does not know
        chosen.append(handle)
        if name.startswith(MIG_PREFIX):
            break  # NCCL cannot join MIG slices, so only one is usable
    return chosen


def _named(name: str, handles: list[Any]) -> Any:
    if name.isdecimal():
        return handles[int(name)] if int(name) < len(handles) else None
    with suppress(pynvml.NVMLError):
        if name.startswith(MIG_PREFIX):
            mig_slice = pynvml.nvmlDeviceGetHandleByUUID(name)
            return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(mig_slice)
        if name.startswith("GPU-"):  # the start of a UUID is enough
            return next((h for h in handles if pynvml.nvmlDeviceGetUUID(h).startswith(name)), None)
    return None


@contextmanager
def without_mig_names() -> Iterator[None]:
    """Show a whole GPU in place of a MIG slice, while the agent imports torch and DeepSpeed.

    torch counts slices by starting CUDA, after which no forked rank could use it.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if not visible.startswith(MIG_PREFIX):
        yield
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    try:
        yield
    finally:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


def visible_gpus() -> list[Gpu]:
    """The GPUs that the ranks can use, NVIDIA's or AMD's. Local rank N uses the Nth."""
    with gpu_handles() as handles:
        found = [
            Gpu(
                name=pynvml.nvmlDeviceGetName(gpu),
                index=pynvml.nvmlDeviceGetIndex(gpu),
                slot=_slot_of(gpu),
            )
            for gpu in _visible(handles)
        ]
    return found if handles else [device.gpu for device in amd.visible_devices()]


def _slot_of(gpu: Any) -> Slot:
    try:
        pci = pynvml.nvmlDeviceGetPciInfo(gpu)
    except pynvml.NVMLError:
        return Slot()
    slot = sysfs.slot_of(sysfs.pci_folder(f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"))
    return slot.replace(link=None)  # an idle GPU slows its link; see `gpu_pcie` instead


def count_gpus() -> int:
    with gpu_handles() as handles:
        return len(_visible(handles) if handles else amd.visible_devices())


def describe_gpus(ranks: int = 1) -> dict[str, str]:
    """The GPUs that this many ranks would use. A workstation may have several models."""
    with gpu_handles() as handles:
        if not handles:
            return next(map(amd.describe, amd.visible_devices() or amd.devices()), {})
        gpus = _visible(handles)[:ranks] or handles[:1]
        first_name = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
        mig_slice = first_name if first_name.startswith(MIG_PREFIX) else None
        names = map(pynvml.nvmlDeviceGetName, gpus)
        return {
            "gpu": MIXED.join(dict.fromkeys(names)) + (" MIG" if mig_slice else ""),
            "gpu_memory": MIXED.join(dict.fromkeys(_memory_of(gpu, mig_slice) for gpu in gpus)),
            "gpu_driver": pynvml.nvmlSystemGetDriverVersion(),
        }


def _memory_of(gpu: Any, mig_slice: str | None) -> str:
    """The memory of the job's MIG slice or else of the GPU. Some GPUs have none of their own."""
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(mig_slice) if mig_slice else gpu
        return f"{pynvml.nvmlDeviceGetMemoryInfo(handle).total / 2**30:.0f} GiB"
    return "unknown"


def inventory() -> dict[str, str]:
    """Firmware, clocks, power caps and topology. Where devices differ, each kind is counted."""
    found = {
        name: _counted(map(sysfs.text_of, sysfs.path("sys").glob(pattern)))
        for name, pattern in SYSFS_FACTS.items()
    }
    with gpu_handles() as gpus:
        for name, ask in GPU_FACTS.items():
            with suppress(pynvml.NVMLError):
                found[name] = _counted(str(ask(gpu)) for gpu in gpus)
    if not gpus and (settings := [amd.settings_of(device) for device in amd.devices()]):
        found |= {name: _counted(gpu[name] for gpu in settings) for name in settings[0]}
    found["niceness"] = str(os.nice(0) or "")
    for name in sorted(filter(TUNING.fullmatch, os.environ)):
        if not PER_ALLOCATION.search(name) and not is_secret_name(name):
            found[name] = os.environ[name]
    return {name: text for name, text in found.items() if text}


def _counted(values: Iterable[str]) -> str:
    kinds = sorted(Counter(filter(None, values)).items())
    return ", ".join(f"{count} x {kind}" if count > 1 else kind for kind, count in kinds)


def _clocks(ask: Callable[[Any, int], int], gpu: Any) -> str:
    return f"{ask(gpu, pynvml.NVML_CLOCK_SM)} MHz, memory {ask(gpu, pynvml.NVML_CLOCK_MEM)} MHz"


def _nvlink_is_up(gpu: Any, link: int) -> bool:
    with suppress(pynvml.NVMLError):
        return bool(pynvml.nvmlDeviceGetNvLinkState(gpu, link))
    return False
