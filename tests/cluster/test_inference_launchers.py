"""Inference on real Slurm and Ray clusters."""

import pytest
from support.cluster import RAY_HEAD, cluster_of
from support.inference import served

from trainbench.inference.loadgen.logs import read_summary


@pytest.mark.parametrize("launcher", ["slurm", "ray"])
def test_a_launcher_starts_the_server_and_the_tests_on_its_node(cli, test_hosts, launcher):
    where = [f"launcher.address={RAY_HEAD}:6379"] * (launcher == "ray")
    words = (*served("--ttft 0.01"), "scenario=offline", "duration_s=1", "traffic.output_tokens=2")
    with cluster_of(1, launcher) as cluster:
        login = cli.on(cluster, "ctl" if launcher == "slurm" else "n1")
        login("infer", *words, f"launcher={launcher}", *where, "out=out", "tracking=off")
        assert not cluster.processes("n1", "scripted_server")
    assert (cli.result()["verdict"], cli.result()["node"]["host"]) == ("provisional", "n1")
    assert read_summary(cli.cwd / "out/mlperf_log_summary.txt").valid
