"""`audit` on made-up submissions of every round, and on the published one."""

import gzip
import json
import os
import shutil

import pytest
from mlperf_logging.rcp_checker.rcp_checker import check_directory
from mlperf_logging.system_desc_checker.system_desc_checker import check_system_desc
from support import ROOT
from support.submissions import (
    ROUNDS,
    SYSTEM,
    codes,
    events_of,
    official_accepts,
    official_score,
    only,
    published,
    text_of,
    write_log,
    write_power,
    write_series,
    write_set,
    write_submission,
)

from trainbench.audit import audit
from trainbench.core.errors import BadInput
from trainbench.core.files import sha256_of
from trainbench.rules import mllog, official
from trainbench.rules.mllog import read_log
from trainbench.rules.submission import judge_official
from trainbench.rules.system import check_system


def audited(path, ruleset="5.1.0", **options):
    (result,) = audit(path, ruleset, **options)
    return result


def snapshot(root):
    return {path: path.is_file() and sha256_of(path) for path in root.rglob("*")}


def test_the_published_round_matches_the_official_tools(tmp_path_factory):
    root, expected = published(tmp_path_factory)
    before = snapshot(root)
    results = audit(root)
    assert snapshot(root) == before
    assert sorted(result.path for result in results) == sorted(expected)
    for result in results:
        entry = expected[result.path]
        assert (result.benchmark, result.verdict) == (entry["benchmark"], "valid")
        assert result.raw_score_seconds == pytest.approx(entry["raw_score_seconds"], abs=1e-6)
        assert [run.log for run in result.runs if not run.compliant] == entry["noncompliant"]
        assert result.rcp.status == entry["rcp_status"]
        assert result.rcp.factor == pytest.approx(entry["rcp_factor"], rel=1e-12)
        misdeclared = entry["declared_factor"] != pytest.approx(entry["rcp_factor"])
        assert ("scaling_factor" in codes(result)) == misdeclared
    generative = [result for result in results if result.benchmark.startswith(("llama", "flux"))]
    assert sum("eval_interval" in codes(result) for result in generative) == 10


def assert_agrees(folder, ruleset, bert_train_samples=False):
    result = audited(folder, ruleset, bert_train_samples=bert_train_samples)
    passed, _, factor = check_directory(
        str(folder), "training", ruleset, False, bert_train_samples, rcp_pass="pruned_rcps"
    )
    assert (result.rcp.status == "pass") == passed
    assert result.rcp.factor == pytest.approx(factor if passed else 1)
    assert result.raw_score_seconds == pytest.approx(official_score(folder, ruleset)[0])
    return result


@pytest.mark.parametrize(("ruleset", "benchmark"), ROUNDS)
def test_every_round_agrees_with_the_official_tools(tmp_path, ruleset, benchmark):
    folder = tmp_path / benchmark
    for index in range(official.rules_of(benchmark).runs):
        write_log(folder, index, ruleset, benchmark, share=[0.93, 1.02, 0.96][index % 3])
    result = assert_agrees(folder, ruleset)
    assert all(run.compliant and run.converged for run in result.runs)
    assert codes(result) <= {"rcp_envelope", "rcp_too_fast", "rcp_missing"}


@pytest.mark.parametrize(
    ("changes", "verdict", "seconds", "code"),
    [
        ([{"status": "aborted"}], "valid", 104.5, "run_status"),
        ([{"status": "aborted"}] * 2, "invalid", 104.5, "failed_runs"),
        ([{"opt_name": "sgd"}], "valid", 105.5, "compliance"),
        ([{"opt_name": "sgd"}] * 2, "invalid", None, "failed_runs"),
        ([{"opt_name": "sgd"}, {"status": "aborted"}], "valid", 105.5, "run_status"),
        ([{"quality": 4, "status": "aborted"}], "valid", 105.5, "target_missed"),
        ([{"quality": 4, "status": "aborted"}] * 2, "invalid", None, "failed_runs"),
    ],
)
def test_compliance_decides_the_time_and_status_the_rcp(tmp_path, changes, verdict, seconds, code):
    folder = write_submission(tmp_path)
    for index, change in enumerate(changes):
        write_log(folder, index, **change)
    result = assert_agrees(folder, "5.1.0")
    assert (result.verdict, result.raw_score_seconds) == (verdict, seconds)
    assert code in codes(result)
    assert official_accepts(tmp_path, "5.1.0") == (verdict == "valid")


