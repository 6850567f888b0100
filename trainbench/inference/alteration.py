"""Slightly altered copies of inputs that are no prompts, for the test for caching.

A cache may outlive its process, so only an input that never existed before is sure to miss it.
"""

import io
import json
import os
import random
import secrets
import wave
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "WEBP")
PATCH = 8  # the side of the square of noise in an image
NOISY_VALUES = 64  # how many values of a sound or an array are changed
PADDING = 16  # characters of random white space


class Altered(NamedTuple):
    input: Any
    is_new: bool  # False if it decodes to the same content, which a cache may have as its key


def altered(value: Any, folder: Path) -> Altered:
    """A file is copied to `folder`. A value that cannot be altered safely is returned as it is."""
    if isinstance(value, str | Path) and os.path.isfile(value):  # noqa: PTH113
        content = Path(value).read_bytes()
        noisy = _noisy_file(content)
        copy = folder / (secrets.token_hex(8) + "".join(Path(value).suffixes))
        copy.write_bytes(noisy or content + _padding().encode())
        return Altered(type(value)(copy), bool(noisy))
    if isinstance(value, bytes) and (noisy := _noisy_file(value)):
        return Altered(noisy, True)
    if isinstance(value, np.ndarray):
        rng = np.random.default_rng()
        if value.dtype.kind == "f" and value.any():
            return Altered((value * rng.uniform(0.99, 1, value.shape)).astype(value.dtype), True)
        if value.dtype == np.uint8 and value.size >= NOISY_VALUES:
            return Altered(value ^ rng.integers(2, size=value.shape, dtype=np.uint8), True)
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError):
            json.loads(value)
            return Altered(value + _padding(), False)
    return Altered(value, False)


def _padding() -> str:
    return "".join(random.SystemRandom().choices(" \t\r\n", k=PADDING))


def _noisy_file(content: bytes) -> bytes | None:
    """Add noise to the middle of an image or a WAV file, where no crop removes it."""
    no_image = OSError, ValueError, SyntaxError, Image.DecompressionBombError
    with suppress(*no_image), Image.open(io.BytesIO(content)) as image:
        if image.format in IMAGE_FORMATS:
            noise = Image.frombytes(image.mode, (PATCH, PATCH), os.urandom(4 * PATCH**2))
            image.paste(noise, (image.width // 2, image.height // 2))
            image.save(saved := io.BytesIO(), image.format)
            return saved.getvalue()
    with suppress(wave.Error, EOFError), wave.open(source := io.BytesIO(content)) as sound:
        start, width = source.tell(), sound.getsampwidth()  # the header has just been read
        count = len(sound.readframes(sound.getnframes())) // width
        changed = bytearray(content)
        for index in range(count // 2, count)[:NOISY_VALUES]:
            changed[start + index * width] ^= secrets.randbits(2)  # the lowest byte comes first
        return bytes(changed) if count else None
    return None
