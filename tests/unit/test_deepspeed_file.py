"""A user's DeepSpeed settings are reflected in the benchmark's own, or refused by name."""

import json

import pytest
from support import SHARED, require

from trainbench.config.compose import compose
from trainbench.config.memory import estimate
from trainbench.core.errors import BadInput
from trainbench.core.models import leaves

CPU = {"device": "cpu"}
EXTRA = "benchmark.deepspeed.extra"


@pytest.fixture
def composed(tmp_path):
    def with_file(settings, *words):
        (tmp_path / "ds.json").write_text(json.dumps(settings))
        return compose([f"benchmark.deepspeed.file={tmp_path}/ds.json", *words])

    return with_file


def zero(stage, **options):
    return {"zero_optimization": {"stage": stage, **options}}


def memory_of(config):
    return estimate(config.placed(0), None)


@pytest.mark.parametrize(
    ("settings", "offload"),
    [
        (zero(3, offload_optimizer=CPU | {"pin_memory": True}, offload_param=CPU), "all"),
        (zero(3, offload_optimizer={"device": "nvme"}, offload_param={"device": "nvme"}), "all"),
        (zero(3, cpu_offload=True, cpu_offload_param="true"), "all"),
        (zero(3, offload_optimizer=CPU, offload_param={"device": "none"}), "optimizer"),
        (zero(2, offload_optimizer=CPU, offload_param=CPU), "optimizer"),
        (zero(2, offload_optimizer={"device": "none", "pin_memory": True}), None),
        (zero(0, offload_optimizer=CPU), None),
    ],
)
def test_offloading_is_reflected(composed, settings, offload):
    options = dict(settings["zero_optimization"])
    stage = f"deepspeed=zero{options.pop('stage')}"
    plain = compose([stage, f"benchmark.deepspeed.offload={offload or 'null'}"])
    in_extra = f"{EXTRA}.zero_optimization={json.dumps(options).replace(chr(34), '')}"
    for config in (composed(settings), compose([stage, in_extra])):
        assert config.benchmark.deepspeed.offload == offload
        assert memory_of(config) == memory_of(plain)


def test_the_estimate_follows_offloading_that_has_no_setting(composed):
    whole = memory_of(compose(["deepspeed=zero3"]))
    assert memory_of(composed(zero(3, offload_param=CPU))) == whole._replace(weights=0)
    partly = memory_of(composed(zero(3, offload_optimizer=CPU | {"ratio": 0.25})))
    assert partly == whole._replace(optimizer=whole.optimizer * 0.75)


def test_extra_is_merged_into_the_file_and_into_our_settings(composed):
    from trainbench.training.engine import deepspeed_settings

    settings = zero(2, overlap_comm=True, offload_optimizer=CPU)
    config = composed(settings, f"{EXTRA}.zero_optimization.offload_optimizer.buffer_count=2")
    offloading = CPU | {"pin_memory": False, "buffer_count": 2}
    expected = zero(2, overlap_comm=True, offload_optimizer=offloading)
    found = deepspeed_settings(config.placed(0))
    assert dict(leaves(found)).items() >= dict(leaves(expected)).items()


@pytest.mark.parametrize(
    ("settings", "same"),
    [
        ({"bf16": {"enabled": "true"}, "fp16": {"enabled": "False"}}, "deepspeed.precision=bf16"),
        (zero("1") | {"train_batch_size": "32"}, "deepspeed.zero=1"),
        ({"zero_optimization": True}, "deepspeed.zero=1"),
        ({"optimizer": {"params": {"torch_adam": True, "lr": "1e-4"}}}, "optimizer.lr=1e-4"),
        ({"optimizer": {"type": "Adam", "params": {"amsgrad": False}}}, "optimizer.name=adamw"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "optimizer.name=adam"),
        ({"optimizer": {"type": "Adagrad"}}, "optimizer.name=adagrad"),
        ({"scheduler": {"params": {"warmup_min_lr": 0, "warmup_num_steps": 100}}}, "runs=10"),
        ({"amp": {"enabled": False}, "tensor_parallel": {"autotp_size": 0}}, "runs=10"),
    ],
)
def test_a_file_is_the_same_as_its_override(composed, settings, same):
    found, expected = composed(settings).benchmark, compose([f"benchmark.{same}"]).benchmark
    assert found.replace(deepspeed=found.deepspeed.replace(file=None)) == expected


def test_a_stage_on_the_command_line_leaves_the_rest_to_the_file(composed):
    settings = composed({"bf16": {"enabled": True}}, "deepspeed=zero1").benchmark.deepspeed
    assert (settings.zero, settings.precision) == (1, "bf16")


def test_expert_parallelism_that_is_switched_off(composed):
    config = composed({"expert_parallel": {"enabled": False, "autoep_size": 2}})
    assert config.benchmark.deepspeed.expert_parallel == 1


@pytest.mark.parametrize(
    ("settings", "words", "message"),
    [
        ({"optimizer": {"type": "Lamb"}}, [], "optimizer.type to Lamb"),
        ({"optimizer": {"params": {"amsgrad": True}}}, [], "optimizer.params.amsgrad"),
        ({"optimizer": {"params": {"momentum": [1]}}}, [], "optimizer.params.momentum"),
        ({"scheduler": {"params": {"warmup_type": "log"}}}, [], "scheduler.params.warmup_type"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": 1}}, [], "both true"),
        ({"torch_autocast": {"enabled": True}}, [], "torch_autocast"),
        ({"sequence_parallel_size": 2}, [], "sequence_parallel_size"),
        ({}, [f"{EXTRA}.managed_gradient_accumulation=false"], "managed_gradient_accumulation"),
        (zero(2, offload_optimizer={"device": "CPU"}), [], "offload_optimizer.device is 'CPU'"),
        (zero(2, offload_optimizer="cpu"), [], "offload_optimizer must be a mapping"),
        (
            zero(2, offload_optimizer=CPU),
            ["benchmark.deepspeed.offload=null"],
            "Remove the setting",
        ),
    ],
)
def test_a_refusal_names_the_key(composed, settings, words, message):
    with pytest.raises(BadInput, match=message):
        composed(settings, *words)


def test_a_feature_that_deepspeed_has_removed(composed):
    from trainbench.training.engine import check_settings

    with pytest.raises(BadInput, match="AMP integration has been removed"):
        check_settings(composed({"amp": {"enabled": True}}).placed(0))


def test_files_that_users_brought():
    cases = SHARED / "cases"
    require(cases.is_dir(), "needs the shared cases")

    def config(name):
        return compose([f"benchmark.deepspeed.file={cases}/deepspeed_{name}.json"])

    offloaded = compose(["deepspeed=zero3", "benchmark.deepspeed.offload=all"])
    assert memory_of(config("offload")) == memory_of(offloaded)
    assert config("torch_adam").benchmark.optimizer == offloaded.benchmark.optimizer
    assert config("quoted_true").benchmark.deepspeed.precision == "bf16"
    assert config("fp16").benchmark.deepspeed.precision == "fp16"
