"""Text to image: rectified flow with the FLUX.1 transformer, on encoded images and captions.

The data is stored as in the FLUX reference. A split is a folder of Arrow streams, which are listed
in `state.json`. Each value is a .npy file of bf16.
"""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, FiniteFloat, PositiveInt, model_validator
from torch import nn
from torch.nn.functional import pixel_unshuffle

from trainbench.core.importing import hiding, needing
from trainbench.data.arrays import check_shape, mapped_npy, parse_npy, problems_of, reading
from trainbench.workloads.base import Batch, Indices, Splits, Workload
from trainbench.workloads.partitions import whole

with needing("flux"), hiding("torchao"):  # Diffusers would load torchao, which is slow
    import pyarrow as pa
    from diffusers.models.transformers.transformer_flux import FluxTransformer2DModel

Shapes = dict[str, tuple[int, ...]]  # the shape of one sample, by column

PATCH = 2  # the side of the square of latent pixels that makes one token
# The reference's initialisation, by the names of the layers here. Biases start at zero.
ZERO_INIT_LAYERS = re.compile(r"proj_out|.*norm\w*\.linear")  # the output, and the modulations
NORMAL_INIT_LAYERS = re.compile(r"time_text_embed\..*")
# Xavier's bound depends on a layer's output width. The reference fuses each of these sets of layers
# into one, whose output is this many times as wide as its input.
FUSED = {
    re.compile(r"transformer_blocks.*\.(to_[qkv]|add_[qkv]_proj)"): 3,
    re.compile(r"single_transformer_blocks.*\.(to_[qkv]|proj_mlp)"): 7,
}


