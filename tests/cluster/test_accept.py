"""`accept` on four real hosts. perf/accept.py plants every fault, and counts false alarms."""

import pytest
from support.cluster import cluster_of
from support.planted import accept_with

# Other tests share the cores, so only a device that is almost at a standstill may count as slow.
LENIENT = "tolerance=0.95", "procs_per_node=1", "tracking=off"


def codes_by_host(result):
    return {fault["host"]: fault["code"] for fault in reversed(result["faults"])}


@pytest.mark.parametrize("launcher", ["slurm", pytest.param("ray", marks=pytest.mark.slow)])
def test_a_flipped_bit_and_a_dead_node_are_named(cli, test_hosts, launcher):
    faults = [("n2", "flips"), ("n3", "dies", "doctor's checks")]
    with cluster_of(4, launcher) as cluster:
        code, result = accept_with(cli, cluster, launcher, faults, *LENIENT)
    named = codes_by_host(result)
    assert (code, result["verdict"]) == (1, "fail")
    assert {host: named[host] for host in named if named[host] != "slow_link"} == {
        "n2": "corruption",
        "n3": "node_lost",
    }
    assert result["readings"]["n1"].keys() >= {"matmul", "memory", "send", "receive"}
    assert "Drain n2." in (cli.cwd / "out/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "faults",
    [
        [],
        [("n4", "slow"), ("n2", "sends")],
        [("n1", "receives"), ("n3", "hangs", "the pairwise sweep")],
        [("n1", "dies", "the search")],  # the driver's own node
    ],
    ids=lambda faults: "+".join(fault[1] for fault in faults) or "healthy",
)
def test_exactly_the_planted_nodes_are_named(cli, test_hosts, faults):
    """This needs a quiet machine."""
    with cluster_of(4, "slurm") as cluster:
        code, result = accept_with(cli, cluster, "slurm", faults, "tracking=off")
    assert (code, result["exclude"]) == (bool(faults), sorted(fault[0] for fault in faults))
