"""What a full-size benchmark logs, before the official checker."""

import io
from contextlib import redirect_stdout
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
from mlperf_logging.compliance_checker import mlp_compliance

from trainbench.config.closed_division import departures
from trainbench.rules.evaluation_schedule import check_schedule
from trainbench.rules.mllog import format_line, read_log
from trainbench.series.plan import make_plan
from trainbench.series.rcp_choice import choose_rcp_offline


def check_official_log(config, eval_samples, folder):
    """With the real loop and clock, around a model that meets its target at the third try."""
    from trainbench import Clock
    from trainbench.training import loop

    loop.check(config)
    plan = make_plan(config, findings=[], overrides=[], rcp=choose_rcp_offline(config, None))
    assert list(plan.warnings()) == [one.message for one in departures(config)]
    assert plan.reference  # an official RCP covers the batch size

    benchmark, target = config.built_in.replace(samples=None), config.built_in.target
    short = target.value * (2 if target.direction == "min" else 0.5)
    qualities = iter([short, short, target.value])
    trainer = SimpleNamespace(
        workload=loop.build_workload(config),
        parameters=benchmark.parameters,
        device="cpu",
        uses_tf32=False,
        read=lambda _, indices, seed: indices,
        mean_over_ranks=float,
        quality=lambda *_: next(qualities),
    )
    feeds = []
    recorder = Mock(step=lambda steps, _: feeds.append(steps) or 1)
    size, ruleset = benchmark.global_batch_size, benchmark.ruleset
    with redirect_stdout(io.StringIO()) as printed:
        clock = Clock(plan.spec_of(0))
        loop._log_settings(clock, config, trainer)
        clock.start()
        data = SimpleNamespace(train=range(200 * size), eval=range(eval_samples))
        loop._train_to_target(trainer, data, benchmark, clock, recorder)
    if not trainer.workload.in_order:  # the closed division wants a stock generator
        order = np.random.default_rng([clock.seed, 0]).permutation(200 * size)
        assert (next(feeds[0]) == order[:size]).all()
    path = folder / "result_0.txt"
    path.write_text(format_line("cache_clear", True, {}, 0) + printed.getvalue())
    checker = mlp_compliance.make_checker("training", ruleset, quiet=True, werror=True)
    assert mlp_compliance.main(str(path), f"training_{ruleset}/common.yaml", checker)[0]
    assert not list(check_schedule("", read_log(path), benchmark.name, ruleset, size))