class Flux(Workload):
    exact: ClassVar[tuple[str, ...]] = ("noise", "time")  # these stay in fp32
    in_order: ClassVar[bool] = True
    random_evaluation: ClassVar[bool] = True
    read_ahead: ClassVar[bool] = True
    partitions: ClassVar[bool] = True

    double_layers: PositiveInt = Field(description="The number of double-stream blocks.")
    single_layers: PositiveInt = Field(description="The number of single-stream blocks.")
    heads: PositiveInt = Field(description="The number of attention heads.")
    rope: tuple[PositiveInt, PositiveInt, PositiveInt] = Field(
        description="A head's size, split among the three rotary axes."
    )
    latent_channels: PositiveInt = Field(description="The channels of an image's latent.")
    latent_side: int = Field(gt=0, multiple_of=PATCH, description="A latent's height and width.")
    latent_shift: FiniteFloat = Field(description="The value subtracted from latents.")
    latent_scale: FiniteFloat = Field(description="The factor applied to shifted latents.")
    text_tokens: PositiveInt = Field(description="The length of a caption's T5 encoding.")
    text_width: PositiveInt = Field(description="The width of the T5 encoding.")
    pooled_width: PositiveInt = Field(description="The width of the CLIP encoding.")
    caption_dropout: float = Field(
        ge=0, le=1, description="The share of captions that are dropped, in evaluations too."
    )
    train_folder: str = Field(description="The training data, within the data's folder.")
    eval_folder: str = Field(description="The evaluation data, within the data's folder.")

    @model_validator(mode="after")
    def _rope_is_even(self) -> Self:
        if any(width % 2 for width in self.rope):
            raise ValueError("each part of rope must be even")
        return self

    @property
    def shapes(self) -> Shapes:
        latent = self.latent_channels, self.latent_side, self.latent_side
        text = self.text_tokens, self.text_width
        captions = {"t5_encodings": text, "clip_encodings": (self.pooled_width,)}
        return {"mean": latent, "logvar": latent, **captions}

    def model(self) -> nn.Module:
        model: nn.Module = FluxTransformer2DModel(
            in_channels=self.latent_channels * PATCH**2,
            num_layers=self.double_layers,
            num_single_layers=self.single_layers,
            attention_head_dim=sum(self.rope),
            num_attention_heads=self.heads,
            joint_attention_dim=self.text_width,
            pooled_projection_dim=self.pooled_width,
            axes_dims_rope=self.rope,
        )
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                with whole(layer):
                    _initialise(name, layer)
            elif isinstance(layer, nn.RMSNorm):
                layer.eps = None  # the reference leaves torch's default, and Diffusers sets 1e-6
        return model

    def recompute(self, model: Any) -> None:
        model.enable_gradient_checkpointing()

    def compiled_parts(self, model: Any) -> list[nn.Module]:
        return [*model.transformer_blocks, *model.single_transformer_blocks]

    def synthetic(self, size: int) -> Batch:
        batch = {name: torch.randn(size, *shape).bfloat16() for name, shape in self.shapes.items()}
        return batch | {
            "noise": torch.randn(size, 2, *self.shapes["mean"]),
            "time": torch.rand(size),
        }

    def open(self, folder: Path) -> Splits:
        empty = empty_captions(folder / "empty_encodings", self.shapes)
        train = Encodings(folder / self.train_folder, self.shapes)
        held_out = Encodings(folder / self.eval_folder, self.shapes, with_timesteps=True)
        noised = partial(NoisedEncodings, no_caption=empty, caption_dropout=self.caption_dropout)
        return Splits(noised(train), noised(held_out))

    def file_problems(self, folder: Path) -> Iterator[str]:
        yield from problems_of(partial(empty_captions, folder / "empty_encodings", self.shapes))
        for split, with_timesteps in (self.train_folder, False), (self.eval_folder, True):
            check = partial(_record_batches, shapes=self.shapes, with_timesteps=with_timesteps)
            yield from problems_of(*(partial(check, path) for path in _shards(folder / split)))

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return self._errors(model, batch).mean()

    def evaluate(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return torch.stack([self._errors(model, batch), batch["time"]], dim=1)

    def quality(self, rows: torch.Tensor) -> float:
        """The mean loss at each timestep, averaged over the timesteps."""
        errors, times = rows.T
        return torch.stack([errors[times == time].mean() for time in times.unique()]).mean().item()

    def _errors(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        encoder_noise, noise = batch["noise"].unbind(1)
        latent = batch["mean"].float() + (batch["logvar"].float() / 2).exp() * encoder_noise
        latent = (latent - self.latent_shift) * self.latent_scale
        text, time = batch["t5_encodings"], batch["time"]
        axis = torch.arange(self.latent_side // PATCH, device=text.device)
        predicted: torch.Tensor = model(
            hidden_states=_patches(latent.lerp(noise, time.view(-1, 1, 1, 1))).to(text),
            encoder_hidden_states=text,
            pooled_projections=batch["clip_encodings"],
            timestep=time,
            img_ids=torch.cartesian_prod(axis[:1], axis, axis),
            txt_ids=axis.new_zeros(self.text_tokens, 3),
            return_dict=False,
        )[0]
        return (predicted.float() - _patches(noise - latent)).square().mean(dim=(1, 2))


def _patches(images: torch.Tensor) -> torch.Tensor:
    return pixel_unshuffle(images, PATCH).flatten(2).transpose(1, 2)


def _initialise(name: str, layer: nn.Linear) -> None:
    nn.init.zeros_(layer.bias)
    if ZERO_INIT_LAYERS.fullmatch(name):
        nn.init.zeros_(layer.weight)
    elif NORMAL_INIT_LAYERS.fullmatch(name):
        nn.init.normal_(layer.weight, std=0.02)
    else:
        fused = (n * layer.in_features for pattern, n in FUSED.items() if pattern.fullmatch(name))
        bound = math.sqrt(6 / (layer.in_features + next(fused, layer.out_features)))
        nn.init.uniform_(layer.weight, -bound, bound)


EVALUATION_TIMESTEPS = 8
EMPTY_CAPTION_FILES = {"t5_encodings": "t5_empty.npy", "clip_encodings": "clip_empty.npy"}


class Encodings:
    """Images and captions as the frozen encoders output them, mapped from disk."""

    def __init__(self, folder: Path, shapes: Shapes, *, with_timesteps: bool = False) -> None:
        self.shapes, self.has_timesteps = shapes, with_timesteps
        self.parts = [
            part
            for path in _shards(folder)
            for part in _record_batches(path, shapes, with_timesteps)
        ]
        self.starts = [0, *accumulate(len(part["mean"]) for part in self.parts)]

    def __len__(self) -> int:
        return self.starts[-1]

    def values(self, indices: Indices, column: str) -> list[pa.Scalar]:
        locations = ((bisect_right(self.starts, index) - 1, index) for index in indices.tolist())
        return [self.parts[part][column][index - self.starts[part]] for part, index in locations]

    def __getitem__(self, indices: Indices) -> Batch:
        batch = {}
        for column, shape in self.shapes.items():
            size = 2 * math.prod(shape)  # the bytes of bf16 data, which follow the .npy header
            rows = bytearray().join(
                memoryview(value.as_buffer())[-size:] for value in self.values(indices, column)
            )
            batch[column] = torch.frombuffer(rows, dtype=torch.bfloat16).view(-1, *shape)
        return batch


def _shards(folder: Path) -> list[Path]:
    with reading(listing := folder / "state.json"):
        files = json.loads(listing.read_bytes())["_data_files"]
        return [folder / file["filename"] for file in files]


def _record_batches(path: Path, shapes: Shapes, with_timesteps: bool) -> list[dict[str, pa.Array]]:
    # The mapping outlives the file's descriptor, which matters with thousands of files.
    with reading(path), pa.memory_map(str(path)) as file:
        columns = [*shapes, "timestep"] if with_timesteps else [*shapes]
        records = [record for record in pa.ipc.open_stream(file) if len(record)]
        parts = [{column: record[column] for column in columns} for record in records]
        if not parts:
            return []
        for column, shape in shapes.items():
            first = parse_npy(np.frombuffer(parts[0][column][0].as_buffer(), np.uint8))
            if first.dtype != np.uint16:
                raise ValueError(f"{column} has {first.dtype}, and not the bits of bf16")
            found = first.shape[1:] if first.shape == (1, *shape) else first.shape
            check_shape(f"{column} in {path}", found, shape)
        return parts


@dataclass
class NoisedEncodings:
    """Adds noise, a timestep and caption dropout, which depend on the sample and not its rank."""

    encodings: Encodings
    no_caption: Batch
    caption_dropout: float

    def __len__(self) -> int:
        return len(self.encodings)

    def __getitem__(self, indices: Indices) -> Batch:
        return self.drawn(indices, 0)

    def drawn(self, indices: Indices, seed: int) -> Batch:
        """A sample's timestep is random in training, and stored with it for evaluation."""
        batch, (times, dropout_draws) = self._with_noise(indices, seed)
        for position in np.flatnonzero(dropout_draws < self.caption_dropout):
            for column, empty in self.no_caption.items():
                batch[column][position] = empty
        if self.encodings.has_timesteps:
            steps = [value.as_py() for value in self.encodings.values(indices, "timestep")]
            times = np.array(steps, np.float32) / EVALUATION_TIMESTEPS
        return batch | {"time": torch.from_numpy(times)}

    def _with_noise(self, indices: Indices, seed: int) -> tuple[Batch, np.ndarray]:
        noise = np.empty((len(indices), 2, *self.encodings.shapes["mean"]), np.float32)
        uniform = np.empty((len(indices), 2), np.float32)
        bits = np.random.Philox(key=seed)
        random, state = np.random.Generator(bits), bits.state
        for position, index in enumerate(indices):
            state["state"]["counter"][-1] = index  # cheaper than a new generator for each sample
            bits.state = state
            random.random(dtype=np.float32, out=uniform[position])
            random.standard_normal(dtype=np.float32, out=noise[position])
        return self.encodings[indices] | {"noise": torch.from_numpy(noise)}, uniform.T.copy()


def empty_captions(folder: Path, shapes: Shapes) -> Batch:
    arrays = {column: mapped_npy(folder / name) for column, name in EMPTY_CAPTION_FILES.items()}
    for column, array in arrays.items():
        check_shape(folder / EMPTY_CAPTION_FILES[column], array.shape, (1, *shapes[column]))
    return {column: torch.tensor(array[0]).bfloat16() for column, array in arrays.items()}
