"""ImageNet for ResNet-50, and Open Images for RetinaNet."""

import io
import json
import random
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from trainbench.core.errors import BadInput
from trainbench.core.importing import needing
from trainbench.inference.dataset import Dataset, existing
from trainbench.inference.examples import photograph
from trainbench.inference.samples import Sample

with needing("presets"):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

MIN_SCORE = 0.05  # the reference drops less certain detections


class ImageNet(Dataset):
    """A system gets an image's path, and answers with the index of its class, from 0 to 999."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def samples(self) -> list[Sample]:
        lines = (self.path / "val_map.txt").read_text(encoding="utf-8-sig").splitlines()
        samples = []
        for number, line in enumerate(map(str.strip, lines), start=1):
            if row := re.fullmatch(r"(.+?)\s+(\d+)", line):
                samples.append(Sample(existing(self.path / row[1]), int(row[2])))
            elif line:
                raise ValueError(
                    f"line {number} of val_map.txt is {line[:60]!r}, and should be an image's "
                    "name, a space and the index of its class"
                )
        return samples

    def score_names(self) -> Sequence[str]:
        return ("top1",)

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> dict[str, float]:
        if wrong := [output for output in outputs if not isinstance(output, int | float)]:
            raise BadInput(
                f"The system must give the index of a class, and gave {str(wrong[0])[:40]}. For "
                "system=vision, add system.decoding.ids=true."
            )
        pairs = zip(samples, outputs, strict=True)
        return {"top1": 100 * fmean(sample.answer == output for sample, output in pairs)}


class OpenImages(Dataset):
    """A system gets an image's path, and answers with a row for each object.

    A row has the box's left, top, right and bottom (from 0 to 1), its score and its category's id.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def samples(self) -> list[Sample]:
        content = json.loads((self.path / "annotations/openimages-mlperf.json").read_bytes())
        objects = defaultdict(list)
        for one in content["annotations"]:
            fields = ("bbox", "area", "category_id", "iscrowd")
            objects[one["image_id"]].append({name: one[name] for name in fields})
        return [
            Sample(
                existing(self.path / "validation/data" / image["file_name"]),
                {"size": [image["width"], image["height"]], "objects": objects[image["id"]]},
            )
            for image in content["images"]
        ]

    def condensed(self, sample: Sample, output: Any) -> Any:
        rows = np.asarray(output).astype(float)
        if rows.size and rows.shape[1:] != (6,):
            raise BadInput(
                "The system must give rows of left, top, right, bottom, score and category, and "
                f"gave the shape {rows.shape}."
            )
        rows = rows.reshape(-1, 6)
        return rows[(rows[:, 4] >= MIN_SCORE) & np.isfinite(rows).all(1)].round(7).tolist()

    def score_names(self) -> Sequence[str]:
        return ("map",)

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> dict[str, float]:
        objects, found = [], []
        for image, (sample, output) in enumerate(zip(samples, outputs, strict=True)):
            objects += [one | {"image_id": image} for one in sample.answer["objects"]]
            rows, size = np.reshape(output, (-1, 6)), sample.answer["size"]
            corners, extents = rows[:, :2] * size, (rows[:, 2:4] - rows[:, :2]) * size
            found.append(np.column_stack([[image] * len(rows), corners, extents, rows[:, 4:]]))
        if not any(map(len, found)):  # pycocotools fails on this
            return {"map": 0}
        with redirect_stdout(io.StringIO()):
            truth = COCO()
            truth.dataset = {
                "info": {},
                "images": [{"id": image} for image in range(len(samples))],
                "categories": [{"id": kind} for kind in {one["category_id"] for one in objects}],
                "annotations": [one | {"id": number} for number, one in enumerate(objects, 1)],
            }
            truth.createIndex()
            evaluation = COCOeval(truth, truth.loadRes(np.concatenate(found)), "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return {"map": 100 * evaluation.stats[0]}


# Both are model-labelled. ImageNet has no class for two of the photographs, so each has the class
# that ResNet-50 usually gives its crops.
CLASSES = {"flower": 470, "portrait": 667, "pagoda": 698}
# The left, top, width and height of COCO's person and tie, as shares of the portrait's sides.
PORTRAIT_BOXES = {1: (0.03, 0.04, 0.97, 0.96), 32: (0.42, 0.68, 0.17, 0.14)}


class Crops(ImageNet):
    """Random crops of three sample photographs."""

    def __init__(self, images: int) -> None:
        self.images = images

    def samples(self) -> list[Sample]:
        rng, samples = random.Random(0), []
        photos = {name: np.asarray(photograph(name)) for name in CLASSES}
        for name in rng.choices(list(CLASSES), k=self.images):
            top, bottom, left, right = (rng.randrange(1, 80) for _ in range(4))
            samples.append(Sample(photos[name][top:-bottom, left:-right], CLASSES[name]))
        return samples


class Collages(OpenImages):
    """A portrait that is pasted into a photograph, at a random place and size."""

    def __init__(self, images: int) -> None:
        self.images = images

    def samples(self) -> list[Sample]:
        rng, samples = random.Random(0), []
        for _ in range(self.images):
            image, side = photograph(rng.choice(["pagoda", "flower"])), rng.randrange(200, 400)
            left, top = (rng.randrange(length - side) for length in image.size)
            image.paste(photograph("portrait").resize((side, side)), (left, top))
            objects = [
                {
                    "bbox": [left + x * side, top + y * side, width * side, height * side],
                    "area": width * height * side**2,
                    "category_id": category,
                    "iscrowd": 0,
                }
                for category, (x, y, width, height) in PORTRAIT_BOXES.items()
            ]
            samples.append(Sample(np.asarray(image), {"size": image.size, "objects": objects}))
        return samples
