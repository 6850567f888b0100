"""`compare` on studies, network sweeps and groups, made from the stored samples."""

import json
import shutil
import uuid

import pytest
from support import ROOT

from trainbench import api
from trainbench.compare.document import comparison_document
from trainbench.inference.result import load_result
from trainbench.jobs import kinds
from trainbench.jobs.job import Job
from trainbench.jobs.plan import Origin
from trainbench.tracking.record import Record

STORED = ROOT / "tests/stored"


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def study(kind, folder, slowdown=1.0):
    """Another run of the stored study, which takes `slowdown` times as long at every point."""

    def slow_down(point):
        for row in point["rows"]:
            row["busbw_bytes_per_s"] /= slowdown
        if profile := point["profile"]:
            # The stored step times are too noisy for any gate.
            profile["blocks"] = [slowdown * step for step in (0.100, 0.101, 0.099, 0.100)]
            profile["evaluation"] = 0.1 * slowdown

    shutil.copytree(STORED / "study_1" / kind, folder)
    edit(folder / "study.json", lambda plan: plan.update(id=uuid.uuid4().hex))
    for point in folder.glob("points/*/point.json"):
        edit(point, slow_down)
    return folder


def repeats(parent, slowdown, kind="net"):
    for index, noise in enumerate((0.999, 1, 1.001)):
        study(kind, parent / str(index), slowdown * noise)
    return parent


def messages(comparison, code):
    findings = [*comparison.findings, *(f for pair in comparison.pairs for f in pair.findings)]
    return [finding.message for finding in findings if finding.code == code]


@pytest.mark.parametrize(("slowdown", "outcome"), [(1.0, "pass"), (1.2, "regression")])
def test_scaling_studies_are_compared_by_throughput_at_each_point(tmp_path, slowdown, outcome):
    a, b = repeats(tmp_path / "a", 1, "scale"), repeats(tmp_path / "b", slowdown, "scale")
    # The steps of one launch say nothing about the variation between launches.
    assert api.compare(a / "0", b / "0", tolerance=0.03).outcome == "inconclusive"
    found = api.compare(a, b, tolerance=0.03)
    assert [pair.benchmark for pair in found.pairs] == ["nodes=1", "nodes=2", "nodes=4"]
    assert [pair.ratio.value for pair in found.pairs] == pytest.approx([slowdown] * 3)
    assert found.outcome == outcome and found.geometric_mean.value == pytest.approx(slowdown)


def test_a_copy_of_a_study_does_not_pass(tmp_path):
    a = study("scale", tmp_path / "a")
    found = api.compare(a, shutil.copytree(a, tmp_path / "b"), tolerance=0.03)
    assert found.outcome == "inconclusive" and messages(found, "same_runs")


@pytest.mark.parametrize("slowdown", [0.5, 2])
def test_throughputs_of_different_work_decide_nothing(tmp_path, slowdown):
    def double_the_batch(plan):
        for point in plan["points"]:
            point["config"]["benchmark"]["global_batch_size"] *= 2

    b = study("scale", tmp_path / "b", slowdown * 2)
    edit(b / "study.json", double_the_batch)
    found = api.compare(study("scale", tmp_path / "a"), b, tolerance=0.03)
    assert found.outcome == "inconclusive" and found.geometric_mean is None
    assert "global_batch_size (32 / 64)" in found.pairs[0].gate.reason


def test_points_are_matched_by_their_values_and_the_others_are_named(tmp_path):
    def other_points(plan):
        for point, nodes in zip(plan["points"], "218", strict=True):
            point["values"] = {"nodes": nodes}

    b = study("scale", tmp_path / "b")
    edit(b / "study.json", other_points)
    found = api.compare(study("scale", tmp_path / "a"), b, tolerance=0.03)
    assert [(pair.benchmark, pair.ratio.value) for pair in found.pairs] == [
        ("nodes=1", 1),
        ("nodes=2", 1),
    ]
    assert ("nodes", "1", "2") in [(c.what, c.a, c.b) for c in found.pairs[0].changes]
    assert messages(found, "not_measured") == ["B did not measure nodes=4."]
    assert messages(found, "missing") == ["A has no result of nodes=8."]
    assert found.outcome == "inconclusive"


