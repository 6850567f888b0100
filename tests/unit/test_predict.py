"""What `predict` reads, and how it answers."""

import json
import re
from pathlib import Path

import pytest
from support.nccl_output import output
from support.step_times import CLUSTERS, simulated_rows, simulated_step, write_table

from trainbench.config.compose import validated
from trainbench.config.predict import Question
from trainbench.core.errors import BadInput
from trainbench.core.statistics import Estimate
from trainbench.report.formats import to_html, to_markdown
from trainbench.scaling.predict.answers import answer_question, answer_rows
from trainbench.scaling.predict.document import answers_document
from trainbench.scaling.predict.fit import fit
from trainbench.scaling.predict.sources import read_sources
from trainbench.scaling.predict.text import rounded

STUDY = Path(__file__).parents[1] / "stored/study_1"
BENCH = Path(__file__).parents[1] / "stored/bench_1"
A100 = CLUSTERS[0]
JOB = simulated_rows(A100, 1)[0] | {"tp": 1, "zero": 1, "micro_batch": 2, "global_batch": 256}


def row(nodes, hardware=A100, **changes):
    job = JOB | {"nodes": nodes} | changes
    keys = "model", "nodes", "tp", "zero", "micro_batch", "global_batch"
    return job | {"step_s": simulated_step(hardware, *(job[key] for key in keys))}


def ask(paths, *words):
    question = validated(Question, dict(word.split("=") for word in words))
    return answer_question(read_sources(paths), question, [])


def messages(found, code):
    return [one.message for one in found.findings if one.code == code]


@pytest.fixture
def table(tmp_path):
    return lambda rows: [write_table(tmp_path / "steps.csv", rows)]


@pytest.mark.parametrize(
    "text", ["8x400Gbit", "8 x 400Gbit/adapter", "3.2Tbit/node", "400GB/s/node"]
)
def test_a_bandwidth_is_that_of_a_whole_node(text):
    assert Question(bandwidth=text).bandwidth == [400e9]


@pytest.mark.parametrize("text", ["400Gbit", "400Gbit/adapter", "8x400", "8x400gb/s", "400"])
def test_an_ambiguous_bandwidth_is_refused(text):
    with pytest.raises(BadInput, match=r"whole node|clear unit"):
        validated(Question, {"bandwidth": text})


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        ((0.53219, 0.4711, 0.6243), "0.53 (0.47 to 0.62)"),
        ((6.45023, 6.3991, 6.5012), "6.45 (6.40 to 6.50)"),
        ((12345.6, 8123.4, 19876.5), "12,000 (8,000 to 20,000)"),
    ],
)
def test_the_digits_match_the_interval(estimate, text):
    assert rounded(Estimate(**dict(zip(("value", "low", "high"), estimate, strict=True)))) == text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tp": 3}, "line 2: 8 GPUs do not divide"),
        ({"zero": 4}, "zero is 4"),
        ({"gated": "maybe"}, "gated is 'maybe'"),
        ({"step_s": 0}, "Leave it empty"),
        ({"step_s": "OOM"}, "not a number"),
        ({"global_batch": 8}, "less than a micro-batch"),
        ({"pp": 2}, "pipeline parallelism is not modelled"),
        ({"bandwidth": "400Gbit"}, "whole node"),
        ({"hidden": ""}, "no values for hidden"),
        ({"step_s": ""}, "no measured step time"),
    ],
)
def test_a_bad_row_is_refused(table, change, message):
    with pytest.raises(BadInput, match=message):
        read_sources(table([row(1) | change]))


def test_rows_are_answered_in_order_by_the_fit_of_their_gpu(table):
    quick = CLUSTERS[2]
    measured = [row(n, one) | {"gpu": one.gpu} for one in (A100, quick) for n in (1, 2)]
    asked = [measured[index] | {"step_s": ""} for index in (3, 0, 2)]
    answers = answer_rows(read_sources(table(asked + measured)), Question()).answers
    expected = [measured[index]["step_s"] for index in (3, 0, 2)]
    assert [one.step_seconds.value for one in answers] == pytest.approx(expected, rel=0.05)
    with pytest.raises(BadInput, match="No language model was measured on gpu=H200"):
        answer_rows(read_sources(table([*measured, asked[0] | {"gpu": "H200"}])), Question())


