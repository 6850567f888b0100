"""The true sizes of a benchmark's `model`, for estimates that are made before any job starts.

A config.json may leave any size to Transformers' defaults, so only Transformers knows the model.
The driver never imports it, and asks a local agent instead.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from trainbench.config.model import WORKLOAD
from trainbench.config.schema import Config
from trainbench.core.importing import TARGET
from trainbench.core.models import digest
from trainbench.series.adapter import adapter_of
from trainbench.series.planning import stand_in_pool

DESCRIBE = "trainbench.workloads.causal_lm:describe"
UNKNOWN_MEMORY = "Memory: there is no estimate, as this machine lacks the nodes' software."


class BuiltModel(NamedTuple):
    config: Config  # with the defaults filled in. It has another identity, so it must not be run
    parameters: int | None  # counted only for a `model`

    def memory_estimate(self, stated_parameters: int | None = None) -> str | None:
        return adapter_of(self.config).memory_estimate(self.parameters or stated_parameters)


def as_built(configs: Sequence[Config], sources: Mapping[str, str]) -> list[BuiltModel | None]:
    """Each config with its `model` as Transformers builds it, or None if that cannot be done here.

    It raises BadInput for a model that cannot be trained. Other benchmarks are returned unchanged.
    """
    first = next(filter(_names_a_model, configs), None)
    pool = stand_in_pool(first, sources) if first else None
    answers: dict[str, Any] = {}

    def built(config: Config) -> BuiltModel | None:
        if not _names_a_model(config):
            return BuiltModel(config, None)
        if not pool:
            return None
        workload = config.built_in.workload
        if (key := digest(workload)) not in answers:
            answers[key] = pool.nodes().call(DESCRIBE, config)[0]
        settings, parameters = answers[key]
        benchmark = config.built_in.replace(workload=workload | {"config": settings})
        return BuiltModel(config.replace(benchmark=benchmark), parameters)

    with pool or nullcontext():
        return list(map(built, configs))


def _names_a_model(config: Config) -> bool:
    return adapter_of(config).runs_our_loop and config.built_in.workload[TARGET] == WORKLOAD
