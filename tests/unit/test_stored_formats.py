"""What earlier releases stored must open whole. Never change the samples: add new ones."""

import re
import shutil
from pathlib import Path

import pytest
from support import stored_result
from support.shell_runs import codes, message_of

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.data.cache import folder_of
from trainbench.disturbance.monitoring import Monitoring
from trainbench.inference.job import Plan as InferencePlan
from trainbench.inference.loadgen.accuracy import Answers
from trainbench.inference.quick.job import QuickPlan
from trainbench.inference.quick.result import QuickResult, StoredCurve
from trainbench.inference.result import InferenceResult
from trainbench.jobs.job import Stop
from trainbench.jobs.plan import Amendment
from trainbench.launch.launcher import Submission
from trainbench.network.result import NetResult
from trainbench.rules.rcp_table import RcpTable
from trainbench.rules.result import Result
from trainbench.scaling.bench.plan import BenchPlan, Measurements
from trainbench.scaling.bench.result import BenchResult
from trainbench.scaling.plan import Outcome, StudyPlan
from trainbench.scaling.result import ScaleResult
from trainbench.scaling.study import Study
from trainbench.series.attempt import Attempt
from trainbench.series.job import Series
from trainbench.series.plan import Plan
from trainbench.series.suite_summary import Summary

STORED = Path(__file__).parents[1] / "stored"
FORMATS = sorted(STORED.glob("format_*"))


@pytest.mark.parametrize("name", ["net", "scale"])
def test_a_study_opens_and_gives_its_measured_figures_again(name):
    study = Study(STORED / "study_1" / name)
    stored, again = stored_result(study.path), study.result()
    assert not study.remaining()
    for new, old in zip(again.points, stored.points, strict=True):
        # The recipe only groups the points of one result, and changes when a config gains a key.
        fields = old.model_fields_set - {"recipe"}
        assert new.model_dump(include=fields) == old.model_dump(include=fields)


SAMPLES = {
    "format_1/series/plan.json": Plan,
    "format_1/series/result.json": Result,
    "format_1/series/attempts/0.1/attempt.json": Attempt,
    "format_1/suite.json": Summary,
    "study_1/net/study.json": StudyPlan,
    "study_1/net/points/0/point.json": Outcome,
    "study_1/net/net.json": NetResult,
    "study_1/scale/scale.json": ScaleResult,
    "bench_1/bench_plan.json": BenchPlan,
    "bench_1/points/0.json": Measurements,
    "monitoring_1/0.1.json": Monitoring,
    "bench_1/bench.json": BenchResult,
    "inference_1/inference.json": InferencePlan,
    "inference_1/answers.json": Answers,
    "inference_1/result.json": InferenceResult,
    "quick_1/quick_plan.json": QuickPlan,
    "quick_1/curves/0/curve.json": StoredCurve,
    "quick_1/quick.json": QuickResult,
    "jobs_1/job.json": Submission,
    "jobs_1/stop.json": Stop,
    "jobs_1/amendment.json": Amendment,
    "jobs_1/rcp.json": RcpTable,
}


@pytest.mark.parametrize("name", SAMPLES)
def test_every_stored_file_opens_and_a_newer_one_is_refused(name, tmp_path):
    newer = SAMPLES[name].load(STORED / name).model_copy(update={"format": 99})
    newer.save(tmp_path / "newer.json")
    with pytest.raises(BadInput, match=r"has format 99.*upgrade trainbench"):
        SAMPLES[name].load(tmp_path / "newer.json")


@pytest.fixture
def wrapped(tmp_path):
    """A wrapped series of format 1 that stopped after two runs, under its own RCP table."""
    return shutil.copytree(STORED / "wrapped_1/series", tmp_path / "series")


def test_a_wrapped_series_of_format_1_keeps_its_result_and_is_repaired(wrapped):
    stored = Result.load(wrapped / "result.json")
    assert Series(wrapped).result() == stored
    (wrapped / "result_0.txt").write_text((wrapped / "result_0.txt").read_text()[:300])
    shutil.copy(STORED / "format_1/series/result_2.txt", wrapped)
    result = Series(wrapped).result()
    assert result.runs == stored.runs and {"repaired", "foreign_log"} <= codes(result)
    shutil.rmtree(wrapped / "attempts")
    assert "unrecorded" in codes(Series(wrapped).result())


def test_a_log_of_format_1_in_seconds_is_no_longer_valid(wrapped):
    for path in (wrapped / "result_0.txt", wrapped / "attempts/0.1/mllog.txt"):
        path.write_text(re.sub(r'("time_ms": \d{10})', r"\1.", path.read_text()))
    assert "holds seconds" in message_of(Series(wrapped).result(), "timestamps")


def test_data_that_own_code_prepared_in_format_1_is_found_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINBENCH_DATA", str(tmp_path))
    (tmp_path / "benchmark").mkdir()
    (tmp_path / "prep.py").write_text("def f(sources, out, pattern): pass")
    text = "defaults: [llama_tiny, _self_]\ndata: {prepare: {_target_: prep.f}}"
    (tmp_path / "benchmark/mine.yaml").write_text(text)
    (stored := tmp_path / "shakespeare-63e260c50772").mkdir()  # as 0.2.0 named it
    assert folder_of(compose(["benchmark=mine"], [tmp_path]).benchmark.data) == stored


def test_stored_forecasts_are_kept_only_while_they_are_intact_and_fit_the_points(
    tmp_path, monkeypatch
):
    folder = shutil.copytree(STORED / "study_1/scale", tmp_path / "scale")
    first = Study(folder).save_result()
    with monkeypatch.context() as patch:
        patch.delattr("trainbench.scaling.predict.forecasts.fit")
        assert Study(folder).result().model_dump_json() == first.model_dump_json()

    edited = [one.replace(pays_up_to_nodes=512) for one in first.forecasts]
    first.replace(forecasts=edited).save(folder / "scale.json")
    assert Study(folder).save_result().forecasts == first.forecasts

    (folder / "points/2/point.json").unlink()
    assert {one.like for one in Study(folder).result().forecasts} == {"nodes=2"}
