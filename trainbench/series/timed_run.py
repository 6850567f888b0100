"""One attempt on the nodes: hooks, the cache, then the ranks."""

import math
import time

from trainbench.config.benchmark import RUN_VARIABLE, Wrapped
from trainbench.launch.protocol import Rendezvous, Task
from trainbench.series.command import run_command
from trainbench.series.metering import metering
from trainbench.series.node import Readied, Readying
from trainbench.series.plan import Plan
from trainbench.series.pool import TrainingPool
from trainbench.series.recorder import Recorder
from trainbench.training import spec as training


def timed_run(plan: Plan, run: int, pool: TrainingPool, recorder: Recorder) -> None:
    spec = plan.spec_of(run)
    env = {
        RUN_VARIABLE: spec.model_dump_json(),
        "TRAINBENCH_RUN_INDEX": str(run),
        "TRAINBENCH_SEED": str(spec.seed),
    }
    with pool.between_hooks(env, recorder), metering(pool, recorder):
        _run(plan, run, pool, env, recorder)


def _run(plan: Plan, run: int, pool: TrainingPool, env: dict[str, str], recorder: Recorder) -> None:
    config, launcher, nodes = plan.config, plan.config.launcher, pool.nodes()
    pool.shell([launcher.clear_cache] if launcher.clear_cache else [], env, recorder)
    request = Readying(data=plan.data, evict=not launcher.clear_cache)
    asked = time.monotonic()
    readied = [Readied(**answer) for answer in nodes.call("trainbench.series.node:ready", request)]
    cleared = bool(launcher.clear_cache) or all(node.evicted for node in readied)
    method = "command" if launcher.clear_cache else "fadvise" if plan.data else "none"
    recorder.add("cache_clear", cleared, readied[0].time_ms, method=method, series=plan.id, run=run)
    task = Task(
        processes=config.local_ranks,
        prefix=launcher.bind,
        env=env,
        rendezvous=Rendezvous(address=pool.address(), port=readied[0].port),
    )
    if isinstance(config.benchmark, Wrapped):

        def node_clock(rank: int) -> tuple[int, int]:
            then = readied[rank // (1 if per_node else config.local_ranks)].time_ms
            return then, then + math.ceil(1000 * (time.monotonic() - asked))

        per_node, recorder.node_clock = config.benchmark.command.per == "node", node_clock
        run_command(config.benchmark, task, readied, pool, recorder)
    else:
        assert plan.data
        argument = training.TrainSpec(config=config, data=plan.data)
        nodes.run(task.replace(function=training.TRAIN, argument=argument), recorder)