@pytest.mark.parametrize("kind", ["scale", "net"])
def test_a_point_that_fails_only_in_b_is_a_regression(tmp_path, kind):
    a, b = study(kind, tmp_path / "a"), study(kind, tmp_path / "b")
    failure = {"message": "Out of memory.", "exit_code": 3}
    edit(b / "points/1/point.json", lambda point: point.update(done=False, failure=failure))
    found = api.compare(a, b, tolerance=0.03)
    assert found.outcome == "regression" and "Out of memory." in messages(found, "left_out")[0]
    assert api.compare(a, b).exit_code == 1 and api.compare(b, a).exit_code == 0

    edit(b / "points/1/point.json", lambda point: point.update(failure=None))
    with pytest.raises(api.BadInput, match="is unfinished"):
        api.compare(a, b, tolerance=0.03)


@pytest.mark.parametrize("slowdown", [0.5, 2])
def test_single_network_sweeps_have_ratios_but_no_decision(tmp_path, slowdown):
    a, b = study("net", tmp_path / "a"), study("net", tmp_path / "b", slowdown)
    found = api.compare(a, b, tolerance=0.03)
    assert [(pair.benchmark, pair.measure, pair.ratio.value) for pair in found.pairs] == [
        (f"nodes={nodes}: all_reduce 4 MiB", "busbw", pytest.approx(slowdown)) for nodes in (2, 4)
    ]
    assert found.outcome == "inconclusive"
    document = comparison_document(found)
    assert "and 1 more: One measurement has no interval" in document.summary
    assert [finding.code for finding in document.all_findings].count("no_interval") == 1


def test_repeats_of_a_network_sweep_can_be_gated(tmp_path):
    a, same = repeats(tmp_path / "a", 1), repeats(tmp_path / "same", 1)
    assert api.compare(a, same, tolerance=0.03).outcome == "pass"
    assert api.compare(a, repeats(tmp_path / "slow", 1.1), tolerance=0.03).outcome == "regression"
    edit(same / "2/points/0/point.json", lambda point: point["rows"][0].update(wrong=1))
    assert api.compare(a, same, tolerance=0.03).outcome == "regression"


def test_jobs_of_different_kinds_are_refused():
    with pytest.raises(api.BadInput, match="one is of a network sweep and one of a scaling study"):
        api.compare(STORED / "study_1/net", STORED / "study_1/scale")


def test_points_that_trained_to_the_target_are_compared_as_series(tmp_path):
    def one_full_point(plan):
        plan["scale"]["quick"], plan["points"] = False, plan["points"][:1]

    for name in "ab":
        edit(study("scale", tmp_path / name) / "study.json", one_full_point)
        shutil.copytree(STORED / "format_1/series", tmp_path / name / "points/0/series")
    (pair,) = api.compare(tmp_path / "a", tmp_path / "b").pairs
    assert (pair.benchmark, pair.measure, pair.ratio.value) == ("nodes=1", "time to train", 1)

    (pair,) = api.compare(tmp_path / "a", study("scale", tmp_path / "quick"), tolerance=0.03).pairs
    assert pair.measure == "throughput" and "a few steps / whole runs" in pair.gate.reason


def inference_group(parent, rates):
    for duration, rate in rates.items():
        folder = shutil.copytree(STORED / "inference_1", parent / f"duration_s={duration}")
        result = load_result(folder)
        result.replace(
            metric=result.metric.replace(value=rate),
            config=result.config.replace(duration_s=duration),
        ).save(folder / "result.json")
    return parent


def test_groups_of_inference_benchmarks_are_compared_member_by_member(tmp_path):
    a = inference_group(tmp_path / "a", {1: 100, 2: 100, 3: 100})
    found = api.compare(a, inference_group(tmp_path / "b", {1: 100, 2: 50}))
    ratios = {pair.benchmark: pair.ratio.value for pair in found.pairs}
    assert ratios == {"duration_s=1": 1, "duration_s=2": 2}
    assert messages(found, "missing") == ["B has no result of duration_s=3."]
    assert found.exit_code == 1


