"""A system on one node, and LoadGen on another."""

import pytest
from support.cluster import cluster_of
from support.faults import LAUNCHERS
from support.inference import SYSTEMS, served

pytestmark = pytest.mark.slow
COMMON = ("remote=true", "scenario=offline", "duration_s=1", "tracking=off")


@pytest.mark.parametrize("launcher", ["slurm", "ray"])
def test_a_server_and_a_model_are_served_from_another_node(cli, test_hosts, launcher):
    host, *words = LAUNCHERS[launcher]
    server = (*served("--ttft 0.01 --host {host}"), "traffic.output_tokens=2")
    model = ("--config-dir", SYSTEMS, "system=doubler")
    with cluster_of(2, launcher) as cluster:
        login = cli.on(cluster, host)
        for out, system in (("server", server), ("model", model)):
            login("infer", *system, *COMMON, *words, f"out={out}")
            result = login.result(out)
            assert result["final"]["loadgen"]["valid"] and result["verdict"] != "invalid"
            assert {result["node"]["host"], result["node"]["loadgen_host"]} == {"n1", "n2"}
        assert not [one for node in ("n1", "n2") for one in cluster.processes(node, "scripted_se")]
