"""Whole series and studies of real training, through the command."""

import json
import os
import subprocess
import sys

import pytest
from support import (
    BRIEF,
    CONFIGS,
    EXAMPLES,
    WARM,
    codes_of,
)

from trainbench.rules.compliance import violations
from trainbench.rules.mllog import read_log
from trainbench.tracking.store import experiment_id, open_store, runs_in

LAGGING = "--config-dir", CONFIGS, "benchmark=lagging", "device=cpu", "seed=1", "out=out"


@pytest.mark.cold_start
def test_the_default_series_is_valid_checked_and_published(cli):
    from mlflow import MlflowClient

    done = cli("run", "seed=1", "out=out")
    result = cli.result()
    assert (result["format"], result["verdict"], result["rcp"]["status"]) == (1, "valid", "pass")
    seconds = sorted(run["seconds"] for run in result["runs"])
    assert len({run["seed"] for run in result["runs"]}) == 10
    assert result["raw_score_seconds"] == pytest.approx(sum(seconds[1:-1]) / 8)
    assert result["score_seconds"] == result["raw_score_seconds"] * result["rcp"]["factor"]
    assert 120 * 32 < result["rcp"]["mean"] < 160 * 32
    assert "RCP table v1 (bundled" in done.stderr
    assert "RCP margin" in done.stderr and "\x1b" not in done.stderr
    assert "Result llama_tiny: valid" in done.stdout
    log = read_log(cli.cwd / "out/result_0.txt")
    assert not violations("result_0.txt", log, ruleset=None)
    assert json.loads(cli("audit", "out", "--json").stdout) == [result]

    cli("publish", "out")
    client = MlflowClient(f"sqlite:///{cli.cwd}/results/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("trainbench").experiment_id])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    assert len(runs) == 11
    assert parent.data.metrics["score_seconds"] == result["score_seconds"]
    assert (parent.data.tags["verdict"], parent.data.tags["rcp.version"]) == ("valid", "1")
    assert parent.data.params["benchmark.global_batch_size"] == "32"
    assert "system.torch" in parent.data.tags
    child = next(run for run in runs if run.info.run_name == "result_0")
    assert child.data.params["seed"] == str(result["runs"][0]["seed"])
    curve = client.get_metric_history(child.info.run_id, "loss")
    assert [point.step for point in curve] == list(
        range(320, result["runs"][0]["samples"] + 1, 320)
    )
    assert [file.path for file in client.list_artifacts(child.info.run_id)] == ["result_0.txt"]
    assert sorted(path.name for path in cli.cwd.iterdir()) == ["out", "results"]


@pytest.mark.trains
def test_training_that_converges_too_fast_is_refused(cli):
    """A table made with a low learning rate, and then a series with the usual one."""
    common = "benchmark.target.value=3.3", *WARM, "benchmark.runs=3", "seed=1"
    cli("rcp", "generate", *common, "benchmark.optimizer.lr=1e-3", "out=reference")
    done = cli("run", *common, "out=out", code=1)
    assert (cli.result()["verdict"], cli.result()["rcp"]["status"]) == ("invalid", "fail")
    assert "converged too fast" in done.stdout


@pytest.mark.parametrize(("folder", "name"), [("ddp", "ddp"), ("transformers_trainer", "trainer")])
def test_the_examples_train_to_their_targets(cli, folder, name):
    words = "--config-dir", EXAMPLES / folder, f"benchmark={name}", "runs=1", "seed=1"
    cli("run", *words, "tracking=off", "out=out")
    (run,) = cli.result()["runs"]
    assert run["converged"] and run["seconds"] > 0 and run["samples"] > run["global_batch_size"]
    # Torch sometimes aborts as the interpreter shuts down, which is why the log decides.
    assert set(codes_of(cli.result())) - {"after_run", "cache_clear"} == {"run_count", "fixed_seed"}


@pytest.mark.trains
def test_a_slow_rank_is_a_straggler_and_a_failed_point_ends_nothing(cli):
    lags = "launcher.env.LAG_S=0,0.4,-1", "launcher.retries=0"
    done = cli("scale", *LAGGING, *lags, "scale.quick=true", "scale.profile_s=0.1", code=3)
    assert "not time to train" in done.stdout and "sleep length must be" in done.stdout
    result = json.loads((cli.cwd / "out/scale.json").read_text())
    even, slow, failed = result["points"]
    assert (result["measure"], slow["seconds"], failed["status"]) == ("throughput", None, "failed")
    # The mean rank sleeps for half of the lag, and waits for the other half.
    assert slow["profile"]["stragglers"] == pytest.approx(0.2, rel=0.4)
    assert slow["lost"]["stragglers"] > 2 * abs(slow["lost"]["communication"])
    assert any("Rank 1 on" in one["message"] for one in result["findings"] if "0.4" in one["file"])
    # Under ZeRO-2 a rank sends half of the 131,392 gradients, and then half of the weights.
    assert even["bytes_sent_per_step"] == pytest.approx(4 * 131_392, rel=1e-3)

    cli("publish", "out")
    with open_store(f"sqlite:///{cli.cwd}/results/mlflow.db") as client:
        runs = {
            run.data.tags.get("name", run.info.run_name): run
            for run in runs_in(client, experiment_id(client, "trainbench"))
        }
        files = {file.path for file in client.list_artifacts(runs["out"].info.run_id)}
    assert runs.keys() == {"out", "LAG_S=0", "LAG_S=0.4", "LAG_S=-1"}
    assert runs["LAG_S=0.4"].data.tags["mlflow.parentRunId"] == runs["out"].info.run_id
    assert runs["LAG_S=0.4"].data.metrics["speedup"] == slow["speedup"]["value"]
    assert {"scale.json", "scale.csv", "plots"} <= files


@pytest.mark.trains
@pytest.mark.slow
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


def test_the_driver_imports_no_torch_and_needs_neither_ray_nor_mlflow(cli):
    script = f"""
import sys
sys.modules.update(torch=None, ray=None, mlflow=None)
sys.argv[1:] = ["run", *{BRIEF}, "benchmark.target.value=5", "runs=1"]
from trainbench.cli import main
main()
"""
    env = os.environ | {"TRAINBENCH_DATA": str(cli.env["TRAINBENCH_DATA"])}
    subprocess.run([sys.executable, "-c", script], cwd=cli.cwd, env=env, check=True)
    assert cli.result()["runs"][0]["converged"]


def test_fp16_on_a_cpu_without_it(cli):
    (cli.cwd / "ds.json").write_text('{"fp16": {"enabled": true}}')
    words = "benchmark.deepspeed.file=ds.json", "device=cpu", "tracking=off", "out=out"
    # Limited to AVX2, oneDNN has no fp16 on any x86 processor.
    done = cli("run", *words, code=2, ONEDNN_MAX_CPU_ISA="AVX2")
    assert "error: This CPU does not support fp16" in done.stderr
    assert "Traceback" not in done.stderr and not (cli.cwd / "out").exists()
