"""An error shows its true cause, and a lost terminal is no error."""

import os
import pty
import subprocess

import pytest
from support import CONFIGS, SCRIPTED
from support.shell_runs import Project

from trainbench import api
from trainbench.jobs.plan import Request
from trainbench.scaling.study import Study
from trainbench.series import run_attempt
from trainbench.series.rcp_choice import pick
from trainbench.tracking.store import StoreUnavailable, open_store


def test_debug_shows_what_is_started_and_the_chain_behind_an_error(cli):
    words = (
        "run",
        *SCRIPTED,
        "launcher.retries=0",
        "benchmark.command.run=sh -c 'echo $MY_TOKEN; exit 1'",
    )
    quiet = cli(*words, code=3, MY_TOKEN="tok-12345").stderr
    loud = cli("--debug", *words, "out=again", code=3, MY_TOKEN="tok-12345").stderr
    assert "Traceback" not in quiet and "trainbench.launch.agent" not in quiet
    assert "direct cause" in loud and "trainbench.launch.agent" in loud and "tok-12345" not in loud


def test_a_bug_of_ours_is_no_outage_of_the_store(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    with pytest.raises(AttributeError), open_store(uri):
        pick([None], "12345678")
    with pytest.raises(StoreUnavailable), open_store(uri) as client:
        client.get_run("none")


def test_an_error_of_the_system_is_not_taken_for_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(run_attempt, "timed_run", lambda *_: os.stat("/no/such/file"))  # noqa: PTH116
    with pytest.raises(
        api.InfrastructureError, match=r"The driver failed.*/no/such/file"
    ) as caught:
        Project(tmp_path).run()
    assert isinstance(caught.value.__cause__, FileNotFoundError)


def test_a_study_refuses_a_full_size_model_on_a_clusters_cpus(tmp_path):
    words = ["benchmark=llama31_8b", "launcher=slurm", "nodes=1,2", f"out={tmp_path / 'out'}"]
    with pytest.raises(api.BadInput, match="would run on CPUs"):
        Study.draft(Request.of("scale", words)).prepare()


def test_a_suite_goes_on_when_its_terminal_goes_away_without_a_signal(cli):
    project = Project(cli.cwd, "start; while [ -e gate ]; do sleep 0.05; done; finish")
    (gate := project.conf / "gate").touch()
    folders = "--config-dir", project.conf, "--config-dir", CONFIGS
    command = ["trainbench", "run", *folders, *project.words("benchmark=shell,scripted")]
    ours, theirs = pty.openpty()
    env = os.environ | {name: str(value) for name, value in cli.env.items()}
    with subprocess.Popen(command, cwd=cli.cwd, env=env, stdout=theirs, stderr=theirs) as driver:
        os.close(theirs)
        os.read(ours, 1)
        os.close(ours)
        gate.unlink()
    assert driver.returncode == 0 and cli.result("out/scripted")["verdict"] == "valid"
