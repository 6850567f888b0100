"""Models that are given only by their config: their loss, their training and what is refused."""

import json
import math

import pytest
from support import EXAMPLES
from support.architectures import ARCHITECTURES, SIZES, write_config
from support.tiny_variants import agent_with

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.rules.run import quality_curve, value_of

SMALL = ["benchmark.seq_len=16", "benchmark.deepspeed.precision=fp32"]
REMOTE_CODE = {
    "shape.py": "from transformers import LlamaConfig\n"
    "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n",
    "net.py": "from transformers import LlamaForCausalLM\nfrom .shape import OwnConfig\n"
    "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n",
}


@pytest.fixture(scope="module")
def agent(data_cache):
    with agent_with("any_model", data_cache) as agent:
        yield agent


def workload_of(path, *overrides):
    from trainbench.training.loop import build_workload

    return build_workload(compose([f"benchmark.model={path}", *SMALL, *overrides]))


def losses_on_two_ranks(agent, folder, cases):
    for name, (model_type, *overrides) in cases.items():
        words = [f"benchmark.model={write_config(folder, model_type)}", *SMALL, *overrides]
        words += ["benchmark.deepspeed.max_micro_batch=2", "device=cpu", "procs_per_node=2"]
        size = 2 if "tensor_parallel" in " ".join(overrides) else 4
        config = compose([*words, f"benchmark.global_batch_size={size}"]).placed(0)
        (folder / f"{name}.plan").write_text(config.model_dump_json())
    return agent.on_ranks("any_model:train_each", f"out={folder}", "procs_per_node=2")


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_the_loss_and_its_gradients_are_the_models_own(tmp_path, model_type):
    import torch

    workload = workload_of(write_config(tmp_path, model_type))
    model, batch = workload.model(), workload.synthetic(3)
    plain = workload.decoder()
    plain.set_attn_implementation("eager")
    plain.load_state_dict(model.lm.state_dict())
    ours = workload.loss(model, batch)
    theirs = plain(input_ids=batch["tokens"], labels=batch["tokens"]).loss
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    (ours + theirs).backward()
    for mine, other in zip(model.parameters(), plain.parameters(), strict=True):
        assert mine.grad is not None
        torch.testing.assert_close(mine.grad, other.grad, atol=1e-5, rtol=1e-3)
    # Evaluation leaves the routers' losses out.
    evaluated = workload.evaluate(model.eval(), batch)
    has_router_loss = "output_router_logits" in ARCHITECTURES[model_type]
    assert evaluated.shape == (3,) and (ours - evaluated.mean() > 0.1) == has_router_loss


def test_every_architecture_trains_on_two_ranks_also_when_partitioned(agent, tmp_path):
    cases = {name: [name] for name in ARCHITECTURES}
    partitioned = ["gpt2", "gemma3", "mixtral"]
    cases |= {f"zero3_{name}": [name, "deepspeed=zero3"] for name in partitioned}
    losses = losses_on_two_ranks(agent, tmp_path, cases)
    assert losses.keys() == cases.keys()
    for name, (first, second, third) in losses.items():
        assert 2 * math.log(256) > first > second > third, name
    for name in partitioned:
        assert losses[f"zero3_{name}"] == pytest.approx(losses[name], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "override",
    ["deepspeed=zero3", "benchmark.deepspeed.recompute=true", "benchmark.deepspeed.precision=bf16"],
)
def test_memory_settings_leave_every_architectures_loss_alone(agent, tmp_path, override):
    cases = {name: [name] for name in ARCHITECTURES}
    cases |= {f"with_{name}": [name, override] for name in ARCHITECTURES}
    losses = losses_on_two_ranks(agent, tmp_path, cases)
    for name in ARCHITECTURES:
        tolerance = 0.1 if "bf16" in override else 1e-3
        assert losses[f"with_{name}"] == pytest.approx(losses[name], rel=tolerance), name


