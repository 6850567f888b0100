"""Early stopping, scoring, cost, simulation, and the files that inference reads."""

import csv
import io
import json
import math
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom, lognorm
from support import ROOT, unpacked

from trainbench.config.inference import Limit, Price, System, Traffic
from trainbench.core.conditions import differences
from trainbench.core.errors import BadInput
from trainbench.inference import questions
from trainbench.inference.analysis.cost import cost_of, read_prices
from trainbench.inference.analysis.published import comparable_rows, read_rows
from trainbench.inference.analysis.what_if import Queue, predict
from trainbench.inference.job import Plan
from trainbench.inference.loadgen import energy
from trainbench.inference.loadgen.accuracy import Answers, score
from trainbench.inference.loadgen.logs import read_summary
from trainbench.inference.loadgen.metrics import token_caveats
from trainbench.inference.loadgen.protocol import ServiceTime
from trainbench.inference.loadgen.slo import find_max_qps, queries_needed, queries_to_decide
from trainbench.inference.result import load_result
from trainbench.inference.traffic import read_samples, read_trace
from trainbench.rules.mllog import read_log

STORED = ROOT / "tests/stored/inference_1"


@pytest.mark.parametrize(
    ("fraction", "needed"),
    [(0.9, {0: 44, 1: 64}), (0.95, {0: 90, 1: 130, 10: 398}), (0.99, {0: 459, 1: 662, 10: 2010})],
)
def test_early_stopping_matches_known_query_counts(fraction, needed):
    assert {late: queries_needed(late, fraction) for late in needed} == needed


@given(st.integers(0, 10**5), st.floats(0.5, 0.9999))
def test_early_stopping_needs_the_fewest_queries_that_give_confidence(late, fraction):
    count = queries_needed(late, fraction)
    assert binom.cdf(late, count, 1 - fraction) <= 0.01 < binom.cdf(late, count - 1, 1 - fraction)


def test_an_extension_allows_for_more_late_queries():
    count = queries_to_decide(2, 459, 0.99, 10**6)
    assert count >= queries_needed(math.ceil(2 / 459 * count), 0.99) > queries_needed(2, 0.99)
    assert queries_to_decide(10, 1000, 0.99, 3000) == 3000


@given(st.floats(0.05, 50))
def test_the_search_ends_just_under_the_max_qps(peak):
    found = find_max_qps(lambda rate: "pass" if rate <= peak else "fail", 1)
    assert peak / 1.04 <= found <= peak


def test_the_search_gives_up_if_no_qps_passes():
    assert find_max_qps(lambda rate: "fail", 1) is None


@pytest.mark.parametrize(
    ("answer", "expected", "metric", "value"),
    [
        (" The cat, sat.", "the cat sat", "exact", 1),
        ("the cat sat down", "the dog sat down", "similarity", 0.75),
        ("It is Paris.", "paris", "contains", 1),
        ("Comparison", "paris", "contains", 0),
        ("so 1,200.0 in all", "#### 1200", "last_number", 1),
        ("none", "none", "last_number", 0),
        (3, "3", "similarity", 1),
        (-3, 3, "similarity", 0),
        ([1.0, 0.0], [0.0, 1.0], "similarity", 0),
        ([2.0, 0.0], [1.0, 0.0], "similarity", 0.8),
        ([math.nan, 1.0], [1.0, 1.0], "similarity", 0),
        ([100, 7], [101, 7], "similarity", 0.5),
        (0.9, "1.0", "similarity", 0.9),
    ],
)
def test_scores(answer, expected, metric, value):
    assert score(answer, expected, metric) == pytest.approx(value)


def test_cost():
    price = Price(hourly=3.6, utilisation=0.5, sell_per_million_tokens=4, target_qps=101)
    cost = cost_of(price, qps=10, tokens=200)
    assert cost.per_request == pytest.approx(0.0002)
    assert cost.per_million_tokens == pytest.approx(1)
    assert cost.gross_margin == pytest.approx(0.75)
    assert (cost.replicas, cost.fleet_hourly) == (21, pytest.approx(75.6))


def test_the_simulation_of_lognormal_service_times_gives_the_known_qps(tmp_path):
    times = lognorm.ppf((np.arange(5000) + 0.5) / 5000, 0.5, scale=math.exp(-2.3))
    (table := tmp_path / "times.csv").write_text("seconds\n" + "\n".join(map(str, times)))
    tight = predict(table, ["workers=8", "limit.latency_ms=300"])
    assert tight.offline_qps == pytest.approx(70.3, rel=0.01)
    assert (tight.kind, tight.qps) == ("prediction", None)
    loose = predict(table, ["workers=4", "replicas=2", "limit.latency_ms=400"])
    assert 0.7 * 70.3 < loose.qps < 70.3


