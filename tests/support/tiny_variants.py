"""What the tests of DLRM, R-GAT, RetinaNet and FLUX share."""

from contextlib import contextmanager

import pytest

from support import CONFIGS
from support.warm_agent import WarmAgent
from trainbench.config.compose import compose
from trainbench.config.folders import python_sources
from trainbench.series.pool import TrainingPool
from trainbench.series.rcp_choice import choose_rcp_offline


@contextmanager
def agent_with(module, data_cache):
    """One that has imported this module, and so its libraries, before it forks."""
    config = compose(["device=cpu", f"benchmark.workload._target_={module}.Any"]).placed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINBENCH_DATA", str(data_cache))
        with TrainingPool(config, python_sources([CONFIGS])) as pool:
            yield WarmAgent(pool)


def words(name, **values):
    """Overrides of the benchmark's keys, with `__` for a dot."""
    pairs = (f"benchmark.{key.replace('__', '.')}={value}" for key, value in values.items())
    return [f"benchmark={name}", *pairs]


def workload_for(name, **options):
    from trainbench.training.loop import build_workload

    return build_workload(compose([f"benchmark={name}"])).replace(**options)


def check_parameter_count(name, expected):
    import torch

    workload = workload_for(name)
    with torch.device("meta"):
        model = workload.model()
    found = sum(map(torch.numel, [*model.parameters(), *workload.sharded_parameters(model)]))
    assert found == expected == compose([f"benchmark={name}"]).built_in.parameters
    return model


def check_rcp_table(name):
    config = compose([f"benchmark={name}"])
    (point,) = choose_rcp_offline(config, None).table.points
    assert point.batch_size == config.built_in.global_batch_size
    assert len(set(point.provenance["seeds"])) == len(point.counts) >= 2 * config.built_in.runs
    recipe = config.built_in.optimizer.model_dump(mode="json")
    assert point.provenance["optimizer"].items() <= recipe.items()
