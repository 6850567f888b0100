"""`trainbench audit`: its output, its exit codes and its imports."""

import csv
import io
import json
import subprocess
import sys

import pytest
from support.submissions import (
    command,
    write_series,
    write_set,
)

from trainbench.audit import audit
from trainbench.core.errors import BadInput


def test_the_command_prints_json_and_exits_by_the_contract(tmp_path):
    write_set(tmp_path)
    done = command("audit", tmp_path, "--ruleset", "v5.1", "--json")
    assert (done.returncode, json.loads(done.stdout)[0]["score_seconds"]) == (0, 104.5)
    assert command("audit", tmp_path / "result_0.txt", "--ruleset", "5.1.0").returncode == 1
    (tmp_path / "empty").mkdir()
    for arguments in ([], ["--ruleset", "9"], ["--json", "--csv"]):
        done = command("audit", tmp_path, *arguments)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    (tmp_path / "notes.txt").write_text("no log")
    for name in ("empty", "absent", "notes.txt"):
        with pytest.raises(BadInput, match=name):
            audit(tmp_path / name)


def test_names_become_neither_formulas_nor_markup(tmp_path):
    write_set(tmp_path / "=1+1", runs=3, submission_benchmark="@[/bold]\x1b[2J")
    (row,) = csv.DictReader(io.StringIO(command("audit", tmp_path, "--csv").stdout))
    assert (row["path"], row["benchmark"], row["score_seconds"]) == (
        "'=1+1",
        "'@[/bold]?[2J",
        "101.0",
    )
    table = command("audit", tmp_path).stdout
    assert "@[/bold]?[2J" in table
    assert "\x1b" not in table


def test_audit_imports_none_of_torch_ray_and_mlflow(tmp_path):
    write_set(tmp_path / "logs")
    write_series(tmp_path / "series")
    arguments = ["-m", "trainbench", "audit", tmp_path, "--ruleset", "5.1.0"]
    done = subprocess.run(
        [sys.executable, "-Ximporttime", *arguments], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert (done.returncode, "yaml" in imported) == (0, True)
    assert not imported & {"torch", "ray", "mlflow"}
