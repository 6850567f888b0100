"""The reader and the metrics of the RAG benchmark."""

import json

import pytest
from support.rag_server import chat_server, write_frames

from trainbench.config.compose import compose_inference
from trainbench.config.inference_division import departures
from trainbench.core.errors import BadInput
from trainbench.inference.dataset import opened, samples_of

ROWS = [
    ['"Who wrote ""Émile""?"', "Rousseau", "wiki/Emile", "wiki/Rousseau"],
    ["When?", "1762", "wiki/Emile", ""],
    ["Where?", "Geneva", "wiki/Rousseau", ""],
]
PAGES = {"Emile": "<p>A book</p>", "Rousseau": "<p>A writer</p>"}


def config_of(folder, *overrides):
    return compose_inference(["preset=e2e-rag-qna", f"dataset.path={folder}", *overrides])


@pytest.fixture
def judge():
    def verdict(prompt):
        if "mumble" in prompt:
            return "I cannot say."
        return f"```json\n{json.dumps({'correct': 'Jean-Jacques' in prompt})}\n```"

    with chat_server(verdict) as (url, requests):
        yield f"dataset.judge.url={url}", requests


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_frames_gives_questions_links_and_pages(tmp_path, judge, start, newline):
    write_frames(tmp_path, ROWS, PAGES, start, newline)
    first, second, _ = samples_of(dataset := opened(config_of(tmp_path, judge[0]).dataset))
    assert first.input == 'Who wrote "Émile"?'
    assert first.answer == ("Rousseau", ["wiki/Emile", "wiki/Rousseau"])
    assert second.answer == ("1762", ["wiki/Emile"])
    assert list(dataset.pages()) == [(f"wiki/{title}", html) for title, html in PAGES.items()]


def test_the_judge_scores_the_answers_and_retrieval_is_averaged_by_question(tmp_path, judge):
    write_frames(tmp_path, ROWS, PAGES)
    dataset = opened(config_of(tmp_path, judge[0]).dataset)
    outputs = [
        {"answer": "Jean-Jacques", "urls": ["wiki/Emile", "a", "b", "c", "c"], "tokens": 100},
        {"answer": "mumble", "urls": ["wiki/Emile"], "tokens": 300},
        {"answer": "Unknown", "urls": [], "tokens": 0},
    ]
    assert dataset.score(samples_of(dataset), outputs) == pytest.approx(
        {
            "accuracy": 100 / 3,
            "retrieval_precision": (25 + 100 + 0) / 3,
            "retrieval_recall": (50 + 100 + 0) / 3,
            "retrieval_F1": (100 / 3 + 100 + 0) / 3,
            "answer_tokens": 200,
        }
    )
    assert {(body["temperature"], body["max_tokens"]) for body in judge[1]} == {(0, 1024)}


def test_only_the_references_prompt_makes_it_the_references_metric(tmp_path, judge):
    assert [f.code for f in opened(config_of(tmp_path, judge[0]).dataset).caveats()] == [
        "other_metric"
    ]
    (file := tmp_path / "prompt.txt").write_text("{question}|{ground_truth}|{llm_answer}|{{}}")
    settings = config_of(tmp_path, judge[0], f"dataset.judge_prompt={file}").dataset
    assert opened(settings).caveats() == []
    opened(settings).check()
    assert judge[1][-1]["messages"][0]["content"] == "What is 2 + 2?|4|4|{}"
    file.write_text("{question}")
    with pytest.raises(BadInput, match=r"needs \{question\}, \{ground_truth\}"):
        opened(settings)


def test_what_is_missing_is_named(tmp_path, judge):
    with pytest.raises(BadInput, match=r"Set dataset\.judge\.url"):
        opened(config_of(tmp_path).dataset)
    dataset = opened(config_of(tmp_path, judge[0]).dataset)
    with pytest.raises(BadInput, match=r"url_mapping\.json"):
        samples_of(dataset)
    write_frames(tmp_path, [*ROWS, ["Why?", "", "", ""]], PAGES)
    with pytest.raises(BadInput, match="line 5: no Prompt or no Answer"):
        samples_of(dataset)


def test_the_bundled_pipeline_is_not_in_the_closed_division(tmp_path, judge):
    (departure,) = departures(config_of(tmp_path, judge[0]))
    assert "prompts of its own" in departure
    assert not departures(config_of(tmp_path, judge[0], "system._target_=mine.Rag"))
