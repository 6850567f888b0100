"""MLflow: publishing, RCP tables, and a store that is not there."""

import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import urllib.request
from contextlib import suppress

import psutil
import pytest
from support import SCRIPTED, codes_of, finish, submissions, wait_until

from trainbench.launch.rendezvous import free_port
from trainbench.rules import official

TRACKED = *SCRIPTED, "tracking=on"
CLOSED = *TRACKED, "benchmark.division=closed"


def published(cli, uri=None):
    from mlflow import MlflowClient

    client = MlflowClient(uri or f"sqlite:///{cli.cwd}/results/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("trainbench").experiment_id])
    return [run for run in runs if "mlflow.parentRunId" not in run.data.tags], runs


@pytest.mark.cold_start
def test_a_new_interpreter_makes_a_store_and_publishes_without_the_libraries_logging(cli):
    done = cli("run", *CLOSED)
    assert "Published to" in done.stderr
    assert not re.search(r"\b(INFO|WARNING)\b|Warning:", done.stdout + done.stderr)
    assert len(published(cli)[1]) == 4


def test_four_series_at_once_against_a_new_store(cli):
    for process in [cli.start("run", *CLOSED, f"out=s{index}") for index in range(4)]:
        assert "Published to" in finish(process).stderr
    parents, runs = published(cli)
    assert sorted(run.data.tags["name"] for run in parents) == ["s0", "s1", "s2", "s3"]
    assert len(runs) == 16


def test_a_partial_series_has_no_score_until_it_is_published_again(cli):
    (broken := cli.cwd / "broken").touch()
    hook = f"launcher.before_run=test $TRAINBENCH_RUN_INDEX != 3 -o ! -e {broken}"
    cli("run", *TRACKED, "runs=4", "launcher.retries=0", hook, code=3)
    broken.unlink()
    cli("publish", "out")
    (parent,), _ = published(cli)
    assert (parent.data.tags["verdict"], parent.data.metrics) == ("provisional", {})
    cli("resume", "out")
    (parent,), runs = published(cli)
    assert (parent.data.tags["verdict"], parent.info.status, len(runs)) == ("valid", "FINISHED", 5)
    assert sum(run.data.tags.get("counted") == "True" for run in runs) == 1


def test_a_real_server_that_is_down_at_first_and_has_a_password(cli):
    port = free_port()
    cli.env |= {
        "MLFLOW_TRACKING_URI": f"http://me:hunter22@127.0.0.1:{port}",
        "MY_TOKEN": "tok-12345",
    }
    done = cli("run", *CLOSED, TELL="MLFLOW_TRACKING_URI MY_TOKEN")
    assert "Nothing is lost" in done.stderr
    assert "rcp_store" in codes_of(cli.result())
    cli("publish", "out", code=3)

    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"],
        cwd=cli.cwd,
        env=os.environ
        | {"MLFLOW_MODEL_CATALOG_URI": "", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )

    def is_up():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=1).read()

    try:
        wait_until(is_up)
        texts = [done.stdout + done.stderr, *(cli("publish", "out").stderr for _ in range(2))]
        assert len(published(cli, f"http://127.0.0.1:{port}")[1]) == 4
    finally:
        for process in [*psutil.Process(server.pid).children(recursive=True), server]:
            with suppress(psutil.Error):
                process.kill()
        server.wait()
    texts += [path.read_text("latin-1") for path in cli.cwd.rglob("*") if path.is_file()]
    assert any('"MY_TOKEN": "***"' in text for text in texts)
    assert not any("hunter22" in text or "tok-12345" in text for text in texts)


