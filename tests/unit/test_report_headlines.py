"""No headline says more than the data, and no report leaves a result out."""

import re
import shutil
from pathlib import Path

import pytest
from support import stored_result
from support.submissions import write_series

from trainbench.audit.document import audit_document
from trainbench.audit.overview import write_report_of
from trainbench.core.findings import warning
from trainbench.report.document import Document
from trainbench.scaling.document import study_document
from trainbench.scaling.plots import drawings
from trainbench.scaling.point import with_speedups
from trainbench.series.display import Observer, overall_line
from trainbench.series.job import Series
from trainbench.series.suite_summary import Entry, Summary

STORED = Path(__file__).parents[1] / "stored"
STRAGGLER = warning("straggler", "Rank 1 takes 40% longer.")


def report(*arguments, **options):
    return write_report_of(*arguments, **options)[0]


@pytest.fixture(autouse=True)
def no_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/none.db")


def header_of(html):
    """Its tone and its text."""
    tone, inner = re.search(r'<header class="(\w+)">(.*)</header>', html, re.DOTALL).groups()
    return tone, " ".join(re.sub("<[^>]*>", "", inner).split())


def study_of(points, findings=()):
    uncompared = {"baseline": None, "speedup": None, "efficiency": None}
    points = with_speedups([point.replace(**uncompared) for point in points])
    stored = stored_result(STORED / "study_1/scale")
    return stored.replace(points=points, findings=list(findings), forecasts=[])


@pytest.mark.parametrize(
    ("code", "tone"), [("after_run", "valid"), ("throttled", "warning"), ("any_new_one", "warning")]
)
def test_only_a_harmless_warning_leaves_a_verdict_green(code, tone):
    findings = [warning(code, "Something happened.")]
    assert Document("It", "valid", findings=findings).headline.tone == tone
    assert Document("It", "invalid", findings=findings).headline.tone == "invalid"
    result = Series(STORED / "format_1/series").result().replace(verdict="valid", findings=findings)
    (table,) = audit_document(STORED, [result]).sections["Results"]
    assert table.rows[0]["Verdict"].tone == tone


def test_a_warning_stands_in_the_header_of_a_series_and_of_its_parent(tmp_path):
    for name in ("one", "two"):
        write_series(tmp_path / name)
    assert header_of(report(tmp_path / "one").read_text())[0] == "valid"
    write_series(tmp_path / "three", findings=[STRAGGLER])
    for path in (tmp_path / "three", tmp_path):
        tone, text = header_of(report(path).read_text())
        assert tone == "warning" and "valid with warnings" in text and STRAGGLER.message in text


def test_a_study_of_one_point_claims_no_efficiency():
    point = stored_result(STORED / "study_1/scale").points[-1].replace(status="valid")
    study = study_of([point], [STRAGGLER])
    page = study_document(study)
    assert (study.points[0].efficiency, study.points[0].speedup) == (None, None)
    assert "efficiency" not in page.score and page.headline[1] == "warning"
    assert [name for name, _ in drawings(study)] == ["split"]


def test_points_of_one_size_are_not_headed_by_the_baseline_against_itself():
    point = stored_result(STORED / "study_1/scale").points[-1]
    slower = point.replace(name="slower", samples_per_s=point.samples_per_s / 2)
    assert study_document(study_of([point, slower])).score == "0.50 times the baseline's speed"


def test_a_sweep_is_green_only_without_warnings():
    sweep = stored_result(STORED / "study_1/net")
    assert study_document(sweep.replace(findings=[])).headline == ("complete", "valid")
    changed = sweep.replace(findings=[warning("system_changed", "Another driver.")])
    assert study_document(changed).headline == ("complete with warnings", "warning")


def test_a_parent_folder_reports_every_kind_of_result_under_it(tmp_path):
    parent = tmp_path / "results"
    samples = {"sweep": "study_1/net", "deep/study": "study_1/scale", "serving": "inference_1"}
    for name, sample in samples.items():
        shutil.copytree(STORED / sample, parent / name)
    html = report(parent).read_text()
    assert "of 3 results valid" in html and header_of(html)[0] != "valid"
    assert all(text in html for text in (*samples, "n3 is slow", "The run was shortened"))

    write_series(parent / "suite" / "first")
    entries = [Entry(folder="first"), Entry(folder="second", exit_code=3, problem="No nodes.")]
    Summary(series=entries).save(parent / "suite" / "suite.json")
    shutil.copytree(STORED / "inference_1", parent / "unfinished")
    (parent / "unfinished" / "result.json").unlink()
    shutil.copytree(STORED / "study_1/net", parent / "mlartifacts" / "published")
    html = report(parent).read_text()
    assert "of 6 results valid" in html and "No nodes." in html and "it is unfinished" in html


def test_a_parent_of_one_sweep_gives_its_report(tmp_path):
    shutil.copytree(STORED / "study_1/net", tmp_path / "sweep")
    assert "Network sweep" in header_of(report(tmp_path).read_text())[1]


@pytest.mark.parametrize(("planned", "has_margin"), [(1, False), (2, False), (3, True)])
def test_progress_gives_an_rcp_margin_only_if_the_summary_will(tmp_path, planned, has_margin):
    path = shutil.copytree(STORED / "format_1/series", tmp_path / "series")
    plan = Series(path).plan
    plan.replace(seeds=plan.seeds[:planned]).save(path / "plan.json")
    final = Observer(Series(path)).progress()
    assert final.rcp_margin == final.result.rcp.margin
    assert (final.rcp_margin is not None) == has_margin
    for run in (1, 2):
        (path / f"result_{run}.txt").unlink()
        shutil.rmtree(path / "attempts" / f"{run}.1")
    assert ("RCP margin" in overall_line(Observer(Series(path)).progress())) == has_margin
