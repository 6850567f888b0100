"""Series on a real Slurm cluster."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import (
    BRIEF,
    ROOT,
    SCRIPTED,
    codes_of,
    curve_of,
    finish,
    require,
    submissions,
    wait_until,
    write_files,
)
from support.cluster import cluster_of

SLURM = "launcher=slurm", "nodes=2", "procs_per_node=1"


@pytest.fixture(scope="module")
def cluster(test_hosts):
    with cluster_of(4, "slurm") as cluster:
        yield cluster


@pytest.fixture
def login(cli, cluster):
    yield cli.on(cluster, "ctl")
    cluster.do("on", "ctl", "scancel", "--me")


def job_of(cli, out="out"):
    return json.loads((cli.cwd / out / "job.json").read_text())["id"]


@pytest.mark.slow
def test_ten_runs_on_two_nodes_pass_their_rcp(login):
    login("run", *SLURM, "seed=1", "out=out")
    assert (login.result()["verdict"], login.result()["rcp"]["status"]) == ("valid", "pass")
    assert {tuple(attempt["hosts"]) for attempt in login.attempts().values()} == {("n1", "n2")}


def test_a_series_is_published_from_the_login_node(login):
    done = login("run", *(word for word in SCRIPTED if word != "tracking=off"), *SLURM)
    assert "Published to sqlite" in done.stderr
    assert "does not write to an SQLite store" in (login.cwd / "out/driver.log").read_text()


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(("launcher=slurm", "nodes=4"), marks=pytest.mark.slow),
        ("launcher=ray_on_slurm", "nodes=2"),
    ],
)
def test_the_loss_curve_is_that_of_the_local_launcher(login, local_curve, words):
    login("run", *BRIEF, *words, "procs_per_node=1", "runs=2")
    assert curve_of(login.cwd / "out/result_0.txt") == pytest.approx(local_curve, rel=2e-5)
    assert len(set(login.attempts()["1.1"]["hosts"])) == int(words[1][-1])


def test_the_dry_run_script_can_be_submitted_by_hand(login, cluster):
    script = login("run", *SCRIPTED, *SLURM, "--dry-run").stdout
    assert not list(login.cwd.iterdir())
    (login.cwd / "mine.sbatch").write_text(script.replace("set -e", "set -e\necho edited"))
    cluster.do("on", "ctl", "sbatch", "--chdir", login.cwd, login.cwd / "mine.sbatch")
    wait_until((login.cwd / "out/result.json").exists)
    assert login.result()["verdict"] == "valid"
    assert "edited" in next(login.cwd.glob("slurm-*.out")).read_text()


def test_an_existing_allocation_is_used(login):
    login.prefix += ["salloc", "--nodes=3", "--ntasks-per-node=2"]
    login("run", *SCRIPTED, *SLURM, "launcher.setup=export FROM_SETUP=yes", TELL="FROM_SETUP")
    assert not (login.cwd / "out/job.json").exists()
    output = (login.cwd / "out/attempts/0.1/output.log").read_text()
    assert output.count('{"FROM_SETUP": "yes"}') == 2
    assert (
        "this allocation has 3"
        in login("run", *SCRIPTED, *SLURM, "nodes=4", "out=b", code=2).stderr
    )


def test_settings_reach_slurm_and_text_stays_text(login, cluster):
    odd, out = """it's "a" #b $(touch pwned) `id` \\n""", "a b's $(touch pwned) 100%j"
    (gate := login.cwd / "gate").touch()
    login.env |= {"SBATCH_TIMELIMIT": 7, "SBATCH_EXPORT": "NONE"}
    (login.cwd / "launcher").mkdir()
    site = {
        "kind": "slurm",
        "partition": "all",
        "time": "0:20:00",
        "exclude": ["n1"],
        "exclusive": False,
    }
    site |= {"sbatch": [f"--comment={odd}"], "env": {"ODD": f"{odd}\nsecond", "MY_TOKEN": None}}
    (login.cwd / "launcher/site.yaml").write_text(json.dumps(site))
    words = "--config-dir", ".", "launcher=site", "nodes=2", f"out={out}", "--detach"
    login(
        "run", *SCRIPTED, *words, TELL="ODD MY_TOKEN", MY_TOKEN="tok-12345", HOLD=0, HOLD_FILE=gate
    )
    login.await_line("0.1", "under way", out)
    shown = cluster.do("on", "ctl", "scontrol", "show", "job", job_of(login, out))
    assert f"Comment={odd}" in shown and "TimeLimit=00:20:00" in shown and "ExcNodeList=n1" in shown
    assert login("status", out).stdout.startswith("running")
    gate.unlink()
    assert "Result scripted: valid" in login("resume", out).stdout
    texts = [path.read_text() for path in (login.cwd / out).rglob("*") if path.is_file()]
    assert any(json.dumps({"ODD": f"{odd}\nsecond", "MY_TOKEN": "***"}) in text for text in texts)
    assert not any("tok-12345" in text for text in texts)
    assert "Result scripted: valid" in (login.cwd / out / "driver.log").read_text()
    assert not list(login.cwd.rglob("pwned"))


