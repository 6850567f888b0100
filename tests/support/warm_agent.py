"""One agent that many tests fork their ranks from, so that torch is imported once."""

import pytest

from support import CONFIGS
from trainbench.config.benchmark import RUN_VARIABLE
from trainbench.config.compose import compose
from trainbench.config.folders import python_sources
from trainbench.data.cache import fetch
from trainbench.launch.protocol import Rendezvous, Task
from trainbench.launch.rendezvous import free_port
from trainbench.rules.mllog import TOKEN, Log, parse_line
from trainbench.rules.run import quality_curve
from trainbench.series.plan import make_plan
from trainbench.series.pool import TrainingPool
from trainbench.training import spec as training


class WarmAgent:
    def __init__(self, pool):
        self.nodes = pool.nodes()

    def config(self, *overrides):
        return compose(["device=cpu", *map(str, overrides)], [CONFIGS]).placed(0)

    def plan(self, *overrides):
        config = self.config("seed=1", *overrides)
        data = fetch(config.built_in.data, {})
        return make_plan(config, findings=[], overrides=[], data=data)

    def check(self, *overrides):
        self.nodes.call(training.CHECK, self.config(*overrides))

    def log(self, *overrides):
        """Of the first run of seed=1."""
        plan, self.lines = self.plan(*overrides), []
        task = Task(
            processes=plan.config.local_ranks,
            env={RUN_VARIABLE: plan.spec_of(0).model_dump_json(), "TRAINBENCH_RUN_INDEX": "0"},
            rendezvous=Rendezvous(address="127.0.0.1", port=free_port()),
            function=training.TRAIN,
            argument=training.TrainSpec(config=plan.config, data=plan.data),
        )
        self.nodes.run(task, lambda _, line: self.lines.append(line.encode()))
        return Log([parse_line(line) for line in self.lines if TOKEN in line])

    def on_ranks(self, function, *overrides):
        """What a function of the config returns on rank 0."""
        config = self.config(*overrides)
        rendezvous = Rendezvous(address="127.0.0.1", port=free_port())
        processes = config.local_ranks
        task = Task(function=function, argument=config, processes=processes, rendezvous=rendezvous)
        return self.nodes.run(task)[0]

    def alone(self, function, *overrides):
        """What a function of the config returns in one process, whatever the number of ranks."""
        return self.nodes.call(function, self.config(*overrides))[0]

    def curve(self, *overrides):
        return [point.quality for point in quality_curve(self.log(*overrides))]


@pytest.fixture(scope="module")
def agent(data_cache):
    config = compose(["device=cpu"]).placed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINBENCH_DATA", str(data_cache))
        with TrainingPool(config, python_sources([CONFIGS])) as pool:
            yield WarmAgent(pool)