def test_layouts_costs_and_sick_jobs(table):
    rows = [row(n, tp=tp, zero=zero) for n in (1, 2, 4) for tp in (1, 4) for zero in (0, 1)]
    rows[5]["step_s"] *= 3
    found = ask(table(rows), "nodes=8,16", "tp=1,4", "tokens=1e10", "price=2")
    assert [one.is_best for one in found.answers[:2]] == [True, False]  # tp=1 sends less
    for one in found.answers:
        steps = 1e10 / (JOB["seq_len"] * one.global_batch)
        assert one.seconds.value == pytest.approx(steps * one.step_seconds.value)
        assert one.cost.high == pytest.approx(2 * one.gpus * one.seconds.high / 3600)
    (sick,) = found.findings
    assert re.findall(r"steps.csv:\d+ \(\d", sick.message) in (
        ["steps.csv:7 (3"],
        ["steps.csv:7 (2"],
    )
    page = to_html(answers_document(found))
    assert page.count("<img") == 2
    assert re.search(r"On 16 nodes, a step .* and costs", page.partition("</header>")[0])


def test_one_node_cannot_tell_what_several_do(table):
    found = ask(table([row(1), row(1, micro_batch=1)]), "nodes=1,8")
    assert [one.can_tell for one in found.answers] == [True, False]
    assert re.search(r"step time of \w+ on [248] nodes", found.measure_next)
    assert "cannot tell)" in to_markdown(answers_document(found))


def test_two_fabrics_are_compared_and_the_needed_one_is_found(table):
    fabrics = {rate: A100._replace(between=rate * 1e9) for rate in (5, 20)}
    rows = [
        row(n, one) | {"bandwidth": f"{rate}GB/s/node"}
        for rate, one in fabrics.items()
        for n in (1, 2, 4)
    ]
    found = ask(table(rows), "nodes=8", "bandwidth=10GB/s/node", "efficiency=0.5")
    true = row(8, A100._replace(between=10e9))["step_s"]
    assert found.answers[0].step_seconds.value == pytest.approx(true, rel=0.1)
    *_, needed, compared = found.conclusions
    measured = rows[2]["step_s"] / rows[5]["step_s"]
    assert f"instead of 40 Gbit/s per node made a step on 4 nodes {measured:.2f} times" in compared
    gain = float(re.search(r"on 8 nodes ([\d.]+) times", compared)[1])
    assert gain == pytest.approx(
        row(8, fabrics[5])["step_s"] / row(8, fabrics[20])["step_s"], rel=0.1
    )
    gigabits = re.search(r"50% efficiency on 8 nodes needs (\d+) Gbit", needed)[1]
    (reached,) = ask(table(rows), "nodes=8", f"bandwidth={gigabits}Gbit/node").answers
    assert reached.efficiency.value == pytest.approx(0.5, abs=0.03)


def test_another_model_gets_its_shape_and_says_if_it_cannot_fit(table):
    rows = [row(nodes) | {"gpu": "A100 40GB"} for nodes in (1, 2)]
    found = ask(table(rows), "model=llama31_8b", "nodes=2", "zero=0,3", "recompute=true")
    assert [(one.may_fit, one.is_best) for one in found.answers] == [(False, False), (True, True)]
    assert found.answers[1].global_batch == 32
    assert found.answers[1].seconds, "the official RCP gives the samples to converge"
    with pytest.raises(BadInput, match="no model named"):
        ask(table(rows), "model=tiny")


def test_a_study_of_the_last_release_is_fitted_with_the_traffic_that_it_recorded():
    sources = read_sources([STUDY])
    assert len(sources.sweeps) == 1
    widest = sources.measurements[-1]
    assert widest.case.setup.recording
    found = ask([STUDY / "scale"], "nodes=4")
    (answer,) = found.answers
    assert found.baseline_nodes == 1
    assert answer.step_seconds.value == pytest.approx(widest.seconds, rel=0.1)
    assert answer.seconds.value > answer.step_seconds.value


def test_a_stored_sweep_gives_its_fabric_to_a_table_and_a_study_keeps_its_own(table):
    steps = table([row(nodes) | {"gpus_per_node": 1} for nodes in (1, 2)])
    sources = read_sources([*steps, STUDY / "net/net.json", STUDY / "scale"])
    (sweep,) = sources.sweeps
    assert sweep.between.bytes_per_s
    assert sources.measurements[1].case.network == sweep.between
    points = json.loads((STUDY / "scale/scale.json").read_text())["points"]
    assert sources.measurements[-1].case.network.bytes_per_s >= points[-1]["busbw_bytes_per_s"]
    assert sources.measurements[-1].case.network != sweep.between