@pytest.mark.parametrize("scheme", ["silent", "postgresql"])
def test_a_store_that_never_answers_does_not_stop_a_series(cli, scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        if scheme == "postgresql":
            uri = f"postgresql://127.0.0.1:{free_port()}/db"
        assert "Nothing is lost" in cli("run", *TRACKED, MLFLOW_TRACKING_URI=uri).stderr
    assert cli.result()["verdict"] == "valid"


def test_tables_are_versioned_pinned_and_immutable(cli):
    closed = [word for word in CLOSED if word != "out=out"]
    assert "twice a series" in cli("rcp", "generate", *closed, "runs=5", code=2).stderr
    cli("rcp", "generate", *closed, "benchmark.global_batch_size=4,16", "out=ref")
    cli("rcp", "generate", *closed, "benchmark.global_batch_size=4,16", "out=ref", PLAY="crash")
    cli("run", *CLOSED)
    assert (cli.result()["verdict"], cli.result()["rcp"]["status"]) == ("valid", "pass")

    faster = "benchmark.global_batch_size=4", "out=faster", "--replace"
    cli("rcp", "generate", *closed, *faster, SAMPLES=50)
    table = json.loads(cli("rcp", "show", "scripted", "--json").stdout)
    assert [(p["batch_size"], min(p["counts"])) for p in table["points"]] == [(4, 50), (16, 100)]
    assert "RCP table v1 " in cli("run", *CLOSED, "out=pinned", "rcp=1", SAMPLES=70, code=1).stderr
    assert "RCP table v2 " in cli("run", *CLOSED, "out=newest", SAMPLES=70).stderr
    assert "reference 101," in cli("status", "out").stdout

    assert "scripted v3" in cli("rcp", "import", "ref/rcp.json", "--replace").stdout
    assert "RCP table v3 " in cli("run", *CLOSED, "out=again").stderr

    with sqlite3.connect(cli.cwd / "results/mlflow.db") as database:
        database.execute("UPDATE params SET value = replace(value, '[50,', '[5,')")
    assert "does not match its hash" in cli("run", *CLOSED, "out=edited", code=2).stderr


def test_reference_runs_stop_at_the_first_that_does_not_converge(cli):
    done = cli(
        "rcp", "generate", *SCRIPTED, "benchmark.global_batch_size=4,8", PLAY="ok,abort", code=2
    )
    assert "did not converge" in done.stderr
    assert len(list(cli.cwd.glob("out/*/result_*.txt"))) == 2


def test_a_moved_project_takes_its_store_along(cli):
    home = cli.cwd
    cli.cwd = home / "old"
    cli.cwd.mkdir()
    cli("run", *TRACKED)
    cli.cwd = cli.cwd.rename(home / "new")
    cli("publish", "out")
    cli("run", *TRACKED, "out=second")
    assert not (home / "old").exists()
    parents, runs = published(cli)
    assert len(parents) == 2 and all("/new/results/" in run.info.artifact_uri for run in runs)


def test_the_store_is_seeded_and_takes_files_in_the_official_format(cli):
    listed = cli("rcp", "list").stdout.splitlines()
    assert "llama_tiny" in [line.split()[0] for line in listed if line.strip()]
    assert sum("official" in line for line in listed) == len(official.table_files())
    assert "for mlperf-5.1.0" in cli("rcp", "show", "llama31_8b", "--ruleset", "5.1").stdout
    assert "Did you mean llama31_8b" in cli("rcp", "show", "llama31_8", code=2).stderr

    record = {"Benchmark": "llama_tiny", "BS": 8, "Epochs to converge": [4000] * 19}
    (cli.cwd / "t.json").write_text(json.dumps({"ref": record}))
    assert "Add benchmark=" in cli("rcp", "import", "t.json", code=2).stderr
    assert "at least 20" in cli("rcp", "import", "t.json", "benchmark=llama_tiny", code=2).stderr
    record["Epochs to converge"].append(4320)
    (cli.cwd / "t.json").write_text(json.dumps({"ref": record}))
    assert "llama_tiny v2" in cli("rcp", "import", "t.json", "benchmark=llama_tiny").stdout


def test_audited_results_are_published_once(cli, tmp_path_factory):
    round_, _ = submissions.published(tmp_path_factory)
    wanted = "AMD/results/MI350X_EPYC_9575F_pytorch/llama31_8b"
    shutil.copytree(round_ / wanted, cli.cwd / "round" / wanted)
    for _ in range(2):
        cli("publish", "round", "--ruleset", "5.1.0")
    (parent,), runs = published(cli)
    assert (len(runs), parent.data.tags["kind"]) == (11, "audit")
    assert parent.data.metrics["raw_score_seconds"] == pytest.approx(7346.2985)
