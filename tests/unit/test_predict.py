"""What `predict` reads, and how it answers."""

import re
from pathlib import Path

import pytest
from support.step_times import CLUSTERS, simulated_rows, simulated_step, write_table

from trainbench.config.compose import validated
from trainbench.config.predict import Question
from trainbench.core.errors import BadInput
from trainbench.core.statistics import Estimate
from trainbench.report.formats import to_html, to_markdown
from trainbench.scaling.predict.answers import answer_question, answer_rows
from trainbench.scaling.predict.document import answers_document
from trainbench.scaling.predict.sources import read_sources
from trainbench.scaling.predict.text import rounded

STUDY = Path(__file__).parents[1] / "stored/study_1"
A100 = CLUSTERS[0]
JOB = simulated_rows(A100, 1)[0] | {"tp": 1, "zero": 1, "micro_batch": 2, "global_batch": 256}


def row(nodes, hardware=A100, **changes):
    job = JOB | {"nodes": nodes} | changes
    keys = "model", "nodes", "tp", "zero", "micro_batch", "global_batch"
    return job | {"step_s": simulated_step(hardware, *(job[key] for key in keys))}


def ask(paths, *words):
    question = validated(Question, dict(word.split("=") for word in words))
    return answer_question(read_sources(paths), question, [])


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
    assert to_html(answers_document(found)).count("<img") == 2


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
