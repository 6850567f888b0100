"""The tiny vision-language, image and video presets, with real models and through LoadGen."""

import pytest
import torch
import transformers
from support.inference import errors_of, infer

from trainbench.inference.datasets import shapes
from trainbench.inference.datasets.image_encoders import Clip
from trainbench.inference.systems.diffusers_system import Diffusers
from trainbench.inference.systems.stand_in_pipelines import _tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.trains]


def degraded(tmp_path, preset, *overrides):
    """The result of a changed system, with the run in `good` as its reference."""
    reference = f"accuracy.reference_run={tmp_path}/good"
    return infer(tmp_path / "bad", f"preset={preset}", reference, "compliance=off", *overrides)


@pytest.mark.parametrize(
    ("preset", "stand_in", "denoiser"),
    [("stable-diffusion-xl-tiny", "sdxl", "unet"), ("wan-2.2-tiny", "wan", "transformer")],
)
def test_a_pipeline_passes_and_a_damaged_one_fails(tmp_path, preset, stand_in, denoiser):
    good = infer(tmp_path / "good", f"preset={preset}")
    assert (good.verdict, good.source, errors_of(good)) == ("provisional", "loadgen", [])
    assert good.accuracy.score > 70  # the stand-in has learnt to draw its captions

    pipeline = Diffusers(f"stand-in:{stand_in}").model
    for weights in getattr(pipeline, denoiser).parameters():
        weights.data = (weights.data * 8).round() / 8  # far too coarse a quantisation
    pipeline.save_pretrained(tmp_path / "damaged")
    bad = degraded(tmp_path, preset, f"system.model={tmp_path}/damaged")
    assert (set(errors_of(bad)), bad.metric) == ({"accuracy"}, None)


def test_the_vision_language_model_passes_and_fails_without_sight(tmp_path):
    good = infer(tmp_path / "good", "preset=qwen3-vl-tiny")
    assert (good.verdict, good.source) == ("valid", "loadgen")
    assert good.accuracy.score > 0.6

    bad = degraded(tmp_path, "qwen3-vl-tiny", "system.processing.rescale_factor=0.0")
    assert (errors_of(bad), bad.metric) == (["accuracy"], None)


def test_the_clip_score_is_the_cosine_that_the_model_itself_computes(tmp_path):
    caption, image = "a red circle", shapes.drawing("red", "circle", 64)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.CLIPConfig(
        text_config=sizes | {"vocab_size": 8, "eos_token_id": 2}, vision_config=sizes
    )
    model = transformers.CLIPModel(config).eval()
    processor, tokenizer = transformers.CLIPImageProcessorPil(), _tokenizer([caption])
    for part in (model, processor, tokenizer):
        part.save_pretrained(tmp_path)
    output = model(
        input_ids=torch.tensor([tokenizer(caption).input_ids]),
        pixel_values=processor(image, return_tensors="pt").pixel_values,
    )
    expected = (output.logits_per_image / model.logit_scale.exp()).item()
    assert Clip(str(tmp_path)).similarity(caption, [image]) == pytest.approx(expected, abs=1e-5)
