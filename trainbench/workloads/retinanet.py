"""Object detection with RetinaNet on a ResNeXt."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn
from torch.nn.functional import batch_norm, pad

from trainbench.core.errors import BadInput
from trainbench.core.extras import needing
from trainbench.data.arrays import reading
from trainbench.workloads.base import Batch, Splits, Workload

with needing("retinanet"):
    from torchvision.models import detection, resnet
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.ops import FrozenBatchNorm2d
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    from trainbench.workloads.openimages import NO_BOX, Pictures

STAGES = ("layer4", "layer3", "layer2", "layer1", "conv1")  # in the order that they are thawed
LEVELS = 5


class RetinaNet(Workload):
    exact: ClassVar[tuple[str, ...]] = ("boxes",)
    read_ahead: ClassVar[bool] = True

    classes: PositiveInt
    side: int = Field(ge=32, multiple_of=32)  # of the square that images are stretched to
    pixel_mean: tuple[float, float, float]
    pixel_deviation: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    blocks: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
    groups: PositiveInt
    group_width: PositiveInt
    narrower: int = Field(ge=1, le=64)  # than a ResNet's stages
    trained_stages: int = Field(ge=0, le=len(STAGES))
    pyramid_width: PositiveInt
    head_deviation: PositiveFloat  # of the initial weights of the heads' hidden layers
    smallest_anchor: PositiveInt
    detections: PositiveInt  # per image
    checkpoint: str | None  # of the backbone, in the data set's folder
    _held_out: Pictures

    def model(self) -> nn.Module:
        body = ResNeXt(self)
        for name, parameter in body.named_parameters():
            parameter.requires_grad_(name.startswith(STAGES[: self.trained_stages]))
        backbone = BackboneWithFPN(
            body,
            return_layers={"layer2": "0", "layer3": "1", "layer4": "2"},
            in_channels_list=[body.inplanes // 4, body.inplanes // 2, body.inplanes],
            out_channels=self.pyramid_width,
            extra_blocks=LastLevelP6P7(self.pyramid_width, self.pyramid_width),
        )
        smallest = [self.smallest_anchor << level for level in range(LEVELS)]
        sizes = [[int(size * 2 ** (third / 3)) for third in range(3)] for size in smallest]
        model: nn.Module = detection.RetinaNet(
            backbone,
            self.classes,
            image_mean=self.pixel_mean,
            image_std=self.pixel_deviation,
            anchor_generator=ExactAnchors(sizes, [(0.5, 1.0, 2.0)] * LEVELS),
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
                    raise BadInput(f"{path} does not hold this backbone: {cause}") from error

    def compiled_parts(self, model: Any) -> list[nn.Module]:
        return [model.backbone, model.head]

    def synthetic(self, size: int) -> Batch:
        return {
            "images": torch.randint(256, (size, self.side, self.side, 3), dtype=torch.uint8),
            "boxes": torch.tensor([0, 0, self.side / 2, self.side / 2, 0]).expand(size, 1, 5),
            "sizes": torch.full((size, 2), self.side),
        }

    def open(self, folder: Path) -> Splits:
        self._held_out = Pictures(folder / "validation", self.side, self.classes)
        return Splits(Pictures(folder / "train", self.side, self.classes), self._held_out)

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
    """With frozen batch norms, so that no statistic depends on the size of a rank's batch."""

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
    """In fp32, because bf16 cannot count to 800."""

    def forward(self, images: Any, features: list[torch.Tensor]) -> Any:
        return super().forward(images, [level[:1, :1].float() for level in features])
