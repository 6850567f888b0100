"""`infer quick` against the scripted server and scripted systems."""

import json
from contextlib import nullcontext
from pathlib import Path
from tempfile import mkdtemp

import pytest
from support.inference import SYSTEMS, served

from trainbench import api
from trainbench.config.inference import System
from trainbench.core.errors import BadInput
from trainbench.inference.loadgen import harness
from trainbench.inference.pool import InferencePool
from trainbench.inference.quick.job import QuickSweep
from trainbench.jobs import lifecycle
from trainbench.jobs.plan import Request
from trainbench.report.formats import to_csv


def drafted(*overrides):
    return QuickSweep.draft(Request.of("infer", ["tracking=off", *overrides], [SYSTEMS]))


def swept(out, *overrides):
    lifecycle.start(job := drafted(f"out={out}", "duration_s=0.3", *overrides))
    return job


def codes(curve):
    return {finding.code for finding in curve.findings} - {"few_requests", "client_bottleneck"}


def test_prompts_have_the_asked_length_and_no_cache_has_seen_them(tmp_path):
    server = served("--ttft 0.05 --tpot 0.005 --slots 2 --cache --reports-cache --template 30")
    traffic = "traffic.samples=2", "traffic.prompt_tokens=48", "traffic.output_tokens=5"
    job = swept(tmp_path, *server, *traffic, "concurrency=4,1", "price.hourly=3.6")
    (curve,) = job.result().curves
    assert [point.name for point in curve.points] == ["concurrency=1", "concurrency=4"]
    for point in curve.points:
        assert (point.measurement.prompt_tokens, point.measurement.output_tokens) == (48, 5)
        assert set(point.percentiles) == {"ttft", "tpot", "itl", "latency"}
        assert point.percentiles["ttft"]["p50"] >= 0.05
        assert point.cost.per_request == pytest.approx(0.001 / point.requests_per_s)
    assert (codes(curve), job.exit_code()) == (set(), 0)
    assert "no MLPerf scenario" in job.document().summary
    assert "ttft_p99_s" in to_csv(job.document())
    assert (tmp_path / "plots/ttft.svg").exists()


def test_no_cache_has_seen_a_chat_of_typed_parts(tmp_path):
    row = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]}
    (data := tmp_path / "chats.json").write_text(json.dumps([row, row]))
    server = served("--ttft 0.02 --cache --reports-cache")
    words = f"traffic.data={data}", "traffic.output_tokens=2", "concurrency=1"
    (curve,) = swept(tmp_path / "out", *server, *words).result().curves
    assert curve.points[0].percentiles["ttft"]["p50"] >= 0.02


def test_failed_requests_fail_the_sweep_and_a_template_without_room_is_named(tmp_path):
    server = served("--ttft 0.01 --tpot 0.01 --fault abort --after 3 --every 3 --template 30")
    job = swept(tmp_path, *server, "traffic.output_tokens=3", "concurrency=3")
    (curve,) = job.result().curves
    assert (codes(curve), job.exit_code()) == ({"failed_requests", "long_prompts"}, 1)
    assert curve.best is None and curve.points[0].meets_slo is False


def test_a_server_that_breaks_down_leaves_the_loads_before_it(tmp_path):
    server = served("--ttft 0.02 --fault refuse --after 5")
    job = swept(tmp_path, *server, "traffic.output_tokens=2", "concurrency=1,2")
    (curve,) = job.result().curves
    assert [point.name for point in curve.points] == ["concurrency=1"]
    assert (codes(curve), job.exit_code()) == ({"failed_requests", "left_out"}, 1)


def test_a_system_that_dies_between_two_loads_leaves_the_first(tmp_path, monkeypatch):
    run = InferencePool.run

    def broken_at_two(pool, test, progress):
        if test.concurrency == 2:
            test = test.replace(system=System(_target_=test.system.target, fault="crash"))
        return run(pool, test, progress)

    monkeypatch.setattr(InferencePool, "run", broken_at_two)
    job = swept(tmp_path, "system=doubler", "system.delay_s=0.01", "concurrency=1,2")
    (curve,) = job.result().curves
    assert [point.name for point in curve.points] == ["concurrency=1"]
    assert (codes(curve), job.exit_code()) == ({"left_out"}, 1)