def test_a_config_json_is_predicted_from_a_stored_bench_result(tmp_path):
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 192}
    sizes |= {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
    (path := tmp_path / "deep.json").write_text(json.dumps(sizes | {"num_hidden_layers": 8}))
    (answer,) = ask([BENCH], f"model={path}", "nodes=1").answers
    (measured,) = read_sources([BENCH]).measurements
    assert (answer.model, measured.case.setup.shape.layers) == ("deep", 2)
    assert 2 < answer.step_seconds.value / measured.seconds < 4


def test_a_prediction_is_no_surer_than_the_measurement_behind_it():
    (noisy,) = read_sources([BENCH]).measurements  # its two launches took 87 and 71 ms
    (step,) = fit([noisy]).predict([noisy.case])
    assert step.low < 0.06 and step.high > 0.1  # their own 80% interval is 58 to 108 ms
    (step,) = fit([noisy._replace(log_error=0.001)]).predict([noisy.case])
    assert step.high / step.low < 1.2


def test_sizes_at_which_most_jobs_were_slow_get_no_figure(table):
    rows = [row(n, tp=tp, zero=zero) for n in (1, 2, 4, 8) for tp in (1, 4) for zero in (0, 1)]
    for slow in rows[-3:]:
        slow["step_s"] *= 8
    found = ask(table(rows), "nodes=4,8,16", "tp=1", "zero=1")
    assert [one.can_tell for one in found.answers] == [True, False, False]
    assert found.answers[1].step_seconds.high > 0.9 * rows[-3]["step_s"]
    assert "On more than 4 nodes, 3 of 4 jobs" in messages(found, "scaling_cliff")[0]
    assert f"{JOB['model']} on 8 nodes)" in messages(found, "sick_job")[0]
    assert "slow job on 8 nodes" in found.measure_next
    assert found.like == "steps.csv:14", "the only healthy job on 8 nodes"


def test_a_sweep_on_fewer_gpus_than_the_jobs_had_is_not_their_fabric(table, tmp_path):
    steps = table([row(1), row(2)])
    logs = [tmp_path / "one.log", tmp_path / "eight.log"]
    logs[0].write_text(output("abcd"))
    logs[1].write_text(output("a" * 8 + "b" * 8, factor=30 / 16))
    partial = read_sources([*steps, logs[0]])
    assert partial.measurements[1].case.network.bytes_per_s is None
    assert "1 GPU per node and the jobs 8" in messages(partial, "partial_sweep")[0]
    alone, both = read_sources([*steps, logs[1]]), read_sources([*steps, *logs])
    assert alone.measurements[1].case.network.bytes_per_s
    assert both.measurements[1].case == alone.measurements[1].case
    assert not both.findings


def test_a_precision_that_was_not_measured_gets_no_figure(table):
    steps = table([row(1), row(2)])
    found = ask(steps, "nodes=2", "precision=fp8")
    assert not found.answers[0].can_tell
    assert re.search(r"on 1 node, .* precision=fp8", found.measure_next)
    assert ask(steps, "nodes=2", "precision=fp16").answers[0].can_tell


def test_what_was_asked_is_never_changed_in_silence(table):
    steps = table([row(nodes) | {"kv_heads": 4} for nodes in (1, 2)])
    found = ask(steps, "nodes=3", "global_batch=128", "tp=1,3,8", "latency=1us,100us")
    assert {one.layout.split()[0] for one in found.answers} == {"zero=1"}
    assert "rounded up to 144 on 3 nodes" in messages(found, "batch_rounded")[0]
    three, eight = messages(found, "impossible_layout")
    assert "heads do not divide by tp x sp = 3" in three
    assert "4 KV heads do not divide by tp = 8" in eight
    assert "latency of 1 us" in found.conclusions[0]
    assert "latency of 100 us" in found.conclusions[1]
    with pytest.raises(BadInput, match="has no experts"):
        ask(steps, "ep=8")


@pytest.mark.parametrize(("factor", "words"), [(0.1, "the peak is 312"), (1000, "milliseconds")])
def test_an_impossible_speed_is_reported(table, factor, words):
    job = row(1) | {"gpu": "A100"}
    assert not read_sources(table([job])).findings
    found = read_sources(table([job | {"step_s": factor * job["step_s"]}]))
    assert words in messages(found, "implausible_speed")[0]


def test_a_job_that_cannot_fit_gets_no_figure_and_no_advice(table):
    steps = table([row(1) | {"gpu": "A100 40GB"}])
    found = ask(steps, "model=llama31_8b", "nodes=1,8", "zero=0", "price=2")
    for one in found.answers:
        assert not any([one.may_fit, one.is_best, one.efficiency, one.seconds, one.cost])
    assert (found.measure_next, found.conclusions) == (None, [])
    assert "Efficiency" not in to_markdown(answers_document(found))


def test_tables_of_two_unnamed_fabrics_are_not_pooled(tmp_path):
    paths = [
        write_table(tmp_path / f"{name}.csv", [row(nodes, hardware) for nodes in (1, 2, 4)])
        for name, hardware in (("fast", A100), ("slow", A100._replace(between=2e9)))
    ]
    found = ask(paths, "nodes=1,8")
    assert not found.answers[1].can_tell
    assert re.search("slow.csv are far slower.*bandwidth", messages(found, "mixed_fabrics")[0])
    assert not messages(found, "sick_job")
