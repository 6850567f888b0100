"""AMD GPUs, read from the kernel driver's files, so that no ROCm library is needed or started."""

import os
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

from trainbench.launch import sysfs
from trainbench.launch.topology import Gpu

INSTINCT_MODELS = {  # by PCI device id
    0x738C: "MI100",
    0x7408: "MI250X",
    0x740C: "MI250",
    0x740F: "MI210",
    0x74A0: "MI300A",
    0x74A1: "MI300X",
    0x74A2: "MI308X",
    0x74A5: "MI325X",
    0x74B5: "MI300X",  # a virtual function, as clouds offer it
    0x75A0: "MI350X",
    0x75A3: "MI355X",
}
PCIE_LINK = 2  # the type of a link between a GPU and a CPU


class Device(NamedTuple):
    """A GPU, or one partition of a GPU, as ROCm counts it."""

    gpu: Gpu
    uuid: str
    folder: Path  # its PCI device

    def sensor(self, *names: str) -> int | None:
        """The first of these hwmon readings that the GPU offers."""
        files = (file for name in names for file in self.folder.glob(f"hwmon/hwmon*/{name}"))
        return next(filter(None, map(sysfs.number_of, files)), None)


def devices() -> list[Device]:
    """Every GPU that this process may open, in ROCm's order."""
    nodes = list(_gpu_nodes())
    addresses = [_pci_address(properties) for _, properties in nodes]
    found = []
    for index, ((node, properties), address) in enumerate(zip(nodes, addresses, strict=True)):
        folder, model = sysfs.pci_folder(address), INSTINCT_MODELS.get(properties["device_id"])
        name = f"AMD Instinct {model}" if model else sysfs.text_of(folder / "product_name")
        name = name or f"AMD GPU {properties['device_id']:#x}"
        if addresses.count(address) > 1:
            name += (
                "/partition"  # one word with the model, so that the whole GPU's peak is not used
            )
        slot = sysfs.slot_of(folder)
        if slot.numa is None:
            slot = slot.replace(numa=_linked_cpu_node(node))
        uuid = f"GPU-{properties.get('unique_id', 0):016x}"
        found.append(Device(Gpu(name=name, index=index, slot=slot), uuid, folder))
    return found


def visible_devices() -> list[Device]:
    """The GPUs that HIP shows, in order. HIP's variable selects among those that ROCr shows."""
    hip = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    return _selected(_selected(devices(), os.environ.get("ROCR_VISIBLE_DEVICES")), hip)


def _selected(candidates: list[Device], variable: str | None) -> list[Device]:
    if variable is None:
        return candidates
    by_name = {device.uuid: device for device in candidates}
    by_name |= {str(index): device for index, device in enumerate(candidates)}
    chosen = []
    for name in map(str.strip, variable.split(",")):
        if name not in by_name:
            break
        chosen.append(by_name[name])
    return chosen


def describe(device: Device) -> dict[str, str]:
    memory = sysfs.number_of(device.folder / "mem_info_vram_total")
    return {
        "gpu": device.gpu.name,
        "gpu_memory": f"{memory / 2**30:.0f} GiB" if memory else "unknown",
        "gpu_driver": sysfs.text_of(sysfs.path("sys/module/amdgpu/version")) or "the kernel's own",
    }


def settings_of(device: Device) -> dict[str, str]:
    microwatts = device.sensor("power1_cap")
    return {
        "gpu_firmware": sysfs.text_of(device.folder / "vbios_version"),
        "gpu_power_cap": f"{microwatts // 10**6} W" if microwatts else "",
        "gpu_set_clock": sysfs.text_of(device.folder / "power_dpm_force_performance_level"),
        "gpu_pcie": device.gpu.slot.link or "",
    }


def _gpu_nodes() -> Iterator[tuple[Path, dict[str, int]]]:
    render_nodes = sysfs.path("dev/dri")
    for node in sysfs.in_natural_order(sysfs.path("sys/class/kfd/kfd/topology/nodes").glob("*")):
        properties = _properties(node)  # a cgroup that denies the GPU makes them unreadable
        if not properties.get("simd_count"):
            continue
        if not os.access(render_nodes / f"renderD{properties['drm_render_minor']}", os.W_OK):
            continue  # a container sees every GPU in /sys, and only its own in /dev
        # Most other AMD GPUs drive a display, beside a torch that cannot use them.
        if properties["device_id"] in INSTINCT_MODELS or _torch_has_rocm():
            yield node, properties


def _torch_has_rocm() -> bool:
    return any("rocm" in torch.version for torch in distributions(name="torch"))


def _properties(folder: Path) -> dict[str, int]:
    lines = sysfs.text_of(folder / "properties").splitlines()
    return {name: int(value) for name, value in map(str.split, lines)}


def _pci_address(properties: dict[str, int]) -> str:
    location = properties["location_id"]  # its lowest three bits number the partitions
    return f"{properties.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 0x1F:02x}.0"


def _linked_cpu_node(node: Path) -> int | None:
    links = map(_properties, node.glob("io_links/*"))
    return next((link["node_to"] for link in links if link.get("type") == PCIE_LINK), None)
