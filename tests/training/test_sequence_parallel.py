"""Sequence parallelism trains as whole sequences do, and lets a model use more ranks."""

import pytest

from trainbench.config.built_in import check_built_in, logged_settings
from trainbench.config.closed_division import check_closed_division
from trainbench.config.compose import compose
from trainbench.config.memory import estimate
from trainbench.core.errors import BadInput
from trainbench.scaling.predict.describe import setup_of

SPLIT = "benchmark.deepspeed.sequence_parallel"
# With so large an epsilon and no clipping, Adam does not hide a gradient of the wrong scale.
SENSITIVE = ["benchmark.optimizer.eps=1", "benchmark.optimizer.clip=0", "benchmark.compile=false"]


def full_size(name, nodes, *overrides):
    return compose([f"benchmark={name}", f"nodes={nodes}", *overrides]).placed(8)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_split_sequences_give_the_losses_of_whole_ones(agent, ranks):
    words = *SENSITIVE, "benchmark.global_batch_size=4", f"procs_per_node={ranks}"
    for case, (whole, *splits) in agent.on_ranks("ulysses_cases:curves", *words).items():
        assert whole[0] - whole[2] > 0.1, case  # so the later losses depend on the gradients
        assert len(splits) == ranks // 2
        for split in splits:
            assert split == pytest.approx(whole, rel=2e-5), case


@pytest.mark.parametrize(
    ("name", "batch_size", "nodes", "size"),
    [
        ("gpt_oss_20b", 64, 8, 1),
        ("gpt_oss_20b", 64, 64, 8),
        ("llama2_70b_lora", 8, 64, 64),
        ("llama31_8b", 96, 16, 4),  # 32 groups, each with three samples
    ],
)
def test_ranks_that_outnumber_the_samples_share_them(name, batch_size, nodes, size):
    config = full_size(name, nodes, f"benchmark.global_batch_size={batch_size}")
    check_built_in(config)
    check_closed_division(config)
    assert logged_settings(config)["context_parallelism"] == setup_of(config).sp == size
    micro, accumulation = config.batches()
    assert config.ranks * micro * accumulation == batch_size * size


def test_the_split_divides_the_activations_and_zero_still_shards_over_all_ranks():
    whole, split = (estimate(full_size("llama31_8b", 1, f"{SPLIT}={size}")) for size in (1, 2))
    assert split.weights == whole.weights
    assert split.activations < 0.55 * whole.activations


@pytest.mark.parametrize(
    ("name", "nodes", "overrides", "message"),
    [
        ("llama31_8b", 8, [f"{SPLIT}=1"], "32 does not divide among 64 ranks"),
        ("llama31_8b", 12, [], "32 does not divide among 96 ranks"),  # nor 32 heads among 3
        ("llama31_8b", 1, [f"{SPLIT}=16"], "sequence_parallel is 16, so the number of ranks"),
        ("llama31_405b", 72, [f"{SPLIT}=2"], "sequence_parallel needs tensor_parallel=1"),
    ],
)
def test_a_split_that_cannot_work_is_refused(name, nodes, overrides, message):
    with pytest.raises(BadInput, match=message):
        check_built_in(full_size(name, nodes, *overrides))


def test_a_model_that_cannot_be_split_says_so(agent):
    with pytest.raises(BadInput, match="sequence_parallel is 2, and this model needs 1"):
        agent.check("benchmark=dlrm_tiny", "procs_per_node=2", f"{SPLIT}=2")
    with pytest.raises(BadInput, match="does not support eager attention"):
        eager = "benchmark=gpt_oss_20b", "benchmark.workload.attention=eager"
        agent.check(*eager, "procs_per_node=2", f"{SPLIT}=2")


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_a_run_with_more_ranks_than_samples_follows_a_single_rank(agent, compiled):
    words = [*SENSITIVE, "benchmark.global_batch_size=1", "benchmark.eval_every=2"]
    words += ["benchmark.max_steps=4", "benchmark.workload.eval_sequences=3"]
    words += ["benchmark.optimizer.lr=0.1", "benchmark.optimizer.warmup_steps=0"]
    alone = agent.curve(*words, "procs_per_node=1")
    split = agent.curve(*words, "procs_per_node=2", f"benchmark.compile={compiled}")
    assert alone[0] - alone[1] > 0.01
    assert split == pytest.approx(alone, rel=2e-5)
