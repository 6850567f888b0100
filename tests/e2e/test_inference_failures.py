"""Single test runs against faulty systems, which could make LoadGen hang or wrongly say VALID."""

import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml
from support.inference import SYSTEMS, drafted, served

from trainbench.config.compose import compose_inference
from trainbench.config.folders import config_files
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.inference import pool as pool_module
from trainbench.inference.loadgen.metrics import client_bottleneck
from trainbench.inference.loadgen.protocol import LoadTest
from trainbench.inference.loadgen.scenarios import ScenarioRunner


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    out = tmp_path_factory.mktemp("bench")
    with drafted("system=endpoint", f"out={out}").pool as pool:
        yield pool


@pytest.fixture
def runner_for(bench, tmp_path):
    with ExitStack() as stack:

        def make(*overrides):
            config = compose_inference(overrides, [SYSTEMS])
            system = stack.enter_context(bench.serving(config.system))
            trial = LoadTest(
                kind="server", system=system, traffic=config.traffic, limit=config.limit
            )
            return ScenarioRunner(bench, trial, tmp_path, final_s=1)

        yield make


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (["system=doubler", "system.fault=raise"], "RuntimeError in scripted_systems.py"),
        (["system=doubler", "system.fault=twice"], "gave 2 answers to 1 inputs"),
        (["system=doubler", "system.fault=hang", "system.timeout_s=1"], "no answer within 1 s"),
        (["system=talker", "system.most=0"], "no tokens"),
        (["system=talker", "system.most=1"], "one token"),
    ],
)
def test_a_faulty_system_is_invalid(runner_for, fault, reason):
    runner = runner_for(*fault, "system.after=10", "system.max_batch=1", "scenario=offline")
    done = runner.closed_loop("offline", 1, 0.1)
    assert reason in done.problem


def test_a_server_run_that_hangs_is_aborted(runner_for):
    runner = runner_for(
        "system=doubler", "system.fault=hang", "system.after=9", "system.timeout_s=0.5"
    )
    done = runner.server(100, 600, 1)
    assert done.measurement.given_up
    assert "no answer within" in done.problem


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("crash", InfrastructureError, "The test on node .* killed by signal 6"),
        ("freeze", InfrastructureError, "froze"),
        ("unready", InfrastructureError, "Cannot prepare a sample: no answer within 1 s"),
        ("unreadable", BadInput, "Cannot prepare a sample.*a damaged file"),
    ],
)
def test_a_test_process_that_crashes_or_hangs_is_explained(
    runner_for, monkeypatch, fault, kind, message
):
    if fault == "freeze":
        monkeypatch.setattr(pool_module, "FREEZE_MARGIN_S", 1)
    runner = runner_for(
        "system=doubler", f"system.fault={fault}", "system.after=9", "system.timeout_s=1"
    )
    with pytest.raises(kind, match=message):
        runner.server(1000, 0.1, 1)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("refuse", "HTTP 429"),
        ("hang", "no answer within"),
        ("cut", "broke off"),
        ("error", "Out of memory"),
        ("abort", "finish_reason abort"),
        ("one_token", "one token"),
    ],
)
def test_failed_requests_count_as_missing_the_slo(runner_for, fault, reason):
    limit = ("limit.percentile=90", "limit.ttft_ms=300", "limit.tpot_ms=200")
    server = served(f"--fault {fault} --every 5")
    runner = runner_for(*server, *limit, "traffic.output_tokens=3", "system.timeout_s=1")
    run = runner.server(300, 0.2, 1e9)
    assert run.measurement.failed >= run.measurement.requests // 5
    assert reason in run.problem
    assert "performance constraints" in run.loadgen.unmet  # its own logs agree
    assert not run.loadgen.errors


def test_a_connection_that_the_server_has_closed_is_no_failure(runner_for):
    runner = runner_for(*served("--one-use"), "traffic.output_tokens=2")
    assert runner.run("repeats").passed


def test_a_run_too_short_for_early_stopping_is_extended(runner_for):
    limit = ("limit.percentile=90", "limit.ttft_ms=700", "limit.tpot_ms=null")
    runner = runner_for(*served("--fault refuse --every 30"), *limit, "traffic.output_tokens=2")
    assert runner.server(300, 0.1, 1e9).passed
    first, *_, last = runner.runs
    assert "early stopping needs" in first.problem
    assert first.measurement.requests == 44 < last.measurement.requests
    assert last.loadgen.valid


def test_a_run_that_ends_too_soon_is_extended(runner_for):
    runner = runner_for("system=doubler", "system.delay_s=0.002", "scenario=offline")
    assert runner.closed_loop("offline", 1, 1).measurement.seconds >= 1
    assert runner.runs[0].loadgen.unmet == ["min duration"]


def test_an_overload_is_seen_before_it_reaches_the_bound(runner_for):
    runner = runner_for("system=doubler", "system.delay_s=0.02", "limit.latency_ms=60000")
    run = runner.server(600, 0.5, safe_qps=360)
    assert run.loadgen.valid
    assert "backlog" in run.problem


def test_a_client_bottleneck_is_detected(runner_for):
    limit = ("limit.ttft_ms=100", "limit.tpot_ms=null", "traffic.output_tokens=2")
    runner = runner_for(*served(), *limit)
    measured = runner.run("server", qps=10**5, min_queries=600).measurement
    assert client_bottleneck(measured, runner.base.limit)
    assert measured.times["ttft"].tail >= measured.client_lag_s > 0.01


def test_the_presets_match_loadgens_built_in_slos():
    presets = [name.split("/")[1] for name in config_files([]) if name.startswith("preset/")]
    script = (
        "import mlperf_loadgen as lg, os, sys\n"
        "for model in sys.argv[1:]:\n"
        "    if not os.fork():\n"
        "        s = lg.TestSettings(); s.FromConfig(os.devnull, model, 'Server')\n"
        "        tokens = s.ttft_latency, s.tpot_latency\n"
        "        print(*(tokens if s.use_token_latencies else [s.server_target_latency_ns]))\n"
        "        break\n"
        "    os.wait()\n"
    )
    models, ours = [], []
    for preset in presets:
        content = yaml.safe_load(config_files([])[f"preset/{preset}"].read_text())
        limits = content.get("limits", {}) if "rules" in content else {}
        for scenario, bounds in limits.items():
            models.append(content["rules"]["model"] + "-interactive" * (scenario == "interactive"))
            ours.append(" ".join(str(ms * 10**6) for ms in bounds.values()))
    assert len(models) == 19
    assert (
        subprocess.check_output([sys.executable, "-c", script, *models], text=True).splitlines()
        == ours
    )