def test_a_system_that_parses_its_input_gets_it_unaltered(tmp_path):
    (data := tmp_path / "d.csv").write_text("input\n1 + 2\n3 + 4\n")
    words = "system=staged", "system._target_=scripted_systems.Parser", f"traffic.data={data}"
    job = swept(tmp_path / "out", *words, "qps=50")
    assert (codes(job.result().curves[0]), job.exit_code()) == ({"unaltered_samples"}, 0)


def test_a_long_answer_outlasts_the_timeout_while_its_tokens_keep_coming(tmp_path):
    slow = *served("--tpot 0.1"), "traffic.output_tokens=15", "system.timeout_s=1"
    (point,) = swept(tmp_path, *slow, "concurrency=1").result().curves[0].points
    assert not point.measurement.failed and point.percentiles["latency"]["p50"] > 1


@pytest.mark.parametrize(
    ("system", "timings"), [("talker", {"ttft", "tpot", "itl"}), ("doubler", set())]
)
def test_each_listed_setting_of_an_in_process_system_gets_a_curve(tmp_path, system, timings):
    curves = swept(tmp_path, f"system={system}", "system.max_batch=1,4", "qps=40").result().curves
    assert [curve.config.name for curve in curves] == [f"{system} max_batch={n}" for n in (1, 4)]
    assert all(set(curve.points[0].percentiles) == {"latency", *timings} for curve in curves)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("concurrency=2 qps=3", "not both"),
        ("concurrency=0,4", "concurrency"),
        ("qps=1e9", "qps"),
        ("scenario=offline", "Give concurrency= or qps="),
        ("accuracy.target=99", "takes no accuracy.target"),
        ("launcher.env.A=1,2", "one allocation"),
        ("concurency=4", "concurrency"),
    ],
)
def test_bad_input_names_its_cause(overrides, cause):
    with pytest.raises(BadInput, match=cause):
        drafted("system=doubler", *overrides.split())


@pytest.fixture
def swept_here(tmp_path, monkeypatch):
    """Sweeps the doubler in this process, which is much quicker than on a node."""
    monkeypatch.syspath_prepend(SYSTEMS)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(InferencePool, "between_hooks", lambda _: nullcontext())
    monkeypatch.setattr(InferencePool, "describe", lambda _: {})
    monkeypatch.setattr(
        InferencePool,
        "run",
        lambda _, test, __: harness._Harness(test, None, Path(mkdtemp(dir=tmp_path))).run(),
    )

    def sweep(name, *overrides):
        words = "system=doubler", "system.delay_s=0.002", "concurrency=1", "duration_s=0.1"
        (job := drafted(f"out={tmp_path / name}", *words, *overrides).create()).run_unit(0)
        job.save_result()
        return job

    return sweep


def test_other_files_under_the_same_names_are_other_traffic(tmp_path, swept_here):
    (data := tmp_path / "d.csv").write_text("file\n1.txt\n2.txt\n")

    def with_files(name, content):
        for file in ("1.txt", "2.txt"):
            (tmp_path / file).write_text(content)
        return swept_here(name, f"traffic.data={data}").path

    before = with_files("before", "a")
    for content, is_other in (("a", False), ("b", True)):
        findings = api.compare(before, with_files(content, content)).pairs[0].findings
        assert any("differ in traffic files" in one.message for one in findings) == is_other


def test_a_load_of_empty_answers_has_failed(swept_here, monkeypatch):
    before = swept_here("before")
    monkeypatch.setattr("scripted_systems.Doubler.predict", lambda _, some: [None] * len(some))
    (curve,) = (after := swept_here("after")).result().curves
    assert (codes(curve), curve.best, after.exit_code()) == ({"failed_requests"}, None, 1)
    assert curve.points[0].requests_per_s == 0
    assert api.compare(before.path, after.path, tolerance=0.05).outcome == "regression"


def test_a_comparison_names_the_edited_files_of_the_system(tmp_path, swept_here):
    weights, folders = tmp_path / "model.pt", []
    for name in ("old", "new"):
        weights.write_text(name)
        folders.append(swept_here(name, f"+system.fault={weights}").path)
    assert [change.what for change in api.compare(*folders).pairs[0].changes] == [str(weights)]
