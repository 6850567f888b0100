"""Prompts, traces and results tables in the layouts of common public data sets."""

import csv
import io
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, SHARED, require

from trainbench.config.inference import Traffic
from trainbench.core.errors import BadInput
from trainbench.inference import questions
from trainbench.inference.analysis.cost import priced, results_under
from trainbench.inference.analysis.published import comparable_rows, read_rows
from trainbench.inference.result import load_result
from trainbench.inference.traffic import read_samples, read_trace


def chat(*turns):
    return [{"role": role, "content": text} for role, text in turns]


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def read(folder, rows):
    """Return the prompts with their answers, and the messages of the findings about the file."""
    (path := folder / "data.json").write_text(json.dumps(rows))
    findings = []
    samples = read_samples(path, findings.append)
    return [(s.input, s.answer) for s in samples], " ".join(f.message for f in findings)


WHY = ("user", "Why?")
TALK = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), WHY]


@pytest.mark.parametrize(
    ("row", "prompt", "answer", "said"),
    [
        ({"instruction": "Count.", "input": "", "output": "1 2"}, "Count.", "1 2", ""),
        ({"instruction": "Sort.", "input": "b a", "output": "a b"}, "Sort.\n\nb a", "a b", ""),
        ({"instruction": "Sort.", "output": "a", "text": "### Sort. a"}, "Sort.", "a", ": text."),
        ({"instruction": "Sort.", "prompt": "### Sort."}, "### Sort.", None, ""),
        ({"instruction": "Who?", "context": "Al.", "response": "Al"}, "Who?\n\nAl.", "Al", ""),
        ({"question": "Who?", "context": "Al ran.", "answer": "Al"}, "Al ran.\n\nWho?", "Al", ""),
        ({"question": "Why?", "system_prompt": "Be brief."}, chat(TALK[0], WHY), None, ""),
        ({"prompt": "Why?", "system": "B", "turns": 3}, "Why?", None, ": system, turns."),
        ({"prompt": "Why?", "prompt_tokens": 9}, "Why?", None, ": prompt_tokens."),
        ({"messages": chat(*TALK, ("assistant", "So."))}, chat(*TALK), "So.", ""),
        ({"messages": chat(*TALK), "prompt": "Hi"}, chat(*TALK), None, ": prompt."),
        ({"messages": json.dumps(chat(WHY, ("assistant", "So.")))}, chat(WHY), "So.", ""),
        ({"prompt": chat(WHY), "answer": "So."}, chat(WHY), "So.", ""),
        ({"conversations": sharegpt(("human", "Why?"), ("gpt", "So."))}, chat(WHY), "So.", ""),
        ({"turns": ["Why?", "Say it again."]}, "Why?", None, "only the first"),
        ({"input": [1, 2]}, [1, 2], None, ""),
    ],
)
def test_each_layout_gives_its_prompt_and_answer(tmp_path, row, prompt, answer, said):
    found, messages = read(tmp_path, [row])
    assert found == [(prompt, answer)]
    assert said in messages if said else not messages


def test_chats_without_a_question_or_an_answer_are_reported(tmp_path):
    asked, said = ("human", "Why?"), ("gpt", "So.")
    chats = [[asked, said], [], [said], [asked]]
    found, messages = read(tmp_path, [{"conversations": sharegpt(*turns)} for turns in chats])
    assert found == [(chat(WHY), "So."), (chat(WHY), None)]
    assert "left out: 2 of 4" in messages
    assert "not scored: 1" in messages


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "a"}, {"query": "b"}], "prompt is empty"),
        ([{"prompt": "a", "Label": 1}, {"prompt": "b"}], "Label is empty"),
        ([{"query": "b"}], "Its columns are: query"),
        ([{"prompt": "a", "question": "b"}], r"two columns stand for input \(prompt and question"),
        ([{"messages": [{"speaker": "me"}]}], "each message needs role"),
        ([{"messages": [{"role": "user"}]}], "has no content"),
        ([{"messages": str(chat(WHY))}], "not a list in JSON"),
        ([{"input_length": 0}], "only rows that have 0 tokens"),
    ],
)
def test_a_malformed_prompt_is_refused(tmp_path, rows, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, rows)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3))))
def test_each_row_is_used_or_counted_as_left_out(tmp_path_factory, lengths):
    rows = [(1, 1), *lengths]
    path = tmp_path_factory.getbasetemp() / "lengths.csv"
    path.write_text("input_length,output_length\n" + "".join(f"{a},{b}\n" for a, b in rows))
    findings = []
    kept = [(s.prompt_tokens, s.output_tokens) for s in read_samples(path, findings.append)]
    assert kept == [row for row in rows if all(row)]
    counts = [f"left out: {len(rows) - len(kept)} of {len(rows)}" in f.message for f in findings]
    assert counts == [True] * (kept != rows)


def test_title_and_comment_rows_are_reported(tmp_path):
    (path := tmp_path / "d.csv").write_text("My prompts\nprompt,note\na,\n,checked\nb,\n")
    findings = []
    assert [sample.input for sample in read_samples(path, findings.append)] == ["a", "b"]
    assert [finding.code for finding in findings] == [
        "title_rows",
        "rows_left_out",
        "unused_columns",
    ]
    assert "(line 4)" in findings[1].message


