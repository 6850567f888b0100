"""The private parts of torch, DeepSpeed and Transformers that the *_internals.py modules rely on.

A failure names the part that a new release has removed or changed. Attributes that exist only in a
running distributed job are looked for in the library's source, to keep these tests quick.
"""

import inspect
import pkgutil
import sys
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

DEEPSEEK = "transformers.models.deepseek_v3.modeling_deepseek_v3"
ZERO = "deepspeed.runtime.zero.partition_parameters"
ZERO_2 = "deepspeed.runtime.zero.stage_1_and_2"

# Each function, with the parameters that it must start with. All others must be optional.
SIGNATURES = {
    "deepspeed.runtime.config:DeepSpeedConfig": ["config"],
    "deepspeed.moe.utils:is_moe_param": ["param"],
    "deepspeed.moe.utils:configure_moe_param_groups": ["model_parameters"],
    "deepspeed:DeepSpeedEngine._consolidated_16bit_state_dict": ["self"],
    "deepspeed:DeepSpeedEngine.zero_optimization_partition_weights": ["self"],
    "deepspeed:DeepSpeedEngine.autotp_size": ["self"],
    f"{ZERO_2}:DeepSpeedZeroOptimizer.allreduce_and_scatter": [
        *("self", "bucket", "communication_data_type"),
    ],
    f"{ZERO_2}:DeepSpeedZeroOptimizer._add_to_grad_partition_buffer": ["output", "source"],
    "deepspeed.runtime.comm.coalesced_collectives:_torch_reduce_scatter_fn": [
        *("input_tensor", "output_tensor", "group"),
    ],
    "deepspeed.module_inject.auto_tp:AutoTP._replace_with_config": ["self", "child", "name"],
    "torch.cuda:_sleep": ["cycles"],
    "transformers.initialization:no_init_weights": [],
    "transformers:PreTrainedModel._init_weights": ["self", "module"],
    f"{DEEPSEEK}:DeepseekV3DecoderLayer": ["config", "layer_idx"],
    f"{DEEPSEEK}:DeepseekV3RMSNorm": ["hidden_size", "eps"],
    f"{DEEPSEEK}:DeepseekV3RotaryEmbedding.forward": ["self", "x", "position_ids"],
}

IN_SOURCE = [
    (ZERO, "param.ds_shape = "),
    (ZERO, "param.ds_numel = "),
    (ZERO, "param.ds_tensor = "),
    (ZERO, "param.ds_tensor.ds_numel = "),
    (ZERO, "param.ds_secondary_tensor = "),
    (ZERO, "param.ds_process_group = "),
    (ZERO, "zero_init_context += 1"),
    (ZERO_2, "all_gather_dp_groups(groups_flat=self.bit16_groups_flat,"),
    (ZERO_2, "dp_process_group=self.real_dp_process_group,"),
    (ZERO, "param.convert_to_zero_parameters = "),
    (ZERO, "ds_zero_partition_process_group"),
    (ZERO_2, "append((copy_ranks, grad_slice, grad_partition_output))"),
    (ZERO_2, " = self.scaled_global_norm()"),
    (ZERO_2, " = self._get_preflattened_grad_partition(i)"),
    (ZERO_2, "self.unscale_and_clip_grads([single_grad_partition], scaled_global_grad_norm)"),
    (ZERO_2, "self.reduce_independent_p_g_buckets_and_remove_grads(param, i)"),
    (ZERO_2, "self.reduce_ipg_grads()"),
    ("torch.optim.adam", 'grad_scale=getattr(self, "grad_scale", None)'),
    ("torch.optim.adam", 'found_inf=getattr(self, "found_inf", None)'),
    (ZERO_2, "self.optimizer = init_optimizer"),
    ("deepspeed.runtime.zero.stage3", "self.optimizer = init_optimizer"),
    ("deepspeed.comm.torch", "deepspeed.ops.__compatible_ops__"),
    ("deepspeed.ops.op_builder.cpu.comm", 'NAME = "deepspeed_shm_comm"'),
    ("deepspeed.module_inject.auto_ep_layer", "self.router = "),
    ("deepspeed.moe.ep_router", "self.gate = nn.Linear("),
    ("deepspeed.moe.ep_router", "self.e_score_correction_bias"),
    ("deepspeed.moe.ep_router", "return top_scores, selected_experts_indices, "),
]


