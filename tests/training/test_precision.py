"""FP8, which a CPU emulates, and the choice of a GPU's kernels, on a stand-in for the GPU."""

import pytest
from support import BRIEF

from trainbench.config.built_in import logged_settings
from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.rules.run import quality_curve, value_of

LINEAR, ATTENTION = (f"lowest_numerical_precision_in_{part}" for part in ("linear", "attn"))
SMALL = *BRIEF, "benchmark.global_batch_size=8", "benchmark.eval_every=40", "benchmark.max_steps=15"
SMALL += ("benchmark.workload.eval_sequences=8",)


@pytest.fixture(scope="module")
def bf16_curve(agent):
    return agent.curve(*SMALL, "precision=bf16")


@pytest.mark.parametrize("zero", [*(pytest.param(n, marks=pytest.mark.slow) for n in range(3)), 3])
def test_fp8_follows_the_bf16_curve_and_is_logged(agent, bf16_curve, zero):
    log = agent.log(*SMALL, "precision=fp8", f"deepspeed=zero{zero}")
    curve = [point.quality for point in quality_curve(log)]
    assert curve == pytest.approx(bf16_curve, rel=0.01)
    assert curve != pytest.approx(bf16_curve, rel=1e-4)  # so it was not bf16
    assert value_of(log, LINEAR) == "fp8"


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["benchmark.compile=true"],
        ["benchmark=gpt_oss_tiny"],
        [f"benchmark.deepspeed.{key}" for key in ("zero=3", "partitioned=true", "recompute=true")],
    ],
    ids=["compiled", "moe", "partitioned"],
)
def test_fp8_works_with_the_other_settings(agent, overrides):
    fp8, bf16 = (agent.curve(*SMALL, f"precision={name}", *overrides) for name in ("fp8", "bf16"))
    assert fp8 == pytest.approx(bf16, rel=0.01) and fp8 != bf16


@pytest.mark.slow
def test_a_model_without_a_layer_for_fp8_is_refused(agent):
    with pytest.raises(BadInput, match="No layer of this model can run in FP8"):
        agent.log("precision=fp8", "benchmark.workload.hidden=72")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("benchmark.deepspeed.tensor_parallel=2", "fp8 needs tensor_parallel=1"),
        ("benchmark.deepspeed.extra.quantization.torchao.fp8.enabled=true", "wrong precision"),
    ],
)
def test_settings_that_would_not_be_the_logged_fp8_are_refused(override, message):
    with pytest.raises(BadInput, match=message):
        compose(["precision=fp8", override])


def test_a_deepspeed_file_that_enables_bf16_allows_fp8(tmp_path):
    (file := tmp_path / "ds.json").write_text('{"bf16": {"enabled": true}}')
    assert (
        compose(["precision=fp8", f"benchmark.deepspeed.file={file}"]).built_in.precision == "fp8"
    )


def test_the_log_names_the_precision_of_each_part():
    def logged(*overrides, **options):
        settings = logged_settings(compose(overrides).placed(8), **options)
        return [settings[key] for key in (LINEAR, ATTENTION, "lowest_numerical_precision_in_comm")]

    assert logged("benchmark=llama31_8b", "precision=fp8") == ["fp8", "bfloat16", "bfloat16"]
    assert logged("benchmark=dlrm_dcnv2", uses_tf32=True) == ["tf32", "tf32", "fp32"]
    assert logged("benchmark=dlrm_dcnv2") == ["fp32"] * 3


def test_tf32_and_fp8_follow_the_kind_of_gpu(agent):
    assert agent.alone("inside:kernels_by_gpu", "precision=fp8") == {
        "V100": {"fp32": False, "bf16": False, "fp8": False},
        "A100": {"fp32": True, "bf16": False, "fp8": False},
        "H100": {"fp32": True, "bf16": False, "fp8": True},
        "H100 without TF32": {"fp32": False, "bf16": False, "fp8": True},
    }
