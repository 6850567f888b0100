"""Scaling studies: the arithmetic on made-up points, and whole studies on this machine."""

import json
import math
import random
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CONFIGS, SCRIPTED, codes_of, wait_until
from support.submissions import SYSTEM, published, write_submission

from trainbench.config.study import Scale
from trainbench.core.statistics import around
from trainbench.scaling.forecast import Forecast, forecasts, samples_at
from trainbench.scaling.point import ScalePoint, with_speedups
from trainbench.scaling.profile import Profile, Traffic
from trainbench.tracking.store import experiment_id, open_store, runs_in

GRADIENTS, BATCH = 1e8, 4096
LAGGING = "--config-dir", CONFIGS, "benchmark=lagging", "device=cpu", "seed=1", "out=out"


def true_step(nodes, bandwidth, latency=1e-5):
    """Of a ring all-reduce that nothing hides: compute, and communication."""
    return 0.01 + 1e-3 * BATCH / nodes, 2 * (nodes - 1) * (latency + GRADIENTS / nodes / bandwidth)


def point_at(nodes, bandwidth, samples=1e6):
    compute, talking = true_step(nodes, bandwidth)
    step = compute + talking
    profile = Profile(
        **dict.fromkeys(["input", "stragglers", "slowest_rank", "slowest_excess"], 0),
        blocks=[step],
        compute=compute,
        communication=talking,
        evaluation=1e-9,
        evaluation_interval=BATCH,
        accumulation=1,
        traffic=[Traffic(collective="all_reduce", ranks=nodes, calls=1, bytes=GRADIENTS)]
        * (nodes > 1),
    )
    return ScalePoint(
        name=str(nodes),
        benchmark="made-up",
        nodes=nodes,
        ranks=nodes,
        global_batch_size=BATCH,
        backend="gloo",
        status="valid",
        seconds=samples / BATCH * step,
        samples=samples,
        samples_per_s=BATCH / step,
        shares={name: part / step for name, part in profile.parts().items()} | {"evaluation": 0},
        busbw_bytes_per_s=bandwidth if nodes > 1 else None,
        latency_seconds=2 * (nodes - 1) * 1e-5,
        profile=profile,
    )


@given(st.integers(2, 512), st.floats(1e7, 1e11), st.floats(0.8, 3))
def test_the_lost_parts_add_up_to_the_time_beyond_perfect_scaling(nodes, bandwidth, extra):
    base, point = with_speedups([point_at(1, bandwidth), point_at(nodes, bandwidth, extra * 1e6)])
    assert point.speedup.value == pytest.approx(base.seconds / point.seconds)
    assert sum(point.lost_seconds.values()) == pytest.approx(point.seconds - base.seconds / nodes)
    assert point.lost_seconds["communication"] == pytest.approx(
        1e6 / BATCH * true_step(nodes, bandwidth)[1], rel=1e-9, abs=1e-9
    )
    assert point.throughput_efficiency / extra == pytest.approx(point.efficiency.value)


