"""Commands whose processes srun starts, on a real Slurm cluster: hangs are found, and steps end."""

import pytest
from support import ROOT, write_files
from support.cluster import cluster_of
from support.reproduction import StandIns, fast_checkout, whole_checkout

TRAIN = """
import os, signal, sys, time
sys.path.insert(0, os.environ["SCRIPTED"])

def waits_for_peer():
    time.sleep(3600)

def is_late():
    time.sleep(3600)

rank, play = int(os.environ["SLURM_PROCID"]), os.environ["FAULT"]
if play == "hang":
    (is_late if rank == 3 else waits_for_peer)()
if play == "stop" and rank == 3:
    os.kill(os.getpid(), signal.SIGSTOP)
until = time.monotonic() + 6
while play == "stop":
    print("waiting")
    time.sleep(1)
while rank == 3 and time.monotonic() < until:
    pass
time.sleep(max(until - time.monotonic(), 0))
os.environ["RANK"] = str(rank)
import scripted
"""
BENCHMARK = """
target: {metric: loss, value: 1.0, direction: min}
global_batch_size: 8
runs: 3
division: open
command: {run: python train.py, per: task}
"""
SCRIPT = "benchmark.command.per=job", "benchmark.command.run=bash job.sh"


@pytest.fixture(scope="module")
def cluster(test_hosts):
    with cluster_of(2, "slurm", TB_GRES="gb200:4 gb200:4") as cluster:
        yield cluster


@pytest.fixture
def run(cli, cluster):
    job = "trap 'srun hostname >../cleaned' EXIT; srun -l --ntasks-per-node=2 python train.py\n"
    write_files(cli.cwd / "conf", {"benchmark/b.yaml": BENCHMARK, "train.py": TRAIN, "job.sh": job})
    (cli.cwd / "image").touch()
    login = cli.on(cluster, "ctl")
    login.env |= {"SCRIPTED": ROOT / "tests/support/configs"}
    size = "launcher=slurm", "nodes=2", "procs_per_node=2", "runs=1", "launcher.retries=0"

    def run(*words, **options):
        common = "--config-dir", "conf", "benchmark=b", "device=cpu", "tracking=off", "out=out"
        done = login("run", *common, *size, "launcher.stall_s=3", *words, **options)
        assert not any(cluster.processes(node, "train.py") for node in ("n1", "n2"))
        return done

    yield run
    cluster.do("on", "ctl", "scancel", "--me")


def assert_names_the_late_rank(message):
    assert "nothing has computed, printed or advanced for 3 s" in message
    assert "rank 3 on n2:\n    is_late (" in message
    assert "ranks 0-2 on n[1-2]:\n    waits_for_peer (" in message


def test_a_step_that_hangs_is_ended_and_shows_its_stacks(run, cli):
    assert_names_the_late_rank(run(FAULT="hang", code=3).stderr)
    assert "is_late" in next(cli.cwd.glob("out/hangs/*.txt")).read_text()


@pytest.mark.slow
def test_the_same_holds_for_the_step_of_a_script_whose_trap_still_runs(run, cli):
    assert_names_the_late_rank(run(*SCRIPT, FAULT="hang", code=3).stderr)
    assert sorted((cli.cwd / "cleaned").read_text().split()) == ["n1", "n2"]


@pytest.mark.slow
def test_the_same_holds_under_pyxis(run, cli, cluster):
    path = cluster.do("on", "ctl", "printenv", "PATH").strip()
    words = "launcher=pyxis", f"launcher.container.image={cli.cwd}/image"
    done = run(*words, FAULT="hang", PATH=f"{ROOT}/tests/support/pyxis:{path}", code=3)
    assert_names_the_late_rank(done.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("words", [(), SCRIPT])
def test_one_rank_that_computes_in_silence_keeps_the_run_alive(run, cli, words):
    run(*words, FAULT="none")
    assert cli.result()["runs"][0]["converged"]
    assert "idle_rank" not in str(cli.result()["findings"])


@pytest.mark.slow
def test_a_suspended_rank_is_named_though_the_others_print(run):
    done = run("launcher.silence_s=5", "launcher.stall_s=60", FAULT="stop", code=3)
    assert "rank 3 on node n2 has been stopped for 5 s" in done.stderr


@pytest.mark.slow
def test_a_short_run_of_nvidias_run_sub_leaves_no_step(cli, cluster, tmp_path_factory):
    name, whole = "NVIDIA/tyche_ngpu8_ngc25.09_nemo", whole_checkout(tmp_path_factory)
    logs = fast_checkout(whole, name, "llama31_8b", cli.cwd / "v5.1")
    tools = StandIns(cli.cwd / "bin", logs, real_slurm=True)
    write_files(cli.cwd, {"data/8b/shard.bin": "tokens"})
    inputs = "--image", "image", "--data", "data", "--to", "conf"
    login, hardware = cli.on(cluster, "ctl"), ("launcher=slurm", "nodes=2")
    shown = login("reproduce", "v5.1", *hardware, "--ruleset", "5.1.0", *inputs).stdout
    assert "closest to 2 x 4 GB200" in shown
    tools.play(hang_at=3)
    # The hook runs after the short run, while the allocation still exists.
    hook = "launcher.after_run=sleep 1; /usr/bin/squeue --steps --noheader --format=%j >steps"
    words = "benchmark=llama31_8b", "launcher=slurm", "evaluations=3", "tracking=off", "out=out"
    words += "device=cpu", "launcher.gpus_per_node=4"  # only Slurm believes in these GPUs
    done = login("short-run", "--config-dir", "conf", *words, hook, **tools.env)
    assert "healthy" in done.stdout
    assert "training" not in (cli.cwd / "steps").read_text()
    assert not any(cluster.processes(node, "bin/training") for node in ("n1", "n2"))
    (training,) = tools.trainings()
    assert (training["env"]["SLURM_NTASKS"], training["env"]["MASTER_ADDR"]) == ("8", "n1")
    assert training["env"]["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"
