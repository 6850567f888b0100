"""Discovery, placement and findings, on real trees of /sys and on made-up GPU nodes."""

import importlib.util
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CONFIGS, topologies, unpacked
from support.topologies import Tree

from trainbench.core.ranges import hostlist, parse_ranges, ranges
from trainbench.launch import amd, child, hardware, meter, nccl, sysfs
from trainbench.launch.node_report import adapter_findings, binding_findings, facts_of, grouped
from trainbench.launch.nodes import TcpFallback
from trainbench.launch.protocol import Binding, Task
from trainbench.launch.slurm.srun import task_script
from trainbench.launch.survey import survey_node
from trainbench.launch.system import System
from trainbench.launch.transport import TransportWatch
from trainbench.rules.performance import peak_flops_of
from trainbench.series.attempt import Attempt

VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
PREFIX = "n1:70:81 [0] NCCL INFO "


@pytest.fixture
def survey(monkeypatch):
    """Surveys a tree, with the NVML stand-in and these variables."""
    spec = importlib.util.spec_from_file_location("pynvml", CONFIGS / "nvml/pynvml.py")
    spec.loader.exec_module(nvml := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(hardware, "pynvml", nvml)

    def of(tree, ranks=8, **variables):
        for name in VISIBILITY:
            monkeypatch.delenv(name, raising=False)
        for name, value in (variables | {sysfs.ROOT_VARIABLE: tree.root}).items():
            monkeypatch.setenv(name, str(value))
        return survey_node({}, ranks, uses_gpus=True)

    return of


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return unpacked("hardware.tar.xz", tmp_path_factory) / "hardware"


@pytest.fixture
def real_h100(published, tmp_path):
    """The real adapters, beside made-up GPUs, since the archive has no PCIe tree."""
    tree = topologies.hgx(tmp_path / "h100")
    shutil.rmtree(tree.root / "sys/class/infiniband")
    shutil.copytree(published / "h100_infiniband", tree.root / "sys/class", dirs_exist_ok=True)
    return tree


def column(found, name):
    return [getattr(placement, name) for placement in found.placements]


def messages(*surveys):
    hosts = [f"n{number}" for number in range(1, len(surveys) + 1)]
    return [f"{found.code}: {found.message}" for found in adapter_findings(surveys, hosts)]


@given(st.sets(st.integers(0, 40)))
def test_ranges_survive_being_written(numbers):
    assert parse_ranges(ranges(numbers)) == numbers


def test_hosts_are_listed_as_slurm_lists_them():
    hosts = ["gpu098", "gpu099", "gpu100", "login", "n9", "n10", "n12", "r1n2-ib", "r1n3-ib", "x07"]
    assert hostlist(hosts) == "gpu[098-100],login,n[9-10,12],r1n[2-3]-ib,x07"


def test_an_hgx_rank_gets_the_adapter_on_its_switch_and_whole_cores(survey, tmp_path):
    found = survey(tree := topologies.hgx(tmp_path))
    assert column(found, "adapter") == [f"mlx5_{n}" for n in (0, 3, 4, 5, 6, 9, 10, 11)]
    firsts = range(0, 112, 14)
    assert column(found, "cpus") == [f"{n}-{n + 13},{n + 112}-{n + 125}" for n in firsts]

    chosen = survey(tree, CUDA_VISIBLE_DEVICES="6,GPU-11,7")
    assert [gpu.index for gpu in column(chosen, "gpu")] == [6, 1, 7]
    assert column(chosen, "adapter") == ["mlx5_10", "mlx5_3", "mlx5_11"]
    assert column(chosen, "cpus") == ["56-83,168-195", "0-55,112-167", "84-111,196-223"]
    assert [survey(tree, CUDA_VISIBLE_DEVICES=v).gpus for v in ("", "-1", "0,9,1")] == [0, 0, 1]


def test_binding_stays_inside_the_cpuset(survey, tmp_path):
    tree = topologies.hgx(tmp_path).allow("4-7,60-63,116-119")
    found = survey(tree, CUDA_VISIBLE_DEVICES="0,1,4")
    assert column(found, "cpus") == ["4-5,116-117", "6-7,118-119", "60-63"]
    assert not list(binding_findings([found], ["n1"]))
    far = survey(tree.allow("0-31"), CUDA_VISIBLE_DEVICES="0,4")  # no core on GPU 4's socket
    assert column(far, "cpus") == [None, None]
    assert "The ranks on n1 were not bound" in next(binding_findings([far], ["n1"])).message


def test_gb200_ranks_share_out_the_adapters_of_their_socket(survey, tmp_path):
    found = survey(topologies.gb200(tmp_path))
    assert column(found, "adapter") == ["mlx5_0", "mlx5_1", "mlx5_4", "mlx5_5"]
    assert column(found, "cpus") == ["0-35", "36-71", "72-107", "108-143"]
    assert found.numa_cpus == {0: "0-71", 1: "72-143"}


def test_amd_gpus_follow_rocms_order_and_its_variables(survey, tmp_path):
    found = survey(tree := topologies.mi300x(tmp_path))
    assert column(found, "adapter") == [f"bnxt_re{slot}" for slot in (2, 3, 1, 0, 6, 7, 5, 4)]
    assert column(found, "cpus") == [f"{first}-{first + 11}" for first in range(0, 96, 12)]
    wanted = {"gpu": "AMD Instinct MI300X", "gpu_memory": "192 GiB", "gpu_power_cap": "8 x 750 W"}
    assert wanted.items() <= found.system.facts.items()

    def indices(**variables):
        return [gpu.index for gpu in column(survey(tree, **variables), "gpu")]

    assert indices(ROCR_VISIBLE_DEVICES="4,GPU-00000000000000a6") == [4, 6]
    assert indices(ROCR_VISIBLE_DEVICES="4,5,6", HIP_VISIBLE_DEVICES="2,0") == [6, 4]
    assert indices(HIP_VISIBLE_DEVICES="1", CUDA_VISIBLE_DEVICES="2,3") == [1]
    assert indices(CUDA_VISIBLE_DEVICES="") == []
    (tree.root / "dev/dri/renderD128").unlink()  # as in a container that was given seven
    assert survey(tree).gpus == hardware.count_gpus() == 7


def test_amd_power_is_summed_over_time(survey, tmp_path, monkeypatch):
    survey(topologies.mi300x(tmp_path))
    monkeypatch.setattr(meter, "time", SimpleNamespace(monotonic=iter([0, 1, 2.5]).__next__))
    running = meter.meter_of(2)
    running.sample()
    reading = running.stop()
    assert (reading.joules, reading.peak_watts, reading.lowest_mhz) == (2 * 600 * 2.5, 600, 2099)


def test_a_series_of_format_1_that_saw_no_amd_gpu_is_the_same_system(survey, tmp_path):
    found = survey(topologies.mi300x(tmp_path))
    now = Attempt(run=1, number=1, system=found.system, details=found.details)
    system = System(software={}, hardware={"cpu": found.system.hardware["cpu"]})
    details = {key: text for key, text in found.details.items() if not key.startswith("gpu")}
    assert (
        now.system_changes(Attempt(format=1, run=0, number=1, system=system, details=details)) == []
    )


def test_the_real_mi300_has_partitions_on_two_sockets(survey, published, tmp_path):
    tree = Tree(tmp_path).cpus(sockets=2, cores=96, threads=1)
    tree.link("sys/class/kfd", published / "mi300_kfd")
    tree.write("dev/dri", **{f"renderD{minor}": "" for minor in range(128, 192)})
    found = survey(tree, ranks=64)
    gpus = column(found, "gpu")
    assert (found.gpus, len({gpu.slot.address for gpu in gpus})) == (63, 8)
    assert [gpus[0].slot.address, gpus[8].slot.address] == ["0000:05:00.0", "0000:27:00.0"]
    assert [gpu.slot.numa for gpu in gpus] == [0] * 32 + [1] * 31
    assert column(found, "cpus")[::32] == ["0-2", "96-98"]
    assert gpus[0].name == "AMD Instinct MI300X/partition" and not peak_flops_of(gpus[0].name)
    assert amd.devices()[0].uuid == f"GPU-{16404946649897475633:x}"


def test_a_mig_slice_is_one_gpu_and_is_hidden_during_imports(survey, tmp_path):
    found = survey(topologies.hgx(tmp_path), CUDA_VISIBLE_DEVICES="MIG-5,MIG-6")
    assert column(found, "adapter") == ["mlx5_9"]
    assert peak_flops_of(found.system.hardware["gpu"]) is None
    with hardware.without_mig_names():
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "MIG-5,MIG-6"


def test_a_workstation_is_described_by_the_gpus_in_use(survey, tmp_path, monkeypatch):
    tree, names = topologies.hgx(tmp_path), ["NVIDIA T400", *["NVIDIA H100 PCIe"] * 7]
    monkeypatch.setattr(hardware.pynvml, "nvmlDeviceGetName", names.__getitem__)
    assert survey(tree, CUDA_VISIBLE_DEVICES="1").system.hardware["gpu"] == names[1]
    assert survey(tree, ranks=1).system.hardware["gpu"] == names[0]
    both = survey(tree, ranks=2).system.hardware["gpu"]
    assert both == "NVIDIA T400 and also NVIDIA H100 PCIe"


def test_memory_is_that_of_the_mig_slice_and_may_be_unknown(survey, tmp_path, monkeypatch):
    def memory_of(handle):
        if handle != "MIG-5":
            raise hardware.pynvml.NVMLError
        return SimpleNamespace(total=10 * 2**30)

    tree = topologies.hgx(tmp_path)
    monkeypatch.setattr(hardware.pynvml, "nvmlDeviceGetMemoryInfo", memory_of)
    assert survey(tree, CUDA_VISIBLE_DEVICES="MIG-5").system.hardware["gpu_memory"] == "10 GiB"
    assert survey(tree).system.hardware["gpu_memory"] == "unknown"


def test_the_agent_notices_that_an_import_has_started_cuda(monkeypatch):
    assert not child._has_started_gpu_runtime()
    not_initialised = 3
    for status, has_started in ((not_initialised, False), (0, True)):
        driver = SimpleNamespace(cuDeviceGetCount=lambda _, status=status: status)
        monkeypatch.setattr(child.ctypes, "CDLL", lambda *_, driver=driver: driver)
        assert child._has_started_gpu_runtime() == has_started


def test_a_task_of_srun_is_bound_to_the_cpus_of_its_local_rank():
    cpu = str(max(os.sched_getaffinity(0)))
    script = task_script(Task(bindings=[[Binding("4000-4001,4100", 0), Binding(cpu, 0)]]))
    command = ["bash", "-c", script, "bash", ".", "grep", "Cpus_allowed_list", "/proc/self/status"]
    env = os.environ | {"SLURM_LOCALID": "1"}
    assert subprocess.check_output(command, env=env, text=True, timeout=60).split()[1] == cpu


def test_spare_and_storage_ports_are_no_faults(survey, tmp_path):
    tree = topologies.hgx(tmp_path)
    spare = survey(tree)
    cabled = survey(tree.port("mlx5_2", state="4: ACTIVE", rate=topologies.HDR))
    assert messages(cabled) == messages(cabled, spare, spare) == []
    for number in (1, 2, 7, 8):  # the storage network now has the same cards as the compute fabric
        tree.write(f"sys/class/infiniband/mlx5_{number}", board_id="compute")
    alike = survey(tree)
    assert messages(alike) == messages(alike, alike) == []
    assert column(alike, "adapter") == column(spare, "adapter")
    faulty = survey(tree.down("mlx5_4"))
    assert "adapter_down: On n2, adapter mlx5_4 is DOWN." in messages(alike, faulty)


def test_a_spare_infiniband_port_beside_roce_is_no_fault(survey, tmp_path):
    tree = topologies.mi300x(tmp_path).adapter("mlx5_0", ["pci0000:f0"], "0000:f1:00.0", 0)
    assert messages(survey(tree.down("mlx5_0"))) == []


def test_the_real_h100_is_healthy_though_its_bond_is_slower(survey, real_h100):
    found = survey(real_h100)
    assert [adapter.gbit_per_s for adapter in found.adapters] == [400] * 8 + [200]
    assert column(found, "adapter") == [f"mlx5_{n}" for n in (0, 1, 4, 5, 6, 7, 8, 9)]
    assert found.details["nic_firmware"] == "8 x 28.41.1000, 32.38.3056"
    assert messages(found) == []
    assert messages(survey(real_h100.down("mlx5_7"))) == [
        "adapter_down: On n1, adapter mlx5_7 is DOWN."
    ]


@pytest.mark.parametrize(
    ("kind", "name"), [("hgx", "mlx5_4"), ("gb200", "mlx5_4"), ("mi300x", "bnxt_re1")]
)
def test_a_faulty_adapter_is_named_with_its_host(survey, tmp_path, kind, name):
    healthy = survey(tree := getattr(topologies, kind)(tmp_path))
    assert messages(healthy) == messages(healthy, healthy) == []

    slow = survey(tree.slow(name))
    text = f"adapter {name} runs at 200 Gb/s, and others of its kind at 400."
    assert messages(slow) == [f"adapter_slow: On n1, {text}"]
    assert messages(healthy, slow, slow) == [f"adapter_slow: On n[2-3], {text}"]
    assert column(slow, "adapter") == column(healthy, "adapter")

    down = survey(tree.down(name))
    assert messages(healthy, down) == [f"adapter_down: On n2, adapter {name} is DOWN."]
    assert len(messages(down)) == 1
    assert name not in column(down, "adapter") and column(down, "cpus") == column(healthy, "cpus")

    tree.port(name, state="4: ACTIVE", rate=topologies.NDR)
    narrow = survey(tree.write(f"sys/class/infiniband/{name}/device", current_link_width=8))
    assert f"On n1, adapter {name} has a slower PCIe link (32.0 GT/s x8)" in messages(narrow)[0]

    shutil.rmtree(tree.root / "sys/class/infiniband" / name)
    assert messages(survey(tree), healthy) == [f"adapter_down: On n1, adapter {name} is missing."]


def test_a_dead_fabric_and_a_low_memlock_are_findings(survey, tmp_path):
    found = survey(topologies.small(tmp_path).port("mlx5_0", state="2: INIT"))
    assert messages(found) == ["adapter_down: On n1, adapter mlx5_0 is INIT."]
    assert "memlock: On n1" in messages(found.replace(limits={"memlock_bytes": 65536}))[1]


def test_the_inventory_of_1024_nodes_is_as_small_as_that_of_one(survey, tmp_path):
    healthy = facts_of(survey(tree := topologies.hgx(tmp_path)), is_bound=True)
    faulty = facts_of(survey(tree.slow("mlx5_9")), is_bound=True)
    hosts = [f"pod-{number * 7919:x}-worker" for number in range(1024)]
    inventory = grouped([healthy] * 1023 + [faulty], hosts)
    system = System(software={}, hardware={}, inventory=inventory)
    assert len(system.model_dump_json()) < 6000
    assert list(inventory["adapter mlx5_9"].values()) == [hosts[-1], "the others"]
    assert system.summary()["local rank 4"].endswith("adapter mlx5_6, bound to CPUs 56-69,168-181")
    assert system.differences(System(software={}, hardware={})) == []


def test_the_tightest_cgroup_limit_counts_in_both_versions(survey, tmp_path):
    v2 = Tree(tmp_path / "v2").write("proc/self", cgroup="0::/slurm/job_7/step_0")
    v2.write("sys/fs/cgroup/slurm/job_7", **{"memory.max": 2**36, "cpu.max": "250000 100000"})
    v2.write("sys/fs/cgroup/slurm/job_7/step_0", **{"memory.max": "max", "cpu.max": "max 100000"})
    v1 = Tree(tmp_path / "v1").write("proc/self", cgroup="4:memory:/job/step\n2:cpu,cpuacct:/job")
    v1.write("sys/fs/cgroup/memory/job", **{"memory.limit_in_bytes": 2**36})
    v1.write("sys/fs/cgroup/memory/job/step", **{"memory.limit_in_bytes": 2**63 - 4096})
    quota = {"cpu.cfs_quota_us": 250000, "cpu.cfs_period_us": 100000}
    v1.write("sys/fs/cgroup/cpu,cpuacct/job", **quota)
    for found in map(survey, (v1, v2)):
        assert found.details["memory_limit"] == "64.0 GiB"
        assert (found.limits["cgroup_millicores"], found.limits["cgroup_processes"]) == (2500, None)


def watched(found, *lines, hides_info=True):
    """The transport's facts, the findings' codes and the lines that were passed on."""
    shown = []
    watch = TransportWatch(
        ["n1"], [found], 8, lambda _, line: shown.append(line), hides_info=hides_info
    )
    for line in lines:
        watch(3, line if " INFO " in line else PREFIX + line)
    return watch.by_node[0].facts(), [finding.code for finding in watch.findings()], shown


def test_the_real_efa_log_names_its_plugin_and_no_network(survey, real_h100, published):
    lines = (published / "nccl_info_efa.log").read_text().splitlines()
    facts, codes, _ = watched(found := survey(real_h100), *lines)
    assert facts == {"transport library": "NCCL version 2.26.2+cuda12.2, aws-ofi-nccl 1.13.2-aws"}
    assert codes == ["transport_unknown"]  # "Using Libfabric version" does not say that it won
    efa = ["NET/OFI Selected Provider is efa (found 32 nics)", "Using network AWS Libfabric"]
    facts, codes, _ = watched(found, *lines, *efa)
    assert (facts["transport"], codes) == ("AWS Libfabric (efa)", [])
    with pytest.raises(TcpFallback, match=r"on n1, which has RDMA adapters \(mlx5_\[0-1,4-9\],"):
        watched(found, *lines, "Using network Socket")


def test_only_the_lines_that_we_asked_for_are_hidden(survey, tmp_path):
    devices = "NET/IB : Using [0]bnxt_re0:1/RoCE [1]bnxt_re1:1/RoCE [RO]; OOB eth0:10.0.0.1<0>"
    lines = [devices, "Using network IB", "Channel 00/16 : 0 1", 'Trees :::MLLOG {"key": "k"}']
    facts, codes, shown = watched(found := survey(topologies.mi300x(tmp_path)), *lines)
    assert facts == {"transport": "IB (RoCE)", "transport devices": "bnxt_re0 bnxt_re1"}
    assert (codes, shown) == ([], [PREFIX + line for line in lines if "Channel" not in line])
    assert len(watched(found, *lines, hides_info=False)[2]) == 4


def test_tcp_is_refused_with_its_cause_unless_it_is_wanted(survey, tmp_path):
    tree, tcp = topologies.small(tmp_path / "rdma"), "Using network Socket"

    def cause(found, *lines):
        with pytest.raises(TcpFallback) as stopped:
            watched(found, *lines, tcp)
        return str(stopped.value)

    found = survey(tree)
    assert "/dev/infiniband" in cause(found, "NET/IB : No device found.")
    assert "rdma-core" in cause(found, "Failed to open libibverbs.so[.1]")
    assert "HCA=mlx4 may" in cause(found, "NCCL_IB_HCA set by environment to mlx4")
    assert "fi_info" in cause(found, "NET/OFI Selected provider is tcp", "Using network Libfabric")
    assert "aws-ofi-nccl" in cause(survey(tree.port("mlx5_0", link_layer="Unknown")))
    assert "Every port is DOWN" in cause(survey(tree.down("mlx5_0")))

    assert watched(found, "NCCL_IB_DISABLE set by environment to 1.", tcp)[1] == ["tcp_transport"]
    tree.write("etc", **{"nccl.conf": "# the site's\nNCCL_NET=Socket"})
    assert watched(survey(tree), tcp)[1] == ["tcp_transport"]
    assert watched(survey(Tree(tmp_path / "ethernet")), tcp)[:2] == ({"transport": "Socket"}, [])


def test_an_ordinary_ethernet_card_that_can_do_rdma_stops_no_job(survey, tmp_path):
    tree, tcp = topologies.small(tmp_path), "Using network Socket"
    found = survey(tree.port("mlx5_0", link_layer="Ethernet", rate="100 Gb/sec (4X EDR)"))
    assert watched(found, tcp)[1] == ["tcp_transport"]
    assert messages(found.replace(limits={"memlock_bytes": 65536})) == []
    with pytest.raises(TcpFallback):
        watched(found.replace(nccl_settings={"NCCL_IB_GID_INDEX": "3"}), tcp)
    with pytest.raises(TcpFallback):
        watched(survey(tree.port("mlx5_0", rate=topologies.HDR)), tcp)
    assert watched(survey(tree.down("mlx5_0")), tcp)[1] == []


def test_nvlink_between_nodes_is_recorded(survey, tmp_path):
    lines = "Using network IB", "MNNVL 1 cliqueId 7ffe cliqueSize 72 cliqueRank 3"
    facts = watched(survey(topologies.gb200(tmp_path)), *lines)[0]
    assert facts == {"transport": "IB", "NVLink domain": "72 of the job's GPUs"}


def test_the_users_own_nccl_log_is_left_alone():
    for level in ({}, {"NCCL_DEBUG": "WARN"}, {"NCCL_DEBUG": "VERSION"}):
        assert nccl.debug_variables(level)["NCCL_DEBUG"] == "INFO"
    for own in ({"NCCL_DEBUG": "info"}, {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": "a"}):
        assert nccl.debug_variables(own) == {}
    for script in ("export NCCL_DEBUG=${NCCL_DEBUG:-INFO}", 'os.environ["NCCL_DEBUG_FILE"] = log'):
        assert nccl.sets_up_own_log(script)
    assert not nccl.sets_up_own_log("# NCCL_DEBUG=INFO\nexport NCCL_DEBUG=WARN  # or INFO")


def test_a_rank_without_an_agent_prints_only_what_matters_of_nccls_log():
    lines = [PREFIX + "Channel 00/16", PREFIX + "Using network IB", "n1:7 NCCL WARN a loose cable"]
    # Like the workers of torchrun, the writer does not inherit the shell's descriptors.
    write = 'printf "%s\\n" "$@" > "$NCCL_DEBUG_FILE"'
    # NCCL opens its log seconds after the filter has started, and this writer would be too quick.
    wait = 'until [ "$NCCL_DEBUG_FILE" -ef /dev/fd/$nccl_log ]; do sleep 0.01; done; '
    script = f"{nccl.SHELL_FILTER}{wait}bash -c '{write}' rank \"$@\" {{nccl_log}}>&-"
    printed = subprocess.check_output(["bash", "-c", script, "bash", *lines], text=True, timeout=60)
    assert printed.splitlines() == lines[1:]
