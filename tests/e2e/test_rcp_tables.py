"""Generating and importing RCP tables, and their version numbers in the tracking store."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import SCRIPTED
from support.rcp_tables import point_of, seeded, table_of

from trainbench.rules.rcp_table import (
    INTERVAL_KEY,
    RcpTable,
    VersionedTable,
    merge,
)
from trainbench.tracking import rcps
from trainbench.tracking.rcps import RcpStore, current, key_of, shipped_tables
from trainbench.tracking.store import open_store

GENERATE = "rcp", "generate", *SCRIPTED, "tracking=on", "procs_per_node=1"


def stored_points(cli):
    table = json.loads(cli("rcp", "show", "scripted", "--json").stdout)
    return {point["batch_size"]: point for point in table["points"]}


def test_generating_adds_runs_and_counts_none_twice(cli):
    assert "added 8 runs, for 8 in all" in cli(*GENERATE, "runs=8", "seed=1", "out=a").stdout
    done = cli(*GENERATE, "runs=3", "out=b")
    assert "added 3 runs, for 11 in all" in done.stdout and "scripted v2" in done.stdout
    assert "scripted v2" in cli(*GENERATE, "out=b", PLAY="crash").stdout
    done = cli(*GENERATE, "runs=3", "seed=1", "out=c")
    assert "already has 3 of the 3 runs" in done.stderr
    assert "added 0 runs" in done.stdout and "scripted v2" in done.stdout

    point = stored_points(cli)[8]
    assert len(point["counts"]) == len(set(point["provenance"]["seeds"])) == 11
    series = point["provenance"]["series"]
    assert [(len(s["seeds"]), s["fixed_seed"]) for s in series] == [(8, 1), (3, None)]
    assert all(s["system"] and s["date"] for s in series)

    other = "+benchmark.command.env.LR=2", "out=d"
    assert "env.LR is 2 and was not stated" in cli(*GENERATE, *other, code=2).stderr
    assert not (cli.cwd / "d").exists()
    assert "dropped the table's 11 runs for 6" in cli(*GENERATE, *other, "--replace").stdout


def test_without_a_store_the_file_in_out_keeps_its_points(cli):
    for size in (4, 8):
        cli("rcp", "generate", *SCRIPTED, "procs_per_node=1", f"benchmark.global_batch_size={size}")
    assert RcpTable.load(cli.cwd / "out/rcp.json").batch_sizes == [4, 8]


def test_runs_that_log_one_seed_make_no_table(cli):
    assert "log the same seed" in cli(*GENERATE, FIXED_SEED=7, code=2).stderr


def test_too_many_runs_are_refused_before_any_starts(cli):
    done = cli(*GENERATE, "benchmark.runs=600", code=2)
    assert "needs 1200 runs" in done.stderr and "at most 1000" in done.stderr
    assert not (cli.cwd / "out").exists()


def test_importing_adds_runs_and_drops_none_unasked(cli):
    def imported(table, *flags, code=0):
        table.replace(benchmark="scripted").save(cli.cwd / "t.json")
        done = cli("rcp", "import", "t.json", *flags, code=code)
        return done.stdout + done.stderr

    imported(table_of(*seeded(range(20)).points, point_of([200] * 6, batch_size=16)))
    assert "added 4 runs, for 24 in all" in imported(seeded(range(18, 24)))
    assert "another recipe" in imported(seeded(range(30, 36), precision="bf16"), code=2)
    assert {size: len(p["counts"]) for size, p in stored_points(cli).items()} == {8: 24, 16: 6}
    said = imported(seeded(range(6)), "--replace")
    assert "8: dropped the table's 24 runs" in said and "16: dropped the table's 6 runs" in said


def test_two_records_of_one_name_are_refused(cli):
    records = (json.dumps({"BS": size, "Epochs to converge": [9] * 20}) for size in (4, 8))
    (cli.cwd / "t.json").write_text("{" + ",".join(f'"ref": {text}' for text in records) + "}")
    done = cli("rcp", "import", "t.json", "benchmark=llama_tiny", code=2)
    assert "ref stands more than once" in done.stderr


def test_the_interval_is_read_from_the_logs_of_any_command(cli):
    script = Path(SCRIPTED[1], "scripted.py").read_text()
    last = 'log("eval_accuracy", 2.0 if'
    earlier = (
        'for before in (70, 30, 30): log("eval_accuracy", 3.0, samples_count=samples - before)'
    )
    (cli.cwd / "train.py").write_text(script.replace(last, f"{earlier}\n{last}"))
    done = cli(*GENERATE, f"benchmark.command.run=python {cli.cwd}/train.py")
    assert stored_points(cli)[8]["provenance"][INTERVAL_KEY] == 30
    assert re.search(r" 71 \(<?0\.\d%\)", done.stdout)  # the median of 101, less one evaluation


@pytest.fixture
def uri(tmp_path):
    return f"sqlite:///{tmp_path}/mlflow.db"


def add(store, table):
    return store.update(key_of(table), lambda base: merge(base, table), "imported")


def test_a_version_number_is_not_reused_after_deletion_or_gc(uri):
    def add_and_delete(seeds):
        with open_store(uri) as client:
            version = add(RcpStore(client), seeded(seeds)).version
            experiment = client.get_experiment_by_name(rcps.EXPERIMENT).experiment_id
            (run,) = client.search_runs([experiment])
            client.delete_run(run.info.run_id)
            return version, run.info.run_id

    assert add_and_delete(range(6))[0] == 1
    version, run_id = add_and_delete(range(7))
    assert version == 2
    gc = [sys.executable, "-m", "mlflow", "gc", "--backend-store-uri", uri, "--tracking-uri", uri]
    assert run_id in subprocess.run(gc, check=True, capture_output=True, text=True).stdout
    assert add_and_delete(range(8))[0] == 3


def test_two_hosts_that_add_runs_at_once_lose_none(uri):
    with open_store(uri) as client:
        first, second = RcpStore(client), RcpStore(client)
        add(first, seeded(range(6)))
        add(second, seeded(range(6, 12)))
        tables = RcpStore(client).tables("s")
    assert len({found.version for found in tables}) == len(tables) == 2
    assert current(tables).table.points[0].seeds == list(range(12))


@pytest.mark.parametrize("releases", [("old", "new"), ("new", "old")], ids="-".join)
def test_the_table_of_this_release_is_current_whichever_seeded_the_store(uri, releases):
    new = next(found for found in shipped_tables(benchmark="") if found.origin == "bundled")
    table = new.table.replace(points=[point_of([5] * 6)])
    old = VersionedTable(table=table, digest=table.digest, origin="bundled")
    for release in releases:
        with pytest.MonkeyPatch.context() as patch, open_store(uri) as client:
            if release == "old":
                patch.setattr(rcps, "shipped_tables", lambda *_: [old])
            tables = RcpStore(client).tables(table.subject)
    assert {found.digest for found in tables} == {old.digest, new.digest}
    assert current(tables).digest == new.digest
    assert current([old.replace(version=1), new]) == new  # as when the store is down
