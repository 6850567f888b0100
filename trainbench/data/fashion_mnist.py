"""Prepares Fashion-MNIST in the FLUX reference's format, with fixed stand-ins for the encoders."""

import gzip
import hashlib
import io
import json
from pathlib import Path

import numpy as np

from trainbench.core.importing import needing
from trainbench.data.arrays import Array

with needing("flux"):
    import pyarrow as pa

CAPTIONS = [
    "t-shirt or top",
    "pair of trousers",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
]
CAPTION_TOKENS, ENCODING_WIDTH = 4, 32
VALIDATION_IMAGES = 256
LOG_VARIANCE = -10  # of every latent, so that the encoder adds almost no noise


def as_encodings(sources: list[Path], out: Path) -> None:
    images, labels = (np.frombuffer(gzip.decompress(s.read_bytes()), np.uint8) for s in sources)
    images, labels = images[16:].reshape(-1, 28, 28), labels[8:]  # skip the IDX headers
    # Padded to 32 pixels and halved. Each square of four pixels then becomes four channels.
    halved = np.pad(images, [(0, 0), (2, 2), (2, 2)]).reshape(-1, 8, 2, 2, 8, 2, 2).mean((3, 6))
    latents = halved.transpose(0, 2, 4, 1, 3).reshape(-1, 4, 8, 8) / 127.5 - 1
    texts = [_encode_caption(caption) for caption in CAPTIONS]
    columns = {
        "t5_encodings": [_as_bf16_npy(text) for text in texts],
        "clip_encodings": [_as_bf16_npy(text.mean(axis=0)) for text in texts],
        "logvar": [_as_bf16_npy(np.full(latents.shape[1:], LOG_VARIANCE))] * len(texts),
    }
    table = pa.table(
        {name: pa.array(by_label).take(labels) for name, by_label in columns.items()}
        | {
            "mean": [_as_bf16_npy(latent) for latent in latents],
            "timestep": np.arange(len(labels)) % 8,
        }
    )
    _save(table[:VALIDATION_IMAGES], out / "validation")
    _save(table[VALIDATION_IMAGES:].drop_columns("timestep"), out / "train")
    (out / "empty_encodings").mkdir()
    empty = _encode_caption("")[None].astype(np.float16)
    np.save(out / "empty_encodings/t5_empty.npy", empty)
    np.save(out / "empty_encodings/clip_empty.npy", empty.mean(axis=1))


def _encode_caption(caption: str) -> Array:
    """Each word as a vector of signs, from its hash."""
    words = (caption.split() + [""] * CAPTION_TOKENS)[:CAPTION_TOKENS]
    hashes = [list(hashlib.shake_128(word.encode()).digest(ENCODING_WIDTH)) for word in words]
    return np.where(np.array(hashes) % 2, 1.0, -1.0)


def _as_bf16_npy(values: Array) -> bytes:
    upper_halves = (values.astype(np.float32).view(np.uint32) + 0x8000) >> 16  # bf16, rounded
    np.save(file := io.BytesIO(), upper_halves.astype(np.uint16))
    return file.getvalue()


def _save(table: pa.Table, folder: Path) -> None:
    folder.mkdir()
    name = "data-00000-of-00001.arrow"
    with pa.ipc.new_stream(str(folder / name), table.schema) as stream:
        stream.write_table(table)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name}]}))
