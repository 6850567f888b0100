"""The language benchmarks: at full size without weights, shrunk, and as twins."""

import shutil
from itertools import islice

import numpy as np
import pytest
from support import SHARED, require
from support.language_files import write_c4, write_govreport
from support.official_log import check_official_log

from trainbench.config.built_in import check_built_in
from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.rules import official
from trainbench.series.rcp_choice import choose_rcp_offline

NODES = {
    "llama31_8b": 1,
    "llama31_405b": 72,
    "llama2_70b_lora": 1,
    "gpt_oss_20b": 1,
    "deepseekv3_671b": 64,
}
SMALL = {"vocabulary": 256, "hidden": 16, "ffn": 24, "layers": 2, "heads": 4, "kv_heads": 2}
SMALL |= {"sequence": 16, "eval_sequences": 7}
SMALL_PARTS = {
    "llama2_70b_lora": {"dropout": 0},
    "gpt_oss_20b": {"head_dim": 4, "window": 4, "experts": 4, "top_k": 2, "ffn": 16}
    | {"attention": "eager", "separator": 19},
    "deepseekv3_671b": {"kv_heads": 4, "q_rank": 8, "kv_rank": 8, "head_dim": 4, "rope_dim": 4}
    | {"dense_layers": 1, "experts": 8, "expert_ffn": 8, "top_k": 2, "groups": 2, "top_groups": 1},
}
# With so large an epsilon Adam no longer hides a gradient of the wrong scale, nor wrong clipping.
SENSITIVE = {"eps": 1, "lr": 0.5, "clip": 0.2, "warmup_steps": 0, "weight_decay": 0.01}


def under(prefix, **values):
    return [f"benchmark.{prefix}{key}={value}" for key, value in values.items()]


def full_size(name, *overrides):
    size = f"nodes={NODES[name]}", "procs_per_node=8", "device=cpu"
    return compose([f"benchmark={name}", *size, *overrides])


def shrunk(name, folder):
    return [
        f"benchmark={name}",
        *under("", ruleset="null", runs=3, global_batch_size=8, eval_every=16, max_steps=4),
        *under("", **{"data.folder": folder, "target.value": 0, "deepspeed.precision": "fp32"}),
        *under("workload.", **SMALL | SMALL_PARTS.get(name, {})),
        *under("optimizer.", **SENSITIVE),
        *under("deepspeed.", max_micro_batch=2, tensor_parallel=1, expert_parallel=1),
    ]


def workload_for(overrides):
    from trainbench.training.loop import build_workload

    return build_workload(compose(overrides))


def loss_by_transformers(lm, samples):
    """The mean of the sequences' losses, from a model that has never seen our code."""
    import torch

    batch = samples[np.arange(len(samples))]
    tokens = batch["tokens"]
    last = torch.full((len(tokens), 1), -100)
    labels = batch.get("labels", torch.cat([tokens[:, 1:], last], dim=1))
    with torch.no_grad():
        pairs = zip(lm(tokens).logits, labels, strict=True)
        return np.mean([torch.nn.functional.cross_entropy(*pair).item() for pair in pairs])


def saved(folder):
    from transformers import AutoModelForCausalLM

    lm, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return lm


@pytest.mark.parametrize(
    ("name", "vocabulary", "published"),
    [
        ("llama31_8b", 128_256, 8_030_261_248),
        ("llama31_405b", 128_256, 405_853_388_800),
        ("llama2_70b_lora", 32_000, 68_976_648_192),
        ("gpt_oss_20b", 201_088, 20_914_757_184),
        ("deepseekv3_671b", 129_280, 671_026_404_352),
    ],
)
def test_full_sizes_have_the_published_parameter_counts(name, vocabulary, published):
    import torch

    workload = workload_for([f"benchmark={name}"])
    with torch.device("meta"):
        ours, original = workload.model(), workload.replace(vocabulary=vocabulary).decoder()
    assert sum(map(torch.numel, original.parameters())) == published
    assert sum(map(torch.numel, ours.parameters())) == full_size(name).built_in.parameters
    if name == "llama2_70b_lora":  # published logs say 44.6 M
        assert sum(p.numel() for p in ours.parameters() if p.requires_grad) == 44_564_480


@pytest.mark.parametrize(
    ("name", "ruleset"),
    [(name, r) for name in NODES for r in official.rulesets_with(name) if r >= "5.1"],
)
def test_full_sizes_log_what_the_official_checker_wants(name, ruleset, tmp_path):
    config = full_size(name, f"benchmark.ruleset={ruleset}")
    check_official_log(config, config.built_in.workload["eval_sequences"], tmp_path)