def test_the_simulation_agrees_with_theory():
    # In M/M/1 the latency is exponential, with the rate mu - lambda.
    times = -np.log1p(-(np.arange(5000) + 0.5) / 5000) / 100
    queue = Queue([ServiceTime(1, t, t, 0) for t in times], workers=1)
    peak = queue.max_qps(Limit(percentile=90, latency_ms=50))
    assert peak == pytest.approx(100 - math.log(10) / 0.05, rel=0.05)


def test_the_simulation_batches():
    services = [ServiceTime(1, 0.1, 0.19, 10), ServiceTime(8, 0.2, 0.38, 10)]
    queue = Queue(services, workers=2, max_batch=8)
    assert queue.offline_qps() == pytest.approx(2 * 8 / 0.38)
    assert queue.tails(0.01, 0.5) == pytest.approx({"latency": 0.19, "ttft": 0.1, "tpot": 0.01})
    assert queue.max_qps(Limit(tpot_ms=15)) < queue.max_qps(Limit(tpot_ms=25)) < queue.offline_qps()


def trace_of(tmp_path, text, encoding="utf-8", **settings):
    (path := tmp_path / "trace").write_bytes(text.encode(encoding))
    arrivals, samples = read_trace(Traffic(trace=path, **settings))
    return arrivals, [sample.prompt_tokens for sample in samples or []]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("arrival_s,prompt_tokens\n0,7\n1.25,1200\n", "utf-8"),
        ("Monday\r\n;;\r\nArrival (s);Input Tokens;\r\n0;7;\r\n;;\r\n1,25;1.200;\r\n", "utf-8-sig"),
        ('time_ms\tprompt_tokens\r1250\t"1,200"\r0\t7', "utf-16"),
        (
            "TIMESTAMP,ContextTokens\n2023-11-16 18:15:46.5000000,7\n2023-11-16 18:15:47.75,1200",
            "utf-8",
        ),
        ('{"time_s": 10, "input_length": 7}\n\n{"time_s": 11.25, "input_length": 1200}\n', "utf-8"),
    ],
)
def test_a_trace_reads_the_same_however_it_is_saved(tmp_path, text, encoding):
    assert trace_of(tmp_path, text, encoding) == ([0, 1.25], [7, 1200])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timestamp\n0\n1500", "have no unit"),
        ("arrival_s;x\n0;a\n1,250;b", "line 3.*two ways"),
        ("timestamp\n01/02/2024 10:00\n01/02/2024 10:01", "line 2: write the time"),
        ("arrival_s,prompt_tokens\n0,5\n1,", "line 3: prompt_tokens is empty"),
        ("arrival_s,prompt_tokens\n0,5\n1,5,5", "line 3: there are more cells"),
        ("arrival_s\n0\nnan", "line 3.*not a number"),
        ("when\n0\n1", "no header row"),
        ('{"arrival_s": 0}\n{"arrival_s": 1', "line 2: this is not JSON"),
    ],
)
def test_an_ambiguous_or_malformed_trace_is_refused(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        trace_of(tmp_path, text)


@given(st.lists(st.integers(1, 10**8), min_size=1, max_size=5), st.booleans(), st.booleans())
def test_prices_read_the_same_in_either_notation(tmp_path_factory, cents, comma, grouped):
    texts = [f"{amount / 100:{',' * grouped}.2f}" for amount in cents]
    if comma:
        texts = [text.translate(str.maketrans(",.", ".,")) + "\u00a0€" for text in texts]
    sheet = io.StringIO()
    rows = [
        ["Name", "Hourly price", "Utilization"],
        *([f"n{i}", t, "60%"] for i, t in enumerate(texts)),
    ]
    csv.writer(sheet, delimiter=";" if comma else ",").writerows(rows)
    (path := tmp_path_factory.getbasetemp() / "prices.csv").write_text(sheet.getvalue())
    assert [*read_prices(path).values()] == [{"hourly": c / 100, "utilisation": 0.6} for c in cents]


def test_prompts_keep_their_text(tmp_path):
    (path := tmp_path / "data.csv").write_text('Prompt,Answer\n"a, ""b""\nc",007\n=1+1,2\n')
    assert [(s.input, s.answer) for s in read_samples(path)] == [
        ('a, "b"\nc', "007"),
        ("=1+1", "2"),
    ]


def test_rapl_energy_is_counted_across_a_counter_overflow(tmp_path):
    for zone, name in (("intel-rapl:0", "package-0"), ("intel-rapl:0:0", "core")):
        (tmp_path / zone).mkdir()
        for file, text in {"name": name, "energy_uj": 9e6, "max_energy_range_uj": 1e7 - 1}.items():
            (tmp_path / zone / file).write_text(text if file == "name" else str(int(text)))
    meter = energy.Meter(with_gpus=False, powercap=tmp_path)
    (tmp_path / "intel-rapl:0/energy_uj").write_text("2000000")
    assert meter.read() == {"rapl": 3}


def test_stored_benchmarks_open_and_rank(tmp_path, capsys):
    result = load_result(STORED)
    assert Plan.load(STORED / "inference.json").config == result.config
    assert len(Answers.load(STORED / "answers.json").values) == result.config.traffic.samples
    (other := tmp_path / "other").mkdir()
    result.replace(name="=quick", qps=2 * result.qps).save(other / "result.json")
    (prices := tmp_path / "prices.csv").write_text(f"name,hourly\n=quick,3\n{result.name},1\n")
    questions.rank([other, STORED], ["price.utilisation=0.5"], prices, None, as_csv=True)
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["name"] for row in rows] == [result.name, "'=quick"]
    assert float(rows[0]["per_1000_requests"]) == pytest.approx(1000 / 1800 / result.qps)
    assert differences([result.basis, result.basis | {"limit": "none"}]).keys() == {"limit"}
    one, two = (predict(STORED, [f"replicas={count}"]) for count in (1, 2))
    assert one.qps == one.simulated_qps == pytest.approx(result.qps, rel=0.25)
    assert two.qps > 1.95 * one.qps


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return unpacked("inference_samples.tar.xz", tmp_path_factory)


