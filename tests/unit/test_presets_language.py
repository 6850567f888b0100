"""The language presets' readers and metrics. Expected scores follow the references' scripts."""

import gzip
import json
import os
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from trainbench.config.compose import compose_inference
from trainbench.config.inference import Sampling
from trainbench.core.errors import BadInput
from trainbench.inference import dataset
from trainbench.inference.datasets import language
from trainbench.inference.samples import Sample, Tokenized, salted
from trainbench.inference.systems.endpoint import Endpoint
from trainbench.inference.targets import TOKENS, check_targets

# A stand-in for a sandbox, which runs nothing: an answer passes if it contains "right".
GRADER = "import json, sys\nfor row in sys.stdin: print('right' in json.loads(row)['output'])"


def config_of(preset, path, *overrides):
    return compose_inference([f"preset={preset}", f"dataset.path={path}", *overrides])


def scores_of(config, outputs):
    indices = list(range(len(outputs)))
    return dataset.score(dataset.Scoring(dataset=config.dataset, indices=indices, outputs=outputs))


def caveats_of(config):
    return [(finding.level, finding.code) for finding in dataset.read(config.dataset).findings]


def pickled(path, **columns):
    count = len(next(iter(columns.values())))
    pd.DataFrame({"tok_input": [[1, 7, 9]] * count} | columns).to_pickle(path)
    return path


@pytest.fixture
def sandbox(tmp_path):
    (tmp_path / "grader.py").write_text(GRADER)
    return f"dataset.sandbox={sys.executable} {tmp_path}/grader.py"


@pytest.mark.parametrize("name", ["orca.pkl", "orca.pkl.gz"])
def test_llama2_has_rouge_of_stemmed_words(tmp_path, name):
    path = pickled(tmp_path / name, output=["The cats were running home.", "Yes"])
    config = config_of("llama2-70b", path)
    assert dataset.opened(config.dataset).samples()[0].input.ids.tolist() == [1, 7, 9]
    # "home the cat run" against "the cat were run home" shares 4 words, 1 pair and a sequence of 3.
    scores = scores_of(config, ["Home, the cat runs!", "No"])
    expected = {"rouge1": 2 * 4 / 9, "rouge2": 2 * 1 / 7, "rougeL": 2 * 3 / 9}
    assert {name: scores[name] for name in expected} == pytest.approx(
        {name: 100 * value / 2 for name, value in expected.items()}
    )
    assert caveats_of(config) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_llama3_8b_has_rouge_by_sentence_and_a_length_in_characters(tmp_path, encoding):
    row = {"instruction": {"llama": "Sum up"}, "input": "…", "tok_input": [128000, 5]}
    rows = [row | {"output": "Rain fell. Wind blew."}] * 2
    (path := tmp_path / "cnn_eval.json").write_text(json.dumps(rows), encoding=encoding)
    scores = scores_of(config_of("llama3.1-8b", path), [" Wind blew.  Rain fell. "] * 2)
    assert scores == pytest.approx(
        {
            "rouge1": 100,
            "rouge2": 200 / 3,
            "rougeL": 50,
            "rougeLsum": 100,
            "characters_per_sample": len("Wind blew.\nRain fell."),
        }
    )


def test_without_nltks_model_only_rouge_by_sentence_is_provisional(tmp_path, monkeypatch):
    monkeypatch.setattr(language, "_has_punkt", lambda: False)
    path = pickled(tmp_path / "data.pkl", output=["a", "b"])
    assert caveats_of(config_of("llama3.1-8b", path)) == [("warning", "other_metric")]
    assert caveats_of(config_of("llama2-70b", path)) == []


def test_gptj_fills_in_its_template_and_cuts_a_long_prompt(tmp_path, monkeypatch):
    from transformers import PreTrainedTokenizerFast

    words = ["?", "Below", "Summarize", "news", "Response:"]
    splitter = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "?"))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=splitter)
    monkeypatch.setattr(language, "_load_tokenizer", lambda name: tokenizer)
    rows = [{"instruction": "Summarize", "input": "news " * n, "output": "x"} for n in (1, 3000)]
    (path := tmp_path / "cnn_eval.json").write_text(json.dumps(rows))
    config = config_of("gptj", path)
    short, long = (one.input.ids.tolist() for one in dataset.opened(config.dataset).samples())
    assert [words[at] for at in short if at] == words[1:]
    assert (len(long), words[long[-1]]) == (1919, "news")
    assert config.sampling == Sampling(beams=4, min_tokens=30)


NEEDLE, OTHER = "aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee", "11111111-2222-3333-4444-555555555555"


