"""This machine's cores and GPUs, found without starting torch or CUDA."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pynvml


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # a container's quota, where there is one
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, max(int(quota) // int(period), 1))
    return cores


@contextmanager
def _nvml() -> Iterator[int]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        yield 0
        return
    try:
        yield pynvml.nvmlDeviceGetCount()
    finally:
        pynvml.nvmlShutdown()


def count_gpus() -> int:
    with _nvml() as present:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None or not present:
            return present
        return min(present, sum(name not in ("", "-1") for name in visible.split(",")))


def describe_gpus() -> dict[str, str]:
    with _nvml() as present:
        if not present:
            return {}
        handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        return {
            "gpu": pynvml.nvmlDeviceGetName(handle),
            "gpu_memory": f"{pynvml.nvmlDeviceGetMemoryInfo(handle).total / 2**30:.0f} GiB",
            "gpu_driver": pynvml.nvmlSystemGetDriverVersion(),
        }
