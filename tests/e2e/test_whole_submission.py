"""A series becomes a package with every file of the submission rules, and its scripts repeat it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import ROOT
from support.submissions import (
    events_of,
    official_accepts,
    official_score,
    write_official_series,
)

from trainbench.audit import audit
from trainbench.audit.export import export
from trainbench.audit.repeat import Repeat
from trainbench.config.compose import compose
from trainbench.config.identity import differences, identity_of
from trainbench.core.errors import BadInput
from trainbench.rules.mllog import read_log
from trainbench.rules.run import value_of
from trainbench.rules.system import ESSENTIAL
from trainbench.series.job import Series
from trainbench.series.plan import make_plan

TOKEN = "hf_" + "a1B2" * 8
TRAIN = """\
import json, os, sys, time
from lib import labels

with open(sys.argv[1]) as file:
    events = json.load(file)
for key, value, metadata, _ in events if os.environ["RANK"] == "0" else []:
    value = (labels.VALUES | {"seed": int(os.environ["SEED"])}).get(key, value)
    time.sleep(0.3 * (key == "tracked_stats"))
    line = {"time_ms": time.time_ns() // 10**6, "event_type": "", "key": key, "value": value}
    print(":::MLLOG", json.dumps(line | {"metadata": metadata | {"file": "train.py", "lineno": 1}}))
"""
LABELS = """\
import os
VALUES = {"submission_org": os.environ.get("MLPERF_SUBMISSION_ORG", "ORG_PLACEHOLDER")}
"""
BENCHMARK = """\
name: llama31_405b
ruleset: 5.1
command:
  run: [python, "{code}/train.py", events.json, "it's ${{HOME}}, a, b"]
  workdir: ..
  env_file: ../config_big.sh
  env: {{CACHE: "{code}/cache", TEXT: '\\${{kept}}'}}
"""


@pytest.fixture
def box(tmp_path):
    fields = dict.fromkeys(set(ESSENTIAL) - {"division", "number_of_nodes"}, "2")
    fields |= {"accelerators_per_node": 0, "accelerator_model_name": "N/A", "status": "Preview"}
    fields |= {"submitter": "Acme, Inc.", "system_name": "Big Box"}
    (tmp_path / "box.yaml").write_text(yaml.safe_dump(fields))
    return tmp_path / "box.yaml"


@pytest.fixture
def project(tmp_path):
    """A submitter's repository, with its config folder inside."""
    code = tmp_path / "private-project"
    files = {
        "train.py": TRAIN,
        "lib/__init__.py": "",
        "lib/labels.py": LABELS,
        "events.json": json.dumps(events_of(0, "5.1.0", "llama31_405b")),
        "config_big.sh": 'source "$(dirname "${BASH_SOURCE[0]}")/common.sh"',
        "common.sh": "export DEPTH=3",
        "unrelated.sh": f"export HF_TOKEN={TOKEN} DB_PASSWORD=hunter22",
        "conf/benchmark/big.yaml": BENCHMARK.format(code=code),
    }
    for name, text in files.items():
        (code / name).parent.mkdir(parents=True, exist_ok=True)
        (code / name).write_text(text)
    return code


def assert_has_every_listed_file(package, entry):
    folder = package / entry.implementation
    (metadata,) = folder.glob(f"{entry.system_name}_*.json")
    source = folder.with_name(metadata.stem.removeprefix(f"{entry.system_name}_"))
    assert (source / "trainbench/training/loop.py").is_file()
    assert "weight_data_types" in json.loads(metadata.read_text())
    assert "./run_and_time.sh" in (folder / "README.md").read_text()
    for script in ("setup.sh", "init_datasets.sh", "run_and_time.sh"):
        assert os.access(folder / script, os.X_OK)
    assert (package / entry.system_file).is_file()
    assert not [path for path in package.rglob("*") if path.name[0] == "." or " " in path.name]


def files_that_mention(package, text):
    paths = (path for path in package.rglob("*") if path.is_file())
    return [path.name for path in paths if text.encode() in path.read_bytes()]


def run_script(cli, script, *words, **env):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {name: str(value) for name, value in (os.environ | cli.env | env).items()}
    done = subprocess.run(
        [script, *words], cwd=cli.cwd, env=env | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_wrapped_series_with_power_is_repeated_from_a_moved_package(cli, tmp_path, project, box):
    meter = "launcher.power.start=while :; do echo 500; sleep 0.05; done"
    words = "--config-dir", project / "conf", "benchmark=big", "tracking=off", "procs_per_node=1"
    power = "launcher.power.conversion_eff=0.5", "launcher.power.switch_watts=[250]"
    done = cli("run", *words, meter, *power, "submission.org=Acme, Inc.", "out=out")
    assert "kJ, at a mean of 500 W" in done.stdout
    first = Series(cli.cwd / "out")
    (entry,) = export([first.path], package := tmp_path / "Acme", system_file=box)
    assert_has_every_listed_file(package, entry)
    fill_in, *objections = entry.warnings
    assert fill_in.startswith("Fill in")
    assert all(objection.startswith("A reviewer may object") for objection in objections)
    for words_of_objection in ("page cache was not cleared", "rules want at least 60"):
        assert "".join(objections).count(words_of_objection) == 1
    assert not files_that_mention(package, str(tmp_path))
    code = package / entry.implementation / "code"
    assert {"common.sh", "events.json"} <= {path.name for path in code.iterdir()} and not (
        code / "unrelated.sh"
    ).exists()
    for log in (package / entry.results).glob("result_*.txt"):
        assert log.read_bytes() == (first.path / log.name).read_bytes()
        assert value_of(read_log(log), "submission_org") == "Acme, Inc."
    seconds, joules = official_score(package / entry.results, "5.1.0")
    assert joules == pytest.approx(500 * seconds) == cli.result()["energy_joules"]
    assert audit(package, "5.1")[0].energy_joules == pytest.approx(joules)
    assert official_accepts(package, "5.1.0")

    (whole,) = export([first.path], tmp_path / "whole", system_file=box, code=project)
    assert (tmp_path / "whole" / whole.implementation / "code/unrelated.sh").read_text() == (
        "export HF_TOKEN=*** DB_PASSWORD=***"
    )
    (project / "train.py").write_text("pass")
    with pytest.raises(BadInput, match=r"is not the train\.py that"):
        export([first.path], tmp_path / "edited", system_file=box)

    shutil.rmtree(project)
    folder = package.rename(tmp_path / "moved") / entry.implementation
    assert (
        "launcher=exported_with_power launcher.power.start=" in (folder / "README.md").read_text()
    )
    metered = "launcher=exported_with_power", meter
    run_script(cli, folder / "run_and_time.sh", *metered, "out=again", "tracking=off")
    again = Series(cli.cwd / "again")
    assert again.result().verdict == "valid"
    assert again.config.launcher.power == first.config.launcher.power
    was, now = identity_of(first.config), identity_of(again.config)
    assert (now.task, now.subject) == (was.task, was.subject)
    assert sorted(now.files.values()) == sorted(was.files.values())
    moved = str(now.recipe).replace(str(folder / "code"), str(project))
    assert moved == str(was.recipe) and "${kept}" in moved


def test_built_in_series_of_both_divisions_make_one_package(cli, tmp_path, box):
    closed = write_official_series(tmp_path / "closed", config_filename="plan.json")
    named = "submission.org=Acme, Inc.", "submission.platform=Big Box", "nodes=4"
    opened = write_official_series(tmp_path / "open", "benchmark.division=open", *named)
    originals = closed.log_file(0).read_bytes()
    entries = export([closed.path, opened.path], package := tmp_path / "Acme", system_file=box)
    assert official_accepts(package, closed.config.benchmark.ruleset)
    for entry in entries:
        assert_has_every_listed_file(package, entry)
        log = read_log(package / entry.results / "result_9.txt")
        assert value_of(log, "submission_org") == "Acme, Inc."
        assert value_of(log, "submission_platform") == "Big Box"
        assert list((package / entry.implementation).rglob(value_of(log, "config_filename")))
    assert not files_that_mention(package, str(tmp_path))
    assert entries[1].warnings == [] and "placeholders" in "".join(entries[0].warnings)

    # The series' own logs stay as they were, and the README's command makes the exported ones.
    folder, exported = package / entries[0].implementation, package / entries[0].results
    relabelled = (exported / "result_0.txt").read_bytes()
    assert closed.log_file(0).read_bytes() == originals
    assert len(set(relabelled.splitlines()) - set(originals.splitlines())) == 3
    (exported / "result_0.txt").write_bytes(originals)
    command = (folder / "README.md").read_text().rpartition("```sh\npython")[2].partition("\n")[0]
    subprocess.run(f"{sys.executable} -I {command}", shell=True, cwd=folder, check=True)
    assert (exported / "result_0.txt").read_bytes() == relabelled


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.stem, marks=[] if path.stem.startswith("dlrm") else pytest.mark.slow)
        for path in sorted((ROOT / "conf/benchmark").glob("*.yaml"))
    ],
)
def test_the_exported_config_of_each_benchmark_has_its_identity(tmp_path, name):
    site = "launcher=slurm", "launcher.account=private", "launcher.sbatch=--mail-user=a@b --nice=1"
    config = compose([f"benchmark={name}", *site]).placed(gpus=8)
    series = Series(tmp_path / "series", make_plan(config, findings=[])).create()
    assert Repeat(series, tmp_path / "to", None).write(tmp_path) == []
    words = f"benchmark={name}", "launcher=exported_series", f"nodes={config.nodes}"
    again = compose(words, [tmp_path / "to/config"]).placed(gpus=8)
    assert not differences(identity_of(again).recipe, identity_of(config).recipe)
    assert (again.launcher.account, again.launcher.sbatch) == (None, ["--nice=1"])