def test_the_first_evaluations_are_left_out_as_the_rules_say():
    def first_two(name, *overrides):
        return list(islice(full_size(name, *overrides).built_in.evaluated_steps(0), 2))

    assert first_two("llama31_405b") == [15 * 16, 16 * 16]
    assert first_two("llama2_70b_lora") == [4 * 48, 5 * 48]
    assert first_two("deepseekv3_671b") == [1, 2]
    assert first_two("deepseekv3_671b", "benchmark.ruleset=6.1") == [43, 44]


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("llama31_8b", "benchmark.optimizer.eps=1e-8", "opt_adamw_epsilon"),
        ("llama31_8b", "benchmark.target.value=3.4", "fall short of the official target"),
        ("llama31_8b", "benchmark.workload.sequence=4096", "max_sequence_length"),
        ("llama31_8b", "benchmark.runs=3", "score 10 runs"),
        ("llama31_405b", "benchmark.global_batch_size=2304", "opt_base_learning_rate"),
        ("llama31_405b", "benchmark.ruleset=6.1", "not a benchmark of ruleset"),
        ("llama31_405b", "benchmark.deepspeed.tensor_parallel=16", "a divisor of 8"),
        ("llama2_70b_lora", "benchmark.workload.rank=8", "lora_rank"),
        ("gpt_oss_20b", "benchmark.deepspeed.expert_parallel=8", "this model needs 1"),
        ("deepseekv3_671b", "nodes=1", "must be a multiple"),
        ("deepseekv3_671b", "benchmark.save=anywhere", "cannot gather experts"),
    ],
)
def test_what_cannot_work_is_refused_before_any_run(name, override, message):
    from trainbench.training.loop import check

    with pytest.raises(BadInput, match=message):
        check_built_in(config := full_size(name, override))
        check(config)


