"""Object detection with RetinaNet on a ResNeXt.

The data is JPEG images with boxes in COCO's format, laid out like the reference's OpenImages.
"""

import hashlib
import io
import json
import math
import re
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import nn
from torch.nn.functional import batch_norm, interpolate, pad

from trainbench.core.errors import BadInput
from trainbench.core.importing import needing
from trainbench.data.arrays import Array, mapped_bytes, problems_of, reading
from trainbench.data.supplied import listed
from trainbench.workloads.base import Batch, Indices, Splits, Workload

with needing("retinanet"):
    from PIL import Image
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval
    from torchvision.models import detection, resnet
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.ops import FrozenBatchNorm2d
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

STAGES = ("layer4", "layer3", "layer2", "layer1", "conv1")  # from the output towards the input
STAGE_WIDTHS = (64, 128, 256, 512)  # a ResNet's. A stage outputs four times as many channels
PYRAMID_LEVELS = 5
SYNTHETIC_BOXES = 8  # about as many as an image of Open Images has


class RetinaNet(Workload):
    exact: ClassVar[tuple[str, ...]] = ("boxes",)  # these stay in fp32
    read_ahead: ClassVar[bool] = True
    steady_shapes: ClassVar[bool] = True

    classes: PositiveInt = Field(description="The number of object classes.")
    side: int = Field(
        ge=32, multiple_of=32, description="The side of the square that images are resized to."
    )
    pixel_mean: tuple[float, float, float] = Field(description="Each colour's mean.")
    pixel_deviation: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = Field(
        description="Each colour's standard deviation."
    )
    blocks: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = Field(
        description="The blocks in each stage of the backbone."
    )
    groups: PositiveInt = Field(description="ResNeXt's number of groups.")
    group_width: PositiveInt = Field(description="ResNeXt's width per group.")
    narrower: int = Field(ge=1, le=64, description="The divisor of a ResNet's stage widths.")
    trained_stages: int = Field(
        ge=0, le=len(STAGES), description="How many of the backbone's last stages are trained."
    )
    pyramid_width: PositiveInt = Field(description="The channels of the feature pyramid.")
    head_deviation: PositiveFloat = Field(
        description="The standard deviation of the heads' initial hidden weights."
    )
    smallest_anchor: PositiveInt = Field(description="The smallest anchor, in pixels.")
    detections: PositiveInt = Field(description="The most detections per image.")
    checkpoint: str | None = Field(description="The backbone's weights, within the data's folder.")
    stock_random: bool = Field(
        False, description="Whether NumPy's generator picks the mirrored images, or a hash."
    )
    _held_out: "Images"

    @model_validator(mode="after")
    def _has_channels(self) -> Self:
        needed = math.ceil(STAGE_WIDTHS[0] / (STAGE_WIDTHS[0] // self.narrower))
        if self.group_width < needed:
            raise ValueError(
                f"with narrower={self.narrower}, a group has no channels unless group_width is at "
                f"least {needed}"
            )
        return self

    def model(self) -> nn.Module:
        body = ResNeXt(self)
        for name, parameter in body.named_parameters():
            parameter.requires_grad_(name.startswith(STAGES[: self.trained_stages]))
        backbone = BackboneWithFPN(
            body,
            return_layers={"layer2": "0", "layer3": "1", "layer4": "2"},
            in_channels_list=[4 * (width // self.narrower) for width in STAGE_WIDTHS[1:]],
            out_channels=self.pyramid_width,
            extra_blocks=LastLevelP6P7(self.pyramid_width, self.pyramid_width),
        )
        smallest = [self.smallest_anchor << level for level in range(PYRAMID_LEVELS)]
        sizes = [[int(size * 2 ** (third / 3)) for third in range(3)] for size in smallest]
        model: nn.Module = detection.RetinaNet(
            backbone,
            self.classes,
            image_mean=self.pixel_mean,
            image_std=self.pixel_deviation,
            anchor_generator=ExactAnchors(sizes, [(0.5, 1.0, 2.0)] * PYRAMID_LEVELS),
            detections_per_img=self.detections,
            fixed_size=(self.side, self.side),
        )
        for name, weight in model.get_submodule("head").named_parameters():
            if "conv" in name and name.endswith("weight"):
                nn.init.normal_(weight, std=self.head_deviation)
        # Boxes and losses need fp32, whatever the precision of the layers between.
        backbone.register_forward_pre_hook(lambda part, x: x[0].to(part.body.conv1.weight))
        model.get_submodule("head").register_forward_hook(
            lambda _, __, outputs: {name: values.float() for name, values in outputs.items()}
        )
        return model

    def load(self, model: Any, folder: Path) -> None:
        if self.checkpoint:
            with reading(path := folder / self.checkpoint):
                try:
                    weights = torch.load(path, map_location="cpu", weights_only=True)
                    kept = {key: value for key, value in weights.items() if key[:3] != "fc."}
                    model.backbone.body.load_state_dict(kept)
                except RuntimeError as error:
                    cause = " ".join(str(error).split())[:300]
                    raise BadInput(f"{path} does not match this backbone: {cause}") from error

    def compiled_parts(self, model: Any) -> list[nn.Module]:
        return [model.backbone, model.head]

    def synthetic(self, size: int) -> Batch:
        corners = torch.rand(size, SYNTHETIC_BOXES, 2) * self.side / 2
        extents = (0.1 + 0.4 * torch.rand_like(corners)) * self.side
        classes = torch.randint(self.classes, (size, SYNTHETIC_BOXES, 1))
        return {
            "images": torch.randint(256, (size, self.side, self.side, 3), dtype=torch.uint8),
            "boxes": torch.cat([corners, corners + extents, classes], dim=2),
            "sizes": torch.full((size, 2), self.side),
        }

    def open(self, folder: Path) -> Splits:
        self._held_out = Images(folder / "validation", self.side, self.classes)
        train = Images(folder / "train", self.side, self.classes, stock_random=self.stock_random)
        return Splits(train, self._held_out)

    def file_problems(self, folder: Path) -> Iterator[str]:
        return problems_of(
            partial(_check_split, folder / "train"),
            partial(_check_split, folder / "validation"),
            lambda: self.load(self.model(), folder),
        )

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        present = (rows[rows[:, 4] != NO_BOX] for rows in batch["boxes"])
        targets = [{"boxes": rows[:, :4], "labels": rows[:, 4].long()} for rows in present]
        losses: Batch = model(_images(batch), targets)
        return losses["classification"] + losses["bbox_regression"]

    def evaluate(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        rows = []
        for found, size in zip(model(_images(batch)), batch["sizes"], strict=True):
            boxes = found["boxes"] * size.repeat(2) / self.side
            row = torch.column_stack([boxes, found["labels"], found["scores"]])
            rows.append(pad(row, (0, 0, 0, self.detections - len(row)), value=NO_BOX).flatten())
        return torch.stack(rows)

    def quality(self, rows: torch.Tensor) -> float:
        return self._held_out.mean_average_precision(rows.view(len(rows), -1, 6).numpy())


def _images(batch: Batch) -> list[torch.Tensor]:
    return list(batch["images"].permute(0, 3, 1, 2) / 255)


class ResNeXt(resnet.ResNet):  # type: ignore[misc]
    """The backbone. Its batch norms are frozen, so that nothing depends on a rank's batch size."""

    def __init__(self, shape: RetinaNet) -> None:
        self.narrower = shape.narrower
        super().__init__(
            resnet.Bottleneck,
            shape.blocks,
            groups=shape.groups,
            width_per_group=shape.group_width,
            norm_layer=FrozenNorm,
        )

    def _make_layer(self, block: Any, planes: int, *others: Any, **options: Any) -> Any:
        return super()._make_layer(block, planes // self.narrower, *others, **options)


class FrozenNorm(FrozenBatchNorm2d):  # type: ignore[misc]
    """Keeps the precision of its input, although its statistics stay in fp32."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


class ExactAnchors(AnchorGenerator):  # type: ignore[misc]
    """Computes anchors in fp32, because bf16 cannot represent every pixel position up to 800."""

    def forward(self, images: Any, features: list[torch.Tensor]) -> Any:
        return super().forward(images, [level[:1, :1].float() for level in features])


LABELS = "labels/openimages-mlperf.json"
FILE_NAME = re.compile(rb'"file_name"\s*:\s*"([^"\\]+)"')
DECODER_THREADS = 8
THREADED_FROM_SIDE = 256  # decoding a smaller image is faster than handing it to a thread
NO_BOX = -1  # the class of the padding rows in a tensor of boxes
# The columns of an annotation.
IMAGE, BOX, CLASS, CROWD, COLUMNS = 0, slice(1, 5), 5, 6, 7


class Images:
    """Images stretched to a square, with boxes as (left, top, right, bottom, class) in it."""

    def __init__(
        self, folder: Path, side: int, classes: int, *, stock_random: bool = False
    ) -> None:
        self.stock_random = stock_random
        self.folder, self.side, self.threads = folder, side, ThreadPoolExecutor(DECODER_THREADS)
        self.names, annotations = _read_labels(folder / LABELS)
        self.annotations = annotations[annotations[:, IMAGE].argsort(kind="stable")]
        self.starts = self.annotations[:, IMAGE].searchsorted(np.arange(len(self.names) + 1))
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
        """A training batch, in which each image is mirrored with a chance of one half."""
        return self._batch(indices, [self._is_mirrored(index, seed) for index in indices.tolist()])

    def _is_mirrored(self, index: int, seed: int) -> bool:
        if self.stock_random:
            return np.random.default_rng([seed, index]).random() < 0.5
        return hashlib.sha256(b"%d %d" % (seed, index)).digest()[0] % 2 == 1

    def _batch(self, indices: Indices, mirrored: list[bool]) -> Batch:
        map_samples: Any = self.threads.map if self.side >= THREADED_FROM_SIDE else map
        images, boxes, sizes = zip(
            *map_samples(self._sample, indices.tolist(), mirrored), strict=True
        )
        padded = np.full((len(indices), max(map(len, boxes)), 5), NO_BOX, np.float32)
        for row, found in zip(padded, boxes, strict=True):
            row[: len(found)] = found
        arrays = {"images": np.stack(images), "boxes": padded, "sizes": np.array(sizes)}
        return {name: torch.from_numpy(values) for name, values in arrays.items()}

    def _sample(self, index: int, mirrored: bool) -> tuple[Array, Array, tuple[int, int]]:
        with reading(path := self.folder / "data" / self.names[index]), Image.open(path) as image:
            pixels = np.array(image if image.mode == "RGB" else image.convert("RGB"))
            size = image.size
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
        """COCO's mAP. An image's rows are (left, top, right, bottom, class, score), in pixels."""
        images, places = np.nonzero(detections[:, :, 4] != NO_BOX)
        found = detections[images, places]
        if not len(found):
            return 0.0
        # pycocotools takes rows of (image, left, top, width, height, score, class).
        rows = np.column_stack(
            [images, found[:, :2], found[:, 2:4] - found[:, :2], found[:, 5:3:-1]]
        )
        with redirect_stdout(io.StringIO()):
            truth = self._as_coco()
            scoring = COCOeval(truth, truth.loadRes(rows), "bbox")
            # Skip the object sizes and detection limits that the metric does not use.
            settings = scoring.params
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


def _check_split(folder: Path) -> None:
    """Check that every labelled image exists. Parsing the labels would take minutes, so search."""
    labels = mapped_bytes(folder / LABELS)
    if not labels[-100:].tobytes().rstrip().endswith(b"}"):
        raise BadInput(f"{folder / LABELS} is incomplete.")
    with reading(data := folder / "data"):
        names = {name.decode() for name in FILE_NAME.findall(labels.data)}
        if lacking := names.difference(path.name for path in data.iterdir()):
            raise BadInput(f"{data} lacks {len(lacking):,} images: {listed(sorted(lacking))}.")


def _read_labels(path: Path) -> tuple[list[str], Array]:
    """The file names in id order, and the annotations, which name an image by its index there."""
    names, values = {}, array("d")

    def store_compactly(entry: dict[str, Any]) -> None:  # millions of dicts would take gigabytes
        if "bbox" in entry:
            left, top, width, height = entry["bbox"]
            values.extend((entry["image_id"], left, top, width, height))
            values.extend((entry["category_id"], entry.get("iscrowd", 0)))
        elif "file_name" in entry:
            names[entry["id"]] = entry["file_name"]

    with reading(path):
        json.loads(path.read_bytes(), object_hook=store_compactly)
        ids, annotations = sorted(names), np.array(values).reshape(-1, COLUMNS)
        if not len(annotations) or not np.isin(annotations[:, IMAGE], ids).all():
            raise ValueError("it needs annotations, each of an image that it lists")
    annotations[:, IMAGE] = np.searchsorted(ids, annotations[:, IMAGE])
    return [names[number] for number in ids], annotations
