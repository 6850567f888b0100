"""The automatic count of FLOPs, against closed formulas and torch's count of a real pass."""

import pytest
from support.architectures import write_config
from support.tiny_variants import workload_for

from trainbench.config.compose import compose


def counted(workload, size=1):
    from trainbench.workloads.flops import flops_per_sample

    return flops_per_sample(workload, workload.synthetic(size), size)


def decoder_flops(w, mlp, keys_per_query, head=None, weight_passes=3):
    """`mlp` is one layer's active weights, and `keys_per_query` is summed over the layers."""
    head = head or w.hidden // w.heads
    weights = w.layers * (2 * w.hidden * head * (w.heads + w.kv_heads) + mlp)
    weights += w.vocabulary * w.hidden
    return 2 * w.sequence * (weight_passes * weights + 3 * 2 * keys_per_query * w.heads * head)


@pytest.mark.parametrize("name", ["llama_tiny", "llama_1b", "llama31_8b"])
def test_llama_has_the_closed_formula(name):
    w = workload_for(name)
    expected = decoder_flops(w, 3 * w.hidden * w.ffn, w.layers * (w.sequence + 1) / 2)
    assert counted(w, 2) == pytest.approx(expected, rel=1e-4)


def test_only_active_experts_and_keys_in_the_window_count():
    w = workload_for("gpt_oss_20b")
    windowed = sum(min(position + 1, w.window) for position in range(w.sequence)) / w.sequence
    keys = w.layers / 2 * (windowed + (w.sequence + 1) / 2)
    mlp = w.hidden * (w.experts + w.top_k * 3 * w.ffn)
    assert counted(w) == pytest.approx(decoder_flops(w, mlp, keys, w.head_dim), rel=1e-4)


def test_frozen_weights_get_no_gradient():
    w = workload_for("llama2_70b_lora", layers=8)
    keys = w.layers * (w.sequence + 1) / 2
    expected = decoder_flops(w, 3 * w.hidden * w.ffn, keys, weight_passes=2)
    # The adapters add a little, and the first layer's input needs no gradient.
    assert counted(w) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "bloom"])
def test_a_config_counts_causal_attention_whichever_kernel_it_trains_with(tmp_path, model_type):
    from trainbench.training.loop import build_workload

    path = write_config(tmp_path, model_type)
    workload = build_workload(compose([f"benchmark.model={path}", "benchmark.seq_len=512"]))
    layer = 12 * 32 * 32 if model_type == "bloom" else 32 * (2 * 32 + 2 * 16 + 3 * 48)
    expected = 6 * 512 * (2 * layer + 256 * 32 + 2 * 513 * 32)
    assert counted(workload) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text"])
def test_more_experts_add_only_to_the_router(tmp_path, model_type):
    from trainbench.training.loop import build_workload

    def flops(experts):
        sizes = {"num_local_experts": experts, "num_experts_per_tok": 2, "attention_chunk_size": 8}
        path = write_config(tmp_path, model_type, **sizes, output_router_logits=False)
        return counted(build_workload(compose([f"benchmark.model={path}", "benchmark.seq_len=16"])))

    assert flops(12) - flops(4) == 6 * 16 * 2 * 32 * 8


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[("dlrm_tiny", {}), ("flux_tiny", {}), ("rgat_tiny", {})],
        ("deepseek_tiny", {"sequence": 2}),  # torch counts attention without its mask
    ],
)
def test_the_count_is_that_of_a_real_forward_and_backward_pass(name, options):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from trainbench.workloads.flops import flops_per_sample

    workload = workload_for(name, **options)
    model, batch = workload.model(), workload.synthetic(4)
    if name == "deepseek_tiny":  # torch does not count grouped matmuls
        model.lm.set_experts_implementation("eager")
    in_fp32 = {key: one.float() if one.is_floating_point() else one for key, one in batch.items()}
    plain_attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with plain_attention, FlopCounterMode(display=False) as real:
        workload.loss(model, in_fp32).backward()
    assert 4 * flops_per_sample(workload, batch, 4) == pytest.approx(real.get_total_flops(), 3e-3)


def users_workload(forward, **methods):
    """Its model has a router, four experts and a convolution, for `forward` to use."""
    import torch
    from torch import nn

    from trainbench.workloads import Workload

    def model(self):
        experts = nn.ModuleList(nn.Linear(8, 16) for _ in range(4))
        convolution = nn.Conv1d(4, 6, 3, groups=2)
        return nn.ModuleDict({"router": nn.Linear(8, 4), "experts": experts, "conv": convolution})

    methods |= {
        "model": model,
        "synthetic": lambda self, size: {"x": torch.randn(size, 8)},
        "loss": lambda self, model, batch: forward(model, batch["x"]),
    }
    return type("Own", (Workload,), methods | dict.fromkeys(["open", "evaluate"], model))()


def routed(model, x):
    chosen = model.router(x).topk(2).indices
    used = [(expert, (chosen == n).any(dim=1)) for n, expert in enumerate(model.experts)]
    return sum(expert(x[rows]).sum() for expert, rows in used if rows.any())


def recomputed(model, x):
    from torch.utils.checkpoint import checkpoint

    return checkpoint(model.router, x.requires_grad_(), use_reentrant=True).sum()


def with_teacher(model, x):
    import torch

    with torch.no_grad():
        return model.router(x).sum()


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (routed, 4 * (8 * 4 + 2 * 8 * 16)),  # the input needs no gradient
        (recomputed, 6 * 8 * 4),
        (with_teacher, 2 * 8 * 4),
        (lambda model, x: model.conv(x.view(-1, 4, 2).repeat(1, 1, 5)).sum(), 4 * 6 * 8 * 2 * 3),
    ],
)
def test_a_users_model_is_counted(forward, expected):
    assert counted(users_workload(forward), 50) == expected


def test_a_stated_count_wins_and_an_unknown_kernel_gives_none(capsys):
    import torch

    @torch.library.custom_op("tests::kernel", mutates_args=())
    def kernel(x: torch.Tensor) -> torch.Tensor:
        return x @ x.T

    def forward(model, x):
        return kernel(model.router(x))

    assert counted(users_workload(forward, flops_per_sample=lambda self: 7.0)) == 7
    assert counted(users_workload(forward)) is None
    assert "tests.kernel" in capsys.readouterr().err
