"""What is asked of Slurm and Ray, on clusters that the test hosts cannot imitate."""

import re

import pytest
from support.fake_slurm import fake_slurm

from trainbench.config.compose import compose_job
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.inference.job import InferenceJob
from trainbench.jobs.plan import Request
from trainbench.launch.launcher import launcher_of
from trainbench.launch.ray.cluster import cpus_of
from trainbench.launch.slurm import allocation
from trainbench.scaling.study import Study
from trainbench.series.job import Series

# As sinfo prints them: name, partition, GRES, CPUs, threads per core, memory and features.
NODES = """
c1|main*|(null)|128|2|256000|(null)
c2|main*|(null)|128|2|256000|(null)
h1|main*|gpu:h100:8(S:0,1),shard:h100:64(S:0,1)|200|2|2000000|ib,hopper
h2|main*|gpu:h100:8(S:0,1),shard:h100:64(S:0,1)|200|2|2000000|ib,hopper
c1|cpu|(null)|128|2|256000|(null)
h1|mixed|gpu:h100:8(S:0-1)|200|2|2000000|ib,hopper
h2|mixed|gpu:h100:8(S:0-1)|200|2|2000000|ib,hopper
a1|mixed|gpu:a100:4|64|1|500000|ib
a2|mixed|gpu:a100:4|64|1|500000|ib
u1|untyped|gpu:4,nic:2|64|1|1|(null)
u2|untyped|gpu:8,nic:2|64|1|1|(null)
m1|mig|gpu:1g.10gb:28(S:0)|64|1|500000|(null)
p1|partly_mig|gpu:a100:2(S:0),gpu:nvidia_a100_3g.40gb:4(S:1)|64|1|500000|(null)
"""
SINFO = """
pattern=.
for word; do case $word in
    --partition=*) pattern="\\|${word#*=}\\*?\\|" ;;
    --nodes=*) names=$(echo "${word#*=}" | tr , '|') ;;
esac; done
grep -E "$pattern" nodes | grep -E "^(${names:-.*})\\|" || true
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    (tmp_path / "nodes").write_text(NODES)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "nodes"))
    slurm = fake_slurm(tmp_path, monkeypatch)
    slurm.answer("sinfo", SINFO)
    return slurm


def placed(words):
    words = [w if re.match("nodes|procs|device", w) else f"launcher.{w}" for w in words.split()]
    config = compose_job(["launcher=slurm", *words])
    return config.placed(launcher_of(config).count_gpus(ask=True))


def request_of(words):
    """The ranks of a node, and the options for GPUs, cores and memory that trainbench adds."""
    config = placed(words)
    script = launcher_of(config).script("job", "true").partition("--ntasks-per-node=1")[0]
    options = re.findall(r"--((?:gres|gpus|cpus|mem)\S+)", script)
    return " ".join([f"{config.local_ranks} {config.device}", *sorted(options)])


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("nodes=2", "8 cuda gres=gpu:8 mem=0"),
        ("nodes=2 device=cpu", "2 cpu mem=0"),
        ("gpus_per_node=0", "2 cpu mem=0"),
        ("partition=cpu", "2 cpu mem=0"),
        ("exclude=h1,h2", "2 cpu mem=0"),
        ("sbatch=-pcpu", "2 cpu mem=0"),
        ("partition=cpu device=cuda procs_per_node=4", "4 cuda mem=0"),
        ("partition=cpu exclusive=false", "2 cpu cpus-per-task=4"),
        ("partition=mixed gpu_type=a100", "4 cuda gres=gpu:a100:4 mem=0"),
        ("partition=mixed constraint=ib&hopper", "8 cuda gres=gpu:8 mem=0"),
        ("partition=mixed nodelist=a1", "4 cuda gres=gpu:4 mem=0"),
        ("partition=mixed procs_per_node=8", "8 cuda gres=gpu:h100:8 mem=0"),
        ("partition=untyped nodes=2", "4 cuda gres=gpu:4 mem=0"),
        ("partition=untyped exclusive=false", "8 cuda cpus-per-task=57 gres=gpu:8"),
        ("partition=mig", "1 cuda gres=gpu:1 mem=0"),
        ("partition=partly_mig", "2 cuda gres=gpu:a100:2 mem=0"),
        ("exclusive=false procs_per_node=2", "2 cuda cpus-per-task=45 gres=gpu:2 mem=450000M"),
        ("exclusive=false cpus_per_node=9 memory=1T", "8 cuda cpus-per-task=9 gres=gpu:8 mem=1T"),
        ("exclusive=false sbatch=[--cpus-per-gpu=2,--mem-per-gpu=9G]", "8 cuda gres=gpu:8"),
        ("sbatch=--gres=gpu:h100:4", "4 cuda mem=0"),
        ("nodes=2 sbatch=--gpus=h100:8", "4 cuda mem=0"),
        ("sbatch=[--gpus-per-task=2,--ntasks-per-node=3]", "6 cuda mem=0"),
        ("sbatch=--gres=disk:1", "8 cuda gpus-per-node=8 mem=0"),
    ],
)
def test_gpus_are_found_and_bring_their_cores_and_memory(slurm, words, expected):
    assert request_of(words) == expected


def test_sbatchs_variables_count_as_the_users_request(slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "cpu")
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "1G")
    assert request_of("") == "2 cpu"
    monkeypatch.setenv("SBATCH_GPUS_PER_NODE", "4")
    assert request_of("partition=main") == "4 cuda"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nodes=3", "needs 3 nodes, and fewer than that have GPUs"),
        ("partition=mixed", "several types: a100, h100"),
        ("gpu_type=b200", "the nodes have h100"),
        ("partition=mig procs_per_node=2", "a node has 1"),
    ],
)
def test_unclear_requests_are_refused_rather_than_run_on_cpus(slurm, words, message):
    with pytest.raises(BadInput, match=message):
        placed(words)


def test_a_silent_controller_does_not_mean_that_there_are_no_gpus(slurm):
    slurm.answer("sinfo", "echo 'Unable to contact slurm controller' >&2; exit 1")
    with pytest.raises(InfrastructureError, match="Cannot reach Slurm"):
        placed("")


def test_a_plan_says_whether_its_cpus_were_chosen(slurm):
    assert placed("partition=cpu").uses_cpus_by_default
    assert not placed("partition=cpu device=cpu").uses_cpus_by_default


def test_doctors_job_outlasts_its_timeouts(slurm):
    short = launcher_of(placed("start_s=900 time=5")).for_short_job().launcher
    assert 60 * int(short.time) > 2 * (short.start_s + short.stall_s)


@pytest.mark.parametrize(
    ("held", "request_line", "step"),
    [
        (["gpu:h100:8(IDX:0-7)"], "TresPerTask=cpu=14,gres/gpu=1", "gpu:8"),
        (["gpu:h100:8(IDX:0-7)"], "TresPerNode=gres/gpu:h100:4,gres/nic:2", "gpu:h100:4,nic:2"),
        (["gpu:8(IDX:0-7)", "gpu:(null):4(IDX:0,2,4,6)"], "TresPerJob=gres:gpu:12", "gpu:4"),
        (["gpu:1g.10gb:3(IDX:0-2)"], "TresPerNode=gres:gpu:1g.10gb:3", "gpu:1g.10gb:1"),
        (["gpu:8(IDX:0-7)", ""], "", "gpu:0"),
        (["shard:h100:2(2/8,0/8)"], "TresPerNode=gres/shard:2", "gpu:0,shard:2"),
    ],
)
def test_an_allocations_gpus_are_read_from_its_details(held, request_line, step):
    nodes = "".join(f"     Nodes=n{i} CPU_IDs=0-7 Mem=9 GRES={g}\n" for i, g in enumerate(held))
    found = allocation.parse(f"JobId=7\n   JOB_GRES=gpu:99\n{nodes}   {request_line}\n")
    assert found.step_gres == step
    assert found.gpus_per_node == int(step.split(",")[0].rpartition(":")[2])


def test_ray_gives_ranks_their_gpus_share_of_the_cpus():
    config = compose_job(["launcher=ray", "procs_per_node=4"])
    nodes = [{"CPU": 4}, {"CPU": 96, "GPU": 8}, {"CPU": 8, "GPU": 1}]
    assert cpus_of(config.placed(8), nodes) == 48
    assert cpus_of(config.placed(8), nodes[:1]) == cpus_of(config.placed(0), nodes) == 4


@pytest.mark.parametrize(
    ("kind", "command", "words"),
    [
        (Series, "run", []),
        (Study, "net", ["nodes=1,2"]),
        (Study, "scale", ["nodes=1,2"]),
        (InferenceJob, "infer", ["system=endpoint", "system.url=http://127.0.0.1:1/v1"]),
    ],
)
def test_every_kind_of_job_finds_the_gpus(slurm, kind, command, words):
    job = kind.draft(Request.of(command, ["launcher=slurm", "tracking=off", *words], dry_run=True))
    assert (job.resources.device, job.resources.local_ranks) == ("cuda", 8)
    assert "#SBATCH --gres=gpu:8\n" in job.launcher.script(command, "true")
