"""Our changes to ZeRO: fewer bytes and fewer passes, for the same weights as stock DeepSpeed."""

import pytest

from trainbench.config.compose import compose
from trainbench.config.deepspeed import communication_settings

MODEL_BYTES = 4 * 131_392  # llama_tiny in fp32
EAGER = "benchmark.compile=false"


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_the_optimiser_ends_in_the_same_state_as_stock_deepspeeds(agent, ranks):
    small = "benchmark.global_batch_size=12", "benchmark.workload.sequence=8"
    words = *small, f"procs_per_node={ranks}", "benchmark.optimizer.decay_vectors=false"
    for case, difference in agent.on_ranks("zero_cases:differences_from_stock", *words).items():
        is_rounded = "bf16" in case or "sums" in case
        assert difference < (2**-7 if is_rounded else 1e-5), case  # two roundings to bf16


def test_every_stage_sends_the_least_that_it_can(agent):
    # Of two ranks, each sends half of the gradients, and then its half of the sums or the weights.
    # ZeRO-3 keeps weights as small as these gathered, so it needs no second all-gather.
    sent = agent.on_ranks("zero_cases:bytes_sent_by_stage", "procs_per_node=2")
    assert sent == pytest.approx([MODEL_BYTES] * 4, rel=0.02)


def test_a_model_that_fits_one_bucket_does_not_pay_for_overlap(agent):
    assert agent.on_ranks("zero_cases:overlaps_by_bucket_size", "procs_per_node=1") == [True, False]


def test_the_warm_up_leaves_no_weight_decay_in_adagrads_sums(agent):
    words = "benchmark.optimizer.name=adagrad", "benchmark.optimizer.weight_decay=0.1"
    sums = agent.on_ranks("zero_cases:adagrad_state_after_the_warm_up", *words, "procs_per_node=1")
    assert set(sums) == {0}


@pytest.mark.parametrize(
    ("overrides", "gpus", "overlap", "bucket"),
    [
        ([], 8, True, 10**8),
        ([], 1, False, 10**8),
        (["device=cpu"], 0, False, 10**8),
        (["deepspeed=zero3"], 8, True, 5 * 10**8),
        (["benchmark.deepspeed.extra.zero_optimization.overlap_comm=false"], 8, False, 10**8),
        (["benchmark.deepspeed.extra.zero_optimization.reduce_bucket_size=auto"], 8, True, 10**8),
        (
            [
                "benchmark.deepspeed.extra.zero_optimization.reduce_bucket_size=5",
                "benchmark.deepspeed.bucket_size=2e7",
            ],
            *(8, True, 2 * 10**7),
        ),
    ],
)
def test_a_key_wins_over_extra_and_extra_over_the_default(overrides, gpus, overlap, bucket):
    found = communication_settings(compose(overrides).placed(gpus))
    assert found == {"overlap_comm": overlap, "reduce_bucket_size": bucket}


@pytest.mark.parametrize(
    ("benchmark", "parameters"),
    [("llama_tiny", 131_392), pytest.param("llama_1b", 1_235_814_400, marks=pytest.mark.slow)],
)
def test_a_bf16_step_on_one_device_never_waits_and_moves_less(agent, benchmark, parameters):
    words = f"benchmark={benchmark}", "precision=bf16", "benchmark.deepspeed.max_micro_batch=8"
    costs = agent.alone("fake_rank:step_costs", *words, "procs_per_node=1", EAGER)
    print(costs)
    assert costs["ours"]["waits"] == 0 < costs["stock"]["waits"]
    passes_saved = (costs["stock"]["bytes"] - costs["ours"]["bytes"]) / (2 * parameters)
    assert passes_saved > 35