@pytest.mark.parametrize(
    ("metric", "expected", "output", "scores"),
    [
        ("rouge", "a b c d", "a c", {"rougeL": 200 / 3}),
        ("niah_em", NEEDLE, f"It is {NEEDLE.upper()}.", {"exact_match": 100}),
        ("niah_em", NEEDLE, f"{NEEDLE} or {OTHER}", {"exact_match": 50}),
        ("niah_em", NEEDLE, OTHER, {"exact_match": 11.11}),  # for its 4 hyphens of 36 characters
        ("niah_em", NEEDLE, "I cannot find it", {"exact_match": 0}),
        ("qa_em", "New York|NYC", "Answer: Rome. Answer: in new  york", {"exact_match": 100}),
        ("qa_em", "New York|NYC", "Not NYC. Answer: Rome", {"exact_match": 0}),
        ("qa_em", "New York|NYC", "York", {"exact_match": 100}),
    ],
)
def test_llama3_405b_scores_each_row_by_its_metric(tmp_path, metric, expected, output, scores):
    path = pickled(tmp_path / "data.pkl", metric=[metric], gt_output=[expected])
    assert scores_of(config_of("llama3.1-405b", path), [output]) == pytest.approx(scores)


@pytest.fixture
def mixtral(tmp_path):
    return pickled(
        tmp_path / "data.pkl",
        dataset=["OpenOrca", *["GSM8K"] * 4, "MBXP", "MBXP"],
        id=list("abcdefg"),
        input=["prompt"] * 7,
        gt_output=["a b", "5600", "7", "-2.5", "3", "assert f()", "assert g()"],
    )


MIXTRAL_OUTPUTS = [
    "a b",
    "The answer is 1. No: The answer is 5,600.0, in 2 steps.",
    "3 + 4 = 7\nQ: And 9? The answer is 9",
    "So 1 - 3.5 = -2.5. The answer is that.",
    "The answer is 4, not 3",
    "right",
    "wrong",
]


def test_mixtral_runs_no_code_by_default(mixtral):
    config = config_of("mixtral-8x7b", mixtral)
    scores = scores_of(config, MIXTRAL_OUTPUTS)
    assert scores == {"rouge1": 100, "rouge2": 100, "rougeL": 100, "gsm8k": 75}
    assert caveats_of(config) == [("warning", "other_metric")]
    assert check_targets(scores | {TOKENS: 160}, {}, config.accuracy)[1] == []
    stops = [sample.input.stop for sample in dataset.opened(config.dataset).samples()]
    assert stops == [None] * 5 + ["\n```\n"] * 2


def test_a_sandbox_grades_the_code(mixtral, sandbox):
    config = config_of("mixtral-8x7b", mixtral, sandbox)
    assert caveats_of(config) == []
    scores = scores_of(config, MIXTRAL_OUTPUTS) | {TOKENS: 145}
    (miss,) = check_targets(scores, {}, config.accuracy)[1]
    assert "mbxp is 50, and must be at least 59.5584" in miss.message


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("/no/such/program", "Cannot start dataset.sandbox"),
        ("echo maybe", "should print true or false"),
        ("echo true", "grades an empty answer as true"),
    ],
)
def test_a_broken_sandbox_is_found_before_any_test(mixtral, command, message):
    with pytest.raises(BadInput, match=message):
        caveats_of(config_of("mixtral-8x7b", mixtral, f"dataset.sandbox={command}"))


@pytest.mark.parametrize(
    ("subset", "expected", "output", "score"),
    [
        ("gpqa", "B", "Answer: A. On reflection, FINAL ANSWER: (b)", 100),
        ("gpqa", "B", "Answer: Because it is B", 0),
        ("mmlu_pro", "J", "Not C, so J it is", 100),
        ("mmlu_pro", "J", "Answer: C, and never J", 0),
        ("aime1983", 42, r"\boxed{7} or \boxed{ 042 }. Answer: 9", 100),
        ("aime1983", 42, "Answer: 42", 100),
        ("aime1983", 42, "Answer: 42.", 0),  # the reference takes this for a decimal fraction
        ("math500", r"\frac{1}{2}", r"\boxed{3}, no, \boxed{\dfrac{1}{2}}", 100),
        ("math500", r"\frac{1}{2}", r"\boxed{\frac{1}{3}}", 0),
        ("math500", r"\frac{1}{2}", r"\boxed{\frac{1}{2}", 0),
    ],
)
def test_deepseek_extracts_each_subsets_answer(tmp_path, subset, expected, output, score):
    path = pickled(tmp_path / "data.pkl", dataset=[subset], ground_truth=[expected])
    scores = scores_of(config_of("deepseek-r1", path), [output])
    assert scores == {"exact_match_without_code": score, subset.removesuffix("1983"): score}


def test_deepseek_leaves_to_a_sandbox_what_the_reference_runs(tmp_path, sandbox):
    subsets = ["gpqa", "math500", "livecodebench", "livecodebench"]
    path = pickled(tmp_path / "data.pkl", dataset=subsets, ground_truth=["A", "1", "q1", "q2"])
    outputs = ["Answer: A", "right", "right", "wrong"]
    config = config_of("deepseek-r1", path, sandbox)
    assert (scores_of(config, outputs)["exact_match"], caveats_of(config)) == (75, [])
    assert scores_of(config_of("deepseek-r1", path), outputs)["exact_match_without_code"] == 50


def harmony(analysis, final):
    start = "<|start|>assistant<|channel|>final<|message|>"
    return f"<|channel|>analysis<|message|>{analysis}<|end|>{start}{final}<|return|>"


