"""`infer rank` on reports in the format of MLCommons' endpoints tool. The figures are made up."""

import json
from pathlib import Path

import pytest
import yaml

from trainbench.core.errors import BadInput
from trainbench.inference import questions

STORED = Path(__file__).parents[1] / "stored"


def series(p90_ms):
    shares = {"99.9": 4, "99.0": 3, "95.0": 2, "90.0": 1, "50.0": 0.5}
    return {"total": 1, "percentiles": {rank: p90_ms * 1e6 * x for rank, x in shares.items()}}


def report(folder, users=8, requests=1000, tpot_ms=10, tokens=200, params=(), data=(), **fields):
    """A report of 100 seconds, as the tool writes it."""
    summary = {
        "version": "0.1.0",
        "n_samples_issued": requests,
        "n_samples_completed": requests,
        "n_samples_failed": 0,
        "duration_ns": 100 * 10**9,
        "state": "complete",
        "complete": True,
        "ttft": series(300),
        "tpot": series(tpot_ms) if tpot_ms else {},
        "latency": series(2000),
        "output_sequence_lengths": {"total": requests * tokens, "avg": tokens},
    }
    config = {
        "name": "benchmark",
        "model_params": {"name": "org/Model-8B", "temperature": 0.0, **dict(params)},
        "datasets": [
            {"name": "mine", "type": "performance", "path": f"/{folder.name}/a.jsonl"} | dict(data),
            {"name": "quiz", "type": "accuracy"},
        ],
        "settings": {"load_pattern": {"type": "concurrency", "target_concurrency": users}},
    }
    (folder / "performance").mkdir(parents=True)
    (folder / "performance/result_summary.json").write_text(json.dumps(summary | fields))
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def submit(root, system, users, model="model-8b", **figures):
    """A point as it is published. Each submitter names the weights and the data differently."""
    folder = root / f"Org/1.0.0.{model}.data.1/results/{system}/{model}/r{users}"
    report(folder, users, params={"name": f"/{system}"}, data={"path": system}, **figures)
    (folder / "performance/result_summary.json").rename(folder / "result_summary.json")
    (folder / "point.yaml").write_text(f"division: Standardized\nmodel_name: {model}\n")
    described = {"system_category": "datacenter", "system_availability_status": "Available"}
    (folder / "system_desc.json").write_text(json.dumps(described))
    scores = {"accuracy_scores": [{"dataset_name": "quiz", "score": 81.153}]}
    (folder / "accuracy_results.json").write_text(json.dumps(scores))


@pytest.fixture
def rank(tmp_path, capsys):
    def run(*words, prices=None, folders=(tmp_path,)):
        if prices:
            (tmp_path / "prices.csv").write_text(f"name,hourly\n{prices}")
        questions.rank(folders, words, prices and tmp_path / "prices.csv", None, as_json=True)
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def published(tmp_path):
    for users, requests, tpot_ms in ((8, 1000, 10), (64, 4000, 20), (512, 9000, 70)):
        submit(tmp_path, "Big (8 GPUs)", users, requests=requests, tpot_ms=tpot_ms)
    for users, requests, tpot_ms in ((8, 500, 25), (64, 1000, 90)):
        submit(tmp_path, "Small", users, requests=requests, tpot_ms=tpot_ms)


def test_reports_are_priced_as_our_own_results_are(tmp_path, rank):
    report(tmp_path / "slow")
    report(tmp_path / "fast", requests=2000, params={"temperature": 0})
    assert [row["name"] for row in rank()] == ["fast concurrency=8", "slow concurrency=8"]
    first, second = rank("price.target_qps=25", prices="slow,3.6\nfast,36")
    assert (first["requests_per_s"], first["tokens_per_s"], first["replicas"]) == (10, 2000, 3)
    assert (first["p90_ttft_ms"], first["p90_tpot_ms"]) == (300, 10)
    assert first["per_1000_requests"] == pytest.approx(0.1)
    assert first["per_million_tokens"] == pytest.approx(0.5)
    assert second["per_1000_requests"] == pytest.approx(0.5)


def test_the_tools_own_rates_are_used_without_the_failed_requests(tmp_path, rank):
    report(tmp_path / "a", qps=12, tps=1800, n_samples_failed=250)
    (row,) = rank()
    assert (row["requests_per_s"], row["tokens_per_s"]) == (9, 1800)
    assert row["verdict"] == "complete, 25% failed"


