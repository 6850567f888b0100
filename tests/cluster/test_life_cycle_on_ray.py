"""The life cycle of every kind of job as Ray jobs, which work in a copy of the job folder."""

import json

import pytest
from support import SCRIPTED, wait_until
from support.cluster import RAY_HEAD, cluster_of
from support.cluster_inference import check_server_and_tests_run_on_n1
from support.life_cycle import KINDS, check_life_cycle, on_a_cluster

RAY_JOBS = ["launcher=ray", f"launcher.address=http://{RAY_HEAD}:8265"]


@pytest.fixture(scope="module")
def cluster(test_hosts):
    with cluster_of(1, "ray", TB_DASHBOARD="true") as cluster:
        yield cluster


@pytest.mark.parametrize("name", on_a_cluster("series"))
def test_start_status_cancel_kill_resume_publish_and_report(cli, shared_store, cluster, name):
    def drivers():
        """A group's own driver runs on the login host, and a Ray job's on the cluster."""
        hosts = "ctl", "n1"
        return [one for host in hosts for one in cluster.processes(host, "trainbench drive")]

    check_life_cycle(cli.on(cluster, "ctl"), shared_store, KINDS[name], RAY_JOBS, drivers)


def test_doctor_makes_its_checks_in_a_ray_job(cli, cluster):
    checks = json.loads(cli.on(cluster, "ctl")("doctor", *SCRIPTED, *RAY_JOBS, "--json").stdout)
    texts = {check["name"]: check["text"] for check in checks}
    assert texts["queue"].startswith("ray job") and texts["nodes"] == "n1"


def test_a_running_job_is_followed_without_fetching_its_whole_log(cli, cluster):
    login, gate = cli.on(cluster, "ctl"), cli.cwd / "gate"
    gate.touch()
    hold = "launcher.env.HOLD=1", f"launcher.env.HOLD_FILE={gate}", "procs_per_node=1"
    login("run", *SCRIPTED, *RAY_JOBS, *hold, "--detach")
    wait_until(lambda: "1 of 3 runs" in login("status", "out").stdout)
    done = login("--debug", "status", "out")
    assert done.stdout.startswith("running") and "refused a part of the log" not in done.stderr
    login("cancel", "out")


@pytest.mark.slow
def test_inference_starts_its_server_and_its_tests_on_the_node(cli, cluster):
    check_server_and_tests_run_on_n1(
        cli.on(cluster, "n1"), cluster, "launcher=ray", f"launcher.address={RAY_HEAD}:6379"
    )
