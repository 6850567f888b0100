"""Wrapped commands on two real agents, whose GPUs, adapters and NCCL are stand-ins."""

import os
import resource
import shlex
import sys

import pytest
from support import CONFIGS, topologies
from support.fake_nccl import NCCL, SCRIPT
from support.shell_runs import Project, codes, message_of

from trainbench.core.errors import InfrastructureError
from trainbench.core.ranges import ranges
from trainbench.health import doctor
from trainbench.jobs.plan import Request
from trainbench.launch.hang_report import HangReport
from trainbench.launch.launcher import LocalLauncher
from trainbench.launch.link import AGENT, Link
from trainbench.launch.nodes import TcpFallback
from trainbench.launch.pool import NodePool
from trainbench.series.attempt import Attempt

CPUS = ranges(sorted(os.sched_getaffinity(0))[:2])
TWO_NODES = "nodes=2", "runs=1", "benchmark.command.per=rank", "launcher.silence_s=5"


@pytest.fixture
def trees(tmp_path, monkeypatch):
    """Makes the local launcher start two agents, each with a made-up node of its own."""
    found = [topologies.small(tmp_path / f"node{node}", CPUS) for node in range(2)]

    def connect(_, env):
        agent = shlex.join([sys.executable, *AGENT])
        first, second = (
            f"TRAINBENCH_SYSROOT={tree.root} {agent} {node} >&3" for node, tree in enumerate(found)
        )
        script = f"ulimit -Sn 256; exec 3>&1; tee >({second}) | {first}"
        path = os.pathsep.join([str(CONFIGS / "nvml"), *sys.path])
        return Link(["bash", "-c", script], {**os.environ, **env, "PYTHONPATH": path}, "the agents")

    monkeypatch.setattr(LocalLauncher, "connect", connect)
    monkeypatch.setattr(LocalLauncher, "count_gpus", lambda *_, **__: 1)
    monkeypatch.setattr(NodePool, "address", lambda _: "127.0.0.1")
    monkeypatch.setenv("LIBRARY", NCCL)
    monkeypatch.setenv("NETWORK", "IB")
    return found


def attempt_of(project):
    folder = project.root / "out/attempts/0.1"
    return Attempt.load(folder / "attempt.json"), (folder / "output.log").read_text()


def test_a_result_records_its_transport_its_binding_and_a_slow_adapter(trees, tmp_path):
    trees[1].slow("mlx5_0")
    result = (project := Project(tmp_path, SCRIPT)).run(*TWO_NODES)
    assert "adapter mlx5_0 runs at 200 Gb/s" in message_of(result, "adapter_slow")
    attempt, output = attempt_of(project)
    assert attempt.system.inventory["transport"] == {"IB": "all"}
    assert attempt.system.summary()["local rank 0"].endswith(f"mlx5_0, bound to CPUs {CPUS}")
    assert not [name for name in attempt.system.facts | attempt.details if "NCCL_" in name]
    assert output.count(" prefer:0 ") == output.count(f"Cpus_allowed_list:\t{CPUS}\n") == 2
    assert output.count("NCCL WARN a cable is loose") == 2 and "Channel" not in output
    open_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 2**20)
    assert f"interface==lo files={open_files}" in output


def test_tcp_stops_the_job_at_once_and_is_not_retried(trees, tmp_path, monkeypatch):
    monkeypatch.setenv("NETWORK", "Socket")
    monkeypatch.setenv("PAUSE", "600")
    project, restored = Project(tmp_path, SCRIPT), tmp_path / "restored"
    with pytest.raises(TcpFallback, match=r"RDMA adapters \(mlx5_0\), so the job was stopped"):
        project.run(*TWO_NODES, f"launcher.after_run=touch {restored}")
    assert project.attempts() == ["0.1"] and restored.exists()
    assert "Socket" in attempt_of(project)[0].system.inventory["transport"]


def test_the_users_own_settings_and_log_file_are_kept(trees, tmp_path, monkeypatch):
    monkeypatch.setenv("NETWORK", "Socket")
    own = {"NET": "Socket", "DEBUG": "INFO", "DEBUG_FILE": tmp_path / "nccl.%p"}
    settings = (f"launcher.env.NCCL_{name}='{value}'" for name, value in own.items())
    trees[0].write("etc", **{"nccl.conf": "NCCL_SOCKET_IFNAME=ib"})
    project = Project(tmp_path, SCRIPT)
    result = project.run(*TWO_NODES, *settings, "launcher.bind=env")
    attempt, output = attempt_of(project)
    assert "tcp_transport" in codes(result) and "0: debug=INFO interface= " in output
    assert ["Channel" in log.read_text() for log in tmp_path.glob("nccl.*")] == [True, True]
    assert attempt.system.summary()["local rank 0"].endswith("not bound") and "prefer" not in output


def test_doctor_fails_on_an_adapter_that_is_down(trees, tmp_path):
    trees[1].down("mlx5_0")
    project = Project(tmp_path)
    checks = doctor.checks(Request.of("doctor", project.words("nodes=2"), [project.conf]))
    (failed,) = (check for check in checks if check.exit_code)
    assert failed.name == "adapters" and failed.text.endswith(", adapter mlx5_0 is DOWN.")


def test_a_command_that_spins_before_run_start_shows_its_stacks(tmp_path, monkeypatch):
    monkeypatch.setattr("trainbench.series.command.init_deadline_s", lambda *_: 3)
    code = "def {0}():\n  while True: time.sleep(0.001); sum(range(9999))\nimport time; {0}()"
    ranks = (shlex.join([sys.executable, "-c", code.format(name)]) for name in ("left", "right"))
    project = Project(tmp_path, "log init_start; {} & {} & wait; finish".format(*ranks))
    with pytest.raises(InfrastructureError, match="run_start was not logged within 3 s") as stuck:
        project.run("launcher.retries=0")
    assert "left (<string>:2)" in str(stuck.value) and "right (<string>:2)" in str(stuck.value)
    assert attempt_of(project)[0].outcome == "failed"  # though the script went on to log run_stop
    assert len(list(tmp_path.glob("out/hangs/*.txt"))) == 1


def test_the_stacks_of_8192_ranks_make_a_short_error():
    def printed(rank):
        function = "load" if rank == 77 else f"wait_{rank % 64 if rank < 4096 else 0}"
        frames = [f'  File "/tmp/trainbench-{rank // 8}/a.py", line 3 in {function}'] * 12
        return ["Thread 0x1 (most recent call first):", *frames]

    hosts = [f"n{node}" for node in range(1024)]
    summary = HangReport({rank: printed(rank) for rank in range(8192)}, hosts, 8).summary()
    assert len(summary) < 3000 and summary.endswith("and 61 more groups")
    assert summary.splitlines()[1:3] == ["  rank 77 on n9:", "    load (a.py:3)"]