def test_repeated_keys_are_read_as_the_official_tools_read_them(tmp_path):
    for index in range(10):
        events = events_of(index, "5.1.0", "flux1", share=0.96 + index / 100)
        start = next(at for at, event in enumerate(events) if event[0] == "run_start")
        events.insert(start + 1, ["run_start", None, {}, events[start][3] + 2000])
        events.insert(0, ["global_batch_size", 4096, {}, events[0][3]])
        status = "success" if index else "aborted"
        events.append(["run_stop", None, {"status": status}, events[-1][3] + 7000])
        (tmp_path / f"result_{index}.txt").write_text(text_of(events))
    result = assert_agrees(tmp_path, "5.1.0")
    assert (result.raw_score_seconds, result.runs[0].converged) == (102.5, False)


def test_a_failed_gpt3_run_sorts_where_the_checker_puts_it(tmp_path):
    for index, changes in enumerate([{"status": "aborted"}, {"share": 0.7}, {"share": 1.2}]):
        write_log(tmp_path, index, "4.1.0", "gpt3", **changes)
    assert assert_agrees(tmp_path, "4.1.0").rcp.mean == 1e9


def test_stable_diffusion_converges_at_the_first_checkpoint_that_passes_both_metrics(tmp_path):
    for index in range(10):
        events = events_of(index, "5.0.0", "stable_diffusion")
        point = events[-2][2]["samples_count"]
        for metric, score in {"FID": 70, "CLIP": 0.3}.items():
            late = {"samples_count": point + 512_000, "metric": metric}
            events.insert(-1, ["eval_accuracy", score, late, events[-1][3]])
        (tmp_path / f"result_{index}.txt").write_text(text_of(events))
    assert assert_agrees(tmp_path, "5.0.0").rcp.mean == point


def test_bert_may_count_in_train_samples(tmp_path):
    folder = write_submission(tmp_path, "5.0.0", "bert", share=0.1, train_samples=3_000_000)
    assert "--bert-train-samples" in only(audited(folder, "5.0.0"), "rcp_unit").message
    assert assert_agrees(folder, "5.0.0", bert_train_samples=True).verdict == "valid"
    (tmp_path / "package_checker_params").write_text("rcp_bert_train_samples\n")
    assert audited(folder, "5.0.0").verdict == "valid"


def test_a_bypassed_rcp_failure_is_provisional(tmp_path):
    folder = write_submission(tmp_path, share=0.5)
    assert audited(tmp_path).verdict == "invalid"
    (folder.parent / "package_checker_params").write_text("rcp-bypass")
    result = audited(tmp_path)
    assert (result.verdict, result.rcp.status) == ("provisional", "fail")


def test_a_batch_size_above_the_table_is_provisional(tmp_path):
    result = audited(write_set(tmp_path, global_batch_size=4096))
    assert (result.verdict, result.rcp.status) == ("provisional", "missing")


def test_the_open_division_has_no_rcp_or_seed_check_and_is_warned_of_a_missed_target(tmp_path):
    write_set(tmp_path, benchmark="rgat", share=0.2, submission_division="open", seed=1)
    write_log(tmp_path, 3, "5.1.0", "rgat", submission_division="open", quality=0.5)
    result = audited(tmp_path)
    assert (result.verdict, result.division, result.rcp.status) == (
        "provisional",
        "open",
        "not_applicable",
    )
    assert only(result, "target_missed").file == only(result, "short_time").file == "result_3.txt"
    assert not {"seed", "rcp_too_fast"} & {finding.code for finding in result.findings}


def test_the_system_description_decides_the_division(tmp_path):
    write_submission(tmp_path, benchmark="rgat", share=0.2, submission_division="open")
    result = audited(tmp_path)
    assert (result.rcp.status, "division" in codes(result)) == ("fail", True)


@pytest.mark.parametrize("seed", [0, "soon", None])
def test_a_repeated_or_odd_seed_is_an_error_unless_bypassed(tmp_path, seed):
    folder = write_submission(tmp_path)
    write_log(folder, 4, seed=seed)
    assert only(audited(folder), "seed").file == "result_4.txt"
    assert (audited(folder).verdict, official_accepts(tmp_path, "5.1.0")) == ("invalid", False)
    (folder / "package_checker_params").write_text("seed-checker-bypass")
    assert audited(folder).verdict == "valid"


