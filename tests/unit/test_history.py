"""`history` and `compare @last`, on simulated nights in a real tracking store."""

import csv
import random
import shutil
import uuid
from dataclasses import replace

import pytest
from support import ROOT
from support.nights import nights
from support.submissions import DAY_MS, LAUNCH_MS, write_series

from trainbench import api
from trainbench.compare.compared_result import SystemFacts
from trainbench.compare.document import comparison_document
from trainbench.compare.history import history
from trainbench.compare.history_document import history_document
from trainbench.compare.tracked import series_figure
from trainbench.core.findings import error, warning
from trainbench.jobs.kinds import open_job
from trainbench.jobs.publishing import publish as publish_job
from trainbench.report.formats import to_csv, to_html, to_junit
from trainbench.series.job import Series
from trainbench.tracking import results
from trainbench.tracking.labels import Commit, Labels
from trainbench.tracking.record import Timeline, publish
from trainbench.tracking.store import open_store

STORED = ROOT / "tests/stored"
SHIFT, DISTURBED, INVALID = 37, 58, 57  # nights


def publish_night(client, series, night, result, labels, plan=None, **changes):
    """Publish the series again as another job, with a simulated result and without its runs."""
    result = result.replace(benchmark="llama_tiny")
    record = series.as_record
    record = replace(
        record,
        id=uuid.uuid4().hex,
        folder=None,
        children=[],
        parameters={},
        tags={"kind": "series", "benchmark": "llama_tiny", "system.torch": str(night >= SHIFT)},
        timeline=Timeline(LAUNCH_MS + night * DAY_MS),
        figures=[series_figure(plan or series.plan, result)],
        texts={"result.json": result.model_dump_json()},
    )
    return publish(client, replace(record, **changes).labelled(labels))


@pytest.fixture(scope="module")
def store(shared_store, tmp_path_factory):
    """Sixty nights that become 5% slower, and some on other nodes that are twice as fast."""
    series = write_series(tmp_path_factory.mktemp("nights") / "series")
    series.as_record, draw, ids = series.record(), random.Random(1), []
    larger = series.plan.replace(config=series.config.replace(nodes=4))
    troubles = {DISTURBED: [warning("interference", "Busy.")], INVALID: [error("bad", "Bad.")]}
    with open_store(shared_store) as client:
        for night, side in enumerate(nights(draw, [1] * SHIFT + [1.05] * 23, between=0.005)):
            tags = {"release": "it's 1.2"} if night == 3 else {}
            labels = Labels(tags=tags, commit=Commit(hash=f"{night:02}" * 20, is_dirty=False))
            result = side.result.with_findings(troubles.get(night, []))
            ids.append(publish_night(client, series, night, result, labels))
        for night, side in enumerate(nights(draw, [0.5] * 9), start=50):
            publish_night(client, series, night + 0.5, side.result, Labels(name="large"), larger)
    return shared_store, ids


@pytest.fixture
def ids(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store[0])
    monkeypatch.setattr(results, "PAGE_SIZE", 25)
    return store[1]


def messages(found, code):
    return " ".join(finding.message for finding in found.findings if finding.code == code)


def test_history_finds_the_day_and_what_changed_and_keeps_identities_apart(ids):
    found = history(["llama_tiny"], last=200)
    trend, larger = found.trends
    assert [entry.run_id for entry in trend.results] == ids
    assert (len(larger.results), larger.shifts) == (9, [])
    (shift,) = trend.shifts
    assert (shift.first, shift.slowdown) == (SHIFT, pytest.approx(0.05, abs=0.01))
    assert [change.what for change in shift.changes] == ["torch", "commit"]
    assert [trend.results[n].left_out for n in (DISTURBED, INVALID)] == ["interference", "invalid"]
    document = history_document(found)
    assert document.verdict == "shifted" and ids[SHIFT][:8] in document.summary
    assert to_html(document).count("image/svg+xml") == 2
    rows = csv.DictReader(to_csv(document).splitlines())
    assert [row["run_id"] for row in rows if row["shift"]] == [ids[SHIFT]]


