"""The transport check on real Slurm, for a command that srun starts without an agent."""

import pytest
from support import topologies
from support.cluster import cluster_of
from support.fake_nccl import NCCL, SCRIPT
from support.shell_runs import Project


@pytest.mark.slow
def test_tcp_stops_a_command_that_runs_as_slurm_tasks(cli, test_hosts):
    project, tree = Project(cli.cwd, SCRIPT), topologies.small(cli.cwd / "node")
    cli.env |= {"LIBRARY": NCCL, "TRAINBENCH_SYSROOT": tree.root}
    words = "launcher=slurm", "nodes=2", "runs=1", "benchmark.command.per=task"
    with cluster_of(2, "slurm") as cluster:
        run, login = ["run", "--config-dir", project.conf], cli.on(cluster, "ctl")
        login(*run, *project.words(*words), NETWORK="IB")
        tcp = login(*run, *project.words(*words, out="tcp"), NETWORK="Socket", PAUSE=600, code=3)
    assert cli.attempts()["0.1"]["system"]["inventory"]["transport"] == {"IB": "all"}
    output = (cli.cwd / "out/attempts/0.1/output.log").read_text()
    assert "a cable is loose" in output and "Channel" not in output
    assert "NCCL fell back to TCP on n" in tcp.stderr and project.attempts("tcp") == ["0.1"]
