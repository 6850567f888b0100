"""agentic-tiny on its pretrained model, and on a damaged copy."""

import pytest
from support.inference import errors_of, infer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEW = ("preset=agentic-tiny", "dataset.count=4")


@pytest.mark.slow
def test_the_model_passes_and_a_damaged_copy_fails(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    good = infer(tmp_path / "good", *FEW)
    assert (good.verdict, good.metric.unit, good.final.loadgen.valid) == ("valid", "tokens/s", True)
    assert (good.final.measurement.sessions.turns, good.accuracy.score > 40) == (12, True)

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    for weights in (one.data for one in model.model.layers.parameters() if one.dim() == 2):
        step = weights.abs().amax(1, keepdim=True) / 3  # a crude quantisation, to three bits
        weights.copy_(torch.round(weights / step) * step)
    model.save_pretrained(tmp_path / "damaged")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path / "damaged")
    damaged = f"system.model={tmp_path}/damaged", f"accuracy.reference_run={tmp_path}/good"
    bad = infer(tmp_path / "bad", *FEW, *damaged)
    assert errors_of(bad) == ["accuracy"]
