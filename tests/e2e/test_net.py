"""`trainbench net`: real collectives, and imported output of nccl-tests."""

import csv
import json

import pytest
from support import codes_of
from support.nccl_output import CRASH, output, until

from trainbench.config.study import COLLECTIVES

QUICK = "net.iterations=3", "tracking=off", "device=cpu", "out=out"


@pytest.mark.trains
def test_every_collective_is_timed_and_checked(cli):
    cli("net", *QUICK, "procs_per_node=3", "net.sizes=1K,3M")
    result = json.loads((cli.cwd / "out/net.json").read_text())
    factors = dict(zip(COLLECTIVES, [4 / 3, 2 / 3, 2 / 3, 2 / 3, 1, 1], strict=True))
    assert [row["collective"] for row in result["rows"][1::2]] == list(COLLECTIVES)
    for row in result["rows"][1::2]:
        assert (row["ranks"], row["bytes"], row["wrong"], row["iterations"]) == (3, 3 * 2**20, 0, 3)
        expected = row["bytes"] / row["seconds"] * factors[row["collective"]]
        assert row["busbw_bytes_per_s"] == pytest.approx(expected)
        assert 0 < row["p50_seconds"] <= row["p99_seconds"]
    assert [row["bytes"] for row in result["rows"][::2]] == [1024, 1008, 1008, 1008, 1024, 1024]
    (point,) = result["points"]
    assert len(point["links"]) == 6 and point["fabric"]["between_nodes_per_node"] is None
    assert point["fabric"]["in_node_per_rank"]["collective"] == "all_gather"
    assert len(list(csv.DictReader((cli.cwd / "out/net.csv").open()))) == 12
    assert {path.stem for path in (cli.cwd / "out/plots").iterdir()} == {"bandwidth", "links"}
    assert cli("status", "out").stdout.startswith("finished: 1 of 1 point")
    assert "already holds a job (study)" in cli("run", "out=out", code=2).stderr


def test_a_collective_that_gives_wrong_values_is_an_invalid_result(cli):
    (cli.cwd / "sitecustomize.py").write_text(
        "import torch.distributed as d\nd.broadcast = lambda *_: None\n"
    )
    broken = f"launcher.env.PYTHONPATH={cli.cwd}", "net.collectives=broadcast", "net.pairs=false"
    done = cli("net", *QUICK, *broken, "net.sizes=1K", code=1)
    assert "256 values were wrong in broadcast" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["net", "net.sizes=4X"], "'4X' is not a size"),
        (["net", "net.size=4M"], "Did you mean net.sizes?"),
        (["net", "benchmark=llama_1b"], "no use for benchmark"),
        (["scale", "procs_per_node=1,3"], "At procs_per_node=3: The global batch size 32"),
        (["scale", "runs=range(995,1005)"], "runs is 1001"),
        (["scale", "launcher=local,slurm"], "one launcher"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, words, message):
    assert message in cli(*words, "out=out", code=2).stderr
    assert not list(cli.cwd.iterdir())


def test_files_are_imported_and_wrong_values_make_the_result_invalid(cli):
    (cli.cwd / "=a.log").write_text(output() + output("aabbccdd", factor=1.75))
    (cli.cwd / "all_gather.log").write_text(output(named=False, op="none", factor=0.75, wrong=3))
    done = cli("net", "--from", "all_gather.log", "=a.log", "tracking=off", "out=out", code=1)
    assert "wrong values" in done.stdout
    result = json.loads((cli.cwd / "out/net.json").read_text())
    seen = [(row["point"], row["collective"], row["ranks"]) for row in result["rows"][::2]]
    assert seen == [(0, "all_gather", 4), (0, "all_reduce", 4), (1, "all_reduce", 8)]


def test_a_file_of_only_a_crash_is_a_result_in_the_terminal_the_csv_and_the_report(cli):
    (cli.cwd / "a.log").write_text(until("float", output()) + CRASH)
    done = cli("net", "--from", "a.log", "tracking=off", "out=out", code=1)
    assert "error crashed_test: a.log:1: The all_reduce test on a, b crashed" in done.stdout
    assert codes_of(json.loads((cli.cwd / "out/net.json").read_text())) == ["crashed_test"]
    (line,) = csv.DictReader((cli.cwd / "out/net.csv").read_text().splitlines())
    assert (line["collective"], line["status"], line["seconds"]) == ("all_reduce", "crashed", "")
    cli("report", "out")
    assert "internal error" in (cli.cwd / "out/report.html").read_text()
