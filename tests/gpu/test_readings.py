"""What NVML and torch report of a real device, through a series and through `bench`."""

import json

import pytest

pytestmark = pytest.mark.gpu


@pytest.fixture
def mid_sized(device):
    """A model that keeps the device busy for some seconds."""
    on_gpu = "benchmark=llama_190m", "benchmark.compile=false"
    chosen = on_gpu if device == "cuda" else ("benchmark.optimizer.warmup_steps=10",)
    return *chosen, "procs_per_node=1", "tracking=off", "out=out"


def test_a_run_is_metered(cli, device, mid_sized):
    cli("run", *mid_sized, "runs=1", "benchmark.division=open", "benchmark.target.value=2.8")
    result = cli.result()
    (run,), found = result["runs"], result["performance"]
    assert run["converged"] and found["peak_memory_bytes"] > 2**26
    if device == "cuda":
        assert 20 < found["gpu_joules_per_run"] / run["seconds"] < 1.2 * found["gpu_peak_watts"]
        assert found["gpu_lowest_mhz"] > 0


def test_bench_reports_mfu(cli, device, mid_sized):
    (point,) = json.loads(cli("bench", *mid_sized, "--json").stdout)["points"]
    assert point["status"] == "ok" and point["performance"]["tokens_per_s"] > 0
    if device == "cuda":
        assert 0.02 < point["performance"]["utilisation"] < 0.8
