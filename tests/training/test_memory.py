"""The memory estimate against the tensors of one rank, at full size, on a fake process group."""

import json

import pytest

from trainbench.config.memory import estimate

pytestmark = pytest.mark.timeout(1800)

H100_BYTES = 80e9
NODES_OF_8_GPUS = {
    "llama31_8b": 1,
    "gpt_oss_20b": 1,
    "llama2_70b_lora": 1,
    "llama31_405b": 72,
    "deepseekv3_671b": 64,
}
# Models that the estimate knows only from their Transformers config.
MODELS = {
    "gpt2": {
        "vocab_size": 50257,
        "n_embd": 1024,
        "n_layer": 12,
        "n_head": 16,
        "n_positions": 1024,
        "activation_function": "gelu_new",
    },
    "qwen3": {
        "vocab_size": 151936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "head_dim": 128,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "hidden_act": "silu",
        "tie_word_embeddings": True,
    },
    "gemma2": {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "head_dim": 256,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    "mixtral": {
        "vocab_size": 32000,
        "hidden_size": 2048,
        "intermediate_size": 4096,
        "num_hidden_layers": 6,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
    },
}


def settings(text):
    return [f"benchmark.deepspeed.{setting}" for setting in text.split()]


def model_words(folder, model_type):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | MODELS[model_type]))
    words = f"benchmark.model={folder}", "benchmark.global_batch_size=64"
    return *words, *settings("max_micro_batch=4")


def measured(agent, *overrides):
    """One rank's peak, after checking the estimate against it."""
    overrides = "procs_per_node=8", "benchmark.compile=false", *overrides
    found = agent.alone("fake_rank:fake_peaks", *overrides)
    estimated = estimate(agent.config(*overrides)).total
    print(found, estimated)
    assert estimated == pytest.approx(found["peak"], rel=0.15)
    return found


def test_a_fake_rank_has_the_peak_of_a_real_one(agent):
    words = (
        "procs_per_node=2",
        "precision=bf16",
        *settings("zero=3 partitioned=true accumulation=2"),
    )
    real = agent.on_ranks("fake_rank:real_peaks", *words)
    assert measured(agent, *words) == pytest.approx(real, rel=0.01)


def test_tensor_parallel_shards_are_partitioned_as_they_are_cut(agent):
    words = "benchmark=llama31_405b", "nodes=72", "procs_per_node=8", "benchmark.workload.layers=6"
    found = agent.alone("fake_rank:fake_initialisation", *words)
    # Six layers' shards are 4.8 GB. Beside the largest tensor's three copies, none may be whole.
    assert found < 3 * 2 * 16384 * 53248 + 0.3e9


@pytest.mark.slow
@pytest.mark.parametrize(("benchmark", "nodes"), NODES_OF_8_GPUS.items())
def test_a_full_size_benchmark_fits_its_gpus(agent, benchmark, nodes):
    found = measured(agent, f"benchmark={benchmark}", f"nodes={nodes}")
    assert found["peak"] < H100_BYTES
    assert found["size"] == agent.config(f"benchmark={benchmark}").built_in.parameters


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen",
    [
        "zero=0 max_micro_batch=1",
        "zero=0 max_micro_batch=2 precision=fp32",
        "zero=1 max_micro_batch=1 recompute=true",
        "zero=2 max_micro_batch=4",
        "zero=2 max_micro_batch=1 overlap=true bucket_size=500000000",
        "zero=3 max_micro_batch=2 recompute=true",
        "zero=3 max_micro_batch=1 partitioned=true",
        "zero=3 max_micro_batch=1 precision=fp8",
    ],
)
def test_the_estimate_follows_the_settings(agent, chosen):
    measured(agent, "benchmark=llama_1b", *settings(chosen))


@pytest.mark.slow
@pytest.mark.parametrize("chosen", ["zero=1", "zero=3", "zero=3 recompute=true"])
@pytest.mark.parametrize("model_type", MODELS)
def test_the_estimate_follows_a_transformers_config(agent, tmp_path, model_type, chosen):
    measured(agent, *model_words(tmp_path, model_type), *settings(chosen))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "attention"), [("gemma2", "flex_attention"), ("qwen3", "eager")]
)
def test_the_estimate_follows_the_attention(agent, tmp_path, model_type, attention):
    measured(agent, *model_words(tmp_path, model_type), f"benchmark.attention={attention}")
