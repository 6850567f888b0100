"""`trainbench scale`: whole studies on this machine, and studies of published results."""

import json

import pytest
from support import CONFIGS, SCRIPTED, codes_of, wait_until
from support.submissions import SYSTEM, published, write_submission

from trainbench.tracking.store import experiment_id, open_store, runs_in

LAGGING = "--config-dir", CONFIGS, "benchmark=lagging", "device=cpu", "seed=1", "out=out"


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