def write_checkpoint(name, workload, folder):
    """By Transformers, in the published checkpoint's layout. Returns the model to compare with."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    lively = workload.replace(init_std=0.3)
    if name == "deepseekv3_671b":
        lm = lively.replace(layers=3).decoder()
        lm.model.layers[1].mlp.gate.e_score_correction_bias.uniform_(-0.2, 0.2)
    else:
        lm = LlamaForCausalLM(LlamaConfig(**lively.replace(vocabulary=300).shape()))
    lm.save_pretrained(folder, max_shard_size="20KB")
    if name == "deepseekv3_671b":
        extra = {part: torch.rand(16) for part in ("enorm", "hnorm", "shared_head.norm")}
        extra["eh_proj"] = torch.randn(16, 32)
        named = {f"model.layers.2.{part}.weight": tensor for part, tensor in extra.items()}
        save_file(named, folder / "second_token.safetensors")
        lm.config.num_hidden_layers = 2
    lm.resize_token_embeddings(256)
    return lm.eval()


def shrunk_with_files(name, folder):
    write_c4(folder)
    write_govreport(folder, SMALL["sequence"])
    workload = workload_for(words := shrunk(name, folder))
    original = workload.checkpoint and write_checkpoint(name, workload, folder / "checkpoint")
    return words, workload, original


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("llama31_8b", []),
        ("llama31_405b", ["benchmark.deepspeed.tensor_parallel=2", "procs_per_node=4"]),
        ("llama2_70b_lora", ["benchmark.deepspeed.offload=all"]),
        ("gpt_oss_20b", []),
        ("deepseekv3_671b", ["benchmark.deepspeed.expert_parallel=2", "procs_per_node=4"]),
    ],
)
def test_a_shrunk_full_size_trains_as_it_does_unsharded(agent, tmp_path, name, split):
    words, workload, original = shrunk_with_files(name, tmp_path)
    held_out = workload.open(tmp_path).eval
    plain = ["procs_per_node=1", "benchmark.deepspeed.recompute=false", "deepspeed=zero0"]
    if original:
        still = under("optimizer.", lr=0, end_lr=0)
        still += under("workload.", bias_rate=0) if name == "deepseekv3_671b" else []
        frozen = agent.curve(*words, *plain, *still)
        assert frozen[0] == pytest.approx(loss_by_transformers(original, held_out), rel=1e-5)
    saving = [f"benchmark.save={tmp_path / 'saved'}"]
    alone = agent.curve(*words, *plain, *(saving if name == "deepseekv3_671b" else []))
    sharded = agent.curve(*words, *split, *([] if name == "deepseekv3_671b" else saving))
    assert sharded == pytest.approx(alone, rel=2e-6)
    assert abs(alone[0] - alone[1]) > 1e-3
    by_transformers = loss_by_transformers(saved(tmp_path / "saved"), held_out)
    assert by_transformers == pytest.approx(alone[1], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("llama31_8b", {}),
        ("llama31_405b", {"tensor_parallel": 2}),
        ("llama31_405b", {"extra.zero_optimization.zero_hpz_partition_size": 2}),
        ("llama2_70b_lora", {}),
        ("gpt_oss_20b", {}),
        ("deepseekv3_671b", {"expert_parallel": 2}),
    ],
)
def test_bf16_follows_fp32(agent, tmp_path, name, split):
    words = shrunk_with_files(name, tmp_path)[0]
    rounded = agent.curve(
        *words, *under("deepspeed.", precision="bf16", **split), "procs_per_node=4"
    )
    assert rounded == pytest.approx(agent.curve(*words), rel=0.005)


@pytest.mark.trains
def test_an_official_series_is_judged_by_its_ruleset(cli):
    write_c4(cli.cwd)
    words = ["run", "benchmark=llama31_8b", "benchmark.data.folder=.", "tracking=off", "runs=1"]
    words += [*under("workload.", **SMALL | {"sequence": 2}), "out=out", "device=cpu"]
    words += under("", division="open", global_batch_size=1024, save="model")
    words.append("benchmark.target.value=0.99")  # as the open rule file wants
    words += [
        *under("optimizer.", lr=0.05, warmup_steps=0),
        "benchmark.deepspeed.max_micro_batch=512",
    ]
    cli(*words)
    result = cli.result()
    assert (result["ruleset"], result["division"]) == ("6.0.0", "open")
    assert [(run["compliant"], run["samples"]) for run in result["runs"]] == [(True, 12_288)]
    assert (cli.cwd / "model/model.safetensors").is_file()
    assert "which is in use" in cli(*words, "out=again", code=2).stderr


def test_the_closed_division_refuses_another_model_and_other_data(agent, tmp_path):
    write_c4(tmp_path)
    words = ["benchmark=llama31_8b", f"benchmark.data.folder={tmp_path}", "procs_per_node=1"]
    words += [*under("workload.", **SMALL), "benchmark.global_batch_size=1"]
    with pytest.raises(BadInput, match="that of llama31_8b has 8,030,261,248"):
        agent.log(*words)
    with pytest.raises(BadInput, match="7 evaluation samples, and that of llama31_8b has 9 and 7"):
        agent.log(*words, *under("", parameters="null", samples="[9,7]"))


@pytest.mark.parametrize("name", ["llama31_8b", "gpt_oss_20b"])
def test_what_ends_a_block_starts_smaller(name, tmp_path):
    workload = workload_for(shrunk(name, tmp_path)).replace(hidden=256, ffn=256)
    for part, weight in workload.model().lm.model.layers[0].named_parameters():
        if weight.numel() > 2000:
            scale = 0.5 if "o_proj" in part or "down_proj" in part else 1
            expected = 0 if "bias" in part else scale * workload.init_std
            assert weight.std().item() == pytest.approx(expected, rel=0.1), part


def test_deepseek_trains_on_a_second_token_and_on_balance(monkeypatch):
    import torch
    from transformers.modeling_layers import MtpLayer
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as parts

    torch.manual_seed(0)
    workload = workload_for(["benchmark=deepseek_tiny"]).replace(init_std=0.2, sequence=12)
    model, tokens = workload.model(), torch.randint(256, (3, 12))
    lm, ours = model.lm, model.lm.model.layers[-1]
    theirs = MtpLayer(lm.config, parts.DeepseekV3DecoderLayer, parts.DeepseekV3RMSNorm, 2)
    theirs.mtp_block, theirs.eh_proj = ours, ours.eh_proj
    scores = []
    for router in model.routers():
        router.register_forward_hook(lambda _, __, out: scores.append(out[0].sigmoid()))

    def losses(**weights):
        model.workload = workload.replace(
            **{"balance_weight": 0, "second_token_weight": 0} | weights
        )
        return model(tokens).detach()

    first, hidden, positions = losses(), lm.model(tokens).last_hidden_state, torch.arange(10)[None]
    causal = torch.ones(1, 1, 10, 10, dtype=torch.bool).tril()
    rotation, following = lm.model.rotary_emb(hidden, positions), lm.model.embed_tokens(tokens)
    logits = lm.lm_head(theirs(following[:, 1:11], hidden[:, :10], rotation, causal, None, None))
    second = torch.nn.functional.cross_entropy(logits.mT, tokens[:, 2:], reduction="none").mean(1)
    assert torch.allclose(losses(second_token_weight=1) - first, second, atol=1e-4)

    scores.clear()
    model.loads.zero_()
    imbalance, expected = losses(balance_weight=1)[0] - first[0], 0
    for layer in scores:  # equations 17 to 20 of DeepSeek-V3's report, for the first sequence
        counts = layer[:12].topk(2).indices.flatten().bincount(minlength=8)
        expected += (counts * 8 / (2 * 12)) @ (layer / layer.sum(1, keepdim=True))[:12].mean(0)
    assert imbalance.item() == pytest.approx(expected.item(), rel=1e-4)

    monkeypatch.setattr(torch.distributed, "all_reduce", lambda _: None)
    loads = model.loads[0].clone()
    workload.after_step(model)
    assert loads.sum() == 3 * 12 * 2 and not model.loads.any()
    assert torch.equal(model.routers()[0].e_score_correction_bias, (9 - loads).sign() * 1e-3)


@pytest.mark.parametrize("twin", ["gpt_oss_tiny", "deepseek_tiny"])
def test_a_twin_is_the_same_on_one_rank_and_two_and_can_be_served(agent, tmp_path, twin):
    from transformers import AutoTokenizer

    words = [f"benchmark={twin}", "benchmark.max_steps=5", "benchmark.workload.eval_sequences=31"]
    alone = agent.curve(*words, "procs_per_node=1")
    assert agent.curve(*words, f"benchmark.save={tmp_path}") == pytest.approx(alone, rel=1e-4)
    tokenizer, text = AutoTokenizer.from_pretrained(tmp_path), " To bé,\n\tor 不"
    prompt = tokenizer(text, return_tensors="pt").input_ids
    assert prompt[0].tolist() == list(text.encode())
    written = saved(tmp_path).generate(prompt, max_new_tokens=3)[0]
    assert len(written) == prompt.numel() + 3
    assert tokenizer.decode(written).startswith(text)


@pytest.mark.parametrize("twin", ["gpt_oss_tiny", "deepseek_tiny", "lora_tiny"])
def test_a_twin_ships_an_rcp_table(twin):
    config = compose([f"benchmark={twin}"])
    (point,) = choose_rcp_offline(config, None).table.points
    assert point.batch_size == config.built_in.global_batch_size
    assert len(point.counts) >= 2 * config.built_in.runs


@pytest.fixture
def gsm8k(data_cache, tmp_path):
    """Its two files from ../shared. The model comes from its hub."""
    require((archive := SHARED / "datasets/gsm8k.tar.xz").is_file(), f"needs {archive}")
    shutil.unpack_archive(archive, tmp_path)
    for source in compose(["benchmark=lora_tiny"]).built_in.data.sources[:2]:
        (kept := data_cache / "sources" / source.sha256).mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "gsm8k" / source.file, kept)


def test_lora_tiny_starts_from_the_pretrained_model(agent, gsm8k):
    words = under("", max_steps=1, eval_every=2, **{"workload.eval_sequences": 1})
    (loss,) = agent.curve("benchmark=lora_tiny", "procs_per_node=1", *words)
    assert 1 < loss < 3  # random weights give 10.8


@pytest.mark.slow
def test_lora_tiny_is_the_same_on_one_rank_and_two(agent, gsm8k, tmp_path):
    words = ["benchmark=lora_tiny", "benchmark.max_steps=2", "benchmark.workload.eval_sequences=3"]
    alone = agent.curve(*words, "procs_per_node=1")
    save = f"benchmark.save={tmp_path / 'saved'}"
    assert agent.curve(*words, save) == pytest.approx(alone, rel=1e-5)
    held_out = workload_for(words).open(agent.plan(*words).data.folder).eval
    merged = loss_by_transformers(saved(tmp_path / "saved"), held_out)
    assert merged == pytest.approx(alone[0], rel=1e-4)
    assert (tmp_path / "saved/tokenizer.json").is_file()
