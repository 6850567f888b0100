"""JPEG images with boxes in COCO's format, laid out as the RetinaNet reference has OpenImages."""

import hashlib
import io
import json
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.nn.functional import interpolate

from trainbench.core.errors import BadInput
from trainbench.data.arrays import Array, reading
from trainbench.workloads.base import Batch, Indices

LABELS = "labels/openimages-mlperf.json"
DECODERS = 8
THREADED_FROM_SIDE = 256  # smaller images are decoded sooner than handed to a thread
NO_BOX = -1  # the class of the rows that fill a tensor of boxes up
# The columns of an annotation.
IMAGE, BOX, CLASS, CROWD, COLUMNS = 0, slice(1, 5), 5, 6, 7


class Pictures:
    """Images stretched to a square, with boxes as (left, top, right, bottom, class) in it."""

    def __init__(self, folder: Path, side: int, classes: int) -> None:
        self.folder, self.side, self.threads = folder, side, ThreadPoolExecutor(DECODERS)
        self.names, annotations = _read_labels(folder / LABELS)
        self.annotations = annotations[annotations[:, IMAGE].argsort(kind="stable")]
        self.starts = self.annotations[:, IMAGE].searchsorted(np.arange(len(self.names) + 1))
        with reading(data := folder / "data"):  # now, and not hours into the first epoch
            if lacking := set(self.names).difference(path.name for path in data.iterdir()):
                raise BadInput(f"{data} lacks {len(lacking):,} images, such as {min(lacking)}.")
        found = annotations[:, CLASS]
        if len(outside := found[(found < 0) | (found >= classes)]):
            raise BadInput(
                f"{folder / LABELS} has the category {outside[0]:g}, and the model's run from 0 "
                f"to {classes - 1}."
            )

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, indices: Indices) -> Batch:
        return self._batch(indices, [False] * len(indices))

    def drawn(self, indices: Indices, seed: int) -> Batch:
        """Half the images are mirrored."""
        coins = (hashlib.sha256(b"%d %d" % (seed, index)).digest()[0] for index in indices)
        return self._batch(indices, [coin % 2 == 1 for coin in coins])

    def _batch(self, indices: Indices, mirrored: list[bool]) -> Batch:
        each: Any = self.threads.map if self.side >= THREADED_FROM_SIDE else map
        images, boxes, sizes = zip(*each(self._sample, indices.tolist(), mirrored), strict=True)
        padded = np.full((len(indices), max(map(len, boxes)), 5), NO_BOX, np.float32)
        for row, found in zip(padded, boxes, strict=True):
            row[: len(found)] = found
        arrays = {"images": np.stack(images), "boxes": padded, "sizes": np.array(sizes)}
        return {name: torch.from_numpy(values) for name, values in arrays.items()}

    def _sample(self, index: int, mirrored: bool) -> tuple[Array, Array, tuple[int, int]]:
        with reading(path := self.folder / "data" / self.names[index]), Image.open(path) as image:
            pixels, size = (
                np.array(image if image.mode == "RGB" else image.convert("RGB")),
                image.size,
            )
        if size != (self.side, self.side):  # without antialiasing, like the reference
            planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
            pixels = interpolate(planes, self.side, mode="bilinear")[0].permute(1, 2, 0).numpy()
        boxes = self.annotations[self.starts[index] : self.starts[index + 1], 1:CROWD].copy()
        boxes[:, 2:4] += boxes[:, :2]
        boxes[:, :4] = (boxes[:, :4] / [*size, *size]).clip(0, 1) * self.side
        if mirrored:
            pixels, boxes[:, 0:3:2] = pixels[:, ::-1], self.side - boxes[:, 2::-2]
        boxes = boxes.astype(np.float32)
        return pixels, boxes[(boxes[:, 2:4] > boxes[:, :2]).all(axis=1)], size

    def mean_average_precision(self, detections: Array) -> float:
        """COCO's. Each image has rows of (left, top, right, bottom, class, score) in pixels."""
        images, places = np.nonzero(detections[:, :, 4] != NO_BOX)
        found = detections[images, places]
        if not len(found):
            return 0.0
        rows = np.column_stack(
            [images, found[:, :2], found[:, 2:4] - found[:, :2], found[:, 5:3:-1]]
        )
        with redirect_stdout(io.StringIO()):
            truth = self._as_coco()
            scoring = COCOeval(truth, truth.loadRes(rows), "bbox")
            settings = scoring.params  # without the sizes and limits that the metric does not use
            settings.areaRng, settings.maxDets = settings.areaRng[:1], settings.maxDets[-1:]
            scoring.evaluate()
            scoring.accumulate()
        precision = scoring.eval["precision"]
        return float(precision[precision > -1].mean())

    def _as_coco(self) -> COCO:
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": number} for number in range(len(self))],
            "categories": [{"id": int(kind)} for kind in np.unique(self.annotations[:, CLASS])],
            "annotations": [
                {
                    "id": number,
                    "image_id": int(row[IMAGE]),
                    "category_id": int(row[CLASS]),
                    "bbox": row[BOX],
                    "area": row[3] * row[4],
                    "iscrowd": int(row[CROWD]),
                }
                for number, row in enumerate(self.annotations.tolist(), start=1)
            ],
        }
        truth.createIndex()
        return truth


def _read_labels(path: Path) -> tuple[list[str], Array]:
    """File names in the order of their ids, and annotations whose image is a position in those."""
    names, values = {}, array("d")

    def kept_compactly(entry: dict[str, Any]) -> None:  # millions of dicts would take gigabytes
        if "bbox" in entry:
            left, top, width, height = entry["bbox"]
            values.extend((entry["image_id"], left, top, width, height))
            values.extend((entry["category_id"], entry.get("iscrowd", 0)))
        elif "file_name" in entry:
            names[entry["id"]] = entry["file_name"]

    with reading(path):
        json.loads(path.read_bytes(), object_hook=kept_compactly)
        ids, annotations = sorted(names), np.array(values).reshape(-1, COLUMNS)
        if not len(annotations) or not np.isin(annotations[:, IMAGE], ids).all():
            raise ValueError("it needs annotations, each of an image that it lists")
    annotations[:, IMAGE] = np.searchsorted(ids, annotations[:, IMAGE])
    return [names[number] for number in ids], annotations
