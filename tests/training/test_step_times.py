"""Each rank's step times, from real steps."""

import pytest

from trainbench.disturbance.monitoring import Monitoring


@pytest.mark.parametrize("zero", [2, 3])
def test_the_slow_rank_is_found_and_the_rank_that_waits_for_it_is_not(agent, zero):
    words = "procs_per_node=2", f"benchmark.deepspeed.zero={zero}", "benchmark.global_batch_size=2"
    found = agent.on_ranks("step_cases:recorded", *words)
    run = Monitoring(on_gpus=False, hosts=["n1", "n2"], ranks=found["ranks"])
    waiting, slow = run.lags
    assert run.ranks[0].steps == [4, 4, 4, 4, 4, 3]
    assert waiting.step_s == pytest.approx(found["seconds"], rel=0.1)
    assert min(run.ranks[1].input_us) >= 50_000
    # Under ZeRO-3 the first rank waits inside its forward pass, and that is not its own work.
    assert 0 < min(run.ranks[0].forward_us) < 25_000
    assert slow.extra_input_s > 1
    assert (run.ranks[0].work_per_forward > 3) == (zero == 3)
