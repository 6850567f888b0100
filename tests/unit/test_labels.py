"""`name=`, `tags.KEY=` and the git commit."""

import os
import shlex
import subprocess

import pytest
from support import ROOT

from trainbench.config.identity import identity_of
from trainbench.core.errors import BadInput
from trainbench.jobs.lifecycle import dry_run
from trainbench.jobs.plan import Request
from trainbench.jobs.publishing import record_of
from trainbench.scaling.bench.job import Bench
from trainbench.series.job import Series
from trainbench.tracking.labels import Labels, commit_of

AS_TYPED = {"version": "1.10", "list": "a,b", "odd": "${x} 'é' = $(ls)", "empty": "", "a.b": "null"}


def test_labels_stay_as_typed_reach_the_batch_script_and_change_no_identity():
    words = ["name=007", *(f"tags.{key}={value}" for key, value in AS_TYPED.items())]
    plain, labelled = (
        Series.draft(Request.of("run", ["launcher=slurm", "tracking=off", *more], dry_run=True))
        for more in ([], words)
    )
    assert labelled.plan.labels == Labels(name="007", tags=AS_TYPED)
    assert identity_of(labelled.config) == identity_of(plain.config)
    assert set(words) <= set(shlex.split(dry_run(labelled).splitlines()[-1]))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("tags=main", "cannot be a tag"),
        ("tags.a@b=1", "cannot be a tag"),
        ("tags...=1", "cannot be a tag"),
        (f"tags.{'k' * 251}=1", "at most 250"),
        (f"tags.k={'v ' * 3001}", "at most 6,000"),
        (f"name={'n' * 201}", "at most 200"),
        ("tags.verdict=valid", "sets the tag verdict itself"),
        ("tags.mlflow.parentRunId=1", "itself"),
        ("tags.k=\udcff", "not valid UTF-8"),
        ("tags.api_key=hunter2hunter2", "looks like a secret"),
        ("name=https://me:hunter2hunter2@host/repo", "password"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_a_label_that_cannot_be_stored_is_refused(word, message):
    with pytest.raises(BadInput, match=message) as refusal:
        Request.of("run", [word])
    assert "hunter2" not in str(refusal.value)


def test_the_commit_is_dirty_only_if_a_tracked_file_has_changed(tmp_path):
    def git(*words):
        user = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        env = {"PATH": os.environ["PATH"]}
        return subprocess.check_output(["git", *user, *words], cwd=code, env=env, text=True)

    (code := tmp_path / "code").mkdir()
    git("init", "-q", "-b", "trunk")
    assert commit_of([code]) is None
    (code / "train.py").touch()
    git("add", ".")
    git("commit", "-qm", "Start")
    (code / "results").mkdir()
    (code / "results/log").touch()
    clean = commit_of([code / "results", ROOT])
    assert (clean.hash, clean.branch) == (git("rev-parse", "HEAD").strip(), "trunk")
    assert not clean.is_dirty
    (code / "train.py").write_text("edited")
    git("checkout", "-q", "--detach")
    labels = Request.of("run", ["name=n"]).origin(tracking=False, workdir=code)["labels"]
    assert labels.commit == clean.replace(is_dirty=True, branch=None)
    assert Labels.from_mlflow_tags(labels.mlflow_tags) == labels


def test_any_job_is_published_with_its_labels_verdict_and_score():
    job = Bench(ROOT / "tests/stored/bench_1")
    job.draft_plan = job.plan.replace(labels=Labels(name="nightly", tags={"branch": "main"}))
    record, document = record_of(job), job.document()
    assert record.run_name == f"ok, {document.score} | nightly"
    assert record.tags["branch"] == "main"
