"""A disturbed measurement is reported, and a noisy or a merely uneven one is not."""

import os
import shutil
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from support import write_files
from support.gate_trials import series

from trainbench.compare.gate import gated
from trainbench.compare.pair import pair_of
from trainbench.core.findings import DISTURBED, warning
from trainbench.disturbance.drift import Pace, drift, pace_of_log
from trainbench.disturbance.monitoring import Monitored, Monitoring
from trainbench.launch import meter
from trainbench.launch.cores import TICKS_PER_S, CoreMeter
from trainbench.launch.protocol import CoreUse, Load, Task
from trainbench.rules.mllog import Log, format_line, parse_line
from trainbench.scaling.bench.job import Bench
from trainbench.series.job import Series
from trainbench.training.spec import RankSteps

STORED = Path(__file__).parents[1] / "stored"


def said(*runs):
    found = Monitored({f"run {index}": run for index, run in enumerate(runs)}).findings()
    return [f"{finding.code}: {finding.message}" for finding in found]


# Interference


def loaded(*nodes):
    """Ten seconds on nodes n1, n2..., each a busy rank on two cores unless it says otherwise."""
    quiet = {"kernel": "k", "cpus": "0-1", "busy_s": 10, "own_s": 9.9, "stolen_s": 0}
    quiet |= {"waited_s": 0, "longest_wait_s": 0, "others": {}}
    loads = [
        Load(host=f"n{index}", seconds=10, cores=CoreUse(**quiet | node))
        for index, node in enumerate(nodes, start=1)
    ]
    return Monitoring(on_gpus=False, hosts=[load.host for load in loads], loads=loads)


WAITING = {"busy_s": 20, "waited_s": 4, "longest_wait_s": 4}


@pytest.mark.parametrize(
    "nodes",
    [
        [{"cpus": "0-63", "busy_s": 500, "others": {"blast": 490}}],
        [WAITING | {"own_s": 19.5, "waited_s": 60}],
        [WAITING, WAITING],
    ],
    ids=["a neighbour on other cores", "too many threads of its own", "two nodes on one machine"],
)
def test_what_is_not_interference(nodes):
    assert said(loaded(*nodes)) == []


def test_interference_names_the_hosts_and_the_programs_that_can_be_seen():
    seen = WAITING | {"kernel": "other", "others": {"stress\x1b": 9, "sshd": 0.1}}
    assert said(loaded({}, seen)) == [
        "interference: Other processes (stress?) kept ranks on n2 waiting for a core for 40% of "
        "the time."
    ]
    (unseen,) = said(loaded(WAITING | {"own_s": 6}, WAITING | {"own_s": 6}))
    assert "(not visible to this job) kept ranks on n[1-2]" in unseen
    assert "gave 33% of the CPU time of n1" in said(loaded({"stolen_s": 5}))[0]


def test_interference_counts_by_its_share_of_the_whole_series():
    assert said(loaded(WAITING), *[loaded({})] * 2)
    assert not said(loaded(WAITING), *[loaded({})] * 9)


