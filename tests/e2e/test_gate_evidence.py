"""What keeps a wrapped command from passing a gate or a target, though its times look fine."""

import pytest
from support.shell_runs import HONEST, Project, codes, message_of

from trainbench import api
from trainbench.jobs.kinds import open_job
from trainbench.jobs.publishing import publish

V1 = "benchmark.revision=v1"


def pair_of(a, b, *changed):
    return api.compare(a, b, tolerance=0.03, changed=changed).pairs[0]


def test_a_baseline_from_the_store_gets_the_checks_of_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    project = Project(tmp_path, "start; sleep 0.1; evaluate 2.0 50; sleep 0.1; finish")
    project.run(V1, out="a")
    publish(open_job(tmp_path / "a"))
    project.write(HONEST)  # as if it had resumed
    pair = pair_of("@last", project.run(V1).path)
    assert pair.gate.outcome == "inconclusive" and "maybe_resumed" in codes(pair)


def test_work_that_moves_off_the_clock_does_not_pass(tmp_path):
    project = Project(tmp_path, "log init_start; start; sleep 0.3; finish")
    a = project.run(V1, out="a")
    project.write(f"log init_start; sleep 1.5; {HONEST}")
    b = project.run(V1)
    pair = pair_of(a.path, b.path)
    assert pair.gate.outcome == "inconclusive" and "untimed_work" in codes(pair)
    assert "untimed_work" not in codes(pair_of(a.path, b.path, "initialisation"))


def test_crashes_that_retries_hide_do_not_pass(tmp_path):
    project = Project(tmp_path, "start; sleep 0.3; finish")
    a = project.run(V1, out="a")
    project.write(f"[ $RUN -lt 2 ] && mkdir ../tried_$RUN && start && exit 1; {HONEST}")
    b = project.run(V1)
    pair = pair_of(a.path, b.path)
    assert pair.gate.outcome == "inconclusive"
    assert "2 of B's attempts failed" in message_of(pair, "more_failures")
    assert "more_failures" not in codes(pair_of(b.path, a.path))


@pytest.mark.parametrize(
    ("target", "quality", "problem"),
    [
        ("loss 1.0 min", 0, "exactly 0"),
        ("accuracy 0.75 max", 12.5, "in percent"),
        ("errors 1 min", 0, None),
    ],
)
def test_a_quality_that_cannot_be_real_does_not_meet_the_target(tmp_path, target, quality, problem):
    stop = """log run_stop null '"status": "success"'"""
    project = Project(tmp_path, f"log run_start; sleep 0.05; evaluate {quality} 100; {stop}")
    keys = zip(("metric", "value", "direction"), target.split(), strict=True)
    result = project.run(*(f"benchmark.target.{key}={value}" for key, value in keys))
    assert result.verdict == ("invalid" if problem else "valid")
    assert not problem or problem in message_of(result, "target_missed")
