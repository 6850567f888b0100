import gzip
import json
import shutil

import pytest
import yaml
from support import ROOT
from support.submissions import (
    SYSTEM,
    command,
    official_accepts,
    official_score,
    published,
    write_log,
    write_power,
    write_series,
    write_set,
    write_submission,
)

from trainbench.audit import audit
from trainbench.audit.export import NotSubmittable, export
from trainbench.core.errors import BadInput
from trainbench.rules.system import ESSENTIAL

ANSWERS = dict.fromkeys(ESSENTIAL, 2) | {
    "division": "closed",
    "status": "Available cloud",
    "system_name": "../Big Box (v1.5)",
}
NAME = "Big_Box_v1.5_n2"
METADATA = f"{NAME}_{NAME}.json"


@pytest.fixture
def answers(tmp_path):
    path = tmp_path / "system.yaml"
    path.write_text(yaml.safe_dump(ANSWERS))
    return path


@pytest.fixture
def package(tmp_path):
    return tmp_path / "out" / "Example"


def test_published_logs_pass_the_official_checker_with_the_published_score(
    tmp_path, tmp_path_factory, answers, package
):
    root, expected = published(tmp_path_factory)
    entry = next(
        x for x in expected.values() if x["benchmark"] == "llama31_8b" and x["rcp_factor"] > 1
    )
    logs = shutil.copytree(root / entry["path"], tmp_path / "logs")
    done = command("export", logs, "--to", package, "--ruleset", "5.1.0", "--system", answers)
    assert done.returncode == 0, done.stderr
    folder = package / "results" / NAME / "llama31_8b"
    score = entry["raw_score_seconds"] * entry["declared_factor"]
    assert official_score(folder, "5.1.0")[0] == pytest.approx(score, rel=1e-9)
    assert official_accepts(package, "5.1.0")
    assert sorted(path.name for path in package.iterdir()) == ["benchmarks", "results", "systems"]
    assert {path.read_bytes() for path in folder.glob("result_*")} == {
        path.read_bytes() for path in logs.glob("result_*")
    }


def test_exactly_the_scored_window_is_exported_with_its_power_logs(tmp_path, answers, package):
    logs = tmp_path / "logs"
    for index, seconds in enumerate([10, 20, 30, 400, 500]):
        path = write_log(logs, index, "5.1.0", "llama31_405b", seconds=seconds)
        coloured = path.read_bytes().replace(b"\n", b"\x1b[0m\n")
        path.with_suffix(".txt.gz").write_bytes(gzip.compress(coloured))
        path.unlink()
        write_power(logs, index)
    (entry,) = export([logs], package, ruleset="5.1.0", system_file=answers)
    (copy,) = audit(package, "5.1.0")
    assert [(run.log, run.seed) for run in copy.runs] == [
        (f"result_{k}.txt", k + 1) for k in range(3)
    ]
    assert official_score(package / entry.results, "5.1.0") == pytest.approx(
        (30, entry.result.energy_joules)
    )
    assert official_accepts(package, "5.1.0")


def test_what_cannot_be_detected_is_asked_for_by_name(tmp_path, package):
    done = command("export", write_set(tmp_path / "logs"), "--to", package, "--ruleset", "5.1")
    assert done.returncode == 2
    assert all(word in done.stderr for word in ("submitter", "accelerator_model_name", "--system"))
    assert "division" not in done.stderr
    assert not package.parent.exists()


def test_a_series_brings_what_it_recorded_of_its_system(tmp_path, package, answers):
    series = write_series(tmp_path / "series", runs=5).path
    with pytest.raises(BadInput, match="host_networking") as refusal:
        export([series], package)
    asked = [field for field in ESSENTIAL if field in str(refusal.value)]
    answers.write_text(yaml.safe_dump({field: ANSWERS[field] for field in asked}))
    (entry,) = export([series], package, system_file=answers)
    system = json.loads((package / entry.system_file).read_text())
    assert (system["host_processor_model_name"], system["operating_system"]) == ("Z80", "CP/M")
    assert (system["number_of_nodes"], system["accelerators_per_node"]) == ("2", "0")
    assert (system["framework"], system["division"]) == ("PyTorch 2.1, DeepSpeed 0.9", "open")
    assert [run.seed for run in audit(package)[0].runs] == [1, 2, 3]


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"number_of_nodes": 8}, "number_of_nodes is 8, and the runs recorded 2"),
        ({"accelerators_per_node": 8}, "accelerators_per_node is 8, and the runs recorded 0"),
        ({"accelerator_model_name": "H200"}, "is H200, and the runs recorded N/A"),
    ],
)
def test_a_description_cannot_name_other_hardware_than_a_series_ran_on(
    tmp_path, package, answers, claim, message
):
    true = {"division": "open", "accelerators_per_node": 0, "accelerator_model_name": ""}
    answers.write_text(yaml.safe_dump(ANSWERS | true | claim))
    with pytest.raises(BadInput, match=message):
        export([write_series(tmp_path / "series").path], package, system_file=answers)


