"""The language presets on real models, and on a server that samples."""

import sys

import numpy as np
import pandas as pd
import pytest
from support.inference import SYSTEMS, errors_of, infer, message_of

from trainbench.config.inference import Sampling
from trainbench.inference.samples import Sample, Tokenized

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = ("preset=language-tiny", "dataset.count=4", "duration_s=0.5", "compliance=off")


def test_the_tiny_preset_gives_a_result_and_a_damaged_model_fails(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    good = infer(tmp_path / "good", *QUICK)
    assert (errors_of(good), good.final.loadgen.valid) == ([], True)
    assert good.accuracy.score > 30
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    for weights in model.model.layers.parameters():  # a crude quantisation, to 4 bits
        step = weights.data.abs().max() / 7
        weights.data = torch.round(weights.data / step) * step
    model.save_pretrained(damaged := tmp_path / "damaged")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(damaged)
    against = (f"system.model={damaged}", f"accuracy.reference_run={tmp_path}/good")
    bad = infer(tmp_path / "bad", *QUICK, *against)
    assert (set(errors_of(bad)), bad.metric) == ({"accuracy"}, None)
    assert "rouge1" in message_of(bad, "accuracy")


@pytest.fixture(scope="module")
def system():
    from trainbench.inference.systems.language import Language

    return Language(MODEL, threads=1, device="cpu")


def prompt_of(system, text, stop=None):
    ids = np.array(system.tokenizer(text).input_ids, np.int32)
    return system.prepare(Sample(Tokenized(ids, stop), output_tokens=8))


def generated(system, prompts, steps=8, **sampling):
    system.sampling = Sampling(**sampling)
    rows = zip(
        *(step for _, step in zip(range(steps), system.generate(prompts), strict=False)),
        strict=True,
    )
    return [[token for token in row if token is not None] for row in rows]


def test_token_ids_get_no_template_and_end_at_their_stop_text(system):
    prompts = [prompt_of(system, "1, 2, 3,", stop) for stop in (" 5", None)]
    assert prompts[0].ids == system.tokenizer("1, 2, 3,").input_ids
    assert list(map(system.decode, generated(system, prompts))) == [" 4, 5", " 4, 5, 6"]


def test_the_sequence_ends_no_sooner_than_min_tokens(system):
    question = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"
    prompts = [prompt_of(system, f"{question}Hello! How can I help you today?")]
    assert generated(system, prompts) == [system.eos_ids]
    assert not set(generated(system, prompts, min_tokens=3)[0][:3]) & set(system.eos_ids)


def test_sampling_follows_the_models_probabilities(system):
    import torch

    torch.manual_seed(0)
    prompt = prompt_of(system, "It")
    best = system.model(torch.tensor([prompt.ids])).logits[0, -1].topk(2)
    drawn = [row[0] for row in generated(system, [prompt] * 300, 1, temperature=2, top_k=2)]
    assert set(drawn) == set(best.indices.tolist())
    share = (best.values / 2).softmax(0)[0].item()
    assert drawn.count(best.indices[0].item()) / 300 == pytest.approx(share, abs=0.09)
    nucleus = generated(system, [prompt] * 8, 1, temperature=1, top_p=0.001)
    assert nucleus == [[best.indices[0].item()]] * 8


def test_a_batch_of_beam_searches_equals_the_references_call(system):
    import torch

    system.sampling = Sampling(beams=4, min_tokens=4)
    prompts = [prompt_of(system, text) for text in ("Once upon", "The old man said that the")]
    settings = {"num_beams": 4, "early_stopping": True, "min_new_tokens": 4, "max_new_tokens": 8}
    alone = [system.model.generate(torch.tensor([one.ids]), **settings)[0] for one in prompts]
    assert system.generate is None
    assert system.predict(prompts) == [
        system.decode(row[len(one.ids) :]) for row, one in zip(alone, prompts, strict=True)
    ]


def sampling_server(flags=""):
    command = f"{sys.executable} {SYSTEMS}/sampling_server.py {{port}} {flags}"
    return ["system=endpoint", f"system.serve={command}", "scenario=offline", "duration_s=0.1"]


@pytest.mark.parametrize(
    ("flags", "errors"), [("", []), ("--careless-after 400", ["timed_answers"])]
)
def test_a_sampling_server_is_judged_by_its_scores(tmp_path, flags, errors):
    rows = {"tok_input": [[1, n] for n in range(300)], "dataset": "gpqa", "ground_truth": "B"}
    pd.DataFrame(rows).to_pickle(tmp_path / "data.pkl")
    result = infer(
        tmp_path / "out",
        *("preset=deepseek-r1", f"dataset.path={tmp_path}/data.pkl", "sampling.temperature=1"),
        "accuracy.targets.tokens_per_sample.reference=22",
        *sampling_server(flags),
    )
    assert errors_of(result) == errors


@pytest.mark.parametrize(("tokens", "errors"), [(42, []), (22, ["timed_answers"])])
def test_gpt_oss_is_scored_on_one_file_and_timed_on_another(tmp_path, tokens, errors):
    scored = {"input_tokens": [[1, 2]] * 100, "dataset": "gpqa_diamond", "ground_truth": "B"}
    timed = {"input_tokens": [[1, *[n] * 30] for n in range(150)]}
    for name, rows in (("acc/acc", scored), ("perf/perf", timed)):
        (path := tmp_path / f"{name}_eval_ref.parquet").parent.mkdir()
        pd.DataFrame(rows).to_parquet(path)
    result = infer(
        tmp_path / "out",
        *("preset=gpt-oss-120b", f"dataset.path={tmp_path}", f"dataset.timed_tokens={tokens}"),
        *sampling_server(),
    )
    accuracy_run = next(run for run in result.steps if run.name.endswith("accuracy"))
    assert (accuracy_run.measurement.prompt_tokens, result.final.measurement.prompt_tokens) == (
        2,
        31,
    )
    assert errors_of(result) == errors