def test_published_summaries_give_their_metric_and_verdict(published):
    table = json.loads((published / "summary_results_v5.1.json").read_text())
    results = {row["Location"].lower(): row["Performance_Result"] for row in table}
    lines = (published / "SOURCES.txt").read_text().splitlines()
    sources = [line.split("\t") for line in lines if "summary.txt\t" in line]
    assert len(sources) == 14
    for name, version, origin in sources:
        summary = read_summary(published / name)
        assert summary.valid
        if version == "v5.1":
            expected = results[origin.partition("/performance")[0].lower()]
        else:  # that round's table is not here, and its rows copy these values of the detail log
            events = read_log(published / name.replace("summary", "detail")).events
            key = "tokens_per_second" if "Server" in name else "result_samples_per_second"
            (expected,) = (event.value for event in events if event.key.endswith(key))
        assert summary.metric.value == pytest.approx(expected, rel=1e-5), name


def test_a_logged_error_makes_a_valid_summary_invalid(published, tmp_path):
    shutil.copytree(published / "v5.1_Vultr_llama2-70b-99_Server", tmp_path, dirs_exist_ok=True)
    detail = tmp_path / "mlperf_log_detail.txt"
    detail.write_text(detail.read_text().replace('"is_error": false', '"is_error": true', 1))
    assert not read_summary(tmp_path / "mlperf_log_summary.txt").valid


def test_only_comparable_rows_are_ranked(published):
    rows = read_rows(published / "summary_results_v5.1.json")
    assert len(rows) == 1448
    with pytest.raises(
        BadInput, match=r"scenario \(.*division \(closed / open.*accuracy \(99 / 99.9"
    ):
        comparable_rows(rows, {"model": "llama2-70b"})
    filters = {"model": "deepseek-r1", "scenario": "Server", "division": "closed"}
    with pytest.raises(BadInput, match=r"differ in availability \(available / preview\)"):
        comparable_rows(rows, filters)
    best, *others = comparable_rows(rows, filters | {"availability": "available"})
    assert best.result > others[0].result
    assert (best.accelerators, best.per_accelerator) == (72, best.result / 72)
    with pytest.raises(BadInput, match="differ in version"):
        comparable_rows([best.replace(basis=best.basis | {"version": "v5.0"}), *others], {})


@pytest.mark.parametrize(
    ("fields", "codes"),
    [
        ({}, []),
        ({"prompt_tokens": None}, ["no_usage"]),
        ({"buffered_answers": 30, "streamed_tokens": 7.3}, ["buffered_answers"]),
        (
            {"buffered_answers": 30, "streamed_tokens": 3.8},
            ["buffered_answers", "unstreamed_tokens"],
        ),
    ],
)
def test_a_warning_says_why_token_counts_are_estimates(fields, codes):
    counts = {"requests": 100, "prompt_tokens": 8, "output_tokens": 10, "streamed_tokens": 10}
    measured = load_result(STORED).final.measurement.replace(**counts | fields)
    system = System(_target_="trainbench.inference.systems.endpoint.Endpoint")
    assert [finding.code for finding in token_caveats(measured, system)] == codes
