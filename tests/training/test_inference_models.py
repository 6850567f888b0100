"""Inference on real models, and against a real server."""

import shutil
import sys
from importlib.util import find_spec

import pytest
from support import BRIEF, require
from support.inference import errors_of, infer

QUICK = ("duration_s=1", "limit.percentile=80")
SCENARIOS = [
    ("offline",),
    ("single_stream",),
    ("multi_stream", "samples_per_query=2"),
    ("server", "qps=10", "limit.latency_ms=20000"),
    ("interactive", "qps=10", "limit.latency_ms=10000"),
]


def test_batched_decoding_matches_transformers_generate(tmp_path):
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    from trainbench.inference.samples import Sample
    from trainbench.inference.systems.language import Language

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=1.0, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    system = Language(str(tmp_path), threads=1, device="cpu")
    prompts = [system.prepare(Sample(text, output_tokens=6)) for text in ("One", "a b c d e f g")]
    steps = [step for step, _ in zip(system.generate(prompts), range(6), strict=False)]
    for prompt, ours in zip(prompts, zip(*steps, strict=True), strict=True):
        theirs = system.model.generate(
            torch.tensor([prompt.ids]), max_new_tokens=6, do_sample=False
        )
        assert list(ours) == theirs[0, -6:].tolist()


def test_the_default_model_runs(tmp_path):
    result = infer(tmp_path, "scenario=offline", "duration_s=0.2", "traffic.samples=16")
    assert (result.verdict, result.metric.unit) == ("valid", "samples/s")
    assert 99.99 < result.accuracy.percent <= 100


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda words: words[0])
def test_a_real_model_runs_in_every_scenario(tmp_path, scenario):
    result = infer(tmp_path, *QUICK, "traffic.samples=16", f"scenario={scenario[0]}", *scenario[1:])
    assert result.verdict == "valid"
    assert result.final.loadgen.valid


@pytest.mark.slow
@pytest.mark.parametrize("system", ["language", "vision", "speech"])
def test_the_examples_run(tmp_path, system):
    require(system != "speech" or shutil.which("espeak-ng"), "needs espeak-ng")
    result = infer(tmp_path, f"system={system}", "scenario=offline", *QUICK, "traffic.samples=8")
    assert result.verdict == "valid"
    assert result.accuracy.score > 0.7


@pytest.mark.slow
def test_a_trained_model_is_served_and_a_damaged_copy_is_caught(cli):
    import torch
    from transformers import AutoModelForCausalLM

    cli("run", *BRIEF, "runs=1", "benchmark.save=model")
    model, damaged = cli.cwd / "model", shutil.copytree(cli.cwd / "model", cli.cwd / "damaged")
    common = ("system=language", *QUICK, "qps=20", "traffic.samples=32")
    result = infer(cli.cwd / "good", *common, f"system.model={model}")
    assert (result.verdict, result.output_tokens) == ("valid", 8)
    weights = AutoModelForCausalLM.from_pretrained(model)
    for parameter in weights.parameters():  # a crude quantisation, to three levels
        step = parameter.data.abs().max()
        parameter.data = torch.round(parameter.data / step) * step
    weights.save_pretrained(damaged)
    against = (f"system.model={damaged}", f"system.reference.model={model}")
    assert errors_of(infer(cli.cwd / "bad", *common, *against)) == ["accuracy"]


@pytest.mark.slow
def test_a_real_server_streams(tmp_path):
    require(find_spec("openai"), "needs transformers[serving]")
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = f"{sys.prefix}/bin/transformers serve {model} --host 127.0.0.1 --port {{port}}"
    result = infer(
        tmp_path,
        *("system=endpoint", f"system.serve={command}", f"system.model={model}"),
        *("scenario=single_stream", "duration_s=1", "limit.percentile=50", "compliance=off"),
        *("traffic.samples=3", "traffic.prompt_tokens=8", "traffic.output_tokens=4"),
    )
    assert (result.verdict, result.output_tokens) == ("provisional", 4)
    times = result.final.measurement.times
    assert times["latency"].mean == pytest.approx(times["ttft"].mean + 3 * times["tpot"].mean)