@settings(max_examples=20)
@given(st.floats(1e7, 1e10), st.floats(0.1, 10))
def test_the_model_finds_a_known_law_and_where_it_stops_paying(bandwidth, times):
    points = [point_at(nodes, bandwidth) for nodes in (1, 2, 4)]
    *_, other = forecasts(points, Scale(bandwidths=[times * bandwidth], predict=[3000]))
    steps = {nodes: sum(true_step(nodes, times * bandwidth)) for nodes in (2**n for n in range(11))}
    for one in other.predictions[:-1]:
        assert one.step_seconds.value == pytest.approx(steps[one.nodes], rel=0.02)
        assert one.seconds.low < steps[one.nodes] * 1e6 / BATCH < one.seconds.high
    # Beyond the only batch size that was tried, nothing is known of convergence.
    assert (other.predictions[-1].global_batch_size, other.predictions[-1].seconds) == (6000, None)
    last = other.pays_up_to_nodes
    assert last == 1024 or steps[last] / steps[2 * last] < 1.25 * 1.02
    assert last == 1 or steps[last // 2] / steps[last] > 1.25 / 1.02


def test_communication_that_compute_hid_shows_again_on_a_slower_fabric():
    def hidden(point):
        profile = point.profile.replace(blocks=[point.profile.compute])
        shares = {"compute": 1, "evaluation": 0}
        return point.replace(profile=profile, shares=shares, samples_per_s=BATCH / profile.step)

    points = [hidden(point_at(nodes, 1e10)) for nodes in (2, 4)]
    found = [one for one in forecasts(points, Scale(bandwidths=[1e7])) if isinstance(one, Forecast)]
    fast, slow = (forecast.predictions[2].step_seconds.value for forecast in found)
    assert fast == pytest.approx(true_step(4, 1e10)[0], rel=0.01)
    assert slow == pytest.approx(true_step(4, 1e7)[1], rel=0.02)


def test_the_rcp_curve_is_interpolated_and_carried_on():
    curve = [(16, 1000), (32, 1200), (64, 2000)]
    assert [samples_at(curve, size) for size in (8, 24, 64, 128)] == [1000, 1100, 2000, 3600]


def test_intervals_hold_the_true_ratio_19_times_in_20():
    draw, held = random.Random(1), 0
    for _ in range(1000):
        a = [draw.lognormvariate(math.log(2), 0.05) for _ in range(3)]
        b = [draw.lognormvariate(0, 0.03) for _ in range(5)]
        interval = around(fmean(a) / fmean(b), a, b)
        held += interval.low < 2 < interval.high
    assert 925 < held < 975


def test_published_results_are_split_into_throughput_and_convergence(cli, tmp_path_factory):
    sets = sorted(published(tmp_path_factory)[0].glob("NVIDIA/results/theia_*/llama31_8b"))
    cli("scale", "--from", *sets, "--ruleset=5.1", "tracking=off", "out=out")
    points = json.loads((cli.cwd / "out/scale.json").read_text())["points"]
    minutes = {point["ranks"]: round(point["seconds"] / 60, 2) for point in points}
    assert minutes == {8: 67.37, 72: 12.98, 512: 5.22}
    lost = points[2]["lost_seconds"]
    assert sum(lost.values()) == pytest.approx(60 * (5.22 - 67.37 / 64), rel=1e-3)
    assert lost["convergence"] / sum(lost.values()) == pytest.approx(0.26, abs=0.01)


def test_gathered_results_keep_their_warnings_and_none_is_left_out_in_silence(cli):
    for owner, nodes, changes in (("us", 1, {}), ("us", 2, {"quality": 4}), ("them", 4, {})):
        root, system = cli.cwd / str(nodes) / owner, SYSTEM | {"number_of_nodes": nodes}
        write_submission(root, described=system, **changes)
    cli("scale", "--from", "1", "2", "4", "--ruleset=5.1", "tracking=off", "out=out")
    result = json.loads((cli.cwd / "out/scale.json").read_text())
    assert [point["nodes"] for point in result["points"]] == [1, 2]
    assert "failed_runs" in codes_of(result)
    (left_out,) = (one for one in result["findings"] if one["code"] == "left_out")
    assert "no result of another size for llama31_8b: them" in left_out["message"]


@pytest.mark.trains
def test_a_slow_rank_is_a_straggler_and_a_failed_point_ends_nothing(cli):
    lags = "benchmark.workload.lag_s=0,0.4,-1", "launcher.retries=0"
    done = cli("scale", *LAGGING, *lags, "scale.quick=true", "scale.profile_s=0.1", code=3)
    assert "not time to train" in done.stdout and "sleep length must be" in done.stdout
    result = json.loads((cli.cwd / "out/scale.json").read_text())
    even, slow, failed = result["points"]
    assert (result["measure"], slow["seconds"], failed["status"]) == ("throughput", None, "failed")
    # The mean rank sleeps for half of the lag, and waits for the other half.
    assert slow["profile"]["stragglers"] == pytest.approx(0.2, rel=0.4)
    assert slow["lost"]["stragglers"] > 2 * abs(slow["lost"]["communication"])
    assert any("Rank 1 on" in one["message"] for one in result["findings"] if "0.4" in one["file"])
    # ZeRO-2 on gloo reduces all 131,392 gradients, and gathers the other rank's half.
    assert even["bytes_sent_per_step"] == pytest.approx(1.5 * 4 * 131_392, rel=1e-3)

    cli("publish", "out")
    with open_store(f"sqlite:///{cli.cwd}/results/mlflow.db") as client:
        runs = {
            run.info.run_name: run for run in runs_in(client, experiment_id(client, "trainbench"))
        }
        files = {file.path for file in client.list_artifacts(runs["out"].info.run_id)}
    assert runs.keys() == {"out", "lag_s=0", "lag_s=0.4", "lag_s=-1"}
    assert runs["lag_s=0.4"].data.tags["mlflow.parentRunId"] == runs["out"].info.run_id
    assert runs["lag_s=0.4"].data.metrics["speedup"] == slow["speedup"]["value"]
    assert {"scale.json", "scale.csv", "plots"} <= files


@pytest.mark.trains
def test_weak_scaling_to_the_target_keeps_profiling_out_of_the_runs(cli):
    words = "procs_per_node=1,2", "benchmark.global_batch_size=16", "scale.kind=weak"
    cli("scale", *LAGGING, *words, "scale.profile_s=0.1", "scale.bandwidths=1Gbit", "tracking=off")
    result = json.loads((cli.cwd / "out/scale.json").read_text())
    one, two = result["points"]
    assert (one["global_batch_size"], two["global_batch_size"]) == (16, 32)
    assert two["seconds"] == cli.result("out/points/1/series")["score_seconds"]
    assert len(cli.attempts("out/points/1/series")) == 3
    assert two["speedup"]["low"] < one["seconds"] / two["seconds"] < two["speedup"]["high"]
    assert two["lost"]["convergence"] == pytest.approx(1 - one["samples"] / two["samples"])
    assert 0 < two["shares"]["evaluation"] < 1 == pytest.approx(sum(two["shares"].values()))
    assert result["forecasts"][0]["predictions"][-1]["global_batch_size"] == 2048 * 16
    plots = {path.stem for path in (cli.cwd / "out/plots").iterdir()}
    assert plots == {"time", "efficiency", "split", "prediction"}


def test_a_study_of_a_wrapped_command_is_cancelled_and_resumed(cli):
    (gate := cli.cwd / "gate").touch()
    hold = "launcher.env.HOLD=1", f"launcher.env.HOLD_FILE={gate}"
    cli("scale", *SCRIPTED, *hold, "procs_per_node=1", "launcher.env.ANY=a,b", "--detach")
    wait_until(lambda: "ANY=a: 1 of 3 runs done" in cli("status", "out").stdout)
    assert "0 of 2 points finished" in cli("cancel", "out").stdout
    kept = (log := cli.cwd / "out/points/0/series/result_0.txt").read_text()
    gate.unlink()
    cli("resume", "out")
    result = json.loads((cli.cwd / "out/scale.json").read_text())
    assert [point["status"] for point in result["points"]] == ["valid"] * 2
    assert log.read_text() == kept and "no_profile" in codes_of(result)
