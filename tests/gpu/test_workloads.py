"""Each workload family on a real device. Synthetic batches stand in for the data sets."""

import pytest

from trainbench.config.memory import estimate
from trainbench.core.importing import extra_of, is_installed

pytestmark = pytest.mark.gpu

LOSSES = "gpu_cases:losses_on_one_batch"
SMALL_LORA = (
    "benchmark=lora_tiny",
    "benchmark.workload.layers=2",
    "benchmark.workload.vocabulary=512",
)
FULL_SIZE_SETTINGS = [
    f"benchmark.deepspeed.{setting}"
    for setting in ("precision=bf16", "zero=3", "partitioned=true", "recompute=true")
]


def skip_without_extra(agent, *overrides):
    extra = extra_of(agent.config(*overrides).built_in.workload_class)
    if extra and not is_installed(extra):
        pytest.skip(f"needs the extra {extra}")


@pytest.mark.parametrize("family", ["dlrm", "rgat", "flux", "retinanet"])
def test_a_family_learns_in_fp32_and_bf16(agent, family):
    skip_without_extra(agent, benchmark := f"benchmark={family}_tiny")
    exact, rounded = (agent.on_ranks(LOSSES, benchmark, f"precision={p}") for p in ("fp32", "bf16"))
    assert exact[-1] < exact[0] and rounded[-1] < rounded[0]
    assert rounded[0] == pytest.approx(exact[0], rel=0.05)


@pytest.mark.parametrize(
    ("model", "further"),
    [
        (["benchmark=gpt_oss_tiny"], []),
        (["benchmark=deepseek_tiny"], ["benchmark.deepspeed.offload=all"]),
        (SMALL_LORA, []),
    ],
    ids=["gpt_oss", "deepseek", "lora"],
)
def test_the_settings_of_the_full_sizes_keep_the_loss(agent, device, model, further):
    skip_without_extra(agent, *model)
    if "gpt_oss" in model[0] and device == "cuda":  # flex attention has no backward pass on a CPU
        further = ["benchmark.workload.attention=flex_attention"]
    plain = agent.on_ranks(LOSSES, *model)
    sharded = agent.on_ranks(LOSSES, *model, *FULL_SIZE_SETTINGS, *further)
    assert sharded == pytest.approx(plain, rel=0.03)
    assert plain[-1] < plain[0] and sharded[-1] < sharded[0]


def test_a_compiled_step_never_waits_and_needs_the_estimated_memory(agent, device):
    words = ["benchmark=llama_190m", "procs_per_node=1", "benchmark.deepspeed.max_micro_batch=16"]
    if device == "cpu":
        words = ["precision=bf16"]
    peak = agent.on_ranks("gpu_cases:peak_of_a_step_that_never_waits", *words)
    expected = pytest.approx(estimate(agent.config(*words)).total, rel=0.15)
    assert peak == (expected if device == "cuda" else None)
