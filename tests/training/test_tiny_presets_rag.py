"""The RAG pipeline, with real pretrained models."""

import json
import re

import pytest
from support.inference import errors_of, infer
from support.rag_server import chat_server, write_frames

pytestmark = [pytest.mark.slow, pytest.mark.trains]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
QUICK = ("preset=rag-tiny", "duration_s=1")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINBENCH_DATA", str(tmp_path / "cache"))


def scores_of(result):
    return {score.name: score.value for score in result.accuracy.scores}


@pytest.mark.timeout(1200)
def test_rag_tiny_gives_a_result_and_fails_a_damaged_model(tmp_path):
    import torch
    from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer

    result = infer(tmp_path / "whole", *QUICK)
    assert (result.verdict, result.final.loadgen is not None) == ("provisional", True)
    assert scores_of(result)["accuracy"] > 60 and scores_of(result)["retrieval_recall"] > 80
    assert list(result.final.measurement.stages) == ["embed", "retrieve", "rerank", "generate"]

    torch.manual_seed(0)
    for key, loader in (("model", AutoModelForSeq2SeqLM), ("embedder", AutoModel)):
        model = loader.from_pretrained(name := result.config.system.options[key])
        for weight in model.parameters():
            weight.data += weight.std() * torch.randn_like(weight)
        model.save_pretrained(folder := tmp_path / f"damaged_{key}")
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        against = (f"accuracy.reference_run={tmp_path}/whole", "compliance=off")
        damaged = infer(tmp_path / key, *QUICK, *against, f"system.{key}={folder}")
        assert set(errors_of(damaged)) == {"accuracy"}


def test_pages_are_cleaned_and_cut_as_in_the_reference():
    from trainbench.inference.datasets.rag import Page
    from trainbench.inference.systems.retrieval import passages_of

    def texts(content):
        html = f"<main>Menu<div id='mw-content-text'><div class='mw-parser-output'>{content}"
        return [passage.text for passage in passages_of(Page("url", html))]

    noise = "<sup class='reference'>[1]</sup><style>p {}</style><div class='navbox'>See</div>"
    assert texts(f"<p>\ufb01ve\xa0\n years.Then{noise} <b>well-</b> known</p>") == [
        "five years. Then well-known"
    ]
    digits = "0123456789" * 150
    assert texts(digits[:768]) == [digits[:768]]
    assert texts(digits) == [digits[:768], digits[736:1504], digits[1472:]]


def test_late_interaction_sums_the_best_match_of_each_query_token():
    from trainbench.inference.systems.retrieval import LateInteraction

    reranker, passages = LateInteraction(ENCODER, device="cpu"), ["Rain", "It is a long, hot day."]

    def states(text):
        batch = reranker.tokenizer(text, return_tensors="pt")
        return reranker.model(**batch).last_hidden_state[0].detach()

    query = states("the weather")
    expected = [sum(max(q @ p for p in states(text)) for q in query).item() for text in passages]
    assert reranker.scores("the weather", passages).tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.timeout(900)
def test_the_official_preset_searches_in_rounds_on_servers(tmp_path):
    """The second page can be found only by a search for what the first one says."""
    fillers = {f"Filler{n}": f"<p>Recipe {n} in the novel needs flour.</p>" for n in range(12)}
    pages = {"Book": "<p>The novel Emile is by Rousseau.</p>", "Man": "<p>Born in Geneva.</p>"}
    rows = [[f"Where is the author from, {n}?", "Geneva", "wiki/Book", "wiki/Man"] for n in "ab"]
    write_frames(tmp_path, rows, pages | fillers)

    def generator(prompt):
        if prompt.startswith("Write up to"):
            query = "born in Geneva" if "Rousseau" in prompt else "novel Emile"
            return json.dumps({"queries": [query, "flour", "eggs"], "feedback": "More"})
        if prompt.startswith("Taken together"):
            return json.dumps({"sufficient": "Geneva" in prompt})
        if prompt.startswith("Decide whether"):
            return json.dumps({"correct": "Candidate's answer: Geneva\n" in prompt})
        return "Geneva" if "Geneva" in prompt else "Unknown"

    def grader(prompt):
        new = re.findall(r"^\[\d+\] (.*)", prompt.partition("kept earlier")[0], re.MULTILINE)
        return json.dumps({"relevance": [int("Recipe" not in text) for text in new]})

    with chat_server(generator) as (url, asked), chat_server(grader) as (grader_url, graded):
        result = infer(
            tmp_path / "out",
            *("preset=e2e-rag-qna", f"dataset.path={tmp_path}", f"dataset.judge.url={url}"),
            *(f"system.url={url}", f"system.grader_url={grader_url}"),
            *(f"system.embedder={ENCODER}", f"system.reranker={ENCODER}"),
            *("accuracy.targets.answer_tokens.reference=7", "duration_s=1", "compliance=off"),
        )
    assert (result.verdict, result.division) == ("provisional", "open")
    assert set(scores_of(result).values()) == {100, 7}
    stages = ["rewrite", "embed", "retrieve", "rerank", "grade", "check", "generate"]
    assert list(result.final.measurement.stages) == stages
    assert (asked[-1]["temperature"], asked[-1]["max_tokens"]) == (1, 10240)
    assert graded[-1]["max_tokens"] == 4096
    searches = [body["messages"][0]["content"] for body in asked]
    assert any("'novel Emile' found" in prompt for prompt in searches)  # there was a second round
