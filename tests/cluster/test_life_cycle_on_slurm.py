"""The life cycle of every kind of job on a real Slurm cluster."""

import pytest
from support.cluster import cluster_of
from support.cluster_inference import check_server_and_tests_run_on_n1
from support.life_cycle import KINDS, check_life_cycle, on_a_cluster, with_plugins


@pytest.fixture(scope="module")
def cluster(test_hosts):
    with cluster_of(1, "slurm") as cluster:  # with one node, the members of a group take turns
        yield cluster


@pytest.mark.parametrize("name", [*on_a_cluster("series", "suite", "scale", "inference"), "toy"])
def test_start_status_cancel_kill_resume_publish_and_report(cli, shared_store, cluster, name):
    login = with_plugins(cli).on(cluster, "ctl")
    try:
        check_life_cycle(
            login,
            shared_store,
            KINDS[name],
            ["launcher=slurm"],
            lambda: cluster.processes("n1", "trainbench drive"),
        )
    finally:
        cluster.do("on", "ctl", "scancel", "--me")


def test_inference_starts_its_server_and_its_tests_on_the_node(cli, cluster):
    check_server_and_tests_run_on_n1(cli.on(cluster, "ctl"), cluster, "launcher=slurm")
