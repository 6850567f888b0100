"""Every ZeRO stage and precision on a real device, in ranks that are forked after the imports."""

import pytest
from support import BRIEF, curve_of

from trainbench.rules.run import quality_curve, value_of

pytestmark = pytest.mark.gpu

# Three evaluations in 30 steps, of a target that is never reached.
THIRTY_STEPS = *BRIEF, "benchmark.target.value=0.01", "benchmark.max_steps=30"
LINEAR = "lowest_numerical_precision_in_linear"


def curve_and_precision(agent, *overrides):
    log = agent.log(*THIRTY_STEPS, *overrides)
    return [point.quality for point in quality_curve(log)], value_of(log, LINEAR)


@pytest.fixture(scope="module")
def fp32(agent):
    return curve_and_precision(agent)


def test_fp32_uses_tf32_and_follows_the_cpu(cli, fp32, device):
    cli("run", *THIRTY_STEPS, "runs=1", "device=cpu", "procs_per_node=1")
    assert fp32[0] == pytest.approx(curve_of(cli.cwd / "out/result_0.txt"), rel=5e-3)
    assert fp32[1] == ("tf32" if device == "cuda" else "fp32")


@pytest.mark.parametrize("zero", range(4))
def test_the_lower_precisions_follow_fp32(agent, fp32, zero):
    higher = fp32[0]
    for precision, logged in (("bf16", "bfloat16"), ("fp8", "fp8")):
        curve, found = curve_and_precision(agent, f"precision={precision}", f"deepspeed=zero{zero}")
        assert curve == pytest.approx(fp32[0], rel=0.02), precision
        assert curve != higher and found == logged  # each one rounds in its own way
        higher = curve


def test_fp16_learns(agent, device):
    if device == "cpu":
        pytest.skip("few CPUs have fp16")
    # The first steps overflow while the loss scale settles, so this curve lags behind.
    curve, found = curve_and_precision(agent, "precision=fp16")
    assert curve[-1] < curve[0] - 0.5 and found == "fp16"


def test_our_zero_gives_stock_deepspeeds_state(agent):
    words = "benchmark.global_batch_size=12", "benchmark.workload.sequence=8"
    differences = agent.on_ranks("zero_cases:differences_from_stock", *words)
    assert max(differences.values()) < 0.01, differences