def test_extra_runs_are_taken_in_launch_order_whatever_their_names(tmp_path):
    for index, (name, seconds) in enumerate(zip("cebad", [10, 20, 30, 400, 500], strict=True)):
        path = write_log(tmp_path, index, "5.1.0", "llama31_405b", seconds=seconds)
        path.rename(tmp_path / f"{name}.log")
    result = audited(tmp_path)
    assert [run.log[0] for run in result.runs] == list("cebad")
    assert (result.verdict, result.raw_score_seconds) == ("valid", 30)


def test_judging_keeps_the_given_order_and_waits_for_planned_runs(tmp_path):
    paths = [write_log(tmp_path, index, "5.1.0", "llama31_405b") for index in (2, 0, 1)]
    logs = [(path.name, read_log(path)) for path in paths]
    table = official.table_of("5.1.0", "llama31_405b")
    result = judge_official(logs, "llama31_405b", "5.1.0", table, planned=5)
    assert [run.seed for run in result.runs] == [2, 0, 1]
    assert (result.verdict, result.raw_score_seconds) == ("provisional", 101)


def test_a_partial_set_and_a_single_log_say_what_they_need(tmp_path):
    write_set(tmp_path, runs=4)
    result = audited(tmp_path)
    assert (result.verdict, result.raw_score_seconds) == ("provisional", 101.5)
    assert "6 more" in only(result, "run_count").message
    single = audited(tmp_path / "result_2.txt")
    assert (single.verdict, single.path, single.runs[0].seconds) == ("provisional", ".", 102)


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:-30], lambda text: b"", lambda text: bytes(range(256)) * 9],
    ids=["truncated", "empty", "foreign"],
)
def test_a_damaged_file_is_named_and_counts_as_a_failed_run(tmp_path, damage):
    path = write_set(tmp_path) / "result_0.txt"
    path.write_bytes(damage(path.read_bytes()))
    result = audited(tmp_path)
    assert (result.verdict, result.raw_score_seconds) == ("valid", 105.5)
    assert {finding.file for finding in result.findings} == {"result_0.txt"}
    assert codes(result) & {"unreadable", "not_a_log"}


def test_other_files_beside_a_whole_set_are_named_and_change_nothing(tmp_path):
    write_set(tmp_path)
    shutil.copy(tmp_path / "result_0.txt", tmp_path / "slurm-1.out")
    (tmp_path / "result_10.txt").touch()
    (tmp_path / "result_11.txt").symlink_to("nowhere")
    (tmp_path / os.fsdecode(b"caf\xe9")).touch()
    (tmp_path / "again").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "result_12.txt")
    result = audited(tmp_path)
    assert (result.verdict, result.raw_score_seconds, len(result.runs)) == ("valid", 104.5, 10)
    assert [finding.code for finding in result.findings] == ["not_a_log"] * 5
    assert "caf?" in result.model_dump_json()


def test_decorated_and_zipped_logs_give_the_same_result(tmp_path):
    clean = audited(write_set(tmp_path, share=0.96))
    for path in tmp_path.iterdir():
        lines = [b"\x1b[32m 0: " + line + b"\x1b[0m\r\n" for line in path.read_bytes().splitlines()]
        path.with_suffix(".txt.gz").write_bytes(gzip.compress(b"".join(lines)))
        path.unlink()
    assert audited(tmp_path).model_dump_json().replace(".gz", "") == clean.model_dump_json()


@pytest.mark.parametrize("value", [None, "x", [1], {"a": 1}, float("nan"), 10**400, -5, 0, True])
def test_no_value_crashes_the_audit(tmp_path, value):
    write_set(tmp_path, "5.1.0", "llama31_405b")
    events = events_of(0, "5.1.0", "llama31_405b")
    for index, (key, _, metadata, time_ms) in enumerate(events):
        for changed in (
            [key, value, metadata],
            [key, events[index][1], dict.fromkeys(metadata, value)],
        ):
            text = text_of([*events[:index], [*changed, time_ms], *events[index + 1 :]])
            (tmp_path / "result_0.txt").write_text(text)
            assert json.loads(audited(tmp_path).model_dump_json())["raw_score_seconds"] in (
                101,
                102,
            )


