"""Click logs in the multi-hot format of the DLRM reference: three files for each day."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from trainbench.data.arrays import (
    Array,
    check_shape,
    content_of,
    mapped,
    parsed,
    reading,
    zip_offsets,
)
from trainbench.workloads.base import Batch, Indices, Splits


@dataclass
class Day:
    dense: Array
    labels: Array
    sparse: list[Array]  # for each feature, a fixed number of ids per sample


class Clicks:
    def __init__(self, days: list[Day], count: int | None = None) -> None:
        self.days = days
        self.starts = np.cumsum([0, *(len(day.labels) for day in days)])
        self.count = int(self.starts[-1]) if count is None else count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: Indices) -> Batch:
        # Batches are stretches of a day, but for those at the end of one.
        days = self.starts.searchsorted(indices, side="right") - 1
        breaks = np.flatnonzero((indices[1:] != indices[:-1] + 1) | (days[1:] != days[:-1])) + 1
        dense, labels, ids = [], [], []
        for first, end in zip([0, *breaks], [*breaks, len(indices)], strict=True):
            day, start = self.days[days[first]], indices[first] - self.starts[days[first]]
            rows = slice(start, start + end - first)
            dense.append(day.dense[rows])
            labels.append(day.labels[rows, 0])
            ids.append(np.concatenate([feature[rows] for feature in day.sparse], axis=1))
        parts = {"dense": dense, "labels": labels, "ids": ids}
        return {name: torch.from_numpy(np.concatenate(part)) for name, part in parts.items()}


def open_clicks(folder: Path, days: int, dense: int, hot: list[int]) -> Splits:
    """The last day is held out, and its first half is the validation set."""
    *train, last = (_day(folder, f"day_{number}", dense, hot) for number in range(days))
    return Splits(Clicks(train), Clicks([last], (len(last.labels) + 1) // 2))


def _day(folder: Path, stem: str, dense: int, hot: list[int]) -> Day:
    archive = folder / f"{stem}_sparse_multi_hot.npz"
    with reading(archive):
        content, offsets = content_of(archive), zip_offsets(archive)
        sparse = [parsed(content[offsets[f"{feature}.npy"] :]) for feature in range(len(hot))]
    day = Day(mapped(folder / f"{stem}_dense.npy"), mapped(folder / f"{stem}_labels.npy"), sparse)
    rows = len(day.dense)
    check_shape(folder / f"{stem}_dense.npy", day.dense.shape, (rows, dense))
    check_shape(folder / f"{stem}_labels.npy", day.labels.shape, (rows, 1))
    for feature, (ids, size) in enumerate(zip(sparse, hot, strict=True)):
        check_shape(f"{feature}.npy in {archive}", ids.shape, (rows, size))
    return day
