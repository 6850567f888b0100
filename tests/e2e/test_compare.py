"""Comparing real series, suites and published rounds, and what changed between them."""

import json
import shutil

import pytest
from support import CONFIGS, SCRIPTED

from trainbench import api


def test_real_series_by_folder_by_mlflow_run_and_as_suites(cli):
    words = *SCRIPTED, f"launcher.env.PYTHONPATH={CONFIGS / 'nvml'}", "procs_per_node=1", "runs=5"
    words += ("benchmark.runs=5",)
    said = cli("run", *words, "launcher.env.TAKES=0.3", "out=a/one", "tracking=on").stderr
    cli("run", *words, "launcher.env.TAKES=0.6", "launcher.env.CAP=500", "out=b/one")
    run_id = said.partition("as run ")[2][:32]
    done = cli("compare", run_id, "b/one", "--tolerance=3%", code=1)
    assert "regression" in done.stdout
    assert ["gpu_power_cap", *["2", "x", "700", "W", "2", "x", "500", "W"]] in map(
        str.split, done.stdout.splitlines()
    )
    faster = "compare", "b/one", "a/one", "--changed=TAKES", "--changed=CAP"
    assert "pass" in cli(*faster, "--tolerance=0.03").stdout

    passed = json.loads(cli(*faster, "--tolerance=3%", "--json").stdout)
    assert passed["largest_slowdown"] == passed["pairs"][0]["system"]["high"] - 1 < 0
    shutil.copytree(cli.cwd / "a/one", cli.cwd / "copy")
    assert "hold the same runs" in cli("compare", "a/one", "copy", "--tolerance=3%", code=1).stdout

    shutil.copytree(cli.cwd / "a/one", cli.cwd / "cut", ignore=shutil.ignore_patterns("*4.*"))
    assert "is unfinished" in cli("compare", "a/one", "cut", "--tolerance=3%", code=2).stderr

    for side in "ab":
        plan = shutil.copytree(cli.cwd / "a/one", cli.cwd / side / "two") / "plan.json"
        plan.write_text(plan.read_text().replace('"name": "scripted"', '"name": "other"'))
    found = json.loads(cli("compare", "a", "b", "--json").stdout)
    ratios = [pair["ratio"]["value"] for pair in found["pairs"]]
    assert ratios[1] == 1 and found["geometric_mean"]["value"] == pytest.approx(ratios[0] ** 0.5)
    assert (
        "B has no result of other" in cli("compare", "a", "a/one", "--tolerance=3%", code=1).stdout
    )
    assert "benchmark (other / scripted)" in cli("compare", "a/one", "a/two", code=2).stderr
    assert "300% is no gate" in cli("compare", "a", "b", "--tolerance=3", code=2).stderr


def test_the_api_runs_and_refuses_unlike_series_by_naming_the_difference(tmp_path):
    def run(name, *words):
        words = "benchmark=scripted", "tracking=off", "procs_per_node=1", *words
        return api.run(*words, f"out={tmp_path / name}", config_dirs=[CONFIGS])

    first = run("first")
    assert first.verdict == api.audit(first.path)[0].verdict == "valid"
    with pytest.raises(api.BadInput, match=r"benchmark\.target\.value is 1\.0 and 2\.0"):
        api.compare(first.path, run("easier", "benchmark.target.value=2").path)
    with pytest.raises(api.BadInput, match=r"division \(closed / open\)"):
        api.compare(first.path, run("closed", "benchmark.division=closed").path)
    failed = api.compare(first.path, run("failed", "launcher.env.PLAY=abort").path, tolerance=0.4)
    assert failed.outcome == "regression"
