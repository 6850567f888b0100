"""Every kind of job has the same life cycle. tests/cluster repeats this on Slurm and Ray."""

import json
import shutil
from functools import partial
from xml.etree import ElementTree

import pytest
from support import ROOT
from support.life_cycle import KINDS, check_life_cycle, local_drivers, start_words, with_plugins

# The ranks of `bench` and `accept` train, so their agents need torch.
TRAINING = ("bench", "accept")
NAMES = [pytest.param(name, marks=[pytest.mark.trains] * (name in TRAINING)) for name in KINDS]


@pytest.mark.parametrize("name", NAMES)
def test_start_status_cancel_kill_resume_publish_and_report(cli, shared_store, name):
    if name == "toy":
        with_plugins(cli)
    words = check_life_cycle(cli, shared_store, KINDS[name], [], partial(local_drivers, cli))

    # What follows does not depend on the launcher, so the cluster tests leave it out.
    assert cli("status", "out").stdout.startswith("finished")
    cli("report", "out", "--to", "junit.xml")
    assert ElementTree.parse(cli.cwd / "junit.xml").find(".//testcase") is not None
    shutil.copytree(cli.cwd / "out", cli.cwd / "copy")
    pairs = json.loads(cli("compare", "out", "copy", "--json").stdout)["pairs"]
    assert pairs and all(pair["ratio"]["value"] == 1 for pair in pairs)
    planned = json.loads(cli(*words, "out=new", "--dry-run", "--json").stdout)
    assert (planned["kind"], planned["total"]) == (KINDS[name].name, KINDS[name].units)
    assert not (cli.cwd / "new").exists()


@pytest.mark.parametrize("name", NAMES)
def test_a_toy_launcher_runs_every_kind(cli, name):
    words = start_words(cli, KINDS[name], ["launcher.kind=toy", "tracking=off", "--json"])
    done = with_plugins(cli)(*words)
    assert "Started toy job" in done.stderr
    assert json.loads(done.stdout)["done"] == KINDS[name].units


def test_a_launcher_that_is_not_installed_is_named(cli):
    assert "installed kinds are local, slurm, ray" in cli("net", "launcher.kind=toy", code=2).stderr


@pytest.mark.parametrize("name", ["series", "scale", "inference", "suite"])
def test_every_kind_retries_as_often_and_then_exits_with_3(cli, name):
    hook = f"launcher.before_run=echo >> {cli.cwd}/calls; exit 1"
    done = cli(*start_words(cli, KINDS[name], [hook, "launcher.retries=1", "tracking=off"]), code=3)
    assert "failed 2 times" in done.stdout + done.stderr
    units_tried = 1 if name == "series" else KINDS[name].units  # a series needs all its runs
    assert len((cli.cwd / "calls").read_text()) == 2 * units_tried


def test_a_retried_inference_benchmark_keeps_and_discloses_its_first_attempt(cli):
    hook = f"launcher.before_run=test -e {cli.cwd}/once || {{ touch {cli.cwd}/once; exit 1; }}"
    cli(*start_words(cli, KINDS["inference"], [hook, "tracking=off"]))
    (retry,) = (one for one in cli.result()["findings"] if one["code"] == "retry")
    assert retry["level"] == "warning" and "exited with code 1" in retry["message"]
    assert (cli.cwd / "out/attempts/1/unfinished.json").exists()


def test_a_result_derived_with_from_is_a_finished_job(cli, shared_store):
    cli.env["MLFLOW_TRACKING_URI"] = shared_store
    shutil.copytree(ROOT / "tests/stored/study_1/scale", cli.cwd / "study")
    started = json.loads(cli("scale", "--from", "study", "out=out", "--json").stdout)
    assert started == json.loads(cli("status", "out", "--json").stdout)
    assert (started["kind"], started["state"], len(started["points"])) == ("study", "finished", 3)
    assert "already finished" in cli("cancel", "out").stdout
    assert len(json.loads(cli("publish", "out", "--json").stdout)["runs"]) == 1
