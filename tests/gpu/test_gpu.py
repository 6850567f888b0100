"""`make test-gpu`: NCCL, forking after the imports, and every ZeRO stage on a real device."""

import json

import pytest
from support import BRIEF, EXAMPLES, curve_of

from trainbench.config.study import COLLECTIVES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("zero", range(4))
def test_bf16_follows_fp32(cli, zero):
    words = "run", *BRIEF, "runs=1", f"deepspeed=zero{zero}", "benchmark.target.value=2.6"
    assert "on cuda" in cli(*words).stderr
    cli(*words, "benchmark.deepspeed.precision=bf16", "out=bf16")
    exact, rounded = (curve_of(cli.cwd / out / "result_0.txt")[:4] for out in ("out", "bf16"))
    assert rounded == pytest.approx(exact, rel=0.02)
    assert rounded != exact


def test_the_gpu_follows_the_cpu(cli):
    cli("run", *BRIEF, "runs=1")
    cli("run", *BRIEF, "runs=1", "device=cpu", "out=cpu")
    on_gpu, on_cpu = (curve_of(cli.cwd / out / "result_0.txt") for out in ("out", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)


def test_compiling_keeps_the_loss_curve_and_stays_off_the_clock(cli):
    words = "run", *BRIEF, "runs=1", "benchmark.workload.eval_sequences=127"
    cli(*words)
    cli(*words, "benchmark.compile=true", "out=compiled", TORCH_LOGS="recompiles")
    plain, compiled = (curve_of(cli.cwd / out / "result_0.txt") for out in ("out", "compiled"))
    assert compiled == pytest.approx(plain, rel=1e-3)
    before, _, after = (
        (cli.cwd / "compiled/attempts/0.1/output.log").read_text().partition("run_start")
    )
    assert "Recompiling" in before and "Recompiling" not in after


def test_a_whole_series(cli):
    cli("run", "seed=1", "tracking=off", "out=out")
    assert (cli.result()["verdict"], cli.result()["rcp"]["status"]) == ("valid", "pass")
    assert "gpu" in cli.attempts()["0.1"]["system"]["hardware"]


def test_fp16(cli):
    cli("run", *BRIEF, "runs=1", "benchmark.deepspeed.precision=fp16")
    assert cli.result()["runs"][0]["converged"]


def test_doctor_and_a_wrapped_script_use_nccl(cli):
    assert "ok    all-reduce" in cli("doctor", "tracking=off").stdout
    cli(
        "run",
        "--config-dir",
        EXAMPLES / "ddp",
        "benchmark=ddp",
        "runs=1",
        "tracking=off",
        "out=out",
    )
    assert cli.result()["runs"][0]["converged"]


@pytest.mark.parametrize("twin", ["gpt_oss_tiny", "deepseek_tiny"])
def test_the_settings_of_the_full_sizes_keep_the_loss(cli, twin):
    words, chosen = ("run", *BRIEF, "runs=1"), [f"benchmark={twin}"]
    settings = "precision=bf16", "partitioned=true", "recompute=true", "offload=all", "zero=3"
    full = [f"benchmark.deepspeed.{setting}" for setting in settings]
    cli(*words, *chosen)
    if twin == "gpt_oss_tiny":
        (cli.cwd / "benchmark").mkdir()
        flex = f"defaults: [{twin}, _self_]\nworkload: {{attention: flex_attention}}"
        (cli.cwd / "benchmark/flex.yaml").write_text(flex)
        chosen = ["--config-dir", cli.cwd, "benchmark=flex"]
    cli(*words, *chosen, *full, "out=full")
    plain, sharded = (curve_of(cli.cwd / out / "result_0.txt")[:2] for out in ("out", "full"))
    assert sharded == pytest.approx(plain, rel=0.02)


def test_the_network_sweep_checks_every_collective(cli):
    cli("net", "tracking=off", "out=out")
    result = json.loads((cli.cwd / "out/net.json").read_text())
    assert result["points"][0]["backend"] == "nccl"
    assert {row["collective"] for row in result["rows"] if row["wrong"] == 0} == set(COLLECTIVES)


def test_a_profile_accounts_for_the_step(cli):
    cli("scale", "benchmark=llama_190m", "scale.quick=true", "tracking=off", "out=out")
    (point,) = json.loads((cli.cwd / "out/scale.json").read_text())["points"]
    assert point["shares"]["input"] < 0.05 < point["shares"]["compute"]


def test_the_mid_sized_benchmark_converges_and_is_metered(cli):
    cli("run", "benchmark=llama_190m", "runs=1", "tracking=off", "out=out")
    found = cli.result()["performance"]
    assert cli.result()["runs"][0]["converged"]
    assert found["gpu_joules_per_run"] > 0 and found["peak_memory_bytes"] > 2**30
