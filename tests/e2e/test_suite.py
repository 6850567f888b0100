"""`trainbench list`, and several benchmarks in one command."""

import shutil
import sys
from pathlib import Path

import pytest
from support import CONFIGS

from trainbench.core.errors import BadInput
from trainbench.core.importing import needing
from trainbench.core.locks import owning
from trainbench.jobs.lifecycle import start
from trainbench.jobs.plan import Request
from trainbench.report.terminal import show
from trainbench.series.catalog import catalog, catalog_document
from trainbench.series.suite import Suite, benchmarks_in
from trainbench.series.suite_summary import Summary

SAMPLE = Path(__file__).parents[1] / "stored" / "format_1" / "suite.json"


@pytest.fixture
def site(tmp_path):
    """Three benchmarks that need no torch. A variable says how the second behaves."""
    (folder := tmp_path / "site/benchmark").mkdir(parents=True)
    shutil.copy(CONFIGS / "scripted.py", folder.parent)
    text = (CONFIGS / "benchmark/scripted.yaml").read_text()
    for name in "ac":
        (folder / f"{name}.yaml").write_text(text.replace("  run:", "  env: {PLAY: ok}\n  run:"))
    (folder / "b.yaml").write_text(text)
    return folder.parent


def suite_of(site, names, *overrides):
    words = [f"benchmark={','.join(names)}", "tracking=off", f"out={site}/out", *overrides]
    return Suite.draft(Request.of("run", words, [site]))


def test_a_failure_spares_the_rest_and_the_same_command_carries_on(cli, site):
    command = "run", "--config-dir", site, "benchmark=a,b,c", "tracking=off", "out=out"
    done = cli(*command, "launcher.retries=0", PLAY="ok,crash", code=3)
    assert done.stdout.endswith("Result Suite: 1 invalid, 2 of 3 results valid\n")
    rows = [line.split() for line in done.stdout.splitlines()[-5:-2]]
    assert [row[:2] for row in rows] == [["a", "valid"], ["b", "failed"], ["c", "valid"]]
    assert rows[0][-1] == f"{cli.result('out/a')['score_seconds']:.3f}"
    assert "it broke here" in Summary.load(cli.cwd / "out/suite.json").series[1].problem

    kept = cli.attempts("out/a"), cli.attempts("out/b")["0.1"]
    assert "holds other runs" in cli(*command, "runs=4", code=2).stderr
    with owning(cli.cwd / "out/.lock", ""):
        assert "another process" in cli(*command, code=2).stderr
    said = cli(*command, PLAY="abort", code=1).stderr
    assert "a: 3 of 3 runs are kept from 2" in said and "b: 1 of 3 runs are kept from 2" in said
    assert (cli.attempts("out/a"), cli.attempts("out/b")["0.1"]) == kept
    series = Summary.load(cli.cwd / "out/suite.json").series
    assert [entry.result.verdict for entry in series] == ["valid", "invalid", "valid"]


def test_what_is_wrong_with_the_last_is_said_before_the_first_starts(site, monkeypatch):
    monkeypatch.setenv("TRAINBENCH_DATA", str(site / "data"))
    with pytest.raises(BadInput, match="Did you mean dlrm_tiny"):
        suite_of(site, ["a", "dlrm_tinny"])
    with pytest.raises(BadInput, match=r"(?s)into .*data/igbh.*download_igbh_full"):
        start(suite_of(site, ["a", "rgat"]))
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    with pytest.raises(BadInput, match=r"pip install '\.\[rgat\]'"):
        start(suite_of(site, ["a", "rgat_tiny"]))
    with pytest.raises(BadInput, match=r"torch_geometric.*\.\[rgat\]"), needing("rgat"):
        import torch_geometric  # noqa: F401
    assert not (site / "out").exists()


def test_lists_as_people_type_them():
    assert benchmarks_in(["benchmark=a,b", "benchmark=c", "nodes=1,2"]) is None
    assert benchmarks_in(["benchmark=[a, b]"]) == benchmarks_in(["+benchmark=a,b"]) == ["a", "b"]
    for wrong in ("a,a", "a,", ",b"):
        with pytest.raises(BadInput, match="named once"):
            benchmarks_in([f"benchmark={wrong}"])


def test_a_stored_summary_opens():
    assert [entry.exit_code for entry in Summary.load(SAMPLE).series] == [0, 3, 0]


def test_list_shows_every_benchmark_and_what_it_lacks(site, data_cache, monkeypatch, capsys):
    monkeypatch.setenv("TRAINBENCH_DATA", str(data_cache))
    monkeypatch.setitem(sys.modules, "diffusers", None)
    (site / "benchmark/broken.yaml").write_text("runs: [")
    show(catalog_document(catalog([site])))
    out = capsys.readouterr().out
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in out.splitlines() if line}
    assert rows["llama_tiny"] == "own loss <= 2.4 10 shakespeare"
    assert rows["flux1"] == "6.0 loss <= 0.586 10 11.9B cc12m* flux*"
    assert rows["retinanet"].startswith("5.1 mAP >= 0.34 5 37.1M openimages*")
    assert rows["a"] == "own loss <= 1 3"
    assert [name for name, row in rows.items() if row == "see below"] == ["broken"]
    assert "broken.yaml is not valid YAML" in out
