"""The survey that each node makes of itself before a job runs on it."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil

from trainbench import __version__
from trainbench.config.launcher import Resources
from trainbench.core.ranges import ranges
from trainbench.launch import hardware, nccl, rendezvous, sysfs
from trainbench.launch.limits import ulimits
from trainbench.launch.system import SETTINGS, System
from trainbench.launch.topology import Survey, place


def survey(resources: Resources) -> Survey:
    software = hardware.library_versions()
    return survey_node(software, resources.local_ranks, uses_gpus=resources.device == "cuda")


def survey_node(software: dict[str, str], ranks: int, *, uses_gpus: bool) -> Survey:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    models = {"cpu": cpu[1] if cpu else platform.machine()}
    limits = sysfs.cgroup_limits() | ulimits()
    details = {
        "cores": str(hardware.usable_cores()),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "kernel": platform.release(),
    }
    if memory_limit := limits["cgroup_memory_bytes"]:
        details["memory_limit"] = f"{memory_limit / 2**30:.1f} GiB"
    with suppress(OSError, KeyError):
        details["os"] = platform.freedesktop_os_release()["PRETTY_NAME"]
    gpu = hardware.describe_gpus(ranks)
    if gpu and uses_gpus:
        details["gpu_driver"] = gpu.pop("gpu_driver")
        models |= gpu
    elif gpu:
        details["unused_gpu"] = gpu["gpu"]
    details |= hardware.inventory()
    # The state of GPUs that the job does not use cannot change its time.
    keys = {key for key in SETTINGS if "gpu" in models or not key.startswith("gpu")}
    # Upper-case keys are tuning variables, such as NCCL_ALGO.
    settings = {key: text for key, text in details.items() if key in keys or key.isupper()}
    software = {"trainbench": __version__} | software
    gpus, adapters = hardware.visible_gpus(), sysfs.adapters()
    cores = sysfs.usable_cores_by_numa_node()
    return Survey(
        system=System(software=software, hardware=models, settings=settings),
        details=details,
        gpus=len(gpus),
        interfaces=rendezvous.interfaces(),
        placements=place(gpus[:ranks] if uses_gpus else [], adapters, cores),
        adapters=adapters,
        numa_cpus={numa: ranges(cpu for core in cores[numa] for cpu in core) for numa in cores},
        limits=limits,
        nccl_settings=nccl.settings(),
    )
