"""This machine's GPUs, seen through NVML so that neither torch nor CUDA has to start."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import pynvml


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
