"""Images and captions that frozen encoders have processed, as the FLUX reference stores them.

A split is a folder of Arrow streams, listed in `state.json`. Each value is a .npy file of bf16.
"""

import json
import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from trainbench.data.arrays import check_shape, mapped, parsed, reading
from trainbench.workloads.base import Batch, Indices

Shapes = dict[str, tuple[int, ...]]  # of one sample, by column
EVALUATED_TIMES = 8
CAPTIONS = {"t5_encodings": "t5_empty.npy", "clip_encodings": "clip_empty.npy"}


class Encodings:
    def __init__(self, folder: Path, shapes: Shapes, *, timed: bool = False) -> None:
        self.shapes = shapes
        with reading(listing := folder / "state.json"):
            names = [file["filename"] for file in json.loads(listing.read_bytes())["_data_files"]]
        self.parts = [part for name in names for part in _parts(folder / name, shapes, timed)]
        self.starts = [0, *accumulate(len(part["mean"]) for part in self.parts)]

    def __len__(self) -> int:
        return self.starts[-1]

    def values(self, indices: Indices, column: str) -> list[pa.Scalar]:
        numbers = ((bisect_right(self.starts, index) - 1, index) for index in indices.tolist())
        return [self.parts[part][column][index - self.starts[part]] for part, index in numbers]

    def __getitem__(self, indices: Indices) -> Batch:
        batch = {}
        for column, shape in self.shapes.items():
            size = 2 * math.prod(shape)  # the header before it was checked when opening
            rows = bytearray().join(
                memoryview(value.as_buffer())[-size:] for value in self.values(indices, column)
            )
            batch[column] = torch.frombuffer(rows, dtype=torch.bfloat16).view(-1, *shape)
        return batch


def _parts(path: Path, shapes: Shapes, timed: bool) -> list[dict[str, pa.Array]]:
    # The mapping outlives the file's descriptor, which matters with thousands of files.
    with reading(path), pa.memory_map(str(path)) as file:
        columns = [*shapes, "timestep"] if timed else [*shapes]
        records = [record for record in pa.ipc.open_stream(file) if len(record)]
        parts = [{column: record[column] for column in columns} for record in records]
        for column, shape in shapes.items() if parts else []:
            first = parsed(np.frombuffer(parts[0][column][0].as_buffer(), np.uint8))
            if first.dtype != np.uint16:
                raise ValueError(f"{column} holds {first.dtype}, and not the bits of bf16")
            found = first.shape[1:] if first.shape == (1, *shape) else first.shape
            check_shape(f"{column} in {path}", found, shape)
        return parts


@dataclass
class Noised:
    """Adds what is random in a step. Each sample draws its own, whichever rank has it."""

    encodings: Encodings
    no_caption: Batch
    caption_dropout: float

    def __len__(self) -> int:
        return len(self.encodings)

    def __getitem__(self, indices: Indices) -> Batch:
        """For evaluation: the stored times, and the same noise each time."""
        steps = [value.as_py() for value in self.encodings.values(indices, "timestep")]
        batch, _ = self._with_noise(indices, seed=0)
        return batch | {"time": torch.tensor(steps) / EVALUATED_TIMES}

    def drawn(self, indices: Indices, seed: int) -> Batch:
        batch, (times, chances) = self._with_noise(indices, seed)
        for position in np.flatnonzero(chances < self.caption_dropout):
            for column, empty in self.no_caption.items():
                batch[column][position] = empty
        return batch | {"time": torch.from_numpy(times)}

    def _with_noise(self, indices: Indices, seed: int) -> tuple[Batch, np.ndarray]:
        noise = np.empty((len(indices), 2, *self.encodings.shapes["mean"]), np.float32)
        uniform = np.empty((len(indices), 2), np.float32)
        bits = np.random.Philox(key=seed)
        random, state = np.random.Generator(bits), bits.state
        for position, index in enumerate(indices):
            state["state"]["counter"][-1] = index  # a stream of its own, without a new generator
            bits.state = state
            random.random(dtype=np.float32, out=uniform[position])
            random.standard_normal(dtype=np.float32, out=noise[position])
        return self.encodings[indices] | {"noise": torch.from_numpy(noise)}, uniform.T.copy()


def empty_captions(folder: Path, shapes: Shapes) -> Batch:
    arrays = {column: mapped(folder / name) for column, name in CAPTIONS.items()}
    for column, array in arrays.items():
        check_shape(folder / CAPTIONS[column], array.shape, (1, *shapes[column]))
    return {column: torch.tensor(array[0]).bfloat16() for column, array in arrays.items()}
