"""Reads a node's PCIe tree, RDMA adapters, NUMA nodes and cgroup limits from /sys and /proc."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainbench.core.ranges import parse_ranges
from trainbench.launch.topology import Adapter, Core, Slot

ROOT_VARIABLE = "TRAINBENCH_SYSROOT"  # a folder that stands in for /, in tests
PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
SOFTWARE_ADAPTERS = ("rxe", "siw")  # these emulate RDMA over an ordinary network card
NO_MEMORY_LIMIT = 2**62  # cgroup v1 writes a number above this for "unlimited"


def path(name: str) -> Path:
    return Path(os.environ.get(ROOT_VARIABLE, "/"), name)


def text_of(file: Path) -> str:
    """A file's text, or nothing if the kernel lacks the file or denies access to it."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def number_of(file: Path) -> int | None:
    """A file's number. The kernel writes -1 or "max" where there is none."""
    text = text_of(file)
    return int(text) if text.isdecimal() else None


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sort so that mlx5_2 comes before mlx5_10."""
    return sorted(paths, key=lambda found: re.sub(r"\d+", lambda m: m[0].zfill(9), found.name))


def pci_folder(address: str) -> Path:
    return path("sys/bus/pci/devices") / address


def slot_of(device: Path) -> Slot:
    """Describe the PCI device that this folder is, or links to."""
    *parents, address = device.resolve().parts
    speed, width = text_of(device / "current_link_speed"), number_of(device / "current_link_width")
    return Slot(
        address=address if PCI_ADDRESS.fullmatch(address) else None,
        bridges=[name for name in parents if re.match(r"(pci)?[0-9a-f]{4,}:[0-9a-f]{2}", name)],
        numa=number_of(device / "numa_node"),
        link=f"{speed.removesuffix(' PCIe')} x{width}" if speed[:1].isdigit() and width else None,
    )


def adapters() -> list[Adapter]:
    found = []
    for device in in_natural_order(path("sys/class/infiniband").glob("*")):
        if device.name.startswith(SOFTWARE_ADAPTERS):
            continue
        ports = in_natural_order(device.glob("ports/*"))
        for port in ports:
            rate = re.match(r"[\d.]+", text_of(port / "rate"))  # as in "400 Gb/sec (4X NDR)"
            adapter = Adapter(
                name=f"{device.name}:{port.name}" if len(ports) > 1 else device.name,
                board=text_of(device / "board_id"),
                link_layer=text_of(port / "link_layer"),
                state=text_of(port / "state").rpartition(" ")[2],  # as in "4: ACTIVE"
                gbit_per_s=float(rate[0]) if rate else 0,
                slot=slot_of(device / "device"),
            )
            found.append(adapter)
    return found


def usable_cores_by_numa_node() -> dict[int, list[Core]]:
    """The cores of each NUMA node, with only the CPUs that this process may run on."""
    status = re.search(r"Cpus_allowed_list:\s*(\S+)", text_of(path("proc/self/status")))
    allowed = parse_ranges(status[1]) if status else os.sched_getaffinity(0)
    found: dict[int, list[Core]] = {}
    for node in in_natural_order(path("sys/devices/system/node").glob("node[0-9]*")):
        if cpus := parse_ranges(text_of(node / "cpulist")) & allowed:
            cores = sorted({tuple(sorted(_siblings(cpu) & cpus)) for cpu in cpus})
            found[int(node.name.removeprefix("node"))] = cores
    return found


def _siblings(cpu: int) -> set[int]:
    file = path(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return parse_ranges(text_of(file)) | {cpu}


def cgroup_limits() -> dict[str, int | None]:
    """The tightest limits of this process's cgroup and of those above it, in cgroup v1 or v2."""
    memory = (
        number_of(folder / name)
        for folder in _cgroup_folders("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    processes = (number_of(folder / "pids.max") for folder in _cgroup_folders("pids"))
    return {
        "cgroup_memory_bytes": _tightest(size for size in memory if (size or 0) < NO_MEMORY_LIMIT),
        "cgroup_millicores": _tightest(map(_cpu_quota, _cgroup_folders("cpu"))),
        "cgroup_processes": _tightest(processes),
    }


def _cgroup_folders(controller: str) -> Iterator[Path]:
    for line in text_of(path("proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)  # v2 lists no controllers
        if not controllers or controller in controllers.split(","):
            mount, group = path("sys/fs/cgroup") / controllers, Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _cpu_quota(folder: Path) -> int | None:
    v1 = (text_of(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    quota, period = text_of(folder / "cpu.max").split() or v1
    return 1000 * int(quota) // int(period) if quota.isdecimal() else None


def _tightest(limits: Iterable[int | None]) -> int | None:
    return min(filter(None, limits), default=None)
