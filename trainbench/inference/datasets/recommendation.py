"""The data sets of DLRM v2 and v3. Both are large, so an input only says where its data is."""

import csv
import math
from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from scipy.special import entr

from trainbench.config.data import Data
from trainbench.core.errors import BadInput
from trainbench.core.files import bundled
from trainbench.core.importing import needing
from trainbench.data.arrays import Array, reading
from trainbench.data.cache import fetch
from trainbench.inference.dataset import Dataset
from trainbench.inference.samples import Sample
from trainbench.workloads.dlrm import open_day

with needing("presets"):
    from sklearn.metrics import roc_auc_score

QUERY_SIZE_SEED = 123  # the reference's --numpy-rand-seed
KEPT_DECIMALS = 7  # as fine as float32 is for a probability, and a third as long in JSON

MAX_CANDIDATES = 2048
MAX_HISTORY = 16_384 - MAX_CANDIDATES - 1  # the model's sequence also has the user's id
LIKED_RATING = 3.5
MIN_PROBABILITY = 1e-12  # where TorchRec clamps a prediction before it takes the logarithm

_mapped_day = cache(open_day)


class Pairs(NamedTuple):
    """A query of DLRM v2: consecutive user-item pairs of one day."""

    file: Path
    day: int
    dense_features: int
    ids_per_table: tuple[int, ...]
    first: int
    end: int

    def read(self) -> tuple[Array, Array]:
        """The dense features and the ids, with a row for each pair. The tables are side by side."""
        day = _mapped_day(self.file.parent, self.dense_features, self.ids_per_table, self.day)
        rows = slice(self.first, self.end)
        return day.dense[rows].copy(), np.hstack([ids[rows] for ids in day.sparse])