def test_an_inference_repeat_that_was_interrupted_is_refused_and_is_no_regression(tmp_path):
    for name in ("a/1", "a/2", "b/1", "b/2"):
        shutil.copytree(STORED / "inference_1", tmp_path / name)
    stop = {"level": "error", "code": "unfinished", "message": "Interrupted from the keyboard."}
    stopped = {"verdict": "invalid", "metric": None, "findings": [stop]}
    edit(tmp_path / "b/2/result.json", lambda result: result.update(stopped))
    with pytest.raises(api.BadInput, match="b/2 is unfinished"):
        api.compare(tmp_path / "a", tmp_path / "b", tolerance=0.03)


def test_sweeps_are_matched_by_name_whatever_the_order_of_their_members(tmp_path):
    for side, rates in (("a", {1: 100, 2: 200}), ("b", {2: 100, 1: 100})):
        folder = inference_group(tmp_path / side, rates)
        names = [f"{number}-duration_s={key}" for number, key in enumerate(rates, start=1)]
        for name in names:
            (folder / name[2:]).rename(folder / name)
        (folder / "sweep.json").write_text(json.dumps({"members": [*names, "3-deleted"]}))
    found = api.compare(tmp_path / "a", tmp_path / "b")
    ratios = {pair.benchmark: pair.ratio.value for pair in found.pairs}
    assert ratios == {"duration_s=1": 1, "duration_s=2": 2}
    assert messages(found, "left_out") == ["deleted has no result. Its folder is missing."] * 2


def test_rcp_generations_are_compared_at_each_batch_size(tmp_path):
    for side, members in (("a", ["8", "16"]), ("b", ["8", "32"])):
        for name in members:
            shutil.copytree(STORED / "format_1/series", tmp_path / side / name)
        plan = {"members": members, "subject": "any", "base": None, "replaces": False}
        (tmp_path / side / "generation.json").write_text(json.dumps(plan))
    found = api.compare(tmp_path / "a", tmp_path / "b")
    assert [(pair.benchmark, pair.measure) for pair in found.pairs] == [("8", "time to train")]
    assert messages(found, "missing") == ["B has no result of 16.", "A has no result of 32."]


class DiskPlan(Origin):
    block: int
    metrics: dict[str, float]


class Disk(Job[DiskPlan]):
    """A kind of job that `compare` knows nothing about, with only what reading it takes."""

    kind, plan_name, plan_type, total = "disk", "disk.json", DiskPlan, 1
    draft = run_unit = result = document = None

    def remaining(self):
        return []

    def record(self):
        plan = self.plan
        return Record(plan.id, "disk", parameters={"block": plan.block}, metrics=plan.metrics)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setattr(kinds, "plugins", lambda group: {"disk": f"{__name__}:Disk"})

    def three_repeats(name, block=4096, **metrics):
        for index, noise in enumerate((0.999, 1, 1.001)):
            (folder := tmp_path / name / str(index)).mkdir(parents=True)
            values = {key: value * noise for key, value in metrics.items()}
            DiskPlan(block=block, metrics=values).save(folder / "disk.json")
        return tmp_path / name

    return three_repeats


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({}, "pass"),
        ({"bytes_per_s": 200, "seek_seconds": 1}, "pass"),
        ({"bytes_per_s": 50}, "regression"),
        ({"seek_seconds": 4}, "regression"),
        ({"seek_seconds": 0}, "inconclusive"),
        ({"block": 512}, "inconclusive"),
    ],
)
def test_a_plug_in_is_compared_by_the_metrics_of_its_record(disk, changes, outcome):
    metrics = {"bytes_per_s": 100, "seek_seconds": 2}
    a, b = disk("a", **metrics), disk("b", **metrics | changes)
    assert api.compare(a, b, tolerance=0.03).outcome == outcome
    assert api.compare(a / "0", b / "0", tolerance=0.03).outcome == "inconclusive"


def test_a_metric_whose_direction_is_unknown_decides_nothing(disk):
    found = api.compare(disk("a", score=1), disk("b", score=2), tolerance=0.03)
    assert found.outcome == "inconclusive" and found.pairs[0].ratio.value == pytest.approx(2)
    assert "B is slower" not in str(comparison_document(found).sections)
