"""Prepares film ratings as click logs in Criteo's format. A rating of 8 or more is a click."""

import zlib
from pathlib import Path

import numpy as np

DAYS = 10
GENRES_PER_FILM = 3
MIN_CLICK_RATING = 8


def as_clicks(sources: list[Path], out: Path) -> None:
    ratings, movies = ([line.split("::") for line in _lines(source)] for source in sources)
    ratings.sort(key=lambda fields: zlib.crc32("::".join(fields).encode()))  # a fixed shuffle
    users, films, scores, times = np.array(ratings, dtype=np.int64).T
    details = {int(film): (int(title[-5:-1]), genres.split("|")) for film, title, genres in movies}
    years = np.array([details[film][0] for film in films])
    genres = [(details[film][1] * GENRES_PER_FILM)[:GENRES_PER_FILM] for film in films]
    features = [_category_ids(np.array(values)) for values in (users, films, genres, years)]
    age, days = years.max() - years, (times - times.min()) / 86_400
    dense = np.log1p(np.stack([age, days], axis=1)).astype(np.float32)
    labels = (scores[:, None] >= MIN_CLICK_RATING).astype(np.int32)
    for day, rows in enumerate(np.array_split(np.arange(len(labels)), DAYS)):
        np.save(out / f"day_{day}_dense.npy", dense[rows])
        np.save(out / f"day_{day}_labels.npy", labels[rows])
        sparse = {str(number): ids[rows] for number, ids in enumerate(features)}
        np.savez(out / f"day_{day}_sparse_multi_hot.npz", allow_pickle=False, **sparse)


def _lines(path: Path) -> list[str]:
    return [line.decode() for line in path.read_bytes().splitlines()]


def _category_ids(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1].reshape(len(values), -1).astype(np.int32)