class Criteo(Dataset):
    """The first half of a day in the multi-hot format. The output is a score for each pair."""

    def __init__(
        self,
        path: Path,
        day: int,
        dense_features: int,
        ids_per_table: list[int],
        query_sizes: list[int],
    ) -> None:
        self.path, self.day, self.query_sizes = path, day, query_sizes
        self.dense_features, self.ids_per_table = dense_features, tuple(ids_per_table)

    def samples(self) -> list[Sample]:
        shape = (self.dense_features, self.ids_per_table)
        labels = open_day(self.path, *shape, self.day).labels[:, 0]
        ends = query_ends((len(labels) + 1) // 2, self.query_sizes)
        file = self.path / f"day_{self.day}_sparse_multi_hot.npz"
        return [
            Sample(Pairs(file, self.day, *shape, first, end), answer=labels[first:end])
            for first, end in zip([0, *ends], ends, strict=False)
        ]

    def condensed(self, sample: Sample, output: Any) -> Any:
        return _predictions(output, len(sample.answer)).round(KEPT_DECIMALS).tolist()

    def score_names(self) -> Sequence[str]:
        return ("AUC",)

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> dict[str, float]:
        labels = np.concatenate([sample.answer for sample in samples])
        return {"AUC": 100 * roc_auc_score(labels, np.concatenate(outputs))}


class MovieTweetings(Criteo):
    """The ratings that `dlrm_tiny` is evaluated on, from the data cache unless there is a path."""

    def __init__(self, path: Path | None = None, **shape: Any) -> None:
        source = (bundled("conf") / "data/movietweetings.yaml").read_text(encoding="utf-8")
        data = Data.model_validate(yaml.safe_load(source))
        super().__init__(path or fetch(data, {}).folder, **shape)


def query_ends(pairs: int, sizes: Sequence[int]) -> list[int]:
    """Cut the pairs into queries as the reference does, by drawing each size from `sizes`."""
    if not sizes or min(sizes) < 1:
        raise BadInput("dataset.query_sizes must be a list of sizes of 1 or more.")
    draws = np.random.RandomState(QUERY_SIZE_SEED).randint(len(sizes), size=pairs // min(sizes) + 1)
    ends = np.cumsum(np.array(sizes)[draws])
    return [*ends[ends < pairs].tolist(), pairs]


class Interactions(NamedTuple):
    user: int
    history: Array  # the ids of the items that the user has rated, oldest first
    ratings: Array  # of those items, from 1 to 5
    candidates: Array  # the ids of the items to be scored


class Request(NamedTuple):
    """A query of DLRM v3: one user at one timestamp.

    A user's row has four cells for each period: the candidates, their ratings, the items that the
    user then rated, and those ratings. There is a period before the first timestamp, and one
    for evaluation after the training timestamps. The latter is not part of the history.
    """

    file: Path
    offset: int  # of the user's row
    user: int
    timestamp: int
    training_timestamps: int

    def read(self) -> Interactions:
        *earlier, now = self._periods()
        del earlier[self.training_timestamps + 1]
        items, ratings = (",".join(p[cell] for p in earlier if p[0]) for cell in (2, 3))
        return Interactions(
            self.user,
            _numbers(items, np.int32, MAX_HISTORY),
            _numbers(ratings, np.float32, MAX_HISTORY),
            _numbers(now[0], np.int32, MAX_CANDIDATES),
        )

    def labels(self) -> Array:
        """Whether the user liked each candidate."""
        return _numbers(self._periods()[-1][1], np.float32, MAX_CANDIDATES) >= LIKED_RATING

    def _periods(self) -> list[list[str]]:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            cells = next(csv.reader([file.readline().decode()]), [])
        count = 4 * (self.timestamp + 3)
        if len(cells) % 4 or len(cells) < count or not cells[count - 4]:
            raise BadInput(
                f"{self.file} has no candidates for user {self.user} at timestamp "
                f"{self.timestamp}. It is incomplete, or does not belong with offset.csv."
            )
        return [cells[start : start + 4] for start in range(0, count, 4)]


class SyntheticStreaming(Dataset):
    """The requests of the users in 0.csv. The output is a probability for each candidate."""

    def __init__(self, path: Path, training_timestamps: int, timestamps: int) -> None:
        self.path = path / "sampled_data" if (path / "sampled_data").is_dir() else path
        self.inferred = range(training_timestamps, timestamps)

    def samples(self) -> list[Sample]:
        (offsets,) = _rows_of_integers(self.path / "offset.csv", range(1))
        users_by_time = _rows_of_integers(self.path / "requests_per_ts.csv", self.inferred)
        requests = [
            Request(self.path / "0.csv", int(offsets[user]), user, timestamp, self.inferred.start)
            for timestamp, users in zip(self.inferred, users_by_time, strict=True)
            for user in users[users < len(offsets)].tolist()
        ]
        max(requests, key=lambda request: request.offset).read()  # fails if the file is cut off
        return list(map(Sample, requests))

    def condensed(self, sample: Sample, output: Any) -> Any:
        """The sums that the metrics need, scaled alike so that two runs can be compared."""
        labels = sample.input.labels()
        predicted = _predictions(output, len(labels))
        if predicted.min() < 0 or predicted.max() > 1:
            raise BadInput("The system must give probabilities from 0 to 1, and not logits.")
        clamped = predicted.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        cross_entropy = -np.log(np.where(labels, clamped, 1 - clamped)).sum()
        sums = [len(labels), labels.sum(), cross_entropy, np.sum((predicted >= 0.5) == labels)]
        # TorchRec's session AUC leaves out a request whose labels or predictions are all equal.
        is_ranked = 0 < labels.sum() < len(labels) and predicted.min() < predicted.max()
        auc = roc_auc_score(labels, predicted) if is_ranked else 0
        return [*(float(total) / MAX_CANDIDATES for total in sums), float(is_ranked), float(auc)]

    def score_names(self) -> Sequence[str]:
        return ("AUC", "accuracy", "NE")

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> dict[str, float]:
        count, liked, cross_entropy, correct, ranked, auc = np.sum(outputs, axis=0)
        entropy = entr(liked / count) + entr(1 - liked / count)
        return {
            "AUC": 100 * auc / ranked if ranked else 50,
            "accuracy": 100 * correct / count,
            "NE": 100 * cross_entropy / count / entropy if entropy else math.nan,
        }


def _predictions(output: Any, count: int) -> Array:
    values = np.array(output.tolist() if hasattr(output, "tolist") else output, float).ravel()
    if len(values) != count:
        raise BadInput(f"The system gave {len(values):,} predictions for a query of {count:,}.")
    if not np.isfinite(values).all():
        raise BadInput("The system gave a prediction that is not a finite number.")
    return values


def _numbers(text: str, dtype: Any, limit: int | None = None) -> Array:
    return np.fromstring(text, dtype, sep=",")[:limit].copy()


def _rows_of_integers(path: Path, numbers: range) -> list[Array]:
    """Each row of these files is one quoted cell, which is too long for the csv module."""
    with reading(path), path.open(encoding="utf-8-sig") as file:
        lines = islice(file, numbers.start, numbers.stop)
        rows = [_numbers(line.strip().strip('"'), np.int64) for line in lines]
        if len(rows) < len(numbers):
            raise ValueError(f"it has fewer than {numbers.stop} rows")
    return rows
