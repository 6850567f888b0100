"""Submitters' real run scripts, run against stand-ins for srun, Docker and the training."""

import json
import re
from datetime import UTC, datetime

import psutil
import pytest
from support import ROOT, codes_of, wait_until, write_files
from support.reproduction import StandIns, fast_checkout, whole_checkout

from trainbench.core.findings import error
from trainbench.health.result import Acceptance

NEBIUS, AMD = "Nebius/nebius_b200_n1", "AMD/MI355X_EPYC_9575F_pytorch"
IN_ALLOCATION = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "here", "SLURM_JOB_NUM_NODES": 1}
# run.sub reads the first, only the training in the image reads the second, and NCCL the third.
LEFTOVERS = {"USE_SYNTHETIC_DATA": "1", "HEALING_ITER": "350", "NCCL_NET": "Socket"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return whole_checkout(tmp_path_factory)


@pytest.fixture
def prepare(cli, whole):
    """Write a result's benchmark, and return the stand-ins and the words that choose it."""

    def prepare(name, benchmark, *options):
        tools = StandIns(cli.cwd / "bin", fast_checkout(whole, name, benchmark, cli.cwd / "v5.1"))
        write_files(cli.cwd, {"data/8b/shard.bin": "tokens"})
        words = f"benchmark={benchmark}", "--system", name, "--ruleset", "5.1.0", "--to", "conf"
        cli("reproduce", "v5.1", *words, "--image", "repo/image:1", "--data", "data", *options)
        cli.env |= tools.env | (IN_ALLOCATION if name == NEBIUS else {})
        return tools, ("--config-dir", "conf", f"benchmark={benchmark}", "tracking=off")

    return prepare


def short_result(cli, out):
    return json.loads((cli.cwd / out / "short.json").read_text())


def assert_training_has_ended(tools):
    def is_running(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(is_running(run["pid"]) for run in tools.trainings()), 30)


def test_the_same_speed_is_healthy_and_a_tenth_slower_is_flagged(cli, prepare):
    """The stand-in computes its timestamps, so the load on this machine cannot change them."""
    tools, words = prepare(NEBIUS, "llama31_8b")
    tools.play(hang_at=3)
    cli.env |= LEFTOVERS | {"NCCL_IB_HCA": "mlx5"}
    shown = cli("short-run", *words, "evaluations=3", "out=results/same").stdout
    same = short_result(cli, "results/same")
    assert same["verdict"] == "healthy" and same["slowdown"] == pytest.approx(1, abs=0.02)
    assert "projected" in shown and "valid" not in shown and "score_seconds" not in same
    assert_training_has_ended(tools)
    # run.sub removes its containers before the run, and its trap does so again at the end.
    assert "enroot list" in tools.calls().splitlines()[-1] and "sudo" not in tools.calls()
    env = tools.trainings()[0]["env"]
    plan = json.loads((cli.cwd / "results/same/short_plan.json").read_text())
    assert [int(env["SEED"])] == plan["seeds"] and env["LR"] == "0.0004" and "RANK" not in env
    assert f"{cli.cwd}/data/8b:/preproc_data:ro" in env["MOUNTS"].split(",")
    assert not env.keys() & {*LEFTOVERS, "MOCK_DATASET"} and env["NCCL_IB_HCA"] == "mlx5"
    assert "The scripts did not get NCCL_NET from your shell" in " ".join(shown.split())
    assert "NCCL_NET" not in [each["what"] for each in same["differences"]]
    assert "--container-image=repo/image:1 " in tools.calls()

    write_acceptance(cli.cwd / "results/accepted")
    tools.play(slowdown=1.1, hang_at=3)
    more = "evaluations=3", "benchmark.command.env.NCCL_MIN_CTAS=8", "out=results/slow"
    more += ("+launcher.env.NCCL_NET=null",)
    shown = cli("short-run", *words, *more, code=1).stdout
    slow = short_result(cli, "results/slow")
    assert slow["verdict"] == "slower" and slow["slowdown"] == pytest.approx(1.1, abs=0.02)
    published = slow["published_score_seconds"]
    assert slow["projected_score_seconds"] == pytest.approx(1.1 * published, rel=0.02)
    assert tools.trainings()[1]["env"]["NCCL_NET"] == "Socket"
    assert "--container-env=NCCL_MIN_CTAS,NCCL_NET,MASTER_PORT," in tools.calls()
    assert re.search(r"NCCL_MIN_CTAS +8 +16", shown) and re.search(r"\ngpu .*B200", shown)
    assert "GPU 3 of n2 is slow" in shown
    assert env["LOGDIR"] != tools.trainings()[1]["env"]["LOGDIR"]

    series = ROOT / "tests/stored/wrapped_1/series"
    assert "cannot be compared" in cli("compare", series, "results/same", code=2).stderr
    cli("export", "results/same", "--to", "Acme", "--ruleset", "5.1.0", code=1)
    assert not (cli.cwd / "Acme").exists()


def write_acceptance(folder):
    empty = {"faults": [], "typical": [], "timeline": [], "training": None}
    empty |= {"kinds": {}, "readings": {}, "checks": {}, "system": {}}
    counts = {"id": "a", "complete": True, "cycles": 1, "seconds": 1, "rounds": 1}
    folder.mkdir()
    Acceptance(
        verdict="fail",
        hosts=["n1", "n2"],
        exclude=["n2"],
        findings=[error("slow_gpu", "GPU 3 of n2 is slow.")],
        created=datetime.now(UTC),
        **empty | counts,
    ).save(folder / Acceptance.file_name)


def test_a_short_run_in_docker_gets_its_seed_and_removes_its_container(cli, prepare):
    tools, words = prepare(AMD, "llama31_8b", "--model", "data")
    tools.play(hang_at=1)
    own = "+launcher.env.NCCL_DEBUG=INFO", "+benchmark.command.env.HSA_NO_SCRATCH_RECLAIM=1"
    cli("short-run", *words, *own, "minutes=0.0001", "out=out")
    env = tools.trainings()[0]["env"]
    assert (env["NCCL_DEBUG"], env["HSA_NO_SCRATCH_RECLAIM"]) == ("INFO", "1") and "CONT" not in env
    assert len(short_result(cli, "out")["evaluations"]) == 1
    assert_training_has_ended(tools)
    (seed,) = json.loads((cli.cwd / "out/short_plan.json").read_text())["seeds"]
    assert f"--gbs 32 --mbs 2 --max_lr 8e-4 --seed {seed} " in " ".join(
        tools.trainings()[0]["argv"]
    )
    assert f"--volume={cli.cwd}/data:/data " in tools.calls() and "sudo" not in tools.calls()


@pytest.mark.parametrize(
    ("name", "options", "runs"),
    [
        (NEBIUS, ["--model", "data"], 3),
        pytest.param(NEBIUS, ["--model", "data"], 10, marks=pytest.mark.slow),
        pytest.param(AMD, [], 10, marks=pytest.mark.slow),
    ],
)
def test_a_series_makes_one_run_per_attempt_and_says_how_it_stands(
    cli, prepare, name, options, runs
):
    tools, words = prepare(name, "llama2_70b_lora", *options)
    # run.sub exits with 0 after a crash. The stand-in for Docker does not pass on exit codes.
    crashes = int(name == NEBIUS)
    tools.play(slowdown=1.2, crashes=crashes)
    shown = cli("run", *words, f"runs={runs}", "out=out").stdout
    result, seeds = cli.result(), json.loads((cli.cwd / "out/plan.json").read_text())["seeds"]
    assert [run["seed"] for run in result["runs"]] == seeds
    assert len(tools.trainings()) == runs + crashes == len(cli.attempts())
    assert result["verdict"] == ("valid" if runs == 10 else "provisional")
    assert "++ " not in (cli.cwd / "out/attempts/0.1/output.log").read_text()  # the trace
    assert ("retry" in codes_of(result)) == bool(crashes)
    gap = re.search(rf"of {name}\. Time per sample is \+([\d.]+)%", shown)
    assert float(gap[1]) == pytest.approx(20, abs=3)


def test_a_series_of_other_work_is_no_reproduction(cli, prepare):
    _, words = prepare(NEBIUS, "llama2_70b_lora", "--model", "data")
    more = "+benchmark.command.env.OVERWRITTEN_NUM_LAYERS=28", "runs=3", "out=out"
    done = cli("run", *words, *more)
    assert "will be provisional" in " ".join((done.stderr + done.stdout).split())
    assert "other_work" in codes_of(cli.result()) and "published" not in codes_of(cli.result())


def test_run_sub_without_slurm_says_so(cli, prepare):
    _, words = prepare(NEBIUS, "llama31_8b")
    assert "needs launcher=slurm" in cli("short-run", *words, SLURM_JOB_ID="", code=2).stderr