@pytest.fixture(autouse=True)
def deepspeed_internals(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    return import_module("trainbench.training.deepspeed_internals")


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_private_function_keeps_its_signature(name):
    signature, passed = inspect.signature(pkgutil.resolve_name(name)), SIGNATURES[name]
    assert list(signature.parameters)[: len(passed)] == passed, f"{name} is now {signature}"
    signature.bind(*passed)


@pytest.mark.parametrize(("module", "text"), IN_SOURCE)
def test_deepspeed_keeps_a_private_attribute(module, text):
    is_there = text in inspect.getsource(import_module(module))
    assert is_there, f"{module} no longer has `{text}`"


def test_deepspeed_lists_and_checks_its_settings(deepspeed_internals):
    assert {"gradient_clipping", "steps_per_print"} <= deepspeed_internals.known_settings()
    settings = {"train_micro_batch_size_per_gpu": 1}
    assert deepspeed_internals.settings_error(settings) is None
    assert deepspeed_internals.settings_error(settings | {"zero_optimization": {"stage": 7}})


def test_the_lazily_imported_modules_exist():
    import_module("trainbench.training.engine")
    assert {"torch._dynamo", "deepspeed.runtime.zero.muon.muon_optimizer"} <= sys.modules.keys()


def test_new_nccl_groups_take_default_pg_nccl_timeout(monkeypatch):
    from torch.distributed import distributed_c10d

    from trainbench.training.torch_internals import set_default_nccl_timeout

    monkeypatch.setattr(distributed_c10d, "default_pg_nccl_timeout", None)  # restored afterwards
    set_default_nccl_timeout(timedelta(seconds=123))
    assert distributed_c10d._get_default_timeout("nccl") == timedelta(seconds=123)


def test_torch_distributed_has_each_traced_collective_with_a_group_argument():
    import torch.distributed as dist

    from trainbench.scaling.tracer import COLLECTIVES

    present = [name for name in COLLECTIVES if hasattr(dist, name)]
    assert {COLLECTIVES[name] for name in present} == set(COLLECTIVES.values())
    for name in present:
        assert "group" in inspect.signature(getattr(dist, name)).parameters, name
    variants = ("all_gather_", "reduce_scatter_", "all_to_all_")
    untraced = {name for name in dir(dist) if name.startswith(variants)} - COLLECTIVES.keys()
    assert untraced <= {"all_gather_object", "all_gather_coalesced"}


def test_mkldnn_linear_pointwise_computes_a_linear_layer():
    import torch

    from trainbench.training.torch_internals import OneDnnLinear

    torch.manual_seed(0)
    layer, inputs = OneDnnLinear(8, 4), torch.randn(2, 3, 8, requires_grad=True)
    outputs = layer(inputs), torch.nn.Linear.forward(layer, inputs)
    torch.testing.assert_close(*outputs)
    leaves = [inputs, layer.weight, layer.bias]
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), leaves) for y in outputs))


def test_deepseeks_router_and_decoder_layer_keep_their_outputs():
    import torch
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    from trainbench.workloads import transformers_internals as internals

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "moe_intermediate_size": 8}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "q_lora_rank": 4}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    config = DeepseekV3Config(
        **sizes, **heads, **experts, num_hidden_layers=1, first_k_dense_replace=0
    )
    decoder = internals.build_and_initialise(lambda: DeepseekV3ForCausalLM(config)).model
    decoder.layers.append(internals.SecondTokenLayer(config))
    router, logits, chosen = decoder.layers[-1].mlp.gate, [], []
    internals.record_routing(router, logits, chosen)
    tokens, positions = torch.tensor([[1, 2, 3]]), torch.arange(3)[None]
    states = internals.second_token_states(decoder, torch.randn(1, 3, 8), tokens, positions)
    assert states.shape == (1, 3, 8)
    assert router.e_score_correction_bias.shape == (4,)
    assert (logits[0].shape, logits[0].dtype) == ((3, 4), torch.float32)
    assert (chosen[0].shape, chosen[0].dtype) == ((3, 2), torch.int64)


def test_the_byte_tokenizer_gives_each_byte_its_own_number():
    from trainbench.workloads.language import byte_tokenizer

    text = "".join(map(chr, range(0x800))) + "€\U0001f600"
    assert byte_tokenizer().encode(text) == list(text.encode())


def test_the_private_names_that_we_use_of_ray():
    """Ray's source is read and not run, because Ray may start only on the isolated test hosts."""
    ray = Path(find_spec("ray").origin).parent
    expected = {
        "_private/ray_constants.py": ["\nENABLE_RAY_CLUSTER = "],
        "scripts/scripts.py": ["ray_constants.ENABLE_RAY_CLUSTER", "\ndef start("],
        "_private/services.py": ["return node_ip_address_from_perspective(address)"],
        "dashboard/modules/dashboard_sdk.py": ["def _do_request("],
        "dashboard/modules/state/state_head.py": ['"/api/v0/logs/{media_type}"', '"lines"'],
        "_private/worker.py": ['"_node_ip_address"', '"_temp_dir"'],
    }
    for file, texts in expected.items():
        for text in texts:
            assert text in (ray / file).read_text(), f"ray/{file} no longer has {text}"
