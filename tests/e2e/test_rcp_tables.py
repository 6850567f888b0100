"""Making RCP tables: adding runs, whole evaluations, false alarms and version numbers."""

import json
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SCRIPTED

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.rules import rcp
from trainbench.rules.rcp import Rules, false_alarm_rate
from trainbench.rules.rcp_table import (
    INTERVAL_KEY,
    RcpPoint,
    RcpTable,
    VersionedTable,
    describe_merge,
    merge,
    require_same_recipe,
)
from trainbench.series.reference import recipe_of
from trainbench.tracking import rcps
from trainbench.tracking.rcps import RcpStore, current, line_of, shipped_tables
from trainbench.tracking.store import open_store

GENERATE = "rcp", "generate", *SCRIPTED, "tracking=on", "procs_per_node=1"
BUNDLED = [found for found in shipped_tables(benchmark="") if found.origin == "bundled"]


def point_of(counts, interval=0, batch_size=8, **provenance):
    provenance |= {INTERVAL_KEY: interval} if interval else {}
    return RcpPoint(batch_size=batch_size, counts=counts, provenance=provenance)


def table_of(*points, **fields):
    return RcpTable(benchmark="b", subject="s", points=list(points), **fields)


def seeded(seeds, **provenance):
    """A table in which the seed decides a run's count."""
    seeds = list(seeds)
    return table_of(point_of([100 + seed for seed in seeds], seeds=seeds, **provenance))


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


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 20), min_size=3, unique=True), min_size=1, max_size=5))
def test_every_run_counts_once_however_the_tables_overlap(series):
    left = right = None
    for first, last in zip(series, reversed(series), strict=True):
        left, right = merge(left, seeded(first)), merge(right, seeded(last))
    (point,) = (table := merge(left, right)).points
    assert sorted(point.seeds) == sorted(set().union(*series))
    assert point.counts == [100 + seed for seed in point.seeds]
    assert [seed for part in point.series for seed in part["seeds"]] == point.seeds
    assert all(merge(table, seeded(seeds)).digest == table.digest for seeds in series)


def test_runs_without_seeds_are_taken_only_where_none_can_count_twice():
    six, seven = table_of(point_of([5] * 6)), table_of(point_of([5] * 6 + [6]))
    assert merge(six, seven) == merge(seven, six) == seven
    with pytest.raises(BadInput, match="cannot be told from the table's 7"):
        merge(seven, table_of(point_of([4] * 6)))


def test_runs_of_another_model_do_not_displace_a_table():
    small, large = (seeded(range(6)).replace(model_parameters=size) for size in (10, 20))
    with pytest.raises(BadInput, match="a model of 10 parameters"):
        merge(small, large)
    assert merge(small, large, replace=True) == large
    assert merge(table_of(point_of([5] * 6, batch_size=4)), large).batch_sizes == [4, 8]


@pytest.mark.parametrize(("seeds", "is_warned"), [(range(1, 20, 2), False), (range(60, 66), True)])
def test_new_runs_that_disagree_with_the_table_are_pointed_out(seeds, is_warned):
    old, new = seeded(range(0, 20, 2)), seeded(seeds)
    assert (
        "luck does not explain" in " ".join(describe_merge(old, new, merge(old, new)))
    ) == is_warned


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("benchmark.optimizer.lr=1e-3", "optimizer.lr is 0.001 and was 0.002"),
        ("benchmark.optimizer.name=adam", "optimizer.name is adam and was adamw"),
        ("benchmark.deepspeed.precision=bf16", "precision is bf16 and was fp32"),
    ],
)
def test_the_recipe_of_a_table_from_an_earlier_release_is_understood(override, difference):
    plan = json.loads((Path(__file__).parents[1] / "stored/format_1/series/plan.json").read_text())
    point = RcpTable.model_validate(plan["rcp"]["table"]).points[0]
    require_same_recipe(point, recipe_of(compose(["benchmark.deepspeed.zero=3"]).benchmark))
    with pytest.raises(BadInput, match=difference):
        require_same_recipe(point, recipe_of(compose([override]).benchmark))


