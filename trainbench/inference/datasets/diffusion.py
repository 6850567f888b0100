"""Text to image and text to video.

A sample's input is {"prompt": text, "latents": the fixed starting noise}. An output is RGB pixels,
as uint8 or as PIL images. It is condensed to a few scores followed by its features.
"""

import csv
import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trainbench.core.errors import BadInput
from trainbench.core.files import expanded
from trainbench.core.findings import Finding, warning
from trainbench.core.importing import needing
from trainbench.inference.dataset import Dataset
from trainbench.inference.datasets import shapes
from trainbench.inference.datasets.image_encoders import Clip, Encoder, Features, Inception, cosines
from trainbench.inference.datasets.shapes import Pixels
from trainbench.inference.samples import Sample

CLIP = "openai/clip-vit-base-patch32"
DINO = "facebook/dino-vitb16"
TINY_ENCODER, TINY_ENCODER_SIDE = "facebook/dinov2-small", 56
INCEPTION_FEATURES = 2048
DECIMALS = 6  # of each feature. More would only make answers.json larger
MAX_FILE_NAME_BYTES = 255


class Scorers(NamedTuple):
    features: Callable[[Iterable[Pixels]], Features]
    similarity: Callable[[str, Iterable[Pixels]], float]  # of a caption and images, up to 1


class Gaussian(NamedTuple):
    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]

    @classmethod
    def of(cls, features: Features) -> "Gaussian":
        return cls(features.mean(0), np.cov(features, rowvar=False))


class CocoCaptions(Dataset):
    """The folder coco2014, as the download script of MLPerf's text_to_image leaves it."""

    similarity_name, distance_name = "clip_score", "fid"

    def __init__(self, path: Path, statistics: str | None = None, clip: str = CLIP) -> None:
        self.path, self.clip = path, clip
        self.statistics = expanded(statistics or path.parent / "tools/val2014.npz")

    def samples(self) -> list[Sample]:
        file = self.path / "captions/captions.tsv"
        with file.open(encoding="utf-8-sig", newline="") as lines:
            rows = csv.DictReader(lines, delimiter="\t")
            captions = [row.get("caption") or "" for row in rows]
        if not all(captions):
            raise BadInput(f"{file} should have a column `caption`, with a text in every row.")
        return _samples(captions, _read_latents(self.path / "latents/latents.pt", dimensions=4))

    @cached_property
    def scorers(self) -> Scorers:
        return Scorers(Inception(), Clip(self.clip).similarity)

    def real_images(self) -> Gaussian:
        """The statistics of the features of real images."""
        advice = "Set dataset.statistics to the reference's text_to_image/tools/val2014.npz."
        try:
            with np.load(self.statistics) as stored:
                real = Gaussian(stored["mu"], stored["sigma"])
        except Exception as error:  # NumPy has no one kind of error for a wrong file
            raise BadInput(f"Cannot read {self.statistics}: {error}. {advice}") from error
        if (*real.mean.shape, *real.covariance.shape) != (INCEPTION_FEATURES,) * 3:
            raise BadInput(f"{self.statistics} is not about Inception's features. {advice}")
        return real

    def check(self) -> None:
        _ = self.real_images(), self.scorers

    def condensed(self, sample: Sample, output: Any) -> list[float]:
        image = _pixels(output, dimensions=3)
        similarity = self.scorers.similarity(sample.input["prompt"], [image])
        return _row([similarity], self.scorers.features([image])[0])

    def score_names(self) -> Sequence[str]:
        return (self.similarity_name, self.distance_name)

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> dict[str, float]:
        rows = np.array(outputs)
        return {
            self.similarity_name: 100 * rows[:, 0].mean(),
            self.distance_name: frechet_distance(Gaussian.of(rows[:, 1:]), self.real_images()),
        }


class TinyCaptions(CocoCaptions):
    similarity_name, distance_name = "prompt_similarity", "frechet_distance"

    def __init__(self) -> None:
        self.drawings = shapes.images()

    def samples(self) -> list[Sample]:
        return _samples(self.drawings, shapes.latents(shapes.IMAGE_LATENTS))

    @cached_property
    def scorers(self) -> Scorers:
        return _tiny_scorers({caption: image[None] for caption, image in self.drawings.items()})

    def real_images(self) -> Gaussian:
        return Gaussian.of(self.scorers.features(self.drawings.values()))

    def caveats(self) -> list[Finding]:
        message = "The images are scored with DINOv2's features, and not with Inception and CLIP."
        return [warning("other_metric", message)]