@pytest.mark.parametrize(
    "text",
    [
        "arrived_at,num_prefill_tokens,num_decode_tokens\n1.0,8,1\n3.0,9,4\n",
        "Timestamp,Request tokens,Response tokens,log type\n5,8,1,API\n6,70,0,API\n7,9,4,API\n",
        '{"timestamp": 0, "input_length": 8, "output_length": 1, "hash_ids": [0]}\n'
        '{"timestamp": 2000, "input_length": 9, "output_length": 4, "hash_ids": [1]}\n',
    ],
    ids=["Vidur", "BurstGPT", "Mooncake"],
)
def test_public_traces_are_read_as_they_are(tmp_path, text):
    (path := tmp_path / "trace").write_text(text)
    arrivals, samples = read_trace(Traffic(trace=path))
    assert arrivals == [0, 2]
    assert [(s.prompt_tokens, s.output_tokens) for s in samples] == [(8, 1), (9, 4)]


CHECKER = """\
Organization,Availability,Division,SystemType,SystemName,Model,MlperfModel,Scenario,Result,\
number_of_nodes,accelerator_model_name,accelerators_per_node,errors,version,Units
Ash,available,open,datacenter,Rack,pruned,bert-99,Offline,900,3,G1,2,0,v5.0,Samples/s
Elm,available,open,"datacenter,edge",Tower,bert-99,bert-99,Offline,70,1,N/A,N/A,2,v5.0,Samples/s
Oak,available,open,edge,Stick,bert-99,bert-99,Offline,5,1,G0,1,0,v5.0,Samples/s
"""


def test_the_checkers_summary_is_read_and_a_row_may_be_in_both_suites(tmp_path, capsys):
    (path := tmp_path / "summary.csv").write_text(CHECKER)

    def ranked(*filters):
        questions.published(path, filters, as_csv=True)
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    ash, elm = ranked("suite=datacenter", "model=bert-99")
    shown = [ash[key] for key in ("submitter", "system", "accelerator", "used_model")]
    assert (shown, ash["accelerators"]) == (["Ash", "Rack", "G1", "pruned"], "6")
    assert elm["note"] == "errors found by the submission checker: 2"
    assert [row["submitter"] for row in ranked("suite=edge")] == ["Elm", "Oak"]
    assert [row["submitter"] for row in ranked("suite=datacenter,edge")] == ["Elm"]
    with pytest.raises(BadInput, match=r"differ in suite.*Add a filter for each,"):
        ranked()


def test_a_ranking_warns_of_an_unfinished_benchmark(tmp_path, capsys):
    for name in ("done", "cut"):
        shutil.copytree(ROOT / "tests/stored/inference_1", tmp_path / name)
    (tmp_path / "cut/result.json").unlink()
    assert len(results_under([tmp_path])) == 1
    assert "cut: This benchmark has not finished" in capsys.readouterr().err


def test_a_ranking_tells_equal_names_apart_and_prices_them_by_that_name(tmp_path):
    result = load_result(ROOT / "tests/stored/inference_1").replace(name="gpu max_batch=8")
    for name in "ab":
        (tmp_path / name).mkdir()
        result.save(tmp_path / name / "result.json")
    (prices := tmp_path / "prices.csv").write_text("name,hourly\ngpu,1\ngpu max_batch=8,2\n")
    found = [(r.name, r.cost.price.hourly) for r in priced(results_under([tmp_path]), [], prices)]
    assert found == [(f"gpu max_batch=8 out={tmp_path / name}", 2) for name in "ab"]


def test_a_ranking_names_a_quick_sweep_as_such(tmp_path):
    (tmp_path / "quick.json").write_text("{}")
    with pytest.raises(BadInput, match="is a quick sweep"):
        results_under([tmp_path])


@pytest.fixture
def cases():
    require((folder := SHARED / "cases").exists(), f"needs {folder}")
    return folder


def test_the_sample_prompts_and_trace_are_read(cases):
    rows = json.loads((path := cases / "prompts_alpaca.json").read_text())
    for row, sample in zip(rows, read_samples(path), strict=True):
        assert sample.input.startswith(row["instruction"])
        assert sample.input.endswith(row["input"])
    for name in ("prompts_messages.jsonl", "prompts_sharegpt.json"):
        ends = [(s.input[-1]["role"], bool(s.answer)) for s in read_samples(cases / name)]
        assert ends == [("user", True)] * 2
    lengths = [s.output_tokens for s in read_samples(cases / "prompts_lengths_only.jsonl")]
    assert (len(lengths), min(lengths)) == (3, 1)
    findings = []
    trace = read_trace(Traffic(trace=cases / "trace_with_failed_request.csv"), findings.append)
    assert trace.arrivals == [0, 2, 3]
    assert any("0 tokens are left out: 1 of 4" in finding.message for finding in findings)


def test_the_sample_results_tables_are_read(cases):
    both = read_rows(cases / "published_both_suites.json")
    assert len(comparable_rows(both, {"suite": "datacenter"})) == 2
    rows = comparable_rows(
        read_rows(cases / "published_checker_summary.csv"), {"model": "resnet50"}
    )
    found = [(r.labels["submitter"], r.labels["system"], r.accelerators, r.result) for r in rows]
    assert found == [("Borel", "Big box", 16, 8000), ("Acme", "Small box", 4, 2400)]
