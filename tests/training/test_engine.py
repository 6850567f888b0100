"""Optimisers, schedules, rulesets and the optional parts of a workload."""

import pytest

from trainbench.config.optimizer import Optimizer
from trainbench.core.errors import BadInput
from trainbench.rules.run import value_of

HOOKED = "benchmark=hooked"


@pytest.mark.parametrize("name", ["adagrad", "adam"])
def test_sharded_parameters_train_alike_on_one_rank_and_two(agent, name):
    words = HOOKED, f"benchmark.optimizer.name={name}"
    alone = agent.curve(*words, "procs_per_node=1", "deepspeed=zero0")
    for split in (["deepspeed=zero3"], ["benchmark.deepspeed.accumulation=2"]):
        assert agent.curve(*words, *split) == pytest.approx(alone, rel=1e-5)
    assert agent.curve(*words, "benchmark.workload.sharded=false") != pytest.approx(alone, rel=0.01)


def test_evaluations_by_epoch_and_exact_entries(agent):
    log = agent.log(HOOKED, "benchmark.deepspeed.precision=bf16")
    marks = [event.metadata for event in log.events if event.key == "eval_accuracy"]
    assert [mark["samples_count"] for mark in marks] == [24, 40, 64]  # 2.5 steps apart
    assert [mark["epoch_num"] for mark in marks] == [0.12, 0.2, 0.32]
    assert (value_of(log, "points"), value_of(log, "model_parameters")) == (200, 4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["benchmark.optimizer.clip=1"], "clip=0"),
        (["benchmark.deepspeed.recompute=true"], "cannot recompute"),
        (["benchmark.deepspeed.partitioned=true", "deepspeed=zero3"], "built whole"),
        (["benchmark.deepspeed.offload=all"], "needs ZeRO stage 3"),
        (["benchmark.eval_every=8"], "either eval_every"),
    ],
)
def test_what_a_workload_cannot_do_is_refused(agent, overrides, message):
    with pytest.raises(BadInput, match=message):
        agent.check(HOOKED, *overrides)
        agent.log(HOOKED, *overrides)


def test_schedules():
    linear = Optimizer(lr=1, warmup_steps=2, decay="polynomial", decay_steps=4, end_lr=0.2)
    rates = [linear.lr_at(step) for step in range(1, 8)]
    assert rates == pytest.approx([0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2])
    assert linear.replace(power=2).lr_at(4) == pytest.approx(0.4)
    assert linear.replace(decay="cosine").lr_at(3) == pytest.approx(0.2 + 0.8 * 0.853553)
    by_epoch = Optimizer(lr=1, warmup_epochs=0.5, warmup_factor=0.2).with_warmup_in_steps(8)
    assert [by_epoch.lr_at(step) for step in (1, 4, 9)] == pytest.approx([0.4, 1, 1])
