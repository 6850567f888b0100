"""The training loop."""

import json
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BRIEF, CONFIGS, EXAMPLES, WARM, codes_of, curve_of

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.data.cache import folder_of
from trainbench.rules.mllog import read_log
from trainbench.rules.run import first
from trainbench.training.order import global_batches

# 127 held-out sequences divide among no number of ranks.
UNEVEN = "benchmark.workload.eval_sequences=127"


def probe(name):
    return "--config-dir", CONFIGS, f"benchmark.workload._target_=probes.{name}", *BRIEF


@pytest.fixture(scope="module")
def plain_curve(data_cache):
    """The same seed in plain PyTorch: no DeepSpeed, no ranks and no warm-up."""
    import torch

    from trainbench.series.plan import draw_seeds
    from trainbench.workloads.llama import Llama

    benchmark = compose([UNEVEN, *WARM]).benchmark
    workload = Llama(**{k: v for k, v in benchmark.workload.items() if k != "_target_"})
    data = workload.open(data_cache / folder_of(benchmark.data).name)
    (seed,), chosen = draw_seeds(1, fixed=1), benchmark.optimizer
    torch.manual_seed(seed)
    model, curve = workload.model(), []
    optimizer = torch.optim.AdamW(
        model.parameters(), 0, chosen.betas, chosen.eps, chosen.weight_decay
    )
    for step, indices in zip(range(1, 31), global_batches(len(data.train), 32, seed), strict=False):
        optimizer.param_groups[0]["lr"] = chosen.lr_at(step)
        tokens = data.train[indices]["tokens"]
        model.lm(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), chosen.clip)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            tokens = data.eval[np.arange(127)]["tokens"]
            curve.append(model.lm(input_ids=tokens, labels=tokens).loss.item())
    return curve


@pytest.mark.parametrize(
    ("zero", "ranks", "accumulation"),
    [(0, 2, 1), (1, 2, 1), (2, 2, 1), (3, 2, 1), (2, 1, 1), (2, 4, 1), (1, 1, 4)],
)
def test_one_seed_gives_one_loss_curve(agent, plain_curve, zero, ranks, accumulation):
    split = f"procs_per_node={ranks}", f"benchmark.deepspeed.accumulation={accumulation}"
    curve = agent.curve(*BRIEF, UNEVEN, f"deepspeed=zero{zero}", *split)
    assert curve == pytest.approx(plain_curve, rel=2e-5)


@pytest.mark.trains
def test_the_command_gives_that_loss_curve_too(cli, plain_curve):
    split = "deepspeed=zero3", "procs_per_node=4", "benchmark.deepspeed.accumulation=2"
    cli("run", *BRIEF, "runs=1", "device=cpu", UNEVEN, *split)
    assert curve_of(cli.cwd / "out/result_0.txt") == pytest.approx(plain_curve, rel=2e-5)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_tuned_path_follows_the_plain_curve_within_bf16(agent, plain_curve, compiled):
    tuned = "benchmark.deepspeed.precision=bf16", f"benchmark.compile={compiled}"
    curve = agent.curve(*BRIEF, UNEVEN, *tuned)
    assert curve == pytest.approx(plain_curve, rel=2**-9)  # less than one rounding to bf16
    assert curve != pytest.approx(plain_curve, rel=2e-5)  # so it was not fp32


@pytest.mark.cold_start
def test_runs_are_fresh_processes_that_touch_no_data_before_the_clock(cli):
    cli("run", *probe("Watched"), "runs=2", "device=cpu")
    processes = set()
    for run in (0, 1):
        log = read_log(cli.cwd / f"out/result_{run}.txt")
        lines = (cli.cwd / f"out/attempts/{run}.1/output.log").read_text().splitlines()
        words = [line.split(maxsplit=2)[1:] for line in lines if line.count(" ") > 1]
        opened = [int(rest.split()[0]) for kind, rest in words if kind == "opened"]
        assert len(opened) >= 2
        assert min(opened) >= first(log, "run_start").time_ms - 1  # two clocks, each rounded
        assert [rest for kind, rest in words if kind in ("mapped", "loaded")].count("False") == 2
        assert [rest for kind, rest in words if kind == "loaded"] == ["[]", "[]"]
        processes |= {rest for kind, rest in words if kind == "process"}
    assert len(processes) == 4


@pytest.mark.trains
def test_a_nan_ends_the_run_as_not_converged_and_it_is_not_retried(cli):
    cli("run", *probe("Diverging"), "runs=3", code=1)
    result = cli.result()
    assert result["verdict"] == "invalid"
    assert [run["converged"] for run in result["runs"]] == [False, False]  # a third cannot help
    assert list(cli.attempts()) == ["0.1", "1.1"]
    assert any("not a finite number" in finding["message"] for finding in result["findings"])


