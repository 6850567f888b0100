"""The tiny presets for question answering, vision and speech, on their pretrained models."""

import shutil

import pytest
from support import require
from support.inference import errors_of, infer

# Each preset's fewest samples, and a score that only a working model reaches.
PRESETS = {
    "bert-tiny": ("dataset.paragraphs=3", 70),
    "resnet50-tiny": ("dataset.images=12", 60),
    "retinanet-tiny": ("dataset.images=8", 40),
    "whisper-tiny": ("dataset.sentences=8", 70),
}


def quantised(model, folder):
    """A copy of the model whose matrices have only seven values."""
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file, save_file

    files = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    weights = load_file(shutil.copytree(files, folder) / "model.safetensors")
    for name, values in weights.items():
        if values.ndim > 1 and values.is_floating_point():
            step = values.abs().max() / 3
            weights[name] = (values / step).round() * step
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESETS)
def test_a_tiny_preset_gives_a_result_and_catches_a_damaged_model(tmp_path, preset):
    require(preset != "whisper-tiny" or shutil.which("espeak-ng"), "needs espeak-ng")
    size, least = PRESETS[preset]
    words = (f"preset={preset}", size, "duration_s=1")
    good = infer(tmp_path / "good", *words)
    assert (good.verdict, good.final.loadgen.valid) == ("valid", True)
    assert good.accuracy.score > least
    damaged = quantised(good.config.system.options["model"], tmp_path / "model")
    bad = infer(tmp_path / "bad", *words, f"system.model={damaged}", "compliance=off")
    assert (errors_of(bad), bad.accuracy.reference) == (["accuracy"], good.accuracy.reference)