@pytest.mark.parametrize("runs", [3, 5, 10])
@pytest.mark.parametrize("counts", [[1000] * 30, [1000] * 27 + [1100] * 3, [900] + [1000] * 29])
def test_one_evaluation_earlier_passes_with_no_gain_and_more_fails(counts, runs):
    table, rules = table_of(point_of(counts, interval=100)), Rules(runs=runs)
    check = rcp.check(table, 8, [900] * runs, rules)
    assert (check.status, check.factor) == ("pass", pytest.approx(check.reference_mean / 900))
    assert rcp.check(table, 8, [800] * (runs - 1) + [900], rules).status == "fail"
    # A table that does not record its interval is judged as it always was.
    assert rcp.check(table_of(point_of(counts)), 8, [900] * runs, rules).status == "fail"


def test_the_interval_is_interpolated_and_leaves_a_wide_point_alone():
    table = table_of(point_of([1000] * 6, 100, batch_size=8), point_of([2000] * 6, 300, 16))
    assert rcp.check(table, 12, [1500] * 3, Rules(runs=3)).limit == 1300
    wide = [600, 800, 1000, 1000, 1200, 1400]
    limits = {
        rcp.check(table_of(point_of(wide, interval)), 8, [1000] * 3, Rules(runs=3)).limit
        for interval in (0, 100)
    }
    assert len(limits) == 1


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


@pytest.mark.parametrize(
    ("runs", "size", "deviation", "interval"),
    [(3, 6, 0.4, 0), (3, 6, 0.4, 1), (3, 6, 3, 1), (5, 10, 1, 1), (10, 20, 3, 1), (10, 20, 1, 0)],
)
def test_the_false_alarm_rate_agrees_with_a_simulation(runs, size, deviation, interval):
    """Tables and series come from one known distribution, in units of an evaluation."""
    random, rules = np.random.default_rng(1), Rules(runs=runs)
    estimated, true = [], []
    for number in range(1000):
        mean = random.uniform(50, 51)
        point = point_of(np.ceil(random.normal(mean, deviation, size)).tolist(), interval)
        limit = rcp.lowest_acceptable_mean(rcp.reference_of(point, drop=1), runs)
        series = np.sort(np.ceil(random.normal(mean, deviation, (200, runs))))
        true.append(np.mean(series[:, 1:-1].mean(axis=1) < limit - 1e-9))
        if number < 60:
            estimated.append(false_alarm_rate(point, rules, limit))
    # A small table leaves room for a larger deviation than the true one, so the estimate errs high.
    assert 0.7 * fmean(true) <= fmean(estimated) <= fmean(true) + 0.01
    assert not interval or fmean(true) < rcp.SIGNIFICANCE


def test_equal_counts_are_no_proof_that_no_series_fails():
    few, many = (false_alarm_rate(point_of([1000] * n), Rules(runs=10), 1000) for n in (6, 40))
    assert few > 0.03 and many < few / 3


@pytest.mark.parametrize("found", BUNDLED, ids=lambda found: found.table.benchmark)
def test_a_bundled_table_is_large_and_rarely_fails_an_honest_series(found):
    rules = Rules(runs=compose([f"benchmark={found.table.benchmark}"]).benchmark.runs)
    for point in found.table.points:
        assert len(set(point.seeds)) == len(point.counts) >= 20
        limit = rcp.lowest_acceptable_mean(rcp.reference_of(point, rules.drop), rules.runs)
        assert false_alarm_rate(point, rules, limit) < 0.02


@pytest.fixture
def uri(tmp_path):
    return f"sqlite:///{tmp_path}/mlflow.db"


def add(store, table):
    return store.update(line_of(table), lambda base: merge(base, table), "imported")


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
    new = BUNDLED[0]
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
