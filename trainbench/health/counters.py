"""On a node: reads the error counters of its GPUs, memory and network, without root."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pynvml

from trainbench.health.spec import Counters
from trainbench.launch import amd, sysfs
from trainbench.launch.hardware import MAX_NVLINKS, gpu_handles

# Files under /sys. The first * of a pattern names the device.
SERIOUS_FILES = {
    "link flaps": "class/infiniband/*/ports/*/counters/link_downed",
    "uncorrected memory errors": "devices/system/edac/mc/*/ue_count",
}
MINOR_FILES = {
    "link recoveries": "class/infiniband/*/ports/*/counters/link_error_recovery",
    "symbol errors": "class/infiniband/*/ports/*/counters/symbol_error",
    "damaged packets": "class/infiniband/*/ports/*/counters/port_rcv_errors",
    "carrier changes": "class/net/*/device/net/*/carrier_changes",  # only of physical interfaces
    "CRC errors": "class/net/*/device/net/*/statistics/rx_crc_errors",
    "corrected memory errors": "devices/system/edac/mc/*/ce_count",
    "thermal throttling events": "devices/system/cpu/*/thermal_throttle/core_throttle_count",
}
CORRECTED, UNCORRECTED, SINCE_RESET, THERMAL = 0, 1, 0, 1  # NVML's constants
NVLINK_COUNTERS = range(4)  # replays, recoveries and two kinds of CRC error
LASTING_QUERIES: dict[str, Callable[[Any], int]] = {
    "uncorrected ECC errors": lambda gpu: pynvml.nvmlDeviceGetTotalEccErrors(
        gpu, UNCORRECTED, SINCE_RESET
    ),
    "failed memory row remappings": lambda gpu: pynvml.nvmlDeviceGetRemappedRows(gpu)[3],
}
MINOR_QUERIES: dict[str, Callable[[Any], int]] = {
    "corrected ECC errors": lambda gpu: pynvml.nvmlDeviceGetTotalEccErrors(
        gpu, CORRECTED, SINCE_RESET
    ),
    "PCIe replays": lambda gpu: pynvml.nvmlDeviceGetPcieReplayCounter(gpu),
    "NVLink errors": lambda gpu: _nvlink_errors(gpu),
    "ms of thermal throttling": lambda gpu: (
        pynvml.nvmlDeviceGetViolationStatus(gpu, THERMAL).violationTime // 10**6
    ),
}
XID = re.compile(r"NVRM: Xid \((?:PCI:)?([^)]*)\): (\d+),")
APPLICATION_XIDS = {"13", "31", "43", "45", "68", "109"}  # a program's own bug can cause these
KERNEL_RECORD_BYTES = 8192


def read() -> Counters:
    serious, minor = _from_files(SERIOUS_FILES), _from_files(MINOR_FILES)
    lasting, unreadable = dict[str, int](), dict[str, None]()
    with gpu_handles() as gpus:
        for queries, counts in ((LASTING_QUERIES, lasting), (MINOR_QUERIES, minor)):
            for name, query in queries.items():
                for gpu in gpus:
                    try:
                        counts[f"{name} on GPU {pynvml.nvmlDeviceGetIndex(gpu)}"] = query(gpu)
                    except pynvml.NVMLError:
                        unreadable[name] = None
    if gpus:
        try:
            for (address, xid), count in Counter(XID.findall("".join(_kernel_log()))).items():
                counts = minor if xid in APPLICATION_XIDS else serious
                counts[f"Xid {xid} errors on the GPU at {address}"] = count
        except OSError:
            unreadable["Xid errors"] = None
    for device in amd.devices():
        found = dict(
            re.findall(r"(\w+): (\d+)", sysfs.text_of(device.folder / "ras/umc_err_count"))
        )
        if not found:
            unreadable["ECC errors"] = None
        lasting[f"uncorrected ECC errors on GPU {device.gpu.index}"] = int(found.get("ue", 0))
        minor[f"corrected ECC errors on GPU {device.gpu.index}"] = int(found.get("ce", 0))
    return Counters(
        machine=sysfs.text_of(sysfs.path("proc/sys/kernel/random/boot_id")),
        serious=serious,
        lasting=_above_zero(lasting),
        minor=_above_zero(minor),
        unreadable=list(unreadable),
    )


def _above_zero(counts: dict[str, int]) -> dict[str, int]:
    return {name: count for name, count in counts.items() if count}


def _from_files(patterns: dict[str, str]) -> dict[str, int]:
    counts, root = Counter[str](), sysfs.path("sys")
    for name, pattern in patterns.items():
        for file in root.glob(pattern):
            device = file.relative_to(root).parts[pattern.split("/").index("*")]
            counts[f"{name} on {device}"] += sysfs.number_of(file) or 0
    return _above_zero(counts)


def _nvlink_errors(gpu: Any) -> int:
    def of_link(link: int) -> int:
        return sum(pynvml.nvmlDeviceGetNvLinkErrorCounter(gpu, link, n) for n in NVLINK_COUNTERS)

    total = of_link(0)  # this raises if the GPU does not offer the counters
    for link in range(1, MAX_NVLINKS):
        with suppress(pynvml.NVMLError):  # it has fewer links
            total += of_link(link)
    return total


def _kernel_log() -> Iterator[str]:
    """The kernel's messages. Many sites let only root read them."""
    descriptor = os.open(sysfs.path("dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
    try:
        with suppress(BlockingIOError):  # the end of the log
            while record := os.read(descriptor, KERNEL_RECORD_BYTES):
                yield record.decode(errors="replace")
    finally:
        os.close(descriptor)
