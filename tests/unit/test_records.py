"""Publishing records of no particular kind of job to a real SQLite tracking store."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pytest

from trainbench.core.findings import error
from trainbench.inference.mlflow_record import inference_record
from trainbench.inference.result import load_result
from trainbench.series.job import Series
from trainbench.series.mlflow_record import series_record
from trainbench.tracking.record import Metric, Record, Timeline, attach, publish
from trainbench.tracking.store import StoreUnavailable, experiment_id, open_store, runs_in

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def client(uri):
    with open_store(uri) as client:
        yield client


@pytest.fixture
def job(tmp_path):
    """A job with an experiment of its own, a part, and a part of that part."""
    folder = tmp_path / "job"
    folder.mkdir()
    (folder / "toy.json").write_text('{"id": "1234abcd"}')
    curve = Timeline(1000, 2000, [Metric("loss", 3.0, step=1), Metric("loss", math.inf, step=2)])
    leaf = Record("0", "leaf", metrics={"seconds": 5.0}, timeline=curve, is_immutable=True)
    return Record(
        "1234abcd",
        "toy",
        experiment=tmp_path.name,
        folder=folder,
        parameters={"model": {"layers": 2}},
        metrics={"score": 7.0, "unknown": None},
        files=[folder / "toy.json"],
        texts={"result.json": "{}"},
        children=[Record("0", "part", children=[leaf])],
    )


def runs_of(client, record):
    return list(runs_in(client, experiment_id(client, record.experiment)))


def by_name(client, record):
    runs = runs_of(client, record)
    named = {run.info.run_name: run for run in runs}
    assert len(named) == len(runs)
    return named


def with_leaf(job, **changes):
    (part,) = job.children
    return replace(job, children=[replace(part, children=[replace(part.children[0], **changes)])])


def test_a_record_becomes_a_tree_of_runs(client, job):
    run_id = publish(client, job)
    runs = by_name(client, job)
    assert (runs["toy"].info.run_id, runs["toy"].data.metrics) == (run_id, {"score": 7.0})
    assert runs["toy"].data.params == {"model.layers": "2"}
    assert {file.path for file in client.list_artifacts(run_id)} == {"toy.json", "result.json"}
    assert runs["part"].data.tags["mlflow.parentRunId"] == run_id
    assert runs["leaf"].data.tags["mlflow.parentRunId"] == runs["part"].info.run_id
    assert (runs["leaf"].info.start_time, runs["leaf"].info.end_time) == (1000, 2000)
    assert math.isnan(runs["leaf"].data.metrics["loss"])


def test_an_unchanged_record_writes_nothing_and_reads_no_timeline(client, job):
    reads = []
    job = with_leaf(job, timeline=lambda: reads.append("log") or Timeline())
    run_id = publish(client, job)
    before = [run.to_dictionary() for run in runs_of(client, job)]
    assert publish(client, job) == run_id
    assert [run.to_dictionary() for run in runs_of(client, job)] == before
    assert reads == ["log"]


def test_a_changed_record_repeats_no_metric_and_keeps_its_parameters(client, job):
    publish(client, job)
    curves = job.children[0].children[0].timeline.curves
    longer = Timeline(1000, 9000, [*curves, Metric("loss", 4.0, step=0)])
    publish(client, replace(with_leaf(job, timeline=longer), parameters={"model": {"layers": 3}}))
    runs = by_name(client, job)
    history = client.get_metric_history(runs["leaf"].info.run_id, "loss")
    assert sorted(point.step for point in history) == [0, 1, 2]
    assert len(client.get_metric_history(runs["toy"].info.run_id, "score")) == 1
    assert runs["toy"].data.params == {"model.layers": "2"}


def test_an_unfinished_job_gets_its_score_only_when_it_has_finished(client, job):
    run_id = publish(client, replace(job, status="unfinished", metrics={"score": 1.0}))
    run = client.get_run(run_id)
    assert (run.info.status, run.data.metrics) == ("KILLED", {})
    run = client.get_run(publish(client, job))
    assert (run.info.run_id, run.info.status) == (run_id, "FINISHED")
    assert run.data.metrics == {"score": 7.0}


@pytest.mark.parametrize("call", ["log_batch", "log_text", "set_terminated"])
def test_an_interrupted_publish_is_completed(client, job, monkeypatch, call):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(client, call, interrupt)
        publish(client, job)
    run_id = publish(client, job)
    runs = by_name(client, job)
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * 3
    assert runs["leaf"].data.metrics["seconds"] == 5.0
    assert len(client.list_artifacts(run_id)) == 2


def test_a_deleted_run_is_published_again_with_its_children_under_it(client, job):
    publish(client, job)
    client.delete_run(by_name(client, job)["part"].info.run_id)
    publish(client, job)
    runs = by_name(client, job)
    assert runs["leaf"].data.tags["mlflow.parentRunId"] == runs["part"].info.run_id


def test_a_moved_folder_is_the_same_job_and_a_copy_is_another(client, job, tmp_path):
    job = replace(job, files=[])
    run_id = publish(client, job)
    moved = replace(job, folder=job.folder.rename(tmp_path / "moved"))
    assert publish(client, moved) == run_id
    copy = replace(job, folder=shutil.copytree(moved.folder, tmp_path / "copy"))
    copy_id = publish(client, copy)
    assert copy_id != run_id
    assert publish(client, moved) == run_id
    shutil.rmtree(moved.folder)
    assert publish(client, copy) == copy_id


def test_a_copy_that_measured_something_else_is_another_job(client, job, tmp_path):
    job = replace(job, files=[])
    run_id = publish(client, job)
    moved = replace(job, folder=job.folder.rename(tmp_path / "moved"))
    copy = replace(job, folder=shutil.copytree(moved.folder, tmp_path / "copy"))
    assert publish(client, with_leaf(copy, metrics={"seconds": 6.0})) != run_id
    assert publish(client, moved) == run_id


def test_a_job_has_one_run_whether_it_is_published_alone_or_under_a_parent(client, job):
    run_id = publish(client, job)
    suite_id = publish(client, Record("suite", "suite", job.experiment, children=[job]))
    assert by_name(client, job)["toy"].data.tags["mlflow.parentRunId"] == suite_id
    assert publish(client, job) == run_id


def test_a_file_is_attached_only_to_a_record_that_is_published(client, job):
    assert attach(client, job, "report.html", "<p>") is None
    assert not runs_of(client, job)
    run_id = publish(client, job)
    assert attach(client, job, "report.html", "<p>") == run_id
    assert "report.html" in {file.path for file in client.list_artifacts(run_id)}


def test_the_runs_that_0_2_0_published_are_found_again(client, tmp_path):
    folder = shutil.copytree(STORED / "format_1/series", tmp_path / "series")
    record = replace(series_record(series := Series(folder)), experiment=tmp_path.name)
    experiment = experiment_id(client, record.experiment)
    tags = {"trainbench.id": series.plan.id, "trainbench.done": "a hash of another kind"}
    parent = client.create_run(experiment, tags=tags | {"folder": "/gone"}).info.run_id
    for run in series.result().runs:
        own = {"trainbench.log": run.log, "mlflow.parentRunId": parent}
        child = client.create_run(experiment, tags={"trainbench.id": series.plan.id} | own)
        client.log_metric(child.info.run_id, "seconds", run.seconds)
    assert publish(client, record) == parent
    assert len(runs_of(client, record)) == 4
    assert len(client.get_metric_history(child.info.run_id, "seconds")) == 1


def test_a_copy_of_an_inference_folder_has_its_own_run_and_no_score_if_unfinished(client, tmp_path):
    whole, cut = (shutil.copytree(STORED / "inference_1", tmp_path / name) for name in "ab")
    load_result(cut).replace(findings=[error("unfinished", "Stopped.")]).save(cut / "result.json")
    runs = [client.get_run(publish(client, inference_record(folder))) for folder in (whole, cut)]
    assert runs[0].info.run_id != runs[1].info.run_id
    assert [run.info.status for run in runs] == ["FINISHED", "KILLED"]
    assert runs[0].data.metrics["qps"] == load_result(whole).qps and not runs[1].data.metrics


def test_artifacts_follow_a_store_that_was_moved(job, tmp_path):
    """This fails if MLflow changes the private classes that `_relocate_artifacts` uses."""
    old, new = tmp_path / "old 100%", tmp_path / "new place"
    with open_store(f"sqlite:///{quote(str(old))}/mlflow.db") as client:
        before = publish(client, job)
    old.rename(new)
    with open_store(f"sqlite:///{quote(str(new))}/mlflow.db") as client:
        after = publish(
            client, Record("later", "later", job.experiment, texts={"result.json": "1"})
        )
        for run_id, text in ((before, "{}"), (after, "1")):
            location = client.get_run(run_id).info.artifact_uri
            assert location == (new / "mlartifacts" / run_id / "artifacts").as_uri()
            assert Path(unquote(urlsplit(location).path), "result.json").read_text() == text
    assert not old.exists()


def test_a_bug_that_surfaces_in_another_library_is_not_an_outage(uri):
    with pytest.raises(json.JSONDecodeError), open_store(uri):
        json.loads("{")
    with pytest.raises(StoreUnavailable) as caught, open_store(uri) as client:
        client.get_run("none")
    assert caught.value.__cause__