def write_proc(root, seconds, by_srun):
    """A node on which each process has used this many times its share of a core."""
    processes = {  # by id: its parent, its arguments, its share, and the CPU that it runs on
        10: (1, "python -m trainbench.launch.agent", 0.01, 0),
        11: (20 if by_srun else 10, "python train.py", 0.5, 0),
        1: (0, "/sbin/init", 0, 0),
        20: (1, "/usr/sbin/slurmd", 0.02, 1),
        21: (1, "python -P -m trainbench drive out", 0.02, 1),
        22: (1, "python -u /venv/ray/dashboard/agent.py", 0.05, 1),
        30: (1, "./a)b --token=secret trainbench.txt", 0.9, 1),
        31: (1, "elsewhere", 1, 2),
    }
    ticks = seconds * TICKS_PER_S
    rows = (f"cpu{cpu} {ticks * 3 // 4} 0 0 0 0 0 0 0\n" for cpu in range(3))
    files = {"proc/stat": "".join(rows)}
    for pid, (parent, command, share, cpu) in processes.items():
        fields = ["R", parent, *[0] * 9, round(share * ticks), *[0] * 24, cpu]
        name = Path(command.split()[0]).name
        files[f"proc/{pid}/stat"] = f"{pid} ({name}) {' '.join(map(str, fields))}"
        files[f"proc/{pid}/cmdline"] = command.replace(" ", "\0") + "\0"
    files["proc/11/environ"] = "SLURM_JOB_ID=5\0TRAINBENCH_STEP=a\0"
    files["proc/30/environ"] = "SLURM_JOB_ID=6\0TRAINBENCH_STEP=b\0"
    files["proc/11/task/11/schedstat"] = f"{seconds * 5 * 10**8} {seconds * 4 * 10**8} 1"
    files["proc/11/task/12/schedstat"] = f"{seconds * 10**7} {seconds * 9 * 10**8} 1"  # a helper
    write_files(root, files)


@pytest.mark.parametrize("by_srun", [False, True])
def test_a_node_tells_its_own_processes_from_others(tmp_path, monkeypatch, by_srun):
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    monkeypatch.setenv("TRAINBENCH_SYSROOT", str(tmp_path))
    assert CoreMeter(10, {0, 1}).stop() is None
    write_proc(tmp_path, 100, by_srun)
    running = CoreMeter(10, {0, 1}, has_step=by_srun)
    write_proc(tmp_path, 110, by_srun)
    running.sample_ranks()
    shutil.rmtree(tmp_path / "proc/11/task")  # the rank ends before the meter is stopped
    found = running.stop()
    assert (found.busy_s, found.own_s, found.longest_wait_s) == pytest.approx((15, 6, 4))
    assert found.others == {"a)b": 9}


@pytest.mark.parametrize(
    ("percents", "is_built_in", "expected"),
    [
        ({7: 60, 8: 40}, False, "(miner) computed on GPU 3 of n1 for 40% of"),
        ({7: 99, 8: 0}, True, None),
        ({900: 60, 901: 30}, True, "(not visible to this job) computed on GPU 3 of n1 for 30% of"),
        ({900: 60, 901: 30}, False, None),
    ],
    ids=["shared", "only its memory", "in a container", "a command's own processes, perhaps"],
)
def test_other_processes_on_a_gpu(monkeypatch, percents, is_built_in, expected):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(
        meter, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now)
    )
    samples = [SimpleNamespace(pid=pid, smUtil=percent) for pid, percent in percents.items()]
    monkeypatch.setattr(meter, "visible_handles", lambda: ["gpu"])
    monkeypatch.setattr(meter.pynvml, "nvmlDeviceGetIndex", lambda _: 3)
    monkeypatch.setattr(meter.pynvml, "nvmlDeviceGetProcessUtilization", lambda *_: samples)
    monkeypatch.setattr(meter.NvidiaMeter, "_read", lambda *_: [])
    task = Task(function="train" if is_built_in else None, rendezvous={"address": "", "port": 1})
    running = meter.NodeMeter(1, task)
    running.cores.ranks, running.cores.names = {7}, {8: "miner"}
    clock.now = 10
    running.sample()
    load = running.stop().load.replace(host="n1", cores=None)
    found = said(Monitoring(on_gpus=True, hosts=["n1"], loads=[load]))
    assert [expected in text for text in found] == ([True] if expected else [])


# Stragglers


