"""Whole commands on a real device: series, NVML's readings, `doctor`, `infer` and `bench`."""

import json

import pytest
from support import BRIEF, EXAMPLES, curve_of

pytestmark = pytest.mark.gpu

OPEN = *BRIEF, "benchmark.division=open"  # there is no RCP table for the offline text


def test_a_series_is_scored_and_its_model_is_served(cli, device):
    longer = "benchmark.target.value=2.8"  # before that, the model answers only with spaces
    done = cli("run", *OPEN, longer, "benchmark.runs=3", "benchmark.save=model")
    assert f"on {device}" in done.stderr and cli.result()["verdict"] == "valid"
    assert ("gpu" in cli.attempts()["0.1"]["system"]["hardware"]) == (device == "cuda")

    system = "system=language", f"system.model={cli.cwd / 'model'}", f"device={device}"
    load = "scenario=offline", "duration_s=1", "traffic.samples=32"
    result = json.loads(cli("infer", *system, *load, "tracking=off", "out=infer", "--json").stdout)
    assert result["verdict"] == "valid" and result["accuracy"]["score"] > 0.99


def test_compiling_keeps_the_loss_curve_and_stays_off_the_clock(cli):
    words = "run", *OPEN, "runs=1", "procs_per_node=1", "benchmark.workload.eval_sequences=127"
    cli(*words)
    cli(*words, "benchmark.compile=true", "out=compiled", TORCH_LOGS="recompiles")
    plain, compiled = (curve_of(cli.cwd / out / "result_0.txt") for out in ("out", "compiled"))
    assert compiled == pytest.approx(plain, rel=5e-3)
    log = (cli.cwd / "compiled/attempts/0.1/output.log").read_text()
    before, _, after = log.partition("run_start")
    assert "Recompiling" in before and "Recompiling" not in after


def test_doctor_and_a_wrapped_script_use_the_device(cli, offline_config):
    assert "ok    all-reduce" in cli("doctor", "tracking=off").stdout
    folders = "--config-dir", EXAMPLES / "ddp", "--config-dir", offline_config
    cli("run", *folders, "benchmark=ddp", "runs=1", "tracking=off", "out=out")
    assert cli.result()["runs"][0]["converged"]