def test_each_log_is_read_once(tmp_path, monkeypatch):
    folder = write_submission(tmp_path, benchmark="retinanet")
    write_submission(tmp_path)
    for index in range(5):
        write_power(folder, index)
    opened = []
    monkeypatch.setattr(mllog, "read_log", lambda *a: opened.append(a[0]) or read_log(*a))
    audit(tmp_path)
    assert sorted(opened) == sorted(tmp_path.rglob("*.txt"))


def test_the_ruleset_is_inferred_only_where_it_is_certain(tmp_path):
    write_submission(tmp_path / "A")
    with pytest.raises(BadInput, match=r"5\.1\.0, 6\.0\.0, 6\.1\.0.*--ruleset"):
        audit(tmp_path)
    write_submission(tmp_path / "B", benchmark="retinanet")
    assert [result.ruleset for result in audit(tmp_path)] == ["5.1.0"] * 2
    write_submission(tmp_path / "C", "6.1.0", "dlrmv4")
    with pytest.raises(BadInput, match="one round at a time"):
        audit(tmp_path)
    assert audited(tmp_path / "C", None).ruleset == "6.1.0"
    assert "is in 6.1.0" in only(audited(tmp_path / "C"), "ruleset").message


def test_loose_logs_are_grouped_by_benchmark_and_a_submitted_set_is_not(tmp_path):
    write_set(tmp_path, benchmark="retinanet")
    write_log(tmp_path, 5)
    assert only(audited(tmp_path), "mixed_benchmarks").file == "result_5.txt"
    for path in list(tmp_path.iterdir()):
        path.rename(path.with_suffix(".log"))
    verdicts = {result.benchmark: result.verdict for result in audit(tmp_path, "5.1.0")}
    assert verdicts == {"retinanet": "valid", "llama31_8b": "provisional"}


def test_an_unknown_benchmark_gets_the_common_checks(tmp_path):
    write_set(tmp_path, runs=5, submission_benchmark="llama_tiny")
    write_log(tmp_path, 0, submission_benchmark="llama_tiny", train_samples="")
    result = audited(tmp_path, None)
    assert (result.benchmark, result.verdict) == ("llama_tiny", "provisional")
    assert result.raw_score_seconds == 103
    assert codes(result) == {"unknown_benchmark", "compliance", "failed_run"}


def test_a_series_is_judged_by_its_plan_and_its_attempts_are_no_set(tmp_path):
    folder = write_series(tmp_path / "study" / "one")
    before = snapshot(tmp_path)
    result = audited(tmp_path, None)
    assert result == folder.result().replace(path="study/one")
    assert (result.benchmark, result.verdict, result.score_seconds) == ("llama_tiny", "valid", 101)
    assert snapshot(tmp_path) == before
    folder.plan_file.write_text("{}")
    assert "plan.json" in only(audited(tmp_path, None), "unreadable").message


def edited(folder, index, change):
    events = events_of(index)
    change(events)
    (folder / f"result_{index}.txt").write_text(text_of(events))


def test_a_suite_names_a_series_whose_folder_was_deleted(tmp_path):
    summary = json.loads((ROOT / "tests/stored/format_1/suite.json").read_text())
    summary["series"] = [summary["series"][0] | {"folder": name} for name in ("kept", "deleted")]
    (tmp_path / "suite.json").write_text(json.dumps(summary))
    shutil.copytree(ROOT / "tests/stored/format_1/series", tmp_path / "kept")
    kept, deleted = audit(tmp_path)
    assert (kept.path, deleted.path, deleted.verdict) == ("kept", "deleted", "invalid")
    assert [finding.code for finding in deleted.findings] == ["missing_series"]