def test_a_submitted_set_brings_its_system_description(tmp_path, package):
    (entry,) = export([write_submission(tmp_path / "old")], package, ruleset="5.1.0")
    assert json.loads((package / entry.system_file).read_text()) == SYSTEM


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("s.json", "{", "Cannot read"),
        ("s.json", "[" * 99_999, "nested too deeply"),
        ("s.yaml", "a: [", "Cannot read"),
        ("s.yaml", "#" * 2**19, "256 KiB"),
        ("s.yaml", "just words", "must map fields"),
        ("s.yaml", "a: &a [x]\nb: [*a, *a]", "must be text"),
        ("s.json", json.dumps(ANSWERS | {"status": "ready"}), "Available cloud"),
        ("s.json", json.dumps(ANSWERS | {"number_of_nodes": "two"}), "whole number"),
        ("s.json", json.dumps(ANSWERS | {"division": "open"}), "the runs are closed"),
        ("s.json", json.dumps(ANSWERS | {"submitter": None}), "detected: submitter"),
    ],
    ids=range(10),
)
def test_a_bad_system_file_is_refused(tmp_path, package, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match=words):
        export([write_set(tmp_path / "logs")], package, ruleset="5.1", system_file=tmp_path / name)


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"runs": 9}, "provisional.*1 more"), ({"share": 0.5}, "invalid.*too fast"), ({}, "garbled")],
)
def test_nothing_is_exported_unless_every_result_is_fit(tmp_path, answers, package, changes, words):
    good, bad = write_set(tmp_path / "a", benchmark="rgat"), write_set(tmp_path / "b", **changes)
    if not changes:
        (bad / "result_0.txt").write_text((bad / "result_0.txt").read_text()[:-9])
    with pytest.raises(NotSubmittable, match=words):
        export([good, bad], package, ruleset="5.1.0", system_file=answers)
    assert not package.parent.exists()


@pytest.mark.parametrize("by_file", [False, True])
def test_a_result_under_rcp_bypass_is_exported_for_the_review(tmp_path, answers, package, by_file):
    logs, options = write_set(tmp_path / "logs", share=0.5), {"system_file": answers}
    with pytest.raises(NotSubmittable, match=r"too fast.*--rcp-bypass"):
        export([logs], package, ruleset="5.1", **options)
    few = write_set(tmp_path / "few", share=0.5, runs=9)
    with pytest.raises(NotSubmittable, match="1 more"):
        export([few], package, ruleset="5.1", rcp_bypass=True, **options)
    if by_file:
        (logs / "package_checker_params").write_text("rcp-bypass\n")
    (entry,) = export([logs], package, ruleset="5.1", rcp_bypass=not by_file, **options)
    assert official_score(package / entry.results, "5.1.0")[0] == pytest.approx(104.5)
    assert official_accepts(package, "5.1.0")
    assert audit(package, "5.1")[0].verdict == "provisional"


def test_a_result_that_is_valid_only_by_a_seed_bypass_is_refused(tmp_path, answers, package):
    logs = write_set(tmp_path / "logs", seed=1)
    (logs / "package_checker_params").write_text("seed-checker-bypass")
    with pytest.raises(NotSubmittable, match="seed 1 is already logged"):
        export([logs], package, ruleset="5.1.0", system_file=answers)
    assert sorted(tmp_path.iterdir()) == [logs, answers]


def test_a_package_grows_and_is_never_overwritten(tmp_path, answers, package):
    def add(*folders):
        export(folders, package, ruleset="5.1.0", system_file=answers)

    first, second = write_set(tmp_path / "a"), write_set(tmp_path / "b", benchmark="rgat")
    with pytest.raises(BadInput, match="would both be"):
        add(first, first)
    add(first)
    with pytest.raises(BadInput, match="llama31_8b exists"):
        add(second, first)
    add(second)
    answers.write_text(yaml.safe_dump(ANSWERS | {"cooling": "air"}))
    with pytest.raises(BadInput, match="describes another system"):
        add(write_set(tmp_path / "c", benchmark="retinanet"))
    assert [result.benchmark for result in audit(package)] == ["llama31_8b", "rgat"]


def test_code_is_copied_without_the_results_that_lie_in_it(tmp_path, answers, package):
    code = tmp_path / "code"
    logs = write_set(code / "results/logs")
    shutil.copytree(ROOT / "tests/stored/format_1/series", code / "runs/first")
    (code / "src/results").mkdir(parents=True)
    for name in ("src/results/plot.py", "src/sweep.json", "results/mlflow.db", "train.py"):
        (code / name).write_text("pass")
    (entry,) = export([logs], package, ruleset="5.1.0", system_file=answers, code=code)
    copy = package / entry.implementation
    files = {path.relative_to(copy).as_posix() for path in copy.rglob("*") if path.is_file()}
    assert files == {"README.md", METADATA, "train.py", "src/sweep.json", "src/results/plot.py"}


def test_code_is_copied_without_hidden_files_or_the_package(tmp_path, answers):
    code = tmp_path / "code"
    (code / "package").mkdir(parents=True)
    for name in ("train.py", ".env"):
        (code / name).touch()
    options = {"ruleset": "5.1.0", "system_file": answers, "code": code}
    (entry,) = export([write_set(tmp_path / "logs")], code / "package", **options)
    copied = (code / "package" / entry.implementation).iterdir()
    assert sorted(path.name for path in copied) == [METADATA, "README.md", "train.py"]
    assert "add setup.sh, init_datasets.sh, run_and_time.sh to" in entry.warnings[0]