def test_history_is_filtered_and_says_when_it_has_read_only_a_part(ids):
    def verdict(*filters, last=200):
        return history_document(history(filters, last=last)).verdict

    assert verdict("name=large") == verdict("llama_tiny", last=30) == "steady"
    assert verdict("tags.release=it's 1.2") == "too few results"
    assert verdict("other") == verdict("experiment=other") == "no results"
    assert "latest 5 results" in messages(history([], last=5), "latest_only")
    with pytest.raises(api.BadInput, match="one benchmark's name"):
        history(["nodes=2"], last=5)


def test_the_baseline_is_earlier_sound_and_of_the_same_identity(ids):
    found = api.compare("@last", ids[59])
    assert found.baseline_runs == [ids[56]]
    assert "(interference)" in messages(found, "left_out")
    assert [change.what for change in found.pairs[0].changes] == []
    assert api.compare("@last:3", ids[59]).baseline_runs == [ids[56], ids[55], ids[54]]
    assert api.compare("@tags.release=it's 1.2", ids[59]).baseline_runs == [ids[3]]


def test_a_pooled_gate_passes_a_usual_night_and_catches_the_shift(ids):
    assert api.compare("@last:8", ids[SHIFT - 1], tolerance=0.03).outcome == "pass"
    assert api.compare("@last:8", ids[SHIFT], tolerance=0.02).outcome == "regression"
    assert api.compare("@last:3", ids[INVALID], tolerance=0.03).outcome == "regression"
    early = api.compare("@last:8", ids[2])
    assert early.baseline_runs == [ids[1]] and "only 2 earlier" in messages(early, "few_results")


def test_the_first_night_does_not_pass(ids):
    found = api.compare("@last", ids[0], tolerance=0.03)
    assert (found.outcome, found.exit_code) == ("inconclusive", 1)
    assert '<failure message="no baseline">' in to_junit(comparison_document(found))
    first_large = history(["name=large"], last=200).trends[0].results[0].run_id
    assert "another identity" in messages(api.compare("@last", first_large), "no_baseline")


@pytest.mark.parametrize("selector", ["@", "@first", "@last:0", "@last:2", "@last:51", "@last,x=1"])
def test_a_bad_selector_is_refused(selector):
    with pytest.raises(api.BadInput, match="baseline"):
        api.compare(selector, STORED / "bench_1")


def test_bench_is_compared_with_its_earlier_jobs_and_never_with_itself(ids, tmp_path):
    run_ids = []
    for night in range(4):
        job = open_job(shutil.copytree(STORED / "bench_1", tmp_path / str(night)))
        created = job.plan.created.replace(year=2001 + night)
        job.plan.replace(id=uuid.uuid4().hex, created=created).save(job.plan_file)
        run_ids += publish_job(open_job(job.path))
    found = api.compare("@last:5", tmp_path / "3")
    assert found.baseline_runs == run_ids[2::-1]
    assert found.pairs and all(pair.ratio.value == pytest.approx(1) for pair in found.pairs)
    trends = [t for t in history([], last=200).trends if t.measure == "throughput"]
    assert [len(trend.results) for trend in trends] == [4] * len(found.pairs)


def test_a_series_of_0_2_0_is_read_without_the_tags_that_it_lacks(ids):
    series = Series(STORED / "format_1/series")
    record = replace(series.record(), experiment="old", children=[])
    with open_store(history([], last=1).store) as client:
        old = replace(record, figures=[], outcome="", folder=None, timeline=Timeline(1000))
        publish(client, replace(old, id="old"))
    (trend,) = history(["experiment=old"], last=5).trends
    assert trend.identity == record.figures[0].identity
    assert trend.results[0].value == pytest.approx(record.figures[0].value, rel=0.2)


def test_stored_system_facts_still_open():
    assert "$NCCL_ALGO" in SystemFacts.load(STORED / "mlflow_1/system_facts.json").facts