def test_warnings_beyond_the_official_checker(tmp_path):
    def set_back(events):
        events[-3][3] -= 5000

    def evaluate_rarely(events):
        for event in events:
            if event[0] == "eval_accuracy":
                event[2]["samples_count"] *= 2

    folder = write_submission(tmp_path)
    edited(folder, 1, set_back)
    edited(folder, 2, evaluate_rarely)
    edited(folder, 3, lambda events: events.insert(-1, events.pop()))
    edited(folder, 4, lambda events: events.pop(-5))
    (folder / "result_6.txt").write_text(text_of(events_of(5, seed=66)))
    (folder / "scaling.json").write_text('{"scaling_factor": 0.9}')
    result = audited(tmp_path)
    assert {finding.code: finding.file for finding in result.findings} == {
        "time_backwards": "result_1.txt",
        "eval_interval": "result_2.txt",
        "target_missed": "result_3.txt",
        "short_time": "result_3.txt",
        "eval_schedule": "result_4.txt",
        "duplicate_log": "result_6.txt",
        "mixed_runs": None,
        "scaling_factor": "scaling.json",
    }
    assert result.verdict == "provisional"
    assert official_accepts(tmp_path, "5.1.0")


def test_a_run_that_stops_before_it_starts_has_no_time(tmp_path):
    write_log(write_set(tmp_path), 0, seconds=-50)
    result = audited(tmp_path)
    assert (result.raw_score_seconds, "time_backwards" in codes(result)) == (105.5, True)


@pytest.mark.parametrize(
    ("stray", "problem"),
    [
        ({"submission_platform": "other"}, "name the systems"),
        ({"global_batch_size": 64}, "have the global batch sizes"),
        (None, "the same run more than once"),
    ],
)
def test_a_stray_log_makes_an_open_set_provisional(tmp_path, stray, problem):
    for index in range(10):
        write_log(tmp_path, index, submission_division="open")
    assert audited(tmp_path).verdict == "valid"
    if stray:
        write_log(tmp_path, 3, submission_division="open", **stray)
    else:
        shutil.copy(tmp_path / "result_0.txt", tmp_path / "result_3.txt")
    result = audited(tmp_path)
    assert result.verdict == "provisional" and problem in result.findings[-1].message


def test_logs_that_stand_in_two_sets_are_named(tmp_path):
    shutil.copytree(write_set(tmp_path / "a"), tmp_path / "b")
    first, second = audit(tmp_path, "5.1.0")
    assert (codes(first), codes(second)) == (set(), {"duplicate_log"})
    assert "a/result_0.txt" in second.findings[0].message


def test_system_descriptions_are_judged_as_by_the_official_checker(tmp_path):
    lacking = [{k: v for k, v in SYSTEM.items() if k != field} for field in SYSTEM]
    numeric = [SYSTEM | {field: 1} for field in SYSTEM]
    for described in (SYSTEM, SYSTEM | {"status": "available"}, *lacking, *numeric):
        (tmp_path / "box.json").write_text(json.dumps(described))
        try:
            accepted = check_system_desc(tmp_path / "box.json", "training", "5.1.0")[0]
        except TypeError:
            accepted = False
        levels = {finding.level for finding in check_system(described, "5.1.0", "box.json")}
        assert ("error" not in levels) == accepted, described


@pytest.mark.parametrize("text", [None, "", "[]", "{", "[" * 9999, " " * 2**19, "{}"], ids=range(7))
def test_an_unusable_system_description_makes_the_result_invalid(tmp_path, text):
    folder, path = write_submission(tmp_path), tmp_path / "systems" / "box.json"
    path.unlink() if text is None else path.write_text(text)
    result = audited(folder)
    assert (result.verdict, result.raw_score_seconds) == ("invalid", 104.5)
    assert (folder / only(result, "system").file).resolve() == path


def test_energy_equals_the_official_summarizers(tmp_path):
    folder = write_submission(tmp_path, share=0.96)
    for index in range(10):
        write_power(folder, index)
    result = audited(tmp_path)
    assert official_accepts(tmp_path, "5.1.0")
    assert result.rcp.factor > 1
    assert result.energy_joules == pytest.approx(official_score(folder, "5.1.0")[1])
    assert result.runs[0].energy_joules == pytest.approx((0.8 * 1.75 * 3000 + 100) * 100)


def test_faulty_power_logs_leave_no_energy_and_two_make_the_result_invalid(tmp_path):
    folder = write_submission(tmp_path)
    for index in range(10):
        write_power(folder, index, nodes=1 if index == 4 else 2)
    result = audited(tmp_path)
    assert (result.verdict, result.energy_joules) == ("valid", None)
    assert only(result, "power").file == "power/result_4"
    (folder / "power" / "result_5" / "node_1.txt").write_text("")
    assert audited(tmp_path).verdict == "invalid"
