"""The times that a system reports for the stages of its requests."""

import pytest
from support.inference import infer

from trainbench.inference.mlflow_record import inference_record
from trainbench.jobs.kinds import open_job


def staged(out, name):
    system = ("system=staged", f"system._target_=staged_systems.{name}")
    return infer(out, *system, "scenario=offline", "compliance=off")


def test_a_result_has_the_statistics_of_each_stage(tmp_path):
    result = staged(out := tmp_path / "out", "Batched")
    stages = result.final.measurement.stages
    assert list(stages) == ["sleep", "read"]
    assert 0.002 <= stages["sleep"].median < 1
    assert stages["read"].model_dump() == {"mean": 9.5, "median": 10, "tail": 19, "max": 19}
    line = open_job(out).document().key_figures["Stage read"]
    assert line == "mean 9,500 ms, median 10,000 ms, p99 19,000 ms"
    assert inference_record(out).metrics["stage.read_tail_s"] == 19


def test_overlapping_requests_keep_their_own_stages(tmp_path):
    stages = staged(tmp_path / "out", "Streamed").final.measurement.stages
    assert (stages["tool"].mean, stages["tool"].max) == (pytest.approx(10), 19)
