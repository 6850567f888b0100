"""The pretrained networks whose features are used to score generated images and videos."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image

from trainbench.core.errors import BadInput
from trainbench.core.importing import needing
from trainbench.inference.datasets.shapes import Pixels
from trainbench.inference.hub import loading_from

Features = NDArray[np.float64]  # one row for each image


class Encoder:
    """A Transformers model whose first output token stands for the image, such as DINO."""

    def __init__(self, name: str, **preprocessing: Any) -> None:
        self.name, self.device = name, _device()
        self.model = self._load("AutoModel", dtype=torch.float32).to(self.device).eval()
        self.processor = self._load("AutoImageProcessor", backend="pil", **preprocessing)

    def _load(self, loader: str, **options: Any) -> Any:
        with loading_from(self.name, "which scores the outputs") as source:
            return getattr(transformers, loader).from_pretrained(source, **options)

    @torch.inference_mode()
    def __call__(self, images: Iterable[Pixels]) -> Features:
        batch = self.processor(list(map(Image.fromarray, images)), return_tensors="pt")
        return _array(self._embed(batch.pixel_values.to(self.device)))

    def _embed(self, pixels: torch.Tensor) -> Any:
        return self.model(pixel_values=pixels).last_hidden_state[:, 0]


class Clip(Encoder):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.tokenizer = self._load("AutoTokenizer")

    def _embed(self, pixels: torch.Tensor) -> Any:
        return self.model.get_image_features(pixel_values=pixels).pooler_output

    @torch.inference_mode()
    def similarity(self, caption: str, images: Iterable[Pixels]) -> float:
        """The mean cosine between the caption and the images."""
        length = self.model.config.text_config.max_position_embeddings
        tokens = self.tokenizer(caption, truncation=True, max_length=length, return_tensors="pt")
        text = self.model.get_text_features(input_ids=tokens.input_ids.to(self.device))
        return float(cosines(self(images), _array(text.pooler_output)).mean())


class Inception:
    """The network that defines FID. MLPerf's reference uses the same code and weights."""

    def __init__(self) -> None:
        with needing("sdxl"):
            from pytorch_fid.inception import InceptionV3

        self.device = _device()
        try:
            self.model = InceptionV3().to(self.device).eval()
        except OSError as error:
            raise BadInput(
                f"Cannot download pytorch-fid's Inception weights: {error}. Without a network, put "
                f"them in {torch.hub.get_dir()}/checkpoints."
            ) from error

    @torch.inference_mode()
    def __call__(self, images: Iterable[Pixels]) -> Features:
        pixels = torch.from_numpy(np.stack(list(images))).to(self.device)
        return _array(self.model(pixels.permute(0, 3, 1, 2) / 255)[0].flatten(1))


def cosines(a: Features, b: Features) -> NDArray[np.float64]:
    """The cosine between each row of `a` and the same row of `b`, or its only row."""
    return np.asarray((a * b).sum(-1) / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)))


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _array(features: torch.Tensor) -> Features:
    return features.cpu().double().numpy()
