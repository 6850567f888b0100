"""`history` and `compare @last`, on simulated nights in a real tracking store."""

import csv
import random
import shutil
import uuid
from dataclasses import replace

import pytest
from support import ROOT
from support.gate_trials import series as simulated
from support.nights import nights
from support.shell_runs import Project, codes
from support.submissions import DAY_MS, LAUNCH_MS, write_series

from trainbench import api
from trainbench.compare.changes_table import change_row
from trainbench.compare.compared_result import SYSTEM_FILE, SystemFacts
from trainbench.compare.document import comparison_document
from trainbench.compare.history import Measured, _by_identity, history
from trainbench.compare.history_document import history_document
from trainbench.compare.tracked import series_figure
from trainbench.config.compose import compose
from trainbench.config.optimizer import Optimizer
from trainbench.core.findings import error, warning
from trainbench.inference.quick.result import StoredCurve
from trainbench.jobs.kinds import open_job
from trainbench.jobs.lifecycle import start
from trainbench.jobs.plan import Request
from trainbench.jobs.publishing import publish as publish_job
from trainbench.report.formats import to_csv, to_html, to_junit, to_markdown
from trainbench.series.job import Series
from trainbench.series.plan import make_plan
from trainbench.series.suite import Suite
from trainbench.series.suite_summary import SUMMARY, Entry, Summary
from trainbench.series.verdict import Evidence, judge_series
from trainbench.tracking import results
from trainbench.tracking.labels import Commit, Labels
from trainbench.tracking.record import Timeline, findings_tag, publish
from trainbench.tracking.results import Published
from trainbench.tracking.store import open_store, store_uri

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
    assert "other work or size" in messages(api.compare("@last", first_large), "no_baseline")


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
    trends = [t for t in history([], last=200).trends if t.unit == "samples/s"]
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


@pytest.mark.parametrize(
    ("name", "then", "is_joined"),
    [
        ("rgat", {"revision": None}, False),
        ("llama31_8b", {"revision": None}, False),
        ("dlrm_dcnv2", {"max_epochs": None}, False),
        ("llama2_70b_lora", {"optimizer": Optimizer()}, True),
    ],
)
def test_an_official_result_of_0_2_0_is_followed_unless_its_benchmark_changed(
    name, then, is_joined
):
    config = compose([f"benchmark={name}", "procs_per_node=8", "device=cuda"])
    new = make_plan(config, findings=[], overrides=[])
    old = new.replace(format=1, config=config.replace(benchmark=config.benchmark.replace(**then)))
    line = []
    for day, plan in enumerate([old, new]):
        figure = series_figure(plan, judge_series(plan, Evidence({})))
        line.append(Measured(Published(str(day), day, {}, {}, {}, "finished"), figure))
    assert line[1].figure.is_like(line[0].figure) == is_joined
    assert len(list(_by_identity(line))) == (1 if is_joined else 2)


def test_stored_system_facts_still_open():
    assert "$NCCL_ALGO" in SystemFacts.load(STORED / "mlflow_1/system_facts.json").facts


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    """A real series of a user's script, which names no data and has no way to clear the cache."""
    project = Project(tmp_path_factory.mktemp("script"))
    project.run("launcher.clear_cache=null", "benchmark.revision=v1")
    series = Series(project.root / "out")
    series.as_record = series.record()
    return series


def night(pace=1, *findings, layers=12, status="finished", tags=None, **facts):
    return pace, findings, layers, status, tags or {}, facts


@pytest.fixture
def published(ids, script, request):
    """Publishes nights of the script as a benchmark of the test's own, and returns their ids."""
    draw, inputs = random.Random(0), script.result().inputs

    def publish_one(client, index, pace, findings, layers, status, tags, facts):
        result = simulated(draw, 3, noise=0.002, luck=0, slower=pace).result.with_findings(findings)
        result = result.replace(inputs=inputs.replace(logged={"num_layers": str(layers)}))
        own = {"kind": "series", "benchmark": request.node.name, "findings": findings_tag(findings)}
        texts = {
            "result.json": result.model_dump_json(),
            SYSTEM_FILE: SystemFacts(facts=facts).model_dump_json(),
        }
        changes = {"tags": own | {"system": facts}, "texts": texts, "status": status}
        changes["parameters"] = {"benchmark.revision": "v1"}
        return publish_night(client, script, index, result, Labels(tags=tags), **changes)

    def publish_all(*nights):
        with open_store(store_uri()) as client:
            return [publish_one(client, index, *each) for index, each in enumerate(nights)]

    return publish_all