def trained(draw, slow=None, *, ranks=8, steps=60, noise=0.05, input_ms=None, waits=False):
    """Four ranks a host, 10 ms a forward pass. `slow` and `input_ms` are by rank."""
    inputs = [(input_ms or {}).get(rank, 0) * 1000 for rank in range(ranks)]
    forwards = [
        [
            round(1e4 * (slow or {}).get(rank, 1) * draw.lognormvariate(0, noise))
            for _ in range(steps)
        ]
        for rank in range(ranks)
    ]
    whole = [3 * max(step) + max(inputs) + 2000 for step in zip(*forwards, strict=True)]
    return Monitoring(
        on_gpus=True,
        hosts=[f"n{node}" for node in range(max(ranks // 4, 1))],
        ranks=[
            RankSteps(
                steps=[1] * steps,
                step_us=whole,
                input_us=[own_input] * steps,
                forward_us=[time + waits * (max(inputs) - own_input) for time in forward],
                work_per_forward=3,
            )
            for own_input, forward in zip(inputs, forwards, strict=True)
        ],
    )


def test_every_slow_rank_is_named_by_host_with_its_cost():
    run = trained(Random(0), {1: 1.5, 4: 2, 5: 2, 7: 2}, noise=0)
    assert said(run) == [
        "straggler: Ranks 4-5,7 on n1 are slow. The other ranks wait about 30 ms in each step (48% "
        "of it), judging by the 10 ms lost in the timed part of the forward pass.",
        "straggler: Rank 1 on n0 is slow. The other ranks wait about 15 ms in each step (24% of "
        "it), judging by the 5 ms lost in the timed part of the forward pass.",
    ]
    (reading,) = said(trained(Random(0), input_ms={6: 20}))
    assert "Rank 6 on n1 is slow to read input" in reading
    many = said(trained(Random(0), dict.fromkeys(range(0, 48, 4), 2), ranks=48, noise=0, steps=9))
    assert many[8:] == ["straggler: Ranks 32,36,40,44 on n[8-11] are slow too, by less."]


def test_a_run_that_took_no_step_has_no_findings():
    assert not said(trained(Random(0), steps=0))


def test_a_rank_that_waits_in_a_forward_pass_for_a_slow_one_is_not_blamed():
    assert not said(trained(Random(0), input_ms={1: 50}, ranks=2, waits=True))


@pytest.mark.parametrize(("ranks", "steps"), [(2, 8), (2, 100), (32, 20)])
def test_uneven_batches_make_no_straggler(ranks, steps):
    draw = Random(ranks)
    found = [said(trained(draw, ranks=ranks, steps=steps, noise=0.4)) for _ in range(100)]
    assert sum(any("straggler" in text for text in texts) for texts in found) <= 2


# Drift


def paces(draw, runs, factor=lambda run, part: 1, *, noise=0.1, between=0.03):
    """Runs that are 100 to 160 steps long, and that start slowly."""
    for run in range(runs):
        steps, level = draw.randrange(100, 160), 0.03 * draw.lognormvariate(0, between)
        seconds = [
            level * factor(run, step / steps) * draw.lognormvariate(0, noise) * (1 + 9 / 2**step)
            for step in range(steps)
        ]
        yield Pace(f"run {run}", seconds, [1] * steps)


def drifted(paces, on_gpus=False):
    return "".join(finding.message for finding in drift(list(paces), on_gpus=on_gpus))


@pytest.mark.parametrize(
    ("runs", "factor", "expected"),
    [
        (10, lambda run, _: 1 + (run >= 5), "run 5 to run 9 took"),
        (10, lambda run, _: 1 + (run < 4), "run 0 to run 3 took"),
        (3, lambda run, part: 1 + (run + part > 1.5), "The speed changed"),
        (1, lambda _, part: 1 + (part > 0.5), "within run 0: from"),
        (5, lambda _, part: 1 + (part > 0.5), "It also changed within run"),
        (1, lambda _, part: 1 + part, "within run 0"),
    ],
)
def test_a_slow_down_is_a_drift(runs, factor, expected):
    assert expected in drifted(paces(Random(0), runs, factor))


def test_on_gpus_a_small_slow_down_is_a_drift():
    slowed = list(paces(Random(0), 10, lambda run, _: 1.08 if run > 4 else 1, between=0.005))
    assert drifted(slowed, on_gpus=True) and not drifted(slowed)


@pytest.mark.parametrize(
    "factor",
    [
        lambda _, part: 1 + (part < 0.3),
        lambda run, _: 1 + (run == 0),
        lambda _, part: 50 if 0.5 < part <= 0.51 else 1,
    ],
    ids=["a long warm-up", "a slow first run", "a checkpoint"],
)
def test_what_is_not_a_drift(factor):
    assert not drifted(paces(Random(0), 5, factor))


def test_a_slow_first_run_of_three_does_not_blame_the_second():
    assert not drifted(paces(Random(0), 3, lambda run, _: 1 + 9 * (run == 0)))


@pytest.mark.parametrize("runs", [1, 3, 10])
@pytest.mark.parametrize(("on_gpus", "between"), [(False, 0.1), (True, 0.015)])
def test_noise_is_rarely_a_drift(runs, on_gpus, between):
    draw = Random(runs)
    assert sum(bool(drifted(paces(draw, runs, between=between), on_gpus)) for _ in range(100)) <= 2


def test_the_pace_of_a_log_leaves_out_evaluations_and_what_follows_the_stop():
    events = [
        ("eval_accuracy", 0, 0),
        ("run_start", 1000, None),
        *[("eval_start", 2000, 100), ("eval_accuracy", 7000, 100), ("eval_stop", 7000, 100)],
        *[("eval_start", 9000, 200), ("eval_stop", 9500, 200), ("eval_accuracy", 9500, 200)],
        ("eval_accuracy", 9501, 200),  # from a second rank
        *[("eval_accuracy", 12501, 300), ("run_stop", 12501, 300), ("eval_accuracy", 20000, 400)],
    ]
    lines = (format_line(key, 1, {"samples_count": at}, 1 + ms) for key, ms, at in events)
    pace = pace_of_log("run 0", Log([parse_line(line.encode()) for line in lines]))
    assert (pace.seconds, pace.work) == (pytest.approx([0.01, 0.02, 0.03]), [100] * 3)
    assert not pace_of_log("run 0", Log()).seconds


# Results


@pytest.mark.parametrize("code", DISTURBED)
@pytest.mark.parametrize(
    ("disturbed", "slower", "outcome", "reason"),
    [
        ("b", 1, "inconclusive", "B was disturbed"),
        ("b", 2, "inconclusive", "B was disturbed"),
        ("ab", 2, "inconclusive", "B was disturbed, so repeat it. On b."),
        ("a", 0.5, "inconclusive", "A was disturbed"),
        ("a", 2, "regression", "worse than A's"),
    ],
)
def test_the_gate_on_a_disturbed_result(code, disturbed, slower, outcome, reason):
    draw = Random(0)
    sides = {"a": series(draw, 5), "b": series(draw, 5, slower=slower)}
    for name in disturbed:
        result = sides[name].result.with_findings([warning(code, f"On {name}.")])
        sides[name] = type(sides[name])(name, result)
    decision = gated(pair_of(*sides.values()), 0.03).gate
    assert decision.outcome == outcome and reason in decision.reason


def test_a_stored_series_and_a_stored_bench_give_their_findings_from_their_files(tmp_path):
    sample = STORED / "monitoring_1/0.1.json"  # two ranks beside a busy loop, one of them slowed
    for kind, name in ((Series, "format_1/series"), (Bench, "bench_1")):
        folder = shutil.copytree(STORED / name, tmp_path / kind.kind)
        assert not {finding.code for finding in kind(folder).result().findings} & {*DISTURBED}
        (folder / "monitoring").mkdir()
        shutil.copy(sample, file := folder / "monitoring/0.1.json")
        job = kind(folder)
        assert {"interference", "straggler"} <= {found.code for found in job.result().findings}
        assert "straggler" in job.record().tags["findings"]
        assert job.document().headline.tone != "valid"
        os.truncate(file, 100)
        assert "unmonitored" in {finding.code for finding in kind(folder).result().findings}
