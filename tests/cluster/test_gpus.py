"""Real Slurm with eight made-up GPUs on each of two nodes, beside a node that has none."""

import json
import os
import re
import shlex
from contextlib import contextmanager

import pytest
from support import CONFIGS, ROOT, SCRIPTED, wait_until
from support.cluster import cluster_of

ONE_RUN = *SCRIPTED, "runs=1", "launcher=slurm", "nodes=2"
REQUESTS = ["--gres=gpu:8", "--gpus-per-node=h100:8", "--gpus-per-task=1 --ntasks-per-node=8"]
# A login node limits processes' CPU time, and the ranks must not inherit that.
LOGIN_LIMIT = "bash", "-c", 'ulimit -St 9999; exec "$@"', "bash"


@pytest.fixture(scope="module")
def cluster(test_hosts):
    with cluster_of(3, "slurm", TB_GRES="none h100:8 h100:8") as cluster:
        yield cluster


@pytest.fixture
def login(cli, cluster):
    paths = filter(None, [str(CONFIGS / "nvml"), os.environ.get("PYTHONPATH")])
    cli.env |= {"PYTHONPATH": os.pathsep.join(paths), "FAKE_GPUS": 8}
    cli.env["TELL"] = "SLURMD_NODENAME LOCAL_RANK CUDA_VISIBLE_DEVICES"
    yield cli.on(cluster, "ctl")
    cluster.do("on", "ctl", "scancel", "--me")


def output_of(cli):
    return (cli.cwd / "out/attempts/0.1/output.log").read_text()


def told_by_ranks(cli):
    return [json.loads(text) for text in re.findall(r"told (\{.*\})", output_of(cli))]


def assert_each_rank_has_its_own_gpu(cli):
    gpus = [
        (rank["SLURMD_NODENAME"], rank["CUDA_VISIBLE_DEVICES"].split(",")[int(rank["LOCAL_RANK"])])
        for rank in told_by_ranks(cli)
    ]
    assert sorted(gpus) == [(node, str(gpu)) for node in ("n2", "n3") for gpu in range(8)]
    assert json.loads((cli.cwd / "out/plan.json").read_text())["config"]["device"] == "cuda"


def test_sbatch_gets_the_gpus_of_a_mixed_partition_with_all_memory(login, cluster):
    login.prefix += LOGIN_LIMIT
    hook = "launcher.before_run=echo limit $(ulimit -St); scontrol -d show job $SLURM_JOB_ID"
    login("run", *ONE_RUN, hook)
    assert_each_rank_has_its_own_gpu(login)
    assert "CPU_IDs=0-31 Mem=64000" in output_of(login) and "limit unlimited" in output_of(login)


@pytest.mark.parametrize("request_", [*REQUESTS, "--exclusive --exclude=n1"])
def test_the_gpus_of_a_login_nodes_salloc_shell_are_used(login, request_):
    login.prefix += [*LOGIN_LIMIT, "salloc", "--nodes=2", *request_.split()]
    done = login("run", *ONE_RUN, "launcher.before_run=echo limit $(ulimit -St)")
    assert_each_rank_has_its_own_gpu(login)
    assert "limit unlimited" in output_of(login)
    assert ("8 ranks share 1 of its CPUs" in done.stderr) == (request_ in REQUESTS[:2])


@pytest.mark.parametrize("request_", REQUESTS)
def test_the_gpus_of_a_users_batch_script_are_used(login, cluster, request_):
    per = "task" if "task" in request_ else "rank"
    env = [f"{name}={value}" for name, value in login.env.items()]
    command = ["env", *env, "trainbench", "run", *map(str, ONE_RUN), f"benchmark.command.per={per}"]
    script = f"{shlex.join(command)}; echo exit code $?"
    flags = "--nodes=2", *request_.split(), f"--chdir={login.cwd}", "--output=log"
    cluster.do("on", "ctl", "sbatch", *flags, "--wrap", script)
    log = login.cwd / "log"
    wait_until(lambda: log.exists() and "exit code" in log.read_text())
    assert "exit code 0" in log.read_text()
    assert_each_rank_has_its_own_gpu(login)


def test_an_allocation_of_gpu_nodes_without_their_gpus_is_refused(login):
    login.prefix += ["salloc", "--nodelist=n2"]
    assert "Node n2 has GPUs, but" in login("net", "launcher=slurm", code=2).stderr


@contextmanager
def with_mellanox_adapters(cluster, nodes):
    drivers = "/sys/bus/pci/drivers"
    for node in nodes:
        cluster.hide(node, drivers)
        cluster.do("on", node, "mkdir", "-p", f"{drivers}/mlx5_core/0/infiniband_verbs")
    yield
    for node in nodes:
        cluster.do("on", node, "umount", drivers)


def test_pyxis_gets_our_variables_rdma_and_a_home_and_keeps_no_container(login, cluster):
    (login.cwd / "image").write_text("NCCL_ALGO=image\nLD_LIBRARY_PATH=/image\nOTHER=image\n")
    login.env["PATH"] = f"{ROOT}/tests/support/pyxis:{login.env['PATH']}"
    login.env |= {"OTHER": "shell", "TELL": "NCCL_ALGO LD_LIBRARY_PATH OTHER SEES_RDMA"}
    words = [*ONE_RUN, "launcher=pyxis", f"launcher.container.image={login.cwd}/image"]
    words += ["launcher.env.NCCL_ALGO=Ring", "launcher.env.LD_LIBRARY_PATH=/plugin"]
    words += ["procs_per_node=1", "benchmark.command.run=sh -c 'cd && cd - && python scripted.py'"]
    with with_mellanox_adapters(cluster, ["n2", "n3"]):
        login("run", *words)
    seen = {"NCCL_ALGO": "Ring", "LD_LIBRARY_PATH": "/plugin", "OTHER": "image", "SEES_RDMA": "yes"}
    assert told_by_ranks(login) == [seen, seen]
    assert [list(node.iterdir()) for node in (login.cwd / "containers").iterdir()] == [[], []]


@pytest.mark.slow
def test_agents_start_in_pyxis_on_nodes_without_mellanox_adapters(login):
    (login.cwd / "image").write_text("LD_LIBRARY_PATH=/image\n")
    login.env["PATH"] = f"{ROOT}/tests/support/pyxis:{login.env['PATH']}"
    words = "launcher=pyxis", f"launcher.container.image={login.cwd}/image", "device=cpu"
    # The loader reads this variable only when the agent's Python starts.
    check = "launcher.before_run=grep -qz ^LD_LIBRARY_PATH=/plugin /proc/$PPID/environ"
    sweep = "net.collectives=all_reduce", "net.sizes=1024", "tracking=off", "out=out"
    login("net", *words, "launcher.env.LD_LIBRARY_PATH=/plugin", check, *sweep)
    assert not list(login.cwd.glob("containers/*/*"))
