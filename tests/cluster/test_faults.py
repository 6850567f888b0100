"""Faults on both launchers: no hang, no finished run lost, no wrong score."""

import re

import psutil
import pytest
from support import BRIEF, SCRIPTED, codes_of, curve_of, finish, wait_until
from support.cluster import cluster_of, small_disk
from support.faults import LAUNCHERS, series_held_in_run_1

QUICK = "launcher.silence_s=5", "launcher.start_s=30"


@pytest.fixture(scope="module", params=LAUNCHERS)
def launcher(request):
    return request.param


@pytest.fixture(scope="module")
def disk(test_hosts, tmp_path_factory, launcher):
    with small_disk(tmp_path_factory.mktemp("disk") / "small") as disk:
        yield disk


@pytest.fixture(scope="module")
def cluster(disk, launcher):
    with cluster_of(2, launcher) as cluster:
        yield cluster


def assert_whole(cli, first_log):
    """The series is valid, with run 0 as it was, and scored from finished attempts alone."""
    result = cli.result()
    assert (cli.cwd / "out/result_0.txt").read_text() == first_log
    assert [a["run"] for a in cli.attempts().values() if a["outcome"] == "finished"] == [0, 1, 2]
    assert result["verdict"] == "valid" and "retry" in codes_of(result)
    assert result["score_seconds"] == sorted(run["seconds"] for run in result["runs"])[1]


def nothing_runs(cluster, nodes=("n1", "n2")):
    words = "scripted.py", "launch.agent"
    return not any(cluster.processes(node, word) for node in nodes for word in words)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("rank killed", "was killed by signal 9"), ("rank stopped", "has been stopped")],
)
def test_a_lost_rank_is_named_and_retried(cli, cluster, launcher, fault, words):
    series = series_held_in_run_1(cli, cluster, launcher, *QUICK)
    first_log = (cli.cwd / "out/result_0.txt").read_text()
    _, reason = series.strike(fault)
    assert re.match(rf"Rank \d on node n2 {words}.*Last output.*under way", reason, re.DOTALL)
    series.gate.unlink()
    finish(series.process)
    assert_whole(cli, first_log)
    wait_until(lambda: nothing_runs(cluster), 10)


def test_a_rank_killed_in_real_training_is_blamed_and_its_run_repeats_exactly(
    cli, cluster, launcher, local_curve
):
    host, *words = LAUNCHERS[launcher]
    words += ["nodes=2", "procs_per_node=1", "runs=1", "benchmark.target.value=2.6"]
    process = cli.on(cluster, host).start("run", *BRIEF, *words)
    cli.await_line("0.1", "run_start")
    cluster.processes("n2", "launch.agent")[-1].kill()
    finish(process)
    assert re.match(r"Rank \d on node n2 was killed", cli.attempts()["0.1"]["reason"])
    assert curve_of(cli.cwd / "out/result_0.txt")[:3] == pytest.approx(local_curve, rel=2e-5)


def test_a_killed_driver_leaves_nothing_running(cli, cluster, launcher):
    series = series_held_in_run_1(cli, cluster, launcher, *QUICK)
    first_log = (cli.cwd / "out/result_0.txt").read_text()
    if launcher == "slurm":
        cluster.processes("n1", "trainbench drive")[-1].kill()
    else:  # the command itself is the driver
        psutil.Process(series.process.pid).children()[0].kill()
    series.process.communicate(timeout=60)
    wait_until(lambda: nothing_runs(cluster), 20)
    series.gate.unlink()
    series.cli("resume", "out")
    assert_whole(cli, first_log)


def test_a_full_disk_loses_no_finished_run(cli, cluster, disk, launcher):
    (cli.cwd / "out").symlink_to(disk)
    series = series_held_in_run_1(cli, cluster, launcher)
    first_log = (cli.cwd / "out/result_0.txt").read_text()
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(2**24))
    series.gate.unlink()
    assert "No space left" in finish(series.process, 3).stderr
    (disk / "filler").unlink()
    series.cli("resume", "out")
    assert (cli.cwd / "out/result_0.txt").read_text() == first_log
    assert cli.result()["verdict"] == "valid"
    assert [a["run"] for a in cli.attempts().values() if a["outcome"] == "finished"] == [
        0,
        1,
        2,
    ]


def test_mlflow_down_loses_nothing(cli, cluster, launcher):
    host, *words = LAUNCHERS[launcher]
    words += ["nodes=2", "procs_per_node=1", "tracking=on", "benchmark.division=closed"]
    cli = cli.on(cluster, host)
    done = cli("run", *SCRIPTED, *words, MLFLOW_TRACKING_URI="http://10.77.0.254:5000")
    assert "Nothing is lost" in done.stderr and cli.result()["raw_score_seconds"]
    cli("publish", "out", MLFLOW_TRACKING_URI=f"sqlite:///{cli.cwd}/later.db")


def test_a_cut_link_is_named_and_the_cut_node_ends_its_own_ranks(cli, test_hosts, launcher):
    with cluster_of(2, launcher, TB_SLURM_EXTRA="") as cluster:
        series = series_held_in_run_1(cli, cluster, launcher, *QUICK)
        first_log = (cli.cwd / "out/result_0.txt").read_text()
        _, reason = series.strike("link cut")
        assert reason.startswith("Node n2 has been silent for 5 s")
        wait_until(lambda: not cluster.processes("n2", "scripted.py"), 30)
        cluster.do("link", "n2", "up")
        series.gate.unlink()
        finish(series.process)
        assert_whole(cli, first_log)


def test_a_dead_node_is_named_and_ends_the_command(cli, cluster, launcher):
    """This destroys the shared cluster, so it must stay the last test of this file."""
    limits = ["launcher.placement_s=1", "launcher.retries=1"] * (launcher == "ray")
    series = series_held_in_run_1(cli, cluster, launcher, *QUICK, *limits)
    _, reason = series.strike("node killed")
    assert "n2" in reason
    assert "1 of 3 runs are finished and kept" in finish(series.process, 3).stderr
    wait_until(lambda: nothing_runs(cluster, ["n1"]), 30)
    assert [run["log"] for run in cli.result()["runs"]] == ["result_0.txt"]
    assert (cli.result()["verdict"], cli.result()["score_seconds"]) == ("provisional", None)
