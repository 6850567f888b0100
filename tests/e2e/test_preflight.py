"""The local check of a job that will run elsewhere."""

import pytest

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.series.planning import stand_in_pool


def test_a_job_with_more_ranks_than_any_node_can_have_is_checked():
    size = "nodes=64", "procs_per_node=8", "benchmark.global_batch_size=512"
    config = compose(["launcher=slurm", *size, "benchmark.deepspeed.tensor_parallel=512"])
    with stand_in_pool(config, {}) as pool:
        assert pool.config.ranks == 512
        with pytest.raises(BadInput, match="this model needs"):
            pool.surveys()
