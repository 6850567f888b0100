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
from trainbench.series.plan import draw_seeds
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
    | {"dense_layers": 1, "experts": 8, "expert_ffn": 8, "top_k": 2, "groups": 2, "top_groups": 1}
    | {"resample_eval": False},  # so that the tests know which sequences are evaluated
}
# With so large an epsilon Adam no longer hides a gradient of the wrong scale, nor wrong clipping.
SENSITIVE = {"eps": 1, "lr": 0.5, "clip": 0.2, "warmup_steps": 0, "weight_decay": 0.01}
PLAIN = ["procs_per_node=1", "benchmark.deepspeed.recompute=false", "deepspeed=zero0"]
SEED = draw_seeds(1, fixed=1)[0]  # of the run that `agent` makes
# From the reference's config: in each layer two norms, attention with its two norms of a head, a
# router and 32 experts, none with a bias. Then the last norm, the embedding and the output layer.
GPT_OSS_LAYER = 2 * 2880 + 2880 * 64 * (2 * 64 + 2 * 8) + 2 * 64 + 32 * (2880 + 3 * 2880 * 2880)
GPT_OSS_PARAMETERS = 24 * GPT_OSS_LAYER + 2880 + 2 * 128_256 * 2880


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
        ("gpt_oss_20b", 128_256, GPT_OSS_PARAMETERS),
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
    assert first_two("llama31_405b", "benchmark.ruleset=5.0") == [40, 80]  # 46,080 sequences each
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
        ("llama31_405b", "benchmark.optimizer.lr=1e-4", "opt_base_learning_rate"),
        ("llama31_405b", "benchmark.ruleset=6.1", "not a benchmark of ruleset"),
        ("llama31_405b", "benchmark.deepspeed.tensor_parallel=16", "a divisor of 8"),
        ("llama2_70b_lora", "benchmark.workload.rank=8", "lora_rank"),
        ("gpt_oss_20b", "benchmark.deepspeed.tensor_parallel=8", "this model needs 1"),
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
        ("gpt_oss_20b", ["benchmark.deepspeed.expert_parallel=2"]),
        ("deepseekv3_671b", ["benchmark.deepspeed.expert_parallel=2", "procs_per_node=4"]),
    ],
)
def test_a_shrunk_full_size_trains_as_it_does_unsharded(agent, tmp_path, name, split):
    words, workload, original = shrunk_with_files(name, tmp_path)
    workload.index(tmp_path, SEED)
    held_out = workload.open(tmp_path).eval
    if original:
        still = under("optimizer.", lr=0, end_lr=0)
        still += under("workload.", bias_rate=0) if name == "deepseekv3_671b" else []
        frozen = agent.curve(*words, *PLAIN, *still)
        assert frozen[0] == pytest.approx(loss_by_transformers(original, held_out), rel=1e-5)
    saving = [f"benchmark.save={tmp_path / 'saved'}"]
    splits_experts = "expert_parallel" in str(split)  # such a model cannot be saved
    alone = agent.curve(*words, *PLAIN, *(saving if splits_experts else []))
    sharded = agent.curve(*words, *split, *([] if splits_experts else saving))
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


@pytest.mark.slow
@pytest.mark.parametrize("experts_over", [1, 2])
def test_router_biases_and_rope_stay_in_fp32_under_bf16(agent, tmp_path, experts_over):
    """In bf16, a bias near 1 would not move by 0.001, and late positions would turn wrongly."""
    words = under("deepspeed.", precision="bf16", expert_parallel=experts_over)
    kinds = agent.on_ranks("buffers:float_types", *shrunk("deepseekv3_671b", tmp_path), *words)
    assert kinds["e_score_correction_bias"] == kinds["inv_freq"] == ["torch.float32"]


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


@pytest.mark.parametrize(("name", "std"), [("llama31_8b", 0.02), ("gpt_oss_20b", 0.008)])
def test_initial_weights_are_megatrons(name, std, tmp_path):
    import torch

    torch.manual_seed(0)
    workload = workload_for(shrunk(name, tmp_path)).replace(hidden=256, ffn=256)
    for part, weight in workload.model().named_parameters():
        if "norm" in part:
            assert weight.eq(1).all(), part
            continue
        ends_a_block = "o_proj" in part or "down_proj" in part
        expected = std / (2 * workload.layers) ** 0.5 if ends_a_block else std
        assert weight.square().mean().sqrt().item() == pytest.approx(expected, rel=0.1), part
        assert weight.abs().max() > 2.5 * expected, part  # neither uniform nor truncated at two


LLAMA_31 = {"eps": 1e-5, "base": 500_000, "scales_rope": True}


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("llama31_8b", LLAMA_31),
        ("llama31_405b", LLAMA_31),
        ("gpt_oss_20b", {"eps": 1e-6, "base": 150_000, "qk_norm": True, "left": 128, "top_k": 4}),
    ],
)
def test_the_network_and_its_loss_are_megatrons(name, reference):
    """Only sizes are shrunk, so the shipped window, epsilon and RoPE are what is compared."""
    import torch
    from support.megatron_layers import sequence_losses

    torch.manual_seed(0)
    sizes = SMALL | {"hidden": 64}
    if name == "gpt_oss_20b":
        sizes |= {"attention": "sdpa", "head_dim": 16}
    model = workload_for([f"benchmark={name}"]).replace(**sizes).model()
    for part, weight in model.named_parameters():
        if "embed" not in part:  # a small embedding makes the norms' epsilon matter
            torch.nn.init.normal_(weight, std=0.3)
    rows = torch.randint(256, (2, 161))
    tokens, labels = rows[:, :-1], rows[:, 1:]
    weights = {part: weight.double() for part, weight in model.lm.state_dict().items()}
    expected = sequence_losses(weights, tokens, labels, head_dim=16, **reference)
    assert model(tokens, labels).tolist() == pytest.approx(expected.tolist(), rel=2e-6)