@pytest.mark.slow
def test_tensor_parallelism_leaves_the_loss_alone(agent, tmp_path):
    from trainbench.workloads.causal_lm import TENSOR_PARALLEL

    cases = {name: [name] for name in TENSOR_PARALLEL}
    cases |= {f"split_{name}": [name, "benchmark.deepspeed.tensor_parallel=2"] for name in cases}
    losses = losses_on_two_ranks(agent, tmp_path, cases)
    for name in TENSOR_PARALLEL:
        assert losses[f"split_{name}"] == pytest.approx(losses[name], rel=1e-3), name


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("bert", {}, "bert is an encoder-only model"),
        ("distilbert", {}, "distilbert is an encoder-only model"),
        ("vit", {}, "no causal vit model"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "is an encoder-only model"),
        ("lama", {}, "no model_type lama. Did you mean llama?"),
        ("llama", {"hidden_size": "wide"}, "cannot use this llama config.*hidden_size"),
        ("llama", {"hidden_size": -32}, "cannot use this llama config"),
        ("qwen2", {"num_key_value_heads": 3}, "must divide num_attention_heads"),
        ("mixtral", {"num_experts_per_tok": 5}, "exceeds the number of experts"),
        ("gpt2", {"n_positions": 8}, "seq_len is 16, and this model has only 8 positions"),
    ],
)
def test_what_is_no_causal_model_gets_one_message(tmp_path, model_type, changes, message):
    with pytest.raises(BadInput, match=message) as caught:
        workload_of(write_config(tmp_path, model_type, **changes))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("size", "typo"),
    [
        ("num_hidden_layers", "num_layers"),
        ("num_hidden_layers", "depth"),
        ("num_key_value_heads", "num_key_value_head"),
    ],
)
def test_a_misspelt_size_does_not_silently_get_its_default(tmp_path, size, typo):
    path = write_config(tmp_path, "llama")
    path.write_text(path.read_text().replace(size, typo))
    with pytest.raises(BadInput, match=f"no key {typo}, and {size} is missing"):
        workload_of(path)


def test_obsolete_keys_and_aliases_are_not_taken_for_misspellings(tmp_path):
    workload_of(write_config(tmp_path, "gpt2", n_ctx=16))  # it leaves n_inner out
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"model_type": "gpt2", "n_inner": 48} | SIZES))
    workload_of(path)


@pytest.mark.parametrize(
    ("model_type", "gated", "tied"),
    [("llama", True, False), ("gemma3", True, True), ("gpt2", False, True)],
)
def test_a_description_has_what_the_config_leaves_out(tmp_path, model_type, gated, tied):
    from trainbench.config.model import shape_of
    from trainbench.workloads.causal_lm import describe

    path = write_config(tmp_path, model_type)
    config = compose([f"benchmark.model={path}", *SMALL])
    settings, parameters = describe(config)
    shape = shape_of(config.built_in.workload | {"config": settings})
    assert (shape["gated"], shape["tied"], shape["layers"]) == (gated, tied, 2)
    assert parameters == sum(one.numel() for one in workload_of(path).model().parameters())


def test_a_models_own_code_runs_only_if_asked_and_from_the_plan(tmp_path, monkeypatch):
    from trainbench.training.loop import build_workload

    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    classes = {"AutoConfig": "shape.OwnConfig", "AutoModelForCausalLM": "net.OwnModel"}
    path = write_config(tmp_path, "own", auto_map=classes)
    for name, text in REMOTE_CODE.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match="trust_remote_code=true"):
        workload_of(path)
    assert not (tmp_path / "modules").exists()
    config = compose([f"benchmark.model={path}", "benchmark.trust_remote_code=true", *SMALL])
    for name in (*REMOTE_CODE, path.name):
        (tmp_path / name).unlink()
    assert type(build_workload(config).model().lm).__name__ == "OwnModel"


def test_a_text_and_a_tokenizer_train_to_a_target_and_a_model_that_loads(agent, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, AutoTokenizer

    words = {f"w{number}": number for number in range(200)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | SIZES))
    (tmp_path / "corpus.txt").write_text((" ".join(words) + "\n") * 20)
    keys = {"model": tmp_path, "text": tmp_path / "corpus.txt", "save": tmp_path / "saved"}
    keys |= {"target.value": 1, "optimizer.lr": 0.02, "deepspeed.max_micro_batch": 16}
    overrides = [*SMALL, *(f"benchmark.{key}={value}" for key, value in keys.items())]
    log = agent.log(*overrides, "benchmark.max_steps=50")
    assert quality_curve(log)[-1].quality <= 1
    assert value_of(log, "train_samples") == 200 * 20 // 16 - 64
    prompt = AutoTokenizer.from_pretrained(tmp_path / "saved")("w7 w8 w9", return_tensors="pt")
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")(prompt.input_ids).logits
    assert logits[0, -1].argmax() == 10


@pytest.mark.slow
def test_the_example_reaches_its_target(cli):
    words = "benchmark=manual", "device=cpu", "tracking=off", "out=out"
    cli("run", "--config-dir", EXAMPLES / "own_text", *words)
    assert cli.result()["verdict"] == "valid"
    assert cli.result()["performance"]["flops_per_s"] > 0
