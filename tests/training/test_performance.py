"""What a result says of speed, memory and energy, and what tuning must leave alone."""

import threading

import pytest
from support import CONFIGS, SCRIPTED, codes_of, finish

from trainbench.core.errors import BadInput
from trainbench.rules.judge import judge
from trainbench.rules.performance import peak_flops_of, with_performance
from trainbench.rules.rcp import Rules
from trainbench.rules.run import summarise


@pytest.mark.parametrize("zero", range(4))
def test_the_warm_up_leaves_weights_and_optimiser_as_initialised(agent, zero):
    settings = f"benchmark.deepspeed.zero={zero}", "benchmark.deepspeed.precision=bf16"
    warmed, stepped = agent.on_ranks("inside:changed_by_warm_up", *settings)
    assert warmed == [0, 0] and min(stepped) > 10_000


def test_a_result_gives_speed_memory_and_utilisation(agent):
    log = agent.log("benchmark.max_steps=10")
    result = judge([summarise("a", log)], Rules(runs=3), None, benchmark="llama_tiny")
    found = with_performance(result, {"a": log}, peak=1e12).performance
    assert found.samples_per_s == pytest.approx(320 / result.runs[0].seconds)
    assert found.tokens_per_s == pytest.approx(64 * found.samples_per_s)
    # Six a weight that multiplies (114,688 of them), and causal attention in two layers.
    assert found.utilisation == pytest.approx(found.tokens_per_s * 6 * (114_688 + 8320) / 1e12)
    assert 2**26 < found.peak_memory_bytes < 2**31


@pytest.mark.parametrize(
    ("name", "tflops"),
    {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H100 PCIe": 756, "NVIDIA A100-SXM4-40GB": 312}.items(),
)
def test_the_peak_follows_the_kind_of_gpu(name, tflops):
    assert peak_flops_of(name) == tflops * 1e12
    assert (
        peak_flops_of(f"{name} MIG 1g.10gb") is None and peak_flops_of("NVIDIA RTX A1000") is None
    )


def test_the_gpus_are_read_for_as_long_as_the_clock_runs(cli):
    (gate := cli.cwd / "gate").touch()
    fake = f"launcher.env.PYTHONPATH={CONFIGS / 'nvml'}", "launcher.before_run=sleep 1"
    hold = "launcher.env.HOLD=0", f"launcher.env.HOLD_FILE={gate}"
    process = cli.start("run", *SCRIPTED, *fake, *hold, "runs=1")
    cli.await_line("0.1", "under way")
    threading.Timer(3, gate.unlink).start()
    assert "(not an official power measurement)" in finish(process).stdout
    result = cli.result()
    found = result["performance"]
    assert found["gpu_joules_per_run"] == pytest.approx(
        600 * result["runs"][0]["seconds"], rel=0.15
    )
    assert (found["gpu_peak_watts"], found["gpu_lowest_mhz"]) == (300, 900)
    assert found["gpu_throttled_by"] == ["heat", "power_cap"] and "throttled" in codes_of(result)


def test_a_dry_run_estimates_memory_and_running_out_names_the_setting(cli, agent):
    assert (
        "Memory: about 44"
        in cli("run", "benchmark=llama_1b", "procs_per_node=1", "--dry-run").stderr
    )
    with pytest.raises(BadInput, match=r"out of memory.*deepspeed\.max_micro_batch below 16"):
        agent.log("benchmark.workload._target_=inside.Greedy")
