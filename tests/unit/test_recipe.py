"""The recipe of each official benchmark follows its batch size."""

import json
import math
from functools import cache

import pytest

from trainbench.config.built_in import logged_settings
from trainbench.config.closed_division import TUNABLE, check_closed_division
from trainbench.config.compose import compose
from trainbench.config.recipe import describe_recipe, with_recipe
from trainbench.config.ruleset import check_values
from trainbench.jobs.plan import Request
from trainbench.rules import official
from trainbench.scaling.planning import draft_study

BATCH = "benchmark.global_batch_size"
# The names that LoRA's RCPs have for logged keys.
LOGGED_AS = {"opt_max_grad_norm": "opt_gradient_clip_norm"}
# The ranks decide the first, the second is always empty, and the workload logs the others.
NOT_OF_THE_OPTIMIZER = (
    *("gradient_accumulation_steps", "opt_learning_rate_decay_boundary_epochs"),
    *("lora_r", "lora_alpha"),
)


@cache
def shipped(name):
    return compose([f"benchmark={name}", "benchmark.deepspeed.tensor_parallel=1"]).placed(0)


def at(name, batch_size, ruleset=None):
    """The config on one rank. This is faster than composing it for every batch size."""
    benchmark = shipped(name).built_in
    benchmark = benchmark.replace(
        global_batch_size=batch_size,
        ruleset=ruleset or benchmark.ruleset,
        deepspeed=benchmark.deepspeed.replace(expert_parallel=1),
    )
    return with_recipe(shipped(name).replace(benchmark=benchmark, procs_per_node=1), ())


def check_against_the_rule_files(config):
    benchmark, logged = config.built_in, logged_settings(config)
    known = {"global_batch_size": benchmark.global_batch_size} | logged
    check_values(benchmark.name, benchmark.ruleset, "closed", known)
    check_closed_division(config)
    return logged


def check_the_schedule_is_the_logged_one(optimizer, logged):
    lr, end = logged["opt_base_learning_rate"], logged["opt_end_learning_rate"]
    optimizer = optimizer.with_warmup_in_steps(steps_per_epoch=1000)
    warmup = logged.get("opt_learning_rate_warmup_steps")
    if warmup is None:
        warmup = 1000 * logged["opt_learning_rate_warmup_epochs"]
    decay = logged["opt_learning_rate_decay_steps"]

    def reaches(value, step):
        """The references count their steps from 0 or from 1, so allow one step more or less."""
        rates = [optimizer.lr_at(max(step + shift, 1)) for shift in (-1, 0, 1)]
        return min(rates) <= value * (1 + 1e-9) and value * (1 - 1e-9) <= max(rates)

    assert optimizer.lr_at(warmup + 1) == pytest.approx(lr, rel=1e-4)
    if warmup > 4:
        start = lr * logged["opt_learning_rate_warmup_factor"]
        assert reaches((start + lr) / 2, warmup // 2 + 1)
    assert reaches((lr + end) / 2, warmup + decay // 2 + 1)
    assert optimizer.lr_at(warmup + decay + 2) == pytest.approx(end)


@pytest.mark.parametrize("name", TUNABLE)
def test_every_official_rcp_gives_its_own_recipe_and_passes_the_rule_files(name):
    files = {ruleset: path for (ruleset, of), path in official.table_files().items() if of == name}
    assert set(files) >= set(official.rulesets_with(name)) != set()
    for ruleset in official.rulesets_with(name):
        for record in json.loads(files[ruleset].read_bytes()).values():
            config = at(name, record["BS"], ruleset)
            logged = check_against_the_rule_files(config)
            check_the_schedule_is_the_logged_one(config.built_in.optimizer, logged)
            for key, value in record["Hyperparams"].items():
                if key == "opt_learning_rate_warmup_samples":
                    key, value = "opt_learning_rate_warmup_steps", math.ceil(value / record["BS"])
                if key not in NOT_OF_THE_OPTIMIZER:
                    found = logged[LOGGED_AS.get(key, key)]
                    wanted = pytest.approx(value, rel=1e-5) if isinstance(value, float) else value
                    assert found == wanted, (ruleset, record["BS"], key)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("llama31_405b", range(576, 7000, 288)),
        ("deepseekv3_671b", range(15_360, 33_000, 2048)),
        ("llama31_8b", (8, 24, 48, 512)),
    ],
)
def test_the_formulas_hold_at_any_batch_size(name, sizes):
    for size in sizes:
        check_against_the_rule_files(at(name, size))


@pytest.mark.parametrize(
    ("size", "lr", "warmup_steps", "origin"),
    [
        (128, 2e-3, 256, "the RCP at batch size 128"),
        (112, 1.5e-3, 220, "interpolated between the RCPs at 96 and 128"),
        (256, 2e-3, 128, "the nearest RCP, at batch size 128, so it may need tuning"),
        (8, 4e-4, 32, "the nearest RCP, at batch size 16, so it may need tuning"),
    ],
)
def test_between_and_beyond_the_rcps(size, lr, warmup_steps, origin):
    config = at("llama31_8b", size)
    optimizer = config.built_in.optimizer
    assert (optimizer.lr, optimizer.warmup_steps) == (lr, warmup_steps)
    assert f"  optimizer.lr = {lr} ({origin})" in describe_recipe(config)


def test_the_step_limit_leaves_time_to_converge():
    assert at("flux1", 256).built_in.max_steps * 256 == 2 * 7_602_176
    assert at("retinanet", 128).built_in.max_steps == math.ceil(8 * 1_170_301 / 128)


@pytest.mark.parametrize("where", ["overrides", "mapping", "benchmark file", "DeepSpeed file"])
def test_the_users_values_win_and_the_others_follow_them(tmp_path, where):
    (tmp_path / "benchmark").mkdir()
    (tmp_path / "benchmark/base.yaml").write_text("defaults: [llama31_8b]\noptimizer: {lr: 8e-4}")
    (tmp_path / "benchmark/mine.yaml").write_text(
        "defaults: [base]\noptimizer: {warmup_steps: 128}"
    )
    (file := tmp_path / "ds.json").write_text(
        '{"optimizer": {"params": {"lr": 8e-4}},"scheduler": {"params": {"warmup_num_steps": 128}}}'
    )
    # These equal the shipped file's values, so only their origin tells that they are the user's.
    words = {
        "overrides": ["benchmark.optimizer.lr=8e-4", "benchmark.optimizer.warmup_steps=128"],
        "mapping": ["benchmark.optimizer={lr:8e-4,warmup_steps:128}"],
        "DeepSpeed file": [f"benchmark.deepspeed.file={file}"],
    }
    chosen = ["benchmark=llama31_8b", *words[where]] if where in words else ["benchmark=mine"]
    config = compose([*chosen, f"{BATCH}=128"], [tmp_path])
    assert describe_recipe(config)[1:5] == [
        "  optimizer.lr = 0.0008 (your setting)",
        "  optimizer.warmup_steps = 128 (your setting)",
        "  optimizer.decay_steps = 1199872 (the rules: 1,200,000 - warmup_steps)",
        "  optimizer.end_lr = 8e-05 (the rules: 0.1 x lr)",
    ]


@pytest.mark.parametrize("axis", [[f"{BATCH}=32,128"], ["nodes=1,4", "scale.kind=weak"]])
def test_each_point_of_a_study_has_its_own_recipe(axis):
    words = ["benchmark=llama31_8b", "launcher=slurm", "launcher.gpus_per_node=8", *axis]
    _, plan = draft_study(Request("scale", words, [], dry_run=True))
    assert [point.training.built_in.optimizer.lr for point in plan.points] == [8e-4, 2e-3]
