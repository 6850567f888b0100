"""Series on a real Ray cluster. Ray only ever starts on the isolated test hosts."""

import re
import shutil

import pytest
from support import BRIEF, SCRIPTED, curve_of, finish, require, wait_until
from support.cluster import RAY_HEAD, cluster_of

RAY = "launcher=ray", f"launcher.address={RAY_HEAD}:6379", "nodes=2", "procs_per_node=1"
JOBS = *RAY, f"launcher.address=http://{RAY_HEAD}:8265"


@pytest.fixture(scope="module")
def cluster(test_hosts):
    with cluster_of(2, "ray", TB_DASHBOARD="true") as cluster:
        yield cluster


def test_a_series_with_no_shared_folder(cli, cluster, data_cache, local_curve):
    cli.env["TRAINBENCH_DATA"] = shutil.copytree(data_cache, cli.cwd / "cache")
    cluster.hide("n2", cli.cwd)
    words = "benchmark.runs=3", "benchmark.division=open", "tracking=on"
    cli.on(cluster, "n1")("run", *BRIEF, *RAY, *words)
    assert cli.result()["verdict"] == "valid"
    assert curve_of(cli.cwd / "out/result_0.txt") == pytest.approx(local_curve, rel=2e-5)
    assert sorted(cli.attempts()["2.1"]["hosts"]) == ["n1", "n2"]


@pytest.mark.slow
def test_a_job_sent_from_outside_gives_the_local_loss_curve(cli, cluster, data_cache, local_curve):
    cli.env["TRAINBENCH_DATA"] = shutil.copytree(data_cache, cli.cwd / "cache")
    for node in ("n1", "n2"):
        cluster.hide(node, cli.cwd)
    cli.on(cluster, "ctl")("run", *BRIEF, *JOBS, "runs=1")
    assert curve_of(cli.cwd / "out/result_0.txt") == pytest.approx(local_curve, rel=2e-5)


def test_detach_status_cancel_and_resume_through_ray_jobs(cli, cluster):
    head, gate = cli.on(cluster, "n1"), cli.cwd / "gate"
    gate.touch()
    hold = "launcher.env.HOLD=1", f"launcher.env.HOLD_FILE={gate}"
    assert "Started ray job" in head("run", *SCRIPTED, *RAY, *hold, "--detach").stderr
    wait_until(lambda: "run 1: " in head("status", "out").stdout)
    assert "1 of 3 runs finished" in head("cancel", "out").stdout
    wait_until(lambda: not any(cluster.processes(node, "scripted.py") for node in ("n1", "n2")), 20)
    kept = (cli.cwd / "out/result_0.txt").read_text()
    gate.unlink()
    head("resume", "out", "--detach")
    head("resume", "out")
    assert cli.result()["verdict"] == "valid"
    assert (cli.cwd / "out/result_0.txt").read_text() == kept


def test_what_the_cluster_lacks_is_named(cli, cluster):
    head = cli.on(cluster, "n1")
    done = head("run", *SCRIPTED, *RAY, "nodes=3", "launcher.placement_s=1", code=3)
    assert "needs 3 nodes with 1 CPU each. Of the Ray cluster's 2 live nodes, 2 have" in done.stderr
    done = head(
        "run", *SCRIPTED, *RAY, "launcher.gpus_per_node=1", "launcher.placement_s=1", code=3
    )
    assert "the most on one is 2 CPU and 0 GPU" in done.stderr
    done = head("run", *SCRIPTED, *RAY, f"launcher.address={RAY_HEAD}:1", code=3)
    assert "No Ray cluster answers" in done.stderr
    assert not (cli.cwd / "out").exists()


def test_private_clusters_share_a_host_need_a_token_and_call_nobody(cli, test_hosts):
    require(shutil.which("strace"), "needs strace")
    (gate := cli.cwd / "gate").touch()
    with cluster_of(1) as bare:
        host = cli.on(bare, "n1")
        # Without the test hosts' own settings, so that only the product's are in force.
        unset = (
            "RAY_USAGE_STATS_ENABLED",
            "RAY_USAGE_STATS_REPORT_URL",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
        )
        host.prefix += ["env", *(f"--unset={name}" for name in unset), f"HOME={cli.cwd}"]
        words, env = ("run", *SCRIPTED, "launcher=ray"), {"HOLD": 0, "HOLD_FILE": gate}
        plain = host.start(*words, "out=a", TELL="HOME RAY_AUTH_TOKEN", **env)
        host.prefix += [
            "strace",
            "-f",
            "--seccomp-bpf",
            "-e",
            "trace=connect,sendto",
            "-o",
            cli.cwd / "calls",
        ]
        traced = host.start(*words, "out=b", **env)
        for out in "ab":
            cli.await_line("0.1", "under way", out)
        servers = [process.environ() for process in bare.processes("n1", "gcs/gcs_server")]
        assert [server["RAY_AUTH_MODE"] for server in servers] == ["token", "token"]
        assert len({server["RAY_AUTH_TOKEN"] for server in servers}) == 2
        gate.unlink()
        finish(plain)
        finish(traced)
        wait_until(lambda: not bare.processes("n1", "ray"), 20)
    assert cli.result("a")["verdict"] == cli.result("b")["verdict"] == "valid"
    told = f'{{"HOME": "{cli.cwd}", "RAY_AUTH_TOKEN": null}}'
    assert told in (cli.cwd / "a/attempts/0.1/output.log").read_text()
    called = set(
        re.findall(
            r'inet_(?:addr|pton)\([^"]*"(?:::ffff:)?([^"]+)"', (cli.cwd / "calls").read_text()
        )
    )
    assert "127.0.0.1" in called and called <= {"127.0.0.1", "::1", "0.0.0.0", "::", "10.77.0.1"}
