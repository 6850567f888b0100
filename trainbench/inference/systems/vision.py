"""Image classification. The answer is the name of a class."""

import random
from functools import cached_property
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from PIL import Image

from trainbench.inference.samples import Sample
from trainbench.inference.systems.pretrained import Pretrained

# These photographs ship with libraries that trainbench depends on.
PHOTOGRAPHS = [
    ("sklearn", "datasets/images/china.jpg"),
    ("sklearn", "datasets/images/flower.jpg"),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
]
CROP = 256


class Vision(Pretrained):
    loader = "AutoModelForImageClassification"

    @cached_property
    def processor(self) -> Any:
        return self.load_part("AutoImageProcessor", backend="pil")

    def samples(self, count: int) -> list[Sample]:
        rng = random.Random(0)
        photos = [np.asarray(Image.open(str(files(home) / name))) for home, name in PHOTOGRAPHS]
        crops = []
        for photo in rng.choices(photos, k=count):
            top, left = (rng.randrange(side - CROP) for side in photo.shape[:2])
            crops.append(Sample(photo[top : top + CROP, left : left + CROP]))
        return crops

    def prepare(self, sample: Sample) -> torch.Tensor:
        is_file = isinstance(sample.input, str)
        image = Image.open(sample.input) if is_file else Image.fromarray(sample.input)
        pixels = self.processor(image.convert("RGB"), return_tensors="pt").pixel_values
        return torch.as_tensor(pixels[0], dtype=self.dtype)

    @torch.inference_mode()
    def predict(self, images: list[torch.Tensor]) -> list[str]:
        logits = self.model(pixel_values=torch.stack(images).to(self.device)).logits
        return [self.model.config.id2label[best] for best in logits.argmax(-1).tolist()]