def test_a_script_without_data_gets_no_warning_about_the_page_cache(script):
    (finding,) = (found for found in script.result().findings if found.code == "cache_clear")
    assert finding.level == "note" and codes(script.result()) == {"cache_clear"}


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ({"NCCL_ALGO": "Ring", "$NCCL_ALGO": "1"}, {"NCCL_ALGO": "Tree"}, "NCCL_ALGO"),
        ({"tags": {"cluster": "old"}}, {"tags": {"cluster": "new"}}, "tags.cluster"),
        ({"layers": 13}, {}, "num_layers"),
    ],
    ids=["system", "tag", "logged"],
)
def test_a_pool_ends_where_the_system_or_a_setting_changed(published, old, new, name):
    *earlier, b = published(*[night(1.05, **old)] * 3, night(**new), night(1.04, **new))
    found = api.compare("@last:5", b, tolerance=0.03)
    assert (found.outcome, found.baseline_runs) == ("regression", earlier[-1:])
    assert f"{earlier[-2][:8]} differs from the latest in {name}." in messages(found, "few_results")


def test_a_pool_spans_hosts_and_builds_but_hides_no_loss_of_a_recent_gain(published):
    paces = enumerate([1.05, 1.05, 1.05, 1.05, 1, 1.04])
    *earlier, b = published(*(night(p, hosts=f"n{n}", tags={"build": str(n)}) for n, p in paces))
    found = api.compare("@last:5", b, tolerance=0.03)
    assert (found.outcome, found.baseline_runs) == ("inconclusive", earlier[::-1])
    assert "worse than that of its latest result" in found.pairs[0].gate.reason


def test_an_unsound_result_is_no_baseline_does_not_pass_and_is_in_no_trend(published, request):
    resumed, replay = (warning(code, "Doubtful.") for code in ("maybe_resumed", "replay"))
    good, _, _, b, last = published(
        night(), night(2, resumed), night(2, replay), night(1.3), night(1, replay)
    )
    found = api.compare("@last", b, tolerance=0.03)
    assert (found.outcome, found.baseline_runs) == ("regression", [good])
    assert api.compare("@last", last, tolerance=0.03).outcome == "inconclusive"
    trends = history([request.node.name], last=200)
    left_out = [entry.left_out for entry in trends.trends[0].results]
    assert left_out == [None, "maybe_resumed", "replay", None, "replay"]
    assert "is not sound: replay" in messages(trends, "latest_left_out")


def test_a_history_whose_latest_results_failed_is_not_steady(published, request):
    published(*[night()] * 8, night(1, error("bad", "Bad.")), night(status="unfinished"))
    found = history([request.node.name], last=200)
    assert history_document(found).verdict == "failing"
    assert "latest 2 results" in messages(found, "latest_failed")


def test_other_work_is_not_called_a_slow_down(published, request):
    before = night(NCCL_ALGO="Ring", **{"$NCCL_ALGO": "1"})
    after = night(1.05, layers=13, NCCL_ALGO="Tree", **{"$NCCL_ALGO": "2", "$LAYERS": "3"})
    run_ids = published(*[before] * 3, *[after] * 7)
    found = history([request.node.name], last=200)
    (shift,) = found.trends[0].shifts
    assert {change.what for change in shift.changes} == {"num_layers", "NCCL_ALGO", "$LAYERS"}
    document = history_document(found)
    assert "work may have changed" in document.summary and "slower" not in document.summary
    text = to_markdown(document)
    assert [run_id in text for run_id in run_ids[:6]] == [False, False, True, True, False, True]
    assert "Of 10 results" in text and "LAYERS (a hash of its value)" in text


def test_long_values_are_shown_where_they_differ():
    row = change_row("system.serve", {"A": "x" * 200 + " --tp 2", "B": "x" * 200 + " --tp 4"})
    assert (row["A"][-6:], row["B"][-6:]) == ("--tp 2", "--tp 4")