def test_an_array_has_a_job_per_run(login):
    login("run", *SCRIPTED, *SLURM, "launcher.array=true", TELL="SLURM_JOB_ID")
    assert login.result()["verdict"] == "valid"
    outputs = "".join(path.read_text() for path in login.cwd.glob("out/attempts/*/output.log"))
    assert len(set(re.findall(r'"SLURM_JOB_ID": "(\d+)"', outputs))) == 3


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["nodes=9"], "(?i)node"),
        (["launcher.partition=nope"], "(?i)invalid partition"),
        (
            ["launcher.partition=brief", "launcher.time=60", "--detach"],
            "Partition(Config|TimeLimit)",
        ),
        (["launcher.sbatch=--bogus"], "bogus"),
    ],
)
def test_a_job_that_can_never_start_is_an_error(login, cluster, words, reason):
    assert re.search(reason, login("run", *SCRIPTED, *SLURM, *words, code=2).stderr)
    assert not cluster.do("on", "ctl", "squeue", "-h", "--states=PENDING")
    assert not (login.cwd / "out").exists()


def test_a_pending_job_shows_its_reason_and_can_be_cancelled(login):
    login("run", *SCRIPTED, *SLURM, "launcher.sbatch=--hold", "--detach")
    status = login("status", "out").stdout
    assert status.startswith("queued") and "JobHeld" in status
    login("cancel", "out")
    assert login("status", "out").stdout.startswith("cancelled")


@pytest.mark.parametrize("event", ["requeue", "time limit"])
def test_a_requeued_job_keeps_its_runs_and_restarts_the_interrupted_one(login, cluster, event):
    (gate := login.cwd / "gate").touch()
    follower = login.start("run", *SCRIPTED, *SLURM, HOLD=1, HOLD_FILE=gate)
    login.await_line("1.1", "under way")
    job, kept = job_of(login), (login.cwd / "out/result_0.txt").read_text()
    order = ["scontrol", "requeue"] if event == "requeue" else ["scancel", "-b", "-s", "USR1"]
    cluster.do("on", "ctl", *order, job)
    wait_until(lambda: "PENDING" in cluster.do("on", "ctl", "squeue", "-j", job, "-o", "%T"))
    gate.unlink()
    time.sleep(2)  # Slurm refuses to launch a job in the second in which it revoked its credential
    cluster.do("on", "ctl", "scontrol", "update", f"job={job}", "StartTime=now")
    finish(follower)
    assert (login.cwd / "out/result_0.txt").read_text() == kept
    assert login.result()["verdict"] == "valid" and "retry" in codes_of(login.result())
    assert [a["run"] for a in login.attempts().values() if a["outcome"] == "finished"] == [0, 1, 2]


def test_scancel_keeps_finished_runs_and_resume_submits_again(login, cluster):
    (gate := login.cwd / "gate").touch()
    follower = login.start("run", *SCRIPTED, *SLURM, HOLD=1, HOLD_FILE=gate)
    login.await_line("1.1", "under way")
    cluster.do("on", "ctl", "scancel", job_of(login))
    message = finish(follower, 3).stderr
    assert "CANCELLED" in message and "1 of 3 runs are finished and kept" in message
    assert not any(cluster.processes(node, "scripted.py") for node in ("n1", "n2"))
    assert "cannot take nodes" in login("resume", "out", "nodes=1", code=2).stderr
    gate.unlink()
    login("resume", "out", "launcher.exclude=n1", HOLD=1, HOLD_FILE=gate)
    assert login.result()["verdict"] == "valid"
    assert "n1" in login.attempts()["0.1"]["hosts"] and "n1" not in login.attempts()["2.1"]["hosts"]