def test_the_learning_rates_are_the_references_step_by_step():
    import torch
    from transformers import get_cosine_schedule_with_warmup

    def rates(name, *steps):
        optimizer = full_size(name).built_in.optimizer
        return [optimizer.lr_at(step) for step in steps]

    # Megatron takes its first step at a rate of 0, and NeMo at one of lr / (warm-up + 1).
    assert rates("deepseekv3_671b", 1, 2, 5) == pytest.approx([0, 6e-6, 2.4e-5], rel=1e-9)
    assert rates("gpt_oss_20b", 1, 128, 129) == pytest.approx([0, 4e-4 * 127 / 128, 4e-4])
    assert rates("llama31_8b", 1, 128, 129) == pytest.approx([8e-4 / 129, 8e-4 * 128 / 129, 8e-4])
    assert rates("llama31_405b", 400, 1_200_001) == pytest.approx([8e-5 * 400 / 8001, 8e-7])
    adamw = torch.optim.AdamW([torch.zeros(1)], lr=4e-4)
    (share_after,) = get_cosine_schedule_with_warmup(adamw, 0, 1024).lr_lambdas
    theirs = [4e-4 * share_after(done) for done in range(1024)]
    assert rates("llama2_70b_lora", *range(1, 1025)) == pytest.approx(theirs)


def test_lora_adapts_what_the_reference_does_and_starts_as_the_base_model(tmp_path):
    import torch

    torch.manual_seed(0)
    workload = workload_for(["benchmark=llama2_70b_lora"]).replace(**SMALL | {"hidden": 256})
    model = workload.model()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert {name.split(".")[5] for name in trained} == {"qkv_proj", "o_proj"}
    for name, weight in trained.items():
        bound = 256**-0.5 if "lora_A" in name else 0  # Kaiming's uniform distribution, as in PEFT
        assert 0.99 * bound <= weight.abs().max() <= bound, name
    adapter = model.lm.model.layers[0].self_attn.qkv_proj
    assert (adapter.scaling["default"], adapter.lora_dropout["default"].p) == (32 / 16, 0.1)
    write_govreport(tmp_path, SMALL["sequence"])
    held_out, stored = workload.open(tmp_path).eval, parquet_rows(tmp_path, "validation")
    ours = workload.evaluate(model.eval(), held_out[np.arange(7)])
    for loss, row in zip(ours, stored[:7], strict=True):
        theirs = model.lm(**{key: torch.tensor([ids]) for key, ids in row.items()}).loss
        assert loss.item() == pytest.approx(theirs.item(), rel=1e-5)


def parquet_rows(folder, split):
    from pyarrow import parquet

    return parquet.read_table(folder / f"data/{split}-00000-of-00001.parquet").to_pylist()


@pytest.mark.parametrize("name", NODES)
def test_a_step_is_torchs_adamw_after_clipping_and_norms_are_not_decayed(
    agent, tmp_path, monkeypatch, name
):
    import torch

    from trainbench.training.order import global_batches

    monkeypatch.setattr(torch.distributed, "all_reduce", lambda _: None)
    words, workload, _ = shrunk_with_files(name, tmp_path)
    chosen = compose(words).built_in.optimizer
    torch.manual_seed(SEED)
    workload.load(model := workload.model(), tmp_path)
    workload.index(tmp_path, SEED)
    data, curve = workload.open(tmp_path), []
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.dim() > 1], "weight_decay": 0.01},
        {"params": [weight for weight in trained if weight.dim() == 1], "weight_decay": 0},
    ]
    betas = (0.9, 0.999) if name == "llama2_70b_lora" else (0.9, 0.95)
    adamw = torch.optim.AdamW(groups, betas=betas, eps=SENSITIVE["eps"])
    order = global_batches(len(data.train), 8, SEED, in_order=name != "llama2_70b_lora")
    for step, indices in enumerate(islice(order, 4), start=1):
        workload.loss(model.train(), data.train[indices]).backward()
        torch.nn.utils.clip_grad_norm_(trained, SENSITIVE["clip"])
        for group in adamw.param_groups:
            group["lr"] = chosen.lr_at(step)
        adamw.step()
        adamw.zero_grad()
        workload.after_step(model)
        curve.append(workload.loss(model.eval(), data.eval[np.arange(7)]).item())
    assert agent.curve(*words, *PLAIN) == pytest.approx(curve[1::2], rel=2e-6)


@pytest.mark.parametrize("name", ["llama31_405b", "llama2_70b_lora", "deepseekv3_671b"])
def test_missing_and_unfit_files_are_all_named_without_loading_them(tmp_path, name):
    _, workload, _ = shrunk_with_files(name, tmp_path)
    assert not list(workload.file_problems(tmp_path))
    assert "has the shape [" in next(workload.replace(ffn=32).file_problems(tmp_path))
    for pattern in ("checkpoint/model-00001-*", "c4-train.en_6*.bin", "data/train*"):
        next(tmp_path.glob(pattern)).unlink()
    data, *tensors = workload.file_problems(tmp_path)
    assert ("train*.parquet" if "lora" in name else "en_6_text_document.bin") in data
    assert " lacks " in tensors[0] and len(tensors) <= 6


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


@pytest.mark.slow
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