def test_gpt_oss_counts_each_question_once_and_is_timed_on_other_samples(tmp_path, sandbox):
    subsets = ["aime25"] * 8 + ["gpqa_diamond"] * 5 + ["livecodebench_v6"] * 3
    scored = {"dataset": subsets, "ground_truth": ["70"] * 8 + ["C"] * 5 + ["q"] * 3}
    for name, columns in (
        ("acc/acc_eval_ref.parquet", scored | {"input_tokens": [[200006, 1]] * 16}),
        ("perf/perf_eval_ref.parquet", {"input_tokens": [[200006, 2]] * 3}),
    ):
        (tmp_path / name).parent.mkdir()
        pd.DataFrame(columns).to_parquet(tmp_path / name)
    outputs = [harmony("", r"\boxed{70}")] * 6 + [harmony("", r"\boxed{7}")] * 2
    finals = ("C", "**C**", "So the Answer: C", "A", "D) since C is wrong")
    outputs += [harmony("Answer: C", final) for final in finals] + ["right", "wrong", "wrong"]
    config = config_of("gpt-oss-120b", tmp_path, sandbox)
    assert scores_of(config, outputs) == pytest.approx(
        {
            "exact_match": 100 * (6 / 8 + 3 / 5 + 1 / 3) / 3,
            "aime": 75,
            "gpqa": 60,
            "livecodebench": 100 / 3,
        }
    )
    timed = dataset.samples_of(dataset.opened(config.dataset), timed=True)
    assert [(one.input.ids[1], one.output_tokens) for one in timed] == [(2, 10240)] * 3
    assert (config.sampling.temperature, config.traffic.output_tokens[0]) == (1, 32768)


class Trap:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_a_pickle_cannot_run_code(tmp_path):
    path = pickled(tmp_path / "data.pkl", output=[Trap(tmp_path / "made")])
    with pytest.raises(BadInput, match=r"would call posix\.mkdir"):
        caveats_of(config_of("llama2-70b", path))
    assert not (tmp_path / "made").exists()


def test_a_table_may_be_json_lines(tmp_path):
    rows = '{"tok_input": [1, 2], "output": "007"}\r\n\r\n{"tok_input": [3], "output": "é"}\r\n'
    (path := tmp_path / "orca.jsonl").write_text(rows, encoding="utf-8-sig")
    found = [(one.input.ids.tolist(), one.answer) for one in language.OpenOrca(path).samples()]
    assert found == [([1, 2], {"output": "007"}), ([3], {"output": "é"})]


def frame(**columns):
    return pickle.dumps(pd.DataFrame(columns))


@pytest.mark.parametrize(
    ("preset", "content", "message"),
    [
        ("llama2-70b", b"", "as JSON, Parquet or a pickle"),
        ("llama2-70b", b"<html>Not found</html>", "as JSON, Parquet or a pickle"),
        ("llama2-70b", gzip.compress(frame(output=["a"]))[:-30], "as JSON, Parquet or a pickle"),
        ("llama2-70b", pickle.dumps([1]), "holds a list"),
        ("llama2-70b", frame(tok_input=[[1]], gt_output=["a"]), "no column output"),
        ("llama2-70b", frame(tok_input=[[1], [2]], output=["a", None]), "no output in row 2"),
        ("llama2-70b", frame(tok_input=["text"], output=["a"]), "not a list of token ids"),
        ("llama3.1-405b", frame(tok_input=[[1]], gt_output=["a"], metric=["f1"]), "has 'f1'"),
        ("deepseek-r1", frame(tok_input=[[1]], ground_truth=["a"], dataset=["x"]), "has 'x'"),
        ("gptj", b'[{"instruction": {}, "input": "a", "output": "b"}]', "Llama's file"),
        ("gpt-oss-120b", b"PAR1", r"acc_eval_ref\.parquet should be a file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused(tmp_path, preset, content, message):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        caveats_of(config_of(preset, tmp_path / "data"))


def body_of(sample, **sampling):
    server = Endpoint("http://127.0.0.1:1/v1", model="m", sampling=Sampling(**sampling))
    body = json.loads(server.prepare(sample))
    return {key: body[key] for key in body.keys() - {"model", "stream", "stream_options"}}


def test_a_server_gets_token_ids_and_only_the_settings_that_are_set():
    sample = Sample(Tokenized(np.array([1, 5], np.int32), "```"), output_tokens=9)
    fixed = {"prompt": [1, 5], "stop": ["```"], "max_tokens": 9}
    assert body_of(sample) == fixed | {"temperature": 0}
    sampling = {"temperature": 1, "top_p": 1, "min_tokens": 2, "skip_special_tokens": False}
    assert body_of(sample, **sampling) == fixed | sampling
    with pytest.raises(BadInput, match="no beam search"):
        body_of(sample, beams=4)


def test_token_ids_are_salted_against_a_prefix_cache():
    sample = Sample(Tokenized(np.arange(10_000, dtype=np.int32), "stop"))
    first, second = (salted(sample).input for _ in range(2))
    assert first.ids[:3].tolist() != second.ids[:3].tolist()
    assert (first.ids[3:].tolist(), first.stop) == (list(range(10_000)), "stop")