def test_a_command_that_exits_politely_when_preempted_is_retried(login, cluster):
    (gate := login.cwd / "gate").touch()
    polite = "benchmark.command.run=bash -c 'trap exit\\ 0 TERM; python scripted.py & wait'"
    follower = login.start(
        "run", *SCRIPTED, *SLURM, polite, "benchmark.command.per=task", HOLD=0, HOLD_FILE=gate
    )
    login.await_line("0.1", "under way")
    cluster.do("on", "ctl", "scancel", "-s", "TERM", job_of(login))
    wait_until(lambda: login.attempts()["0.1"]["reason"])
    gate.unlink()
    finish(follower)
    assert [run["converged"] for run in login.result()["runs"]] == [True] * 3


def test_mixed_hardware_is_disclosed_and_never_varies_between_runs(login, cluster):
    (login.cwd / "cpuinfo").write_text("model name : Older\n")
    cluster.do("on", "n4", "mount", "--bind", login.cwd / "cpuinfo", "/proc/cpuinfo")
    try:
        done = login("run", *SCRIPTED, *SLURM, "launcher.nodelist=n3,n4")
        assert "The nodes are not alike" in done.stdout and "1 x Older" in done.stdout
        words = "nodes=1", "launcher.array=true", "launcher.exclude=n1,n2", "out=array"
        done = login("run", *SCRIPTED, *SLURM, *words, "launcher.before_run=sleep 2", code=2)
        assert "The system has changed" in done.stderr
    finally:
        cluster.do("on", "n4", "umount", "/proc/cpuinfo")


def test_a_command_as_slurm_tasks_ends_at_its_time_limit(login, cluster):
    words = "benchmark.command.per=task", "procs_per_node=2", "benchmark.command.time_limit_s=4"
    login("run", *SCRIPTED, *SLURM, *words, PLAY="ok,ok,hang", TELL="RANK LOCAL_RANK SLURM_PROCID")
    assert [run["converged"] for run in login.result()["runs"]] == [True, True, False]
    told = '3: told {"RANK": "3", "LOCAL_RANK": "1", "SLURM_PROCID": "3"}'
    assert told in (login.cwd / "out/attempts/0.1/output.log").read_text()
    assert not any(cluster.processes(node, "scripted.py") for node in ("n1", "n2"))


def test_doctor_checks_the_nodes_in_a_short_job(login):
    lines = login("doctor", *SLURM).stdout.splitlines()
    names = [line.removeprefix("ok    ").partition(":")[0] for line in lines]
    assert names == [
        "data",
        "store",
        "queue",
        "nodes",
        "software",
        "devices",
        "network",
        "adapters",
        "data on nodes",
        "all-reduce",
    ]
    assert "10.77.0.1" in lines[6]
    done = login("doctor", *SCRIPTED, *SLURM, "launcher.interface=ib0", code=2)
    assert "FAIL  network: The first node has no IPv4 address on ib0" in done.stdout


def test_nodes_with_different_software_are_refused(login, cluster):
    (login.cwd / "work").mkdir()
    (login.cwd / "work/scripted.py").write_text("")
    cluster.hide("n2", login.cwd / "work")
    done = login("run", *SCRIPTED, *SLURM, "benchmark.command.workdir=work", code=2)
    assert "Nodes n2 and n1 run different software: scripted.py" in done.stderr


