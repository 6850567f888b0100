"""The manual's commands work, its links lead somewhere, and its reference of keys is current.

A command that starts a job is planned with --dry-run in an empty folder. Every other command really
runs, on the sample results that `samples` makes under the names that the manual uses.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import typer.main
from support import EXAMPLES, ROOT, Cli, nccl_output, submissions, write_files
from support.inference import SYSTEMS
from support.manual import PAGES, blocks_in
from support.shell_runs import HONEST, Project
from support.submissions import DAY_MS, SYSTEM, write_series, write_set

from trainbench.cli import app
from trainbench.config.compose import compose
from trainbench.reproduce.scripts import EXPECTED_TEXT
from trainbench.scaling.bench.job import Bench
from trainbench.tracking.store import open_store

STORED = ROOT / "tests/stored"
STARTS_A_JOB = re.compile(
    r"(?!.* --from )trainbench "
    r"(run|short-run|bench|accept|net|scale|rcp generate|infer(?! rank| what-if| published))"
)
PLACEHOLDERS = {"DIR": "results/queued", "FOLDER": "results/long", "COMMAND": "list"}
RUN_ID_IN_THE_MANUAL = "4f2a9c0e5b7d41c3a8e6d2f1b0c97a35"
PUBLISHED_ROW = {
    "version": "v5.1",
    "Model": "llama2-70b-99",
    "Scenario": "Server",
    "Category": "closed",
    "Availability": "available",
    "Suite": "datacenter",
    "Submitter": "Ash",
    "System": "Rack",
    "Accelerator": "H200",
    "Performance_Result": 900,
    "Performance_Units": "Tokens/s",
}


def write_training_logs(folder):
    write_set(folder / "logs", "6.0.0")
    write_set(folder / "our-logs", seconds=77)
    submitter = folder / "training_results_v5.1/NVIDIA"
    (submitter / "systems").mkdir(parents=True)
    # Only v5.1 has both benchmarks, so `audit` needs no --ruleset.
    for nodes, benchmark in ((1, "llama31_8b"), (2, "llama31_8b"), (4, "retinanet")):
        system = SYSTEM | {"number_of_nodes": str(nodes)}
        (submitter / f"systems/theia_{nodes}.json").write_text(json.dumps(system))
        write_set(
            submitter / f"results/theia_{nodes}/{benchmark}",
            "5.1.0",
            benchmark,
            seconds=400 // nodes,
        )
    (folder / "box.yaml").write_text(*blocks_in(ROOT / "docs/how-to/submit.md", "yaml"))
    (folder / "src").mkdir()
    (folder / "src/train.py").touch()


def write_submitters_scripts(cli):
    """A made-up submission that `reproduce` can convert, and the benchmark that it makes of it."""
    submitter = cli.cwd / "training_results_v5.1/Nebius"
    write_set(submitter / "results/nebius_b200_n1/llama31_8b", "5.1.0", seconds=333)
    system = SYSTEM | {"accelerator_model_name": "B200", "accelerators_per_node": "8"}
    batch_size = submissions.recipe("5.1.0", "llama31_8b")[0]["global_batch_size"]
    files = {
        "systems/nebius_b200_n1.json": json.dumps(system),
        "benchmarks/llama31_8b/config_B200.sh": f"export DGXNNODES=1; export GBS={batch_size}",
        "benchmarks/llama31_8b/run.sub": f"# {' '.join(EXPECTED_TEXT['run.sub'])}",
    }
    write_files(submitter, files)
    words = "--system", "Nebius/nebius_b200_n1", "--image", "image", "--data", "/data"
    cli("reproduce", "training_results_v5.1", *words)


def write_network_logs(folder):
    (folder / "all_reduce.log").write_text(nccl_output.output())
    (folder / "alltoall.log").write_text(
        nccl_output.output(program="alltoall", factor=0.75, op="none")
    )
    (folder / "nccl-logs").mkdir()
    shutil.copy(folder / "all_reduce.log", folder / "nccl-logs")


def write_inference_results(cli):
    for name in ("a", "b"):
        shutil.copytree(STORED / "inference_1", cli.cwd / "results" / name)
    shutil.copy(STORED / "inference_1/service_times.csv", cli.cwd)
    (cli.cwd / "prices.csv").write_text("name,hourly\ndoubler,2\n")
    (cli.cwd / "summary_results.json").write_text(json.dumps([PUBLISHED_ROW]))
    keys = (
        "system=doubler",
        "scenario=offline",
        "duration_s=0.1",
        "compliance=false",
        "tracking=off",
    )
    cli("infer", "--config-dir", SYSTEMS, *keys, "out=offline")
    (submitted := cli.cwd / "inference_results/closed/AMD").mkdir(parents=True)
    for log in cli.cwd.glob("offline/mlperf_log_*.txt"):
        shutil.copy(log, submitted)


def write_bench(folder):
    """The stored job, with an id of its own and step times that are steady enough for a gate."""
    job = Bench(shutil.copytree(STORED / "bench_1", folder))
    job.plan.replace(id=folder.name).save(job.plan_file)
    found = job.measurements(0)
    launch = found.repeats[0].launch.replace(is_settled=True)
    launches = [launch.replace(seconds=[seconds]) for seconds in (0.0999, 0.1, 0.1001)]
    repeats = [found.repeats[0].replace(launch=launch) for launch in launches]
    found.replace(repeats=repeats).save(job.point_file(0))


def write_training_results(cli):
    results = cli.cwd / "results"
    write_series(results / "before")
    with pytest.MonkeyPatch.context() as patch:  # or `compare` takes it for a copy
        patch.setattr(submissions, "LAUNCH_MS", submissions.LAUNCH_MS + 10 * DAY_MS)
        write_series(results / "after")
        patch.setattr(submissions, "compose", lambda keys: compose([*keys, "launcher=slurm"]))
        write_series(results / "queued")
    for name in ("slow", "fast"):
        shutil.copytree(STORED / "study_1/scale", results / name)
    for name in ("yesterday", "today"):
        write_bench(results / name)
    (results / "reference").mkdir()
    shutil.copy(ROOT / "rcp/llama_tiny.json", results / "reference/rcp.json")
    project = Project(cli.cwd, f'[ "$RUN" = 1 ] && mkdir ../failed-once && exit 1; {HONEST}')
    words = project.words("launcher.retries=0", out="results/long")
    cli("run", "--config-dir", project.conf, *words, code=3)


@pytest.fixture(scope="module")
def samples(tmp_path_factory, data_cache):
    cli = Cli(tmp_path_factory.mktemp("samples"), {"TRAINBENCH_DATA": data_cache})
    write_training_logs(cli.cwd)
    write_submitters_scripts(cli)
    write_network_logs(cli.cwd)
    write_inference_results(cli)
    write_training_results(cli)
    (cli.cwd / "usb").mkdir()
    cli("publish", "results/before")
    with open_store(f"sqlite:///{cli.cwd}/results/mlflow.db") as client:
        experiment = client.get_experiment_by_name("trainbench").experiment_id
        (run,) = client.search_runs([experiment], "tags.kind = 'series'")
    return cli, run.info.run_id


@pytest.fixture(scope="module")
def passed():
    """The command lines that have worked. Many appear on several pages."""
    return []


@pytest.fixture
def try_command(cli, samples, passed):
    reader, run_id = samples
    (cli.cwd / "examples").symlink_to(EXAMPLES)
    (cli.cwd / "reproduce_llama31_8b").symlink_to(reader.cwd / "reproduce_llama31_8b")
    (cli.cwd / "config.json").write_text(json.dumps({"model_type": "llama"}))
    for name in ("cnn_eval.json", "dev-all-repack.json"):  # only the node reads a preset's data
        (cli.cwd / name).touch()
    stand_ins = PLACEHOLDERS | {RUN_ID_IN_THE_MANUAL: run_id}

    def try_command(line):
        words = []
        for word in shlex.split(line.partition(" > ")[0], comments=True)[1:]:
            words += sorted(reader.cwd.glob(word)) if "*" in word else [stand_ins.get(word, word)]
        if words in passed:
            return
        if STARTS_A_JOB.match(line):
            cli(*words, "--dry-run")
        elif words[0] == "doctor":  # it plans a series, and then needs the nodes of tests/cluster
            cli("run", *words[1:], "--dry-run")
        elif words[0] == "reproduce":  # the samples already have its default folder
            reader(*words, "--to", cli.cwd / "reproduced")
        elif words == ["--install-completion"]:  # it looks for a shell among its parents
            Cli(cli.cwd, {"HOME": cli.cwd}, ["bash", "-c", '"$@"; exit $?', "bash"])(*words)
        else:
            done = reader(*words)
            assert "--json" not in words or json.loads(done.stdout)
        passed.append(words)

    return try_command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_commands_work(page, cli, try_command):
    for script in blocks_in(page, "sh"):
        if script.startswith("mkdir"):  # it makes a config folder, and exports its path
            shown = subprocess.check_output(
                ["bash", "-ec", f"{script}echo $TRAINBENCH_CONFIG"], cwd=cli.cwd, text=True
            )
            cli.env["TRAINBENCH_CONFIG"] = shown.strip()
        for line in script.replace("\\\n", "").splitlines():
            if line.startswith("trainbench "):
                try_command(line)
    for line in re.findall(r"`(trainbench [^`]+)`", page.read_text()):
        try_command(line)


def test_every_benchmark_file_in_the_manual_can_be_planned(cli):
    texts = [text for page in PAGES for text in blocks_in(page, "yaml")]
    files = {text.split()[1]: text for text in texts if text.startswith("# my_configs/benchmark/")}
    assert len(files) == 3
    folder = shutil.copytree(EXAMPLES / "own_workload", cli.cwd / "my_configs")
    (folder / "config_DGXH100_64x8.sh").write_text(
        "GBS=1152 WARMUP_STEPS=8000 DECAY_STEPS=1192000\n"
    )
    for name, text in files.items():
        (cli.cwd / name).write_text(text)
        cli("run", "--config-dir", folder, f"benchmark={(cli.cwd / name).stem}", "--dry-run")


def visible_commands(command):
    for inner in command.commands.values():
        if hasattr(inner, "commands"):
            yield from visible_commands(inner)
        elif not inner.hidden:
            yield inner


def test_every_commands_help_has_an_example_that_works(try_command):
    for command in visible_commands(typer.main.get_command(app)):
        example = command.help.partition("Example: ")[2]
        assert example.startswith("trainbench "), command.name
        try_command(" ".join(example.split()))


@pytest.mark.parametrize(
    ("command", "shown", "left_out"),
    [
        ("run", "benchmark=llama_tiny", "net.sizes"),
        ("rcp generate", "benchmark.global_batch_size=", "seed="),
        ("doctor", "nodes=1", "out="),
        ("bench", "repeats=3", "net.sizes"),
        ("net", "net.factor=4", "benchmark"),
        ("scale", "scale.kind=strong", "net.sizes"),
        ("infer", "limit.percentile=99", "nodes="),
        ("infer run", "scenario=server", "nodes="),
    ],
)
def test_help_shows_a_commands_own_keys_and_the_common_ones(command, shown, left_out, cli):
    keys = cli(*command.split(), "--help").stdout.partition("Main keys")[2]
    assert shown in keys and "launcher=local" in keys and "docs/reference/keys.md" in keys
    assert left_out not in keys


def test_the_main_help_loads_no_config_model():
    command = [sys.executable, "-X", "importtime", "-m", "trainbench", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "typer" in imported and "pydantic" not in imported


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    linked = {page: set() for page in [*PAGES, ROOT / "CHANGELOG.md"]}
    for page, targets in linked.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / file).resolve() if file else page
            assert target.exists(), (page, file)
            assert not anchor or anchor in anchors_of(target), (page, file, anchor)
            targets.add(target)
    assert set(PAGES) - linked[ROOT / "README.md"] == {ROOT / "README.md"}


def test_pages_that_messages_and_config_files_name_exist():
    files = [
        *ROOT.glob("trainbench/**/*.py"),
        *ROOT.glob("conf/*.yaml"),
        *ROOT.glob("launchers/*.yaml"),
    ]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert {name for name in named if not (ROOT / name).exists()} == set()


@pytest.mark.cold_start
def test_the_reference_of_keys_is_current_and_describes_every_key():
    made = subprocess.check_output([sys.executable, "-m", "trainbench.config.keys"], text=True)
    assert re.findall(r"(?m)^\| `(\S+)` .*\|  \|$", made) == [], "These keys need a description."
    advice = "Run: python -m trainbench.config.keys > docs/reference/keys.md"
    assert (ROOT / "docs/reference/keys.md").read_text() == made, advice


def test_the_shell_completes_commands(cli):
    asked = {
        "_TRAINBENCH_COMPLETE": "complete_bash",
        "COMP_WORDS": "trainbench re",
        "COMP_CWORD": 1,
    }
    assert cli(**asked).stdout.split() == ["resume", "report", "reproduce"]