class VideoPrompts(Dataset):
    """The folder `data` of MLPerf's text_to_video."""

    def __init__(
        self,
        path: Path,
        videos: str | None = None,
        clip: str = CLIP,
        dino: str = DINO,
        fps: int = 16,
    ) -> None:
        self.path, self.clip, self.dino, self.fps = path, clip, dino, fps
        self.videos = expanded(videos) if videos else None

    def samples(self) -> list[Sample]:
        lines = (self.path / "vbench_prompts.txt").read_text(encoding="utf-8-sig").split("\n")
        latents = _read_latents(self.path / "fixed_latent.pt", dimensions=5)
        return _samples(filter(None, map(str.strip, lines)), latents)

    @cached_property
    def scorers(self) -> Scorers:
        return Scorers(Encoder(self.dino), Clip(self.clip).similarity)

    def check(self) -> None:
        if self.videos:
            with needing("presets"):
                import imageio.v2  # noqa: F401
                import imageio_ffmpeg  # noqa: F401

            for sample in self.samples():
                _video_name(sample)
            try:
                self.videos.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise BadInput(f"Cannot use dataset.videos as a folder: {error}.") from error
        _ = self.scorers

    def condensed(self, sample: Sample, output: Any) -> list[float]:
        frames = _pixels(output, dimensions=4)
        if len(frames) < 2:
            raise BadInput("The system's videos need 2 frames or more.")
        if self.videos:
            from imageio.v2 import mimwrite

            mimwrite(self.videos / _video_name(sample), list(frames), fps=self.fps)
        features = self.scorers.features(frames)
        similarity = self.scorers.similarity(sample.input["prompt"], frames)
        return _row([similarity, subject_consistency(features), motion(frames)], features.mean(0))

    def score_names(self) -> Sequence[str]:
        return ("prompt_similarity", "subject_consistency", "motion")

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> dict[str, float]:
        names = self.score_names()
        return dict(zip(names, 100 * np.mean(outputs, axis=0)[: len(names)], strict=True))

    def caveats(self) -> list[Finding]:
        message = (
            "MLPerf scores videos with VBench, which cannot be installed beside this version of "
            "Transformers. Three simpler scores are compared with the reference model's instead."
        )
        return [warning("other_metric", message)]


class TinyVideoPrompts(VideoPrompts):
    def __init__(self) -> None:
        self.drawings, self.videos = shapes.videos(), None

    def samples(self) -> list[Sample]:
        return _samples(self.drawings, shapes.latents(shapes.VIDEO_LATENTS))

    @cached_property
    def scorers(self) -> Scorers:
        return _tiny_scorers(self.drawings)


def frechet_distance(a: Gaussian, b: Gaussian) -> float:
    # The trace of a matrix's square root is the sum of the square roots of its eigenvalues.
    eigenvalues = np.linalg.eigvals(a.covariance @ b.covariance).real.clip(min=0)
    spread = np.trace(a.covariance) + np.trace(b.covariance) - 2 * np.sqrt(eigenvalues).sum()
    return float(np.square(a.mean - b.mean).sum() + spread)


def subject_consistency(features: Features) -> float:
    """VBench's formula: how much each frame resembles the first and the one before it."""
    pairs = [cosines(features[1:], features[:1]), cosines(features[1:], features[:-1])]
    return float(np.clip(pairs, 0, None).mean())


def motion(frames: Pixels) -> float:
    """The mean change of a pixel from one frame to the next, from 0 to 1."""
    return float(np.abs(np.diff(frames.astype(np.int16), axis=0)).mean() / 255)


def _tiny_scorers(drawings: dict[str, Pixels]) -> Scorers:
    """In place of CLIP, frames are compared with the drawings that their caption describes."""
    side = TINY_ENCODER_SIDE
    encoder = Encoder(TINY_ENCODER, size={"shortest_edge": side}, do_center_crop=False)

    def similarity(caption: str, frames: Iterable[Pixels]) -> float:
        return float(cosines(encoder(frames), encoder(drawings[caption])).mean())

    return Scorers(encoder, similarity)


def _samples(prompts: Iterable[str], latents: NDArray[np.float32]) -> list[Sample]:
    return [Sample({"prompt": prompt, "latents": latents}) for prompt in prompts]


def _read_latents(file: Path, dimensions: int) -> NDArray[np.float32]:
    wrong = f"{file} should hold one tensor with {dimensions} dimensions, of which the first is 1."
    try:
        latents = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise BadInput(wrong) from error
    if not isinstance(latents, torch.Tensor) or (latents.ndim, *latents.shape[:1]) != (
        dimensions,
        1,
    ):
        raise BadInput(wrong)
    return latents.detach().float().numpy()


def _pixels(output: Any, dimensions: int) -> Pixels:
    pixels = np.asarray(output)
    if pixels.dtype != np.uint8 or pixels.ndim != dimensions or pixels.shape[-1] != 3:
        raise BadInput(
            f"The system should give PIL images, or uint8 arrays with {dimensions} dimensions and "
            f"RGB last. It gave {pixels.dtype} of the shape {pixels.shape}."
        )
    return pixels


def _row(scores: list[float], features: NDArray[np.float64]) -> list[float]:
    """One flat list, so that the compliance test can compare it with a timed run's."""
    return [*scores, *features.round(DECIMALS).tolist()]


def _video_name(sample: Sample) -> str:
    """VBench finds a video's prompt by this name."""
    name = f"{sample.input['prompt']}-0.mp4"
    if "/" in name or len(name.encode()) > MAX_FILE_NAME_BYTES:
        raise BadInput(f"dataset.videos names each file after its prompt, and {name} is no name.")
    return name