@pytest.fixture
def apptainer(login):
    """Overrides for an image of next to nothing, which borrows this machine's /usr."""
    program = shutil.which("apptainer", path=f"{os.environ['PATH']}:{sys.prefix}/apptainer/bin")
    require(program, "needs Apptainer")
    login.env["PATH"] += f":{Path(program).parent}"
    for name in ("usr", "etc", "tmp", "proc", "sys", "dev"):
        (login.cwd / "root" / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (login.cwd / "root" / name).symlink_to(f"usr/{name}")
    scripts = {"90-environment.sh": "export OURS=image\n", "99-base.sh": ""}  # as in any image
    write_files(login.cwd / "root/.singularity.d/env", scripts)
    (login.cwd / "root/inside").write_text("in the image\n")
    squash = Path(program).with_name("mksquashfs")
    subprocess.run(
        [squash if squash.exists() else squash.name, "root", "image.sqfs", "-quiet"],
        cwd=login.cwd,
        check=True,
    )
    image = f"launcher.container.image={login.cwd}/image.sqfs"
    return *SLURM, "launcher=apptainer", image, "launcher.container.flags=--no-privs"


def test_a_workload_runs_in_apptainer(login, apptainer, local_curve):
    mounts = json.dumps(["/usr", sys.base_prefix, sys.prefix, str(ROOT)], separators=(",", ":"))
    words = f"launcher.container.mounts={mounts}", f"launcher.python={sys.executable}"
    login("run", *BRIEF, *apptainer, *words, "launcher.before_run=cat /inside", "runs=1")
    assert "1: in the image" in (login.cwd / "out/attempts/0.1/output.log").read_text()
    assert curve_of(login.cwd / "out/result_0.txt") == pytest.approx(local_curve, rel=2e-5)


@contextmanager
def rdma_device_on(cluster, node):
    """Gives the node a copy of /dev, so that this machine's own stays as it is."""
    script = "mkdir /run/dev; mount -t tmpfs dev /run/dev; cp -ax /dev/. /run/dev; cd /run/dev; "
    script += "mkdir infiniband; mknod infiniband/uverbs0 c 1 3; mount --rbind /dev/pts pts; "
    cluster.do("on", node, "sh", "-ec", f"{script} mount --rbind /run/dev /dev")
    yield
    cluster.do("on", node, "umount", "--lazy", "/dev")


def test_a_commands_container_needs_no_trainbench_and_gets_our_variables_and_rdma(
    login, apptainer, cluster
):
    line = ':::MLLOG {"time_ms": %d, "key": "%s", "value": 0, "metadata": %s}\n'
    ending = '{"status": "success", "samples_count": 8}'
    events = [(1, "run_start", "{}"), (2, "eval_accuracy", ending), (501, "run_stop", ending)]
    (login.cwd / "log").write_text("".join(line % event for event in events))
    script = "cat /inside; trainbench; printenv OURS; ls /dev/infiniband; "
    script += f"[ $RANK = 1 ] || cat {login.cwd}/log"
    words = [f"benchmark.command.run=sh -c {shlex.quote(script)}", "benchmark.command.replay=true"]
    words += ["launcher.env.OURS=$(a) `b`", "launcher.container.flags=--no-privs --contain"]
    words += [f"launcher.container.mounts=[/usr,{login.cwd}]"]
    with rdma_device_on(cluster, "n2"):
        login("run", *SCRIPTED, *apptainer, *words, "runs=1")
    output = (login.cwd / "out/attempts/0.1/output.log").read_text()
    assert "1: in the image" in output and "trainbench: not found" in output
    assert "0: $(a) `b`" in output and "1: uverbs0" in output
    assert login.result()["runs"][0]["seconds"] == 0.5


def test_replayed_logs_pass_the_official_package_checker_with_their_published_score(
    login, tmp_path_factory
):
    round_, expected = submissions.published(tmp_path_factory)
    system = "MI350X_EPYC_9575F_pytorch"
    published = expected[f"AMD/results/{system}/llama31_8b"]
    shutil.copytree(round_ / published["path"], login.cwd / "old")
    shutil.copy(round_ / f"AMD/systems/{system}.json", login.cwd / "old")
    (login.cwd / "benchmark").mkdir()
    (login.cwd / "benchmark/llama31_8b.yaml").write_text(
        "ruleset: 5.1.0\nglobal_batch_size: 32\ncommand: {run: bash replay.sh, replay: true}"
    )
    (login.cwd / "replay.sh").write_text(
        'logs=(old/result_*.txt); [ "$RANK" != 0 ] || cat "${logs[TRAINBENCH_RUN_INDEX]}"'
    )
    login("run", "--config-dir", ".", "benchmark=llama31_8b", *SLURM, "out=out")
    score = published["raw_score_seconds"] * published["rcp_factor"]
    assert login.result()["score_seconds"] == pytest.approx(score)

    assert "replayed" in login("export", "out", "--to", "package", code=1).stderr
    (login.cwd / "logs").mkdir()
    for log in login.cwd.glob("out/result_*.txt"):
        shutil.copy(log, login.cwd / "logs")
    login("export", "logs", "--ruleset=5.1", "--to", "package", "--system", f"old/{system}.json")
    (results,) = login.cwd.glob("package/**/results")
    checker = [
        sys.executable,
        "-m",
        "mlperf_logging.package_checker",
        results.parent,
        "training",
        "5.1.0",
    ]
    checked = subprocess.run(checker, cwd=login.cwd, capture_output=True, text=True)
    assert "PACKAGE CHECKER FOUND NO ERRORS" in checked.stderr
    from mlperf_logging.result_summarizer.result_summarizer import _compute_strong_score_standalone

    (folder,) = results.glob("*/llama31_8b")
    minutes, _, _ = _compute_strong_score_standalone(
        "llama31_8b", "", False, folder, "training", "5.1.0"
    )
    assert 60 * minutes == pytest.approx(score)