def test_the_step_limit_ends_the_run_as_not_converged(agent):
    stop = first(agent.log(*BRIEF, "benchmark.max_steps=15"), "run_stop")
    assert (stop.metadata["status"], stop.metadata["samples_count"]) == ("aborted", 15 * 32)


@pytest.mark.trains
def test_wall_clocks_cannot_change_a_time(cli):
    started = time.time()
    cli("run", *probe("Skewed"), "runs=1")
    assert 0 < cli.result()["runs"][0]["seconds"] < time.time() - started


@pytest.mark.trains
def test_a_slow_run_lives_and_a_stuck_one_is_ended(cli):
    limits = "launcher.stall_s=3", "launcher.silence_s=3", "launcher.retries=0", "device=cpu"
    cli("run", *probe("Dozing"), *limits, "runs=1", "benchmark.target.value=5")
    assert cli.result()["runs"][0]["seconds"] > 5
    stuck = cli("run", *probe("Dozing"), *limits, "runs=1", "out=stuck", STUCK=1, code=3)
    assert "nothing has computed, printed or advanced for 3 s" in stuck.stderr


def test_the_clock_starts_at_the_initialisation_limit(capsys, monkeypatch):
    from trainbench import Clock
    from trainbench.config.benchmark import RunSpec

    target = {"value": 0.5, "direction": "max"}
    spec = RunSpec(
        benchmark="b",
        division="closed",
        target=target,
        seed=1,
        global_batch_size=8,
        init_limit_s=1800,
    )
    clock, true_ns = Clock(spec), time.monotonic_ns
    monkeypatch.setattr(time, "monotonic_ns", lambda: true_ns() + 2000 * 10**9)
    clock.start()
    assert not clock.stops_at(0.4, 8)
    assert clock.stops_at(0.5, 16)
    events = [json.loads(line[9:]) for line in capsys.readouterr().out.splitlines()]
    times = {event["key"]: event["time_ms"] for event in events}
    assert times["run_start"] - times["init_start"] == 1_799_999
    assert times["run_stop"] - times["run_start"] >= 200_000


@pytest.mark.trains
def test_own_workload_and_a_binding_prefix(cli):
    own = "--config-dir", EXAMPLES / "own_workload", "benchmark=next_byte", "seed=1", "tracking=off"
    done = cli("run", *own, "out=out", "device=cpu")
    assert "No RCP table exists" in done.stderr.partition("result_0")[0]
    assert (cli.result()["verdict"], cli.result()["rcp"]["status"]) == ("provisional", "missing")
    assert all(run["converged"] for run in cli.result()["runs"])
    assert "fixed_seed" in codes_of(cli.result())

    bind = "launcher.bind=bash -c 'echo bound {local_rank}; exec \"$@\"' bind"
    cli("run", *own, "out=bound", "runs=1", "device=cpu", bind)
    assert "1: bound 1" in (cli.cwd / "bound/attempts/0.1/output.log").read_text()
    assert curve_of(cli.cwd / "bound/result_0.txt") == curve_of(cli.cwd / "out/result_0.txt")


@given(st.integers(1, 40), st.integers(0, 200))
def test_no_held_out_sequence_is_trained_on(tmp_path_factory, held_out, more):
    from trainbench.workloads.llama import Llama

    count, folder = min(2 * held_out + more, 256), tmp_path_factory.mktemp("tokens")
    np.arange(count, dtype=np.uint8).repeat(2).tofile(folder / "tokens.bin")
    shape = dict.fromkeys(["ffn", "layers", "heads", "kv_heads"], 1)
    splits = Llama(vocabulary=256, hidden=2, sequence=2, eval_sequences=held_out, **shape).open(
        folder
    )
    train, test = (split[np.arange(len(split))]["tokens"][:, 0].tolist() for split in splits)
    assert len(test) == held_out
    assert sorted(train + test) == list(range(count))


def test_a_batch_must_depend_on_its_number_of_samples():
    import torch

    from trainbench.training.trainer import check_size

    def check(shape_of):
        check_size(
            {"x": torch.zeros(shape_of(256))}, 256, lambda n: {"x": torch.zeros(shape_of(n))}
        )

    check(lambda n: (n, 8))
    check(lambda n: (8, n))  # time first
    check(lambda n: (1, 4096))  # packed and padded
    with pytest.raises(BadInput, match="same shapes for 256 samples as for 128"):
        check(lambda n: (min(n, 64), 8))


def test_llama_1b_has_the_size_of_its_namesake():
    import torch

    from trainbench.training.loop import build_workload

    with torch.device("meta"):
        model = build_workload(compose(["benchmark=llama_1b"])).model()
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_235_814_400
