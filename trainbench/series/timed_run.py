"""One attempt on the nodes: hooks, the cache, then the ranks."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainbench.config.benchmark import RUN_VARIABLE, Wrapped
from trainbench.launch.nodes import Failure, Listener, Nodes
from trainbench.launch.protocol import Rendezvous, Task
from trainbench.series.command import run_command
from trainbench.series.metering import metering
from trainbench.series.node import Readied, Readying
from trainbench.series.plan import Plan
from trainbench.series.pool import NodePool
from trainbench.series.recorder import Recorder
from trainbench.training import spec as training


def timed_run(plan: Plan, run: int, pool: NodePool, recorder: Recorder) -> None:
    spec = plan.spec_of(run)
    env = {
        RUN_VARIABLE: spec.model_dump_json(),
        "TRAINBENCH_RUN_INDEX": str(run),
        "TRAINBENCH_SEED": str(spec.seed),
    }
    with between_hooks(pool, env, recorder), metering(pool, recorder):
        _run(plan, run, pool, env, recorder)


@contextmanager
def between_hooks(
    pool: NodePool, env: dict[str, str] | None = None, listener: Listener | None = None
) -> Iterator[None]:
    nodes, launcher = pool.nodes(), pool.config.launcher
    _shell(nodes, launcher.before_run, env or {}, listener)
    try:
        yield
    except Failure:
        with suppress(Failure):
            if nodes.all_answer:
                _shell(nodes, launcher.after_run, env or {}, listener)
        raise
    _shell(nodes, launcher.after_run, env or {}, listener)


def _run(plan: Plan, run: int, pool: NodePool, env: dict[str, str], recorder: Recorder) -> None:
    config, launcher, nodes = plan.config, plan.config.launcher, pool.nodes()
    _shell(nodes, [launcher.clear_cache] if launcher.clear_cache else [], env, recorder)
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


def _shell(nodes: Nodes, lines: list[str], env: dict[str, str], listener: Listener | None) -> None:
    if lines:
        nodes.run(Task(command=["bash", "-ec", "\n".join(lines)], env=env), listener)
