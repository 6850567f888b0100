"""Prepares the BCCD images of blood cells in the layout of the RetinaNet reference's OpenImages."""

import io
import json
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

from trainbench.core.importing import needing
from trainbench.data.sources import members

with needing("retinanet"):
    from PIL import Image

CLASSES = ["RBC", "WBC", "Platelets"]
HELD_OUT_EVERY = 8  # every eighth image is for validation


def as_openimages(sources: list[Path], out: Path, side: int) -> None:
    files = {PurePosixPath(n).name: b for n, b in members(sources[0], "*/BCCD/*/Blood*").items()}
    names = sorted(name for name in files if name.endswith(".jpg"))
    held_out = names[::HELD_OUT_EVERY]
    for split, chosen in ("train", sorted({*names} - {*held_out})), ("validation", held_out):
        for folder in ("data", "labels"):
            (out / split / folder).mkdir(parents=True)
        images, boxes = [], []
        for number, name in enumerate(chosen, start=1):
            image = Image.open(io.BytesIO(files[name]))
            small = image.resize((side, side), Image.Resampling.BILINEAR)
            small.save(out / split / "data" / name, quality=90)
            images.append({"id": number, "file_name": name, "width": side, "height": side})
            found = _boxes(
                files[name.replace(".jpg", ".xml")], side / image.width, side / image.height
            )
            boxes += [box | {"image_id": number} for box in found]
        labels = {
            "images": images,
            "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES)],
            "annotations": [box | {"id": number} for number, box in enumerate(boxes, start=1)],
        }
        (out / split / "labels/openimages-mlperf.json").write_text(json.dumps(labels))


def _boxes(annotation: bytes, x_scale: float, y_scale: float) -> list[dict[str, Any]]:
    boxes = []
    for cell in ElementTree.fromstring(annotation).iter("object"):
        left, top, right, bottom = (
            float(cell.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax")
        )
        box = [left * x_scale, top * y_scale, (right - left) * x_scale, (bottom - top) * y_scale]
        if area := box[2] * box[3]:  # two boxes in the data set have no area
            kind = CLASSES.index(cell.findtext("name", ""))
            boxes.append({"bbox": box, "area": area, "category_id": kind, "iscrowd": 0})
    return boxes
