"""Decoding a sample's image or sound, which is a file's path or is in memory."""

import io
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly


def read_image(source: str | Path | np.ndarray) -> Image.Image:
    image = Image.fromarray(source) if isinstance(source, np.ndarray) else Image.open(source)
    return image.convert("RGB")


def read_sound(source: str | Path | bytes, rate: int) -> np.ndarray:
    """A WAV file as one channel of values from -1 to 1, with `rate` of them per second."""
    own_rate, sound = wavfile.read(io.BytesIO(source) if isinstance(source, bytes) else source)
    if sound.dtype.kind != "f":
        span = np.iinfo(sound.dtype)
        sound = (sound.astype(float) - span.min) / (span.max - span.min) * 2 - 1
    return np.asarray(resample_poly(sound.reshape(len(sound), -1).mean(1), rate, own_rate))
