"""Studies on real clusters whose links are shaped. How close the figures come is in perf/."""

import json

import pytest
from support import SCRIPTED
from support.cluster import RAY_HEAD, cluster_of

SLURM = "launcher=slurm", "procs_per_node=1", "tracking=off", "out=out"
SWEEP = "net.collectives=all_reduce", "net.sizes=4M", "net.iterations=2", "net.pair_size=1M"
CAP = 200e6 / 8


@pytest.fixture(scope="module")
def cluster(test_hosts):
    with cluster_of(4, "slurm") as cluster:
        yield cluster


def test_a_throttled_node_is_named_and_one_job_serves_all_sizes(cli, cluster):
    cluster.do("shape", "200mbit")
    cluster.do("shape", "40mbit", "n3")
    done = cli.on(cluster, "ctl")("net", *SLURM, *SWEEP, "nodes=2,4")
    result = json.loads((cli.cwd / "out/net.json").read_text())
    ((finding,), (two, four)) = result["findings"], result["points"]
    assert finding["message"].startswith("n3 is slow: it sends at")
    assert (two["hosts"], done.stderr.count("Started slurm job")) == (["n1", "n2"], 1)
    assert four["busbw_bytes_per_s"] < 1.02 * CAP / 5 < two["busbw_bytes_per_s"] < 1.02 * CAP
    rates = [point["fabric"]["between_nodes_per_node"]["bytes_per_s"] for point in (four, two)]
    assert rates[0] < 1.02 * CAP / 5 < rates[1] < 1.02 * CAP and result["suspects"] == ["n3"]


@pytest.mark.slow
def test_the_ranks_of_a_node_share_its_link_and_are_faster_among_themselves(cli, cluster):
    cluster.do("shape", "200mbit")
    words = *SLURM, *SWEEP, "nodes=2", "procs_per_node=2", "net.pairs=false"
    cli.on(cluster, "ctl")("net", *(word for word in words if word != "procs_per_node=1"))
    fabric = json.loads((cli.cwd / "out/net.json").read_text())["points"][0]["fabric"]
    between, inside = fabric["between_nodes_per_node"], fabric["in_node_per_rank"]
    assert 0.55 * CAP < between["bytes_per_s"] < 1.02 * CAP < inside["bytes_per_s"]


def test_the_gate_stops_a_series_before_its_first_run(cli, cluster):
    cluster.do("shape", "200mbit")
    login, words = cli.on(cluster, "ctl"), (*SCRIPTED, *SLURM, "nodes=2")
    done = login("run", *words, "launcher.min_busbw=1Gbit", code=3)
    assert "launcher.min_busbw asks for 125 MB/s (1 Gbit/s)" in done.stderr
    assert not cli.attempts()
    login("resume", "out", "launcher.min_busbw=20Mbit")
    assert cli.result()["verdict"] == "valid"


@pytest.mark.slow
def test_a_throttled_link_is_communication(cli, cluster):
    brief = "scale.quick=true", "scale.profile_s=0.1", "nodes=1,2"
    cluster.do("shape", "25mbit")
    cli.on(cluster, "ctl")("scale", *SLURM, *brief)
    lost = json.loads((cli.cwd / "out/scale.json").read_text())["points"][1]["lost"]
    assert lost["communication"] > max(0.4, 4 * lost["stragglers"])


@pytest.mark.slow
def test_a_sweep_as_a_ray_job_names_no_node_where_all_are_alike(cli, test_hosts):
    ray = "launcher=ray", f"launcher.address=http://{RAY_HEAD}:8265"
    with cluster_of(3, "ray", TB_DASHBOARD="true") as cluster:
        cluster.do("shape", "200mbit")
        cli.on(cluster, "ctl")("net", *SLURM, *ray, *SWEEP, "nodes=3")
    result = json.loads((cli.cwd / "out/net.json").read_text())
    assert (result["findings"], len(result["points"][0]["links"])) == ([], 6)
    assert 0 < result["rows"][0]["busbw_bytes_per_s"] < 1.02 * CAP