@pytest.mark.slow
@pytest.mark.trains
def test_all_three_scripts_repeat_a_real_series(cli, tmp_path, box):
    """setup.sh builds the exported source. The libraries come from the tests' own environment."""
    words = "benchmark.runs=3", "benchmark.division=open", "benchmark.target.value=4"
    cli("run", *words, "procs_per_node=1", "tracking=off", "out=out")
    (entry,) = export([cli.cwd / "out"], tmp_path / "Acme", system_file=box)
    folder = (tmp_path / "Acme").rename(tmp_path / "moved") / entry.implementation
    libraries = Path(yaml.__file__).parents[1]
    (packages := folder / ".venv" / libraries.relative_to(sys.prefix)).mkdir(parents=True)
    (packages / "libraries.pth").write_text(str(libraries))
    run_script(cli, folder / "setup.sh", PYTHON=sys.executable, PYTHONPATH="")
    assert (packages / "trainbench/_data/conf/config.yaml").is_file()
    run_script(cli, folder / "init_datasets.sh", PYTHONPATH="")
    run_script(cli, folder / "run_and_time.sh", "out=again", "tracking=off", PYTHONPATH="")
    first, again = Series(cli.cwd / "out"), Series(cli.cwd / "again")
    assert identity_of(again.config) == identity_of(first.config)
    assert (again.result().verdict, again.plan.code_digest) == ("valid", first.plan.code_digest)
    assert value_of(again.logs()[0], "submission_org") == "Acme, Inc."
