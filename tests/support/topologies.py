"""Made-up /sys, /proc and /dev trees of GPU nodes, for TRAINBENCH_SYSROOT to point at.

The NVML stand-in in configs/nvml finds the NVIDIA GPUs of a tree.
"""

from pathlib import Path

NDR, HDR = "400 Gb/sec (4X NDR)", "200 Gb/sec (4X HDR)"


class Tree:
    def __init__(self, root):
        self.root = Path(root)

    def write(self, folder, **files):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (self.root / folder / name).write_text(f"{value}\n")
        return self

    def link(self, name, target):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).symlink_to(self.root / target)

    def cpus(self, sockets, cores, threads):
        """Linux numbers the first threads of all cores, and then their second threads."""
        total = sockets * cores
        for socket in range(sockets):
            starts = [socket * cores + thread * total for thread in range(threads)]
            cpulist = ",".join(f"{start}-{start + cores - 1}" for start in starts)
            self.write(f"sys/devices/system/node/node{socket}", cpulist=cpulist)
        for cpu in range(total * threads if threads > 1 else 0):
            siblings = ",".join(str(cpu % total + thread * total) for thread in range(threads))
            self.write(f"sys/devices/system/cpu/cpu{cpu}/topology", thread_siblings_list=siblings)
        return self.allow(f"0-{total * threads - 1}")

    def allow(self, cpus):
        """Confine the process to a cpuset. It has CAP_IPC_LOCK, so its memlock does not matter."""
        return self.write("proc/self", status=f"CapEff:\t4000\nCpus_allowed_list:\t{cpus}")

    def pci(self, bridges, address, numa, **files):
        folder = "/".join(["sys/devices", *bridges, address])
        link = {"current_link_speed": "32.0 GT/s PCIe", "current_link_width": 16}
        self.write(folder, numa_node=numa, **link, **files)
        self.link(f"sys/bus/pci/devices/{address}", folder)
        return folder

    def nvidia_gpu(self, bridges, address, numa):
        self.pci(bridges, address, numa)
        self.write(f"proc/driver/nvidia/gpus/{address}")

    def adapter(self, name, bridges, address, numa, board="compute", layer="InfiniBand", rate=NDR):
        self.write(f"sys/class/infiniband/{name}", board_id=board, fw_ver="28.41.1000")
        self.link(f"sys/class/infiniband/{name}/device", self.pci(bridges, address, numa))
        return self.port(name, state="4: ACTIVE", rate=rate, link_layer=layer)

    def port(self, name, **files):
        return self.write(f"sys/class/infiniband/{name}/ports/1", **files)

    def down(self, name):
        return self.port(name, state="1: DOWN", rate="10 Gb/sec (4X SDR)")

    def slow(self, name):
        return self.port(name, rate=HDR)


def switch(bus):
    """The bridges above the devices of one PCIe switch."""
    return [f"pci0000:{bus:02x}", f"0000:{bus:02x}:01.0", f"0000:{bus + 1:02x}:00.0"]


def hgx(root):
    """Eight GPUs, each on a switch with its adapter. Two switches also have a storage card."""
    tree = Tree(root).cpus(sockets=2, cores=56, threads=2)
    for gpu, number in enumerate([0, 3, 4, 5, 6, 9, 10, 11]):
        bus, numa = 0x10 + 0x18 * gpu, gpu // 4
        ports = [[*switch(bus), f"0000:{bus + 2:02x}:0{port}.0"] for port in range(3)]
        tree.nvidia_gpu(ports[0], f"0000:{bus + 3:02x}:00.0", numa)
        tree.adapter(f"mlx5_{number}", ports[1], f"0000:{bus + 4:02x}:00.0", numa)
        for port in range(2 if gpu % 4 == 0 else 0):
            address = f"0000:{bus + 5:02x}:00.{port}"
            tree.adapter(f"mlx5_{number + 1 + port}", ports[2], address, numa, "storage", rate=HDR)
    return tree.down("mlx5_2").down("mlx5_8")  # the storage cards' second ports have no cable


def gb200(root):
    """Four GPUs on two Grace CPUs. No GPU shares a bridge, and its memory is a NUMA node."""
    tree = Tree(root).cpus(sockets=2, cores=72, threads=1)
    for numa in range(2, 34):
        tree.write(f"sys/devices/system/node/node{numa}", cpulist="")
    for gpu, (domain, adapters) in enumerate([(8, 0), (9, 2), (0x18, 0x10), (0x19, 0x12)]):
        tree.nvidia_gpu([f"pci{domain:04x}:00"], f"{domain:04x}:01:00.0", gpu // 2)
        address = f"{adapters:04x}:03:00.0"
        tree.adapter(f"mlx5_{[0, 1, 4, 5][gpu]}", [f"pci{adapters:04x}:00"], address, gpu // 2)
    for numa, name in enumerate(["mlx5_2", "mlx5_6"]):  # the DPUs
        domain = f"{6 + 16 * numa:04x}"
        tree.adapter(name, [f"pci{domain}:00"], f"{domain}:03:00.0", numa, "dpu", "Ethernet", HDR)
    return tree


def mi300x(root):
    """Eight AMD GPUs with a RoCE adapter each. ROCm's order of GPUs is not that of the bus."""
    tree = Tree(root).cpus(sockets=2, cores=48, threads=1)
    nodes = "sys/class/kfd/kfd/topology/nodes"
    for numa in range(2):
        tree.write(f"{nodes}/{numa}", properties="cpu_cores_count 48\nsimd_count 0")
    for gpu, slot in enumerate([2, 3, 1, 0, 6, 7, 5, 4]):
        bus, numa = 0x10 + 0x18 * slot, slot // 4
        folder = tree.pci(
            switch(bus), f"0000:{bus + 3:02x}:00.0", numa, mem_info_vram_total=192 * 2**30
        )
        sensors = {"power1_input": 600 * 10**6, "power1_cap": 750 * 10**6}
        tree.write(f"{folder}/hwmon/hwmon{gpu}", freq1_input=(2100 - gpu) * 10**6, **sensors)
        properties = (
            f"simd_count 1216\ndevice_id {0x74A1}\nlocation_id {bus + 3 << 8}\ndomain 0\n"
            f"drm_render_minor {128 + 8 * gpu}\nunique_id {0xA0 + gpu}"
        )
        tree.write(f"{nodes}/{gpu + 2}", properties=properties)
        tree.write("dev/dri", **{f"renderD{128 + 8 * gpu}": ""})
        address = f"0000:{bus + 4:02x}:00.0"
        tree.adapter(f"bnxt_re{slot}", switch(bus), address, numa, board="", layer="Ethernet")
    return tree.write("sys/module/amdgpu", version="6.10.5")


def small(root, cpus="0-1"):
    """One GPU with one adapter, on CPUs that the test machine has, so that ranks can really run."""
    tree = Tree(root).write("sys/devices/system/node/node0", cpulist=cpus).allow(cpus)
    tree.nvidia_gpu(switch(0x10), "0000:13:00.0", 0)
    return tree.adapter("mlx5_0", switch(0x10), "0000:14:00.0", 0)