def test_an_slo_picks_the_best_point_of_each_system(published, rank):
    rows = rank("limit.tpot_ms=25", prices="Big (8 GPUs),80\nSmall,5")
    assert [(row["name"], row["requests_per_s"]) for row in rows] == [
        ("Small concurrency=8", 5),
        ("Big (8 GPUs) concurrency=64", 40),
    ]
    assert (rows[0]["accuracy"], rows[0]["availability"]) == ("quiz 81.15", "available")


def test_a_system_without_a_point_in_the_slo_comes_last(published, rank):
    first, last = rank("limit.tpot_ms=30", "limit.percentile=99")
    assert first["name"] == "Big (8 GPUs) concurrency=8"
    assert (last["verdict"], last["requests_per_s"]) == ("misses the TPOT bound", None)


def test_different_loads_need_an_slo_or_a_filter(published, rank):
    with pytest.raises(BadInput, match=r"differ in concurrency \(512 / 64 / 8\).*under an SLO"):
        rank()
    assert [row["requests_per_s"] for row in rank("concurrency=64")] == [40, 10]
    assert len(rank("concurrency=64", "system=big")) == 1


def test_another_model_is_refused_until_it_is_filtered_out(tmp_path, published, rank):
    submit(tmp_path, "Small", 8, model="other")
    with pytest.raises(BadInput, match=r"differ in model \(model-8b / other\)"):
        rank("concurrency=8")
    assert len(rank("concurrency=8", "model=Model-8B")) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"path": "b.jsonl"}}, r"dataset \(a.jsonl / b.jsonl\)"),
        ({"params": {"max_new_tokens": 64}}, "max_new_tokens"),
        ({"data": {"agentic_inference": {"enable_salt": True}}}, "enable_salt"),
        ({"tokens": 150}, "from 150.0 to 200.0 tokens"),
    ],
)
def test_other_work_is_refused(tmp_path, rank, changes, message):
    report(tmp_path / "a")
    report(tmp_path / "b", **changes)
    with pytest.raises(BadInput, match=message):
        rank()


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"state": "interrupted", "complete": False}, "interrupted or incomplete"),
        ({"duration_ns": None}, "no timed request succeeded"),
        ({"tpot_ms": None}, "has no TPOT"),
        ({"n_samples_failed": 100}, "misses the TPOT bound, 2% failed"),
        ({"n_samples_failed": 1000}, "too many requests failed, 20% failed"),
    ],
)
def test_a_report_that_proves_nothing_is_not_ranked(tmp_path, rank, changes, verdict):
    report(tmp_path / "a", requests=5000, **changes)
    report(tmp_path / "b")
    first, last = rank("limit.tpot_ms=10")
    assert first["name"] == "b concurrency=8"
    assert (last["verdict"], last["requests_per_s"]) == (verdict, None)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("config.yaml", None, "config.yaml is missing"),
        ("config.yaml", "api_key: [hunter2", r"config.yaml is not valid YAML\.$"),
        ("performance/result_summary.json", '{"qps": 1, "tp', "is not valid JSON"),
        ("performance/result_summary.json", "{}", "n_samples_completed: Field required"),
    ],
)
def test_a_damaged_report_is_named(tmp_path, rank, file, text, message):
    path = report(tmp_path / "a") / file
    path.write_text(text) if text else path.unlink()
    with pytest.raises(BadInput, match=message):
        rank()


def test_a_damaged_report_is_left_out_of_several(tmp_path, capsys):
    (report(tmp_path / "a") / "config.yaml").unlink()
    questions.rank([tmp_path / "a", report(tmp_path / "b")], [], None, None, as_json=True)
    printed = capsys.readouterr()
    assert [row["name"] for row in json.loads(printed.out)] == ["b concurrency=8"]
    assert "not_ranked" in printed.err


def test_a_report_may_have_a_bom_and_be_named_twice(tmp_path, rank):
    path = report(tmp_path / "a") / "performance/result_summary.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert len(rank(folders=[tmp_path, path.parent])) == 1


@pytest.mark.parametrize(
    ("word", "message"),
    [("concurrency=9", "There are: 512, 64, 8"), ("gpu=8", "There is no filter gpu")],
)
def test_a_wrong_filter_is_refused(published, rank, word, message):
    with pytest.raises(BadInput, match=message):
        rank(word)


def test_reports_are_not_mixed_with_our_results(tmp_path, capsys):
    ours = next(path.parent for path in STORED.rglob("inference.json"))
    questions.rank([ours, report(tmp_path / "a")], [], None, None, as_json=True)
    printed = capsys.readouterr()
    assert len(json.loads(printed.out)) == 1
    assert "not_ranked" in printed.err
