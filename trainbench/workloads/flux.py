"""Text to image: rectified flow with the FLUX.1 transformer, on encoded images and captions."""

import math
import re
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, FiniteFloat, PositiveInt, model_validator
from torch import nn
from torch.nn.functional import pixel_unshuffle

from trainbench.core.extras import needing
from trainbench.workloads.base import Batch, Splits, Workload
from trainbench.workloads.partitions import whole

with needing("flux"):
    from diffusers.models.transformers.transformer_flux import FluxTransformer2DModel

    from trainbench.workloads.encodings import Encodings, Noised, Shapes, empty_captions

PATCH = 2
# The reference's initialisation, by the names of the layers here. Biases start at zero.
STARTS_AT_ZERO = re.compile(r"proj_out|.*norm\w*\.linear")  # the output, and the modulations
STARTS_NORMAL = re.compile(r"time_text_embed\..*")
# Xavier's bound depends on a layer's outputs, and there these are one layer of so many widths.
FUSED = {
    re.compile(r"transformer_blocks.*\.(to_[qkv]|add_[qkv]_proj)"): 3,
    re.compile(r"single_transformer_blocks.*\.(to_[qkv]|proj_mlp)"): 7,
}


class Flux(Workload):
    exact: ClassVar[tuple[str, ...]] = ("noise", "time")
    read_ahead: ClassVar[bool] = True
    partitions: ClassVar[bool] = True

    double_layers: PositiveInt
    single_layers: PositiveInt
    heads: PositiveInt
    rope: tuple[PositiveInt, PositiveInt, PositiveInt]  # a head's width, split among three axes
    latent_channels: PositiveInt
    latent_side: int = Field(gt=0, multiple_of=PATCH)
    latent_shift: FiniteFloat
    latent_scale: FiniteFloat
    text_tokens: PositiveInt
    text_width: PositiveInt
    pooled_width: PositiveInt
    caption_dropout: float = Field(ge=0, le=1)
    train_folder: str
    eval_folder: str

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
        return model

    def recompute(self, model: Any) -> None:
        model.enable_gradient_checkpointing()

    def compiled_parts(self, model: Any) -> list[nn.Module]:
        return [*model.transformer_blocks, *model.single_transformer_blocks]

    def flops_per_sample(self) -> float:
        width, patches = self.heads * sum(self.rope), (self.latent_side // PATCH) ** 2
        tokens, layers = patches + self.text_tokens, self.double_layers + self.single_layers
        blocks = layers * tokens * (12 * width**2 + 2 * tokens * width)
        once = (12 * self.double_layers + 3 * self.single_layers + 4) * width**2
        images = patches * self.latent_channels * PATCH**2 * width
        inputs = images + (self.text_tokens * self.text_width + self.pooled_width + 256) * width
        return 6 * (blocks + once + images) + 4 * inputs  # inputs need no gradient

    def synthetic(self, size: int) -> Batch:
        batch = {name: torch.randn(size, *shape).bfloat16() for name, shape in self.shapes.items()}
        return batch | {
            "noise": torch.randn(size, 2, *self.shapes["mean"]),
            "time": torch.rand(size),
        }

    def open(self, folder: Path) -> Splits:
        empty = empty_captions(folder / "empty_encodings", self.shapes)
        train = Encodings(folder / self.train_folder, self.shapes)
        held_out = Encodings(folder / self.eval_folder, self.shapes, timed=True)
        return Splits(Noised(train, empty, self.caption_dropout), Noised(held_out, empty, 0))

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return self._errors(model, batch).mean()

    def evaluate(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return torch.stack([self._errors(model, batch), batch["time"]], dim=1)

    def quality(self, rows: torch.Tensor) -> float:
        """The mean over the times, of the mean loss at each."""
        errors, times = rows.T
        return torch.stack([errors[times == time].mean() for time in times.unique()]).mean().item()

    def _errors(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        of_encoder, noise = batch["noise"].unbind(1)
        latent = batch["mean"].float() + (batch["logvar"].float() / 2).exp() * of_encoder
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
    if STARTS_AT_ZERO.fullmatch(name):
        nn.init.zeros_(layer.weight)
    elif STARTS_NORMAL.fullmatch(name):
        nn.init.normal_(layer.weight, std=0.02)
    else:
        fused = (n * layer.in_features for pattern, n in FUSED.items() if pattern.fullmatch(name))
        bound = math.sqrt(6 / (layer.in_features + next(fused, layer.out_features)))
        nn.init.uniform_(layer.weight, -bound, bound)