def test_a_misspelt_filter_is_shown_the_values_in_use(ids):
    found = api.compare(
        "@last,name=lagre", history(["name=large"], last=1).trends[0].results[0].run_id
    )
    assert "name=large" in messages(found, "no_baseline")
    for misspelt, shown in [
        ("tags.release=1.2", "tags.release=it's 1.2"),
        ("tags.relaese=1.2", "tags.release"),
        ("llama_tniy", "llama_tiny"),
        ("experiment=trianbench", "trainbench"),
    ]:
        assert shown in messages(history([misspelt], last=5), "no_match")


def test_a_suite_does_not_pass_without_one_of_its_benchmarks(ids, script, tmp_path):
    shutil.copytree(script.path, tmp_path / "shell")
    Summary(series=[Entry(folder="shell"), Entry(folder="lost")]).save(tmp_path / SUMMARY)
    found = api.compare("@last", tmp_path, tolerance=0.03)
    assert (found.outcome, messages(found, "missing")) == ("regression", "B has no result of lost.")


@pytest.mark.slow
def test_each_benchmark_of_a_suite_is_gated_against_its_own_nights(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    # Whatever else this machine is running would leave real nights out of the baseline.
    monkeypatch.setattr("trainbench.compare.tracked.DISTURBED", ())
    project = Project(tmp_path, "start; sleep 0.3; finish")
    shutil.copy(project.conf / "benchmark/shell.yaml", project.conf / "benchmark/second.yaml")
    words = ["benchmark=shell,second", "procs_per_node=1", "tags.branch=main"]
    for name in "ab":
        start(Suite.draft(Request.of("run", [*words, f"out={tmp_path / name}"], [project.conf])))
    assert api.compare("@last", tmp_path / "a").lacks_baseline
    found = api.compare("@last,tags.branch=main", tmp_path / "b")
    earlier = [open_job(tmp_path / "a" / name) for name in ("shell", "second")]
    assert found.baseline_runs == [run for job in earlier for run in publish_job(job)]
    values = {pair.benchmark: pair.a_value for pair in found.pairs}
    assert values == {job.name: job.result().score_seconds for job in earlier}
    assert found.exit_code == 0


def quick_night(folder, day, pace=1, *, tokens=8, failures=None, is_overloaded=False, table=None):
    job = open_job(shutil.copytree(STORED / "quick_1", folder / str(day)))
    created = job.plan.created.replace(year=2001, month=1, day=day)
    job.plan.replace(id=uuid.uuid4().hex, created=created).save(job.plan_file)
    (curve,) = job.result().curves
    (point,) = curve.points
    times = {name: t.replace(mean=t.mean * pace) for name, t in point.measurement.times.items()}
    measured = point.measurement.replace(
        seconds=day, times=times, output_tokens=tokens, failures=failures or {}
    )
    point = point.replace(measurement=measured, is_overloaded=is_overloaded)
    StoredCurve(curve=curve.replace(points=[point], data_sha256=table)).save(
        job.path / "curves/0/curve.json"
    )
    return job.path


def test_a_quick_sweep_is_gated_and_followed(ids, tmp_path):
    def outcome(day, *pace, **changes):
        b = quick_night(tmp_path, day, *pace, **changes)
        return api.compare("@last:3", b, tolerance=0.05).outcome

    for day, pace in enumerate([1, 1.01, 0.99], start=1):
        publish_job(open_job(quick_night(tmp_path, day, pace)))
    publish_job(open_job(quick_night(tmp_path, 4, 3, failures={"it broke off": 2})))
    assert outcome(5) == "pass"
    assert outcome(6, 1.2) == outcome(7, is_overloaded=True) == "regression"
    assert outcome(8, failures={"it broke off": 1}) == "regression"
    assert outcome(9, tokens=6) == outcome(10, table="edited") == "inconclusive"
    found = history(["endpoint"], last=200)
    measures = {trend.measure for trend in found.trends}
    assert measures == {"mean latency", "mean TTFT", "mean TPOT", "throughput"}
    assert [entry.left_out for entry in found.trends[0].results] == [None, None, None, "invalid"]
    assert history_document(found).verdict == "failing"
