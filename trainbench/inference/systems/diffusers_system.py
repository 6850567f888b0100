"""The system for any Diffusers pipeline that makes images or videos from text."""

from typing import Any, NamedTuple

import numpy as np
import torch

from trainbench.core.errors import BadInput
from trainbench.core.importing import hiding, needing
from trainbench.inference.hub import loading_from
from trainbench.inference.samples import Sample, as_text
from trainbench.inference.systems.pretrained import Pretrained

with needing("presets"), hiding("torchao"):  # Diffusers would load torchao, which is slow
    from diffusers import DiffusionPipeline
    from diffusers.utils import logging

    from trainbench.inference.systems.stand_in_pipelines import STAND_INS, stand_in

SEED = 42  # of any noise that a sample does not bring


class Prompt(NamedTuple):
    text: str
    latents: Any  # the starting noise, as a batch of one, or None


class Diffusers(Pretrained):
    """`decoding` has the arguments of the pipeline's call, such as `num_inference_steps`.

    `loading.float32` lists the components that keep that precision whatever `dtype` is.
    """

    loader = "DiffusionPipeline"

    def load_part(self, loader: str, **options: Any) -> Any:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        if kept := options.pop("float32", None):
            options["dtype"] = {"default": self.dtype} | dict.fromkeys(kept, torch.float32)
        source = stand_in(self.name) if self.name in STAND_INS else self.name
        with loading_from(self.name, "system.model"):
            pipeline = DiffusionPipeline.from_pretrained(source, **options)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def prepare(self, sample: Sample) -> Prompt:
        if isinstance(sample.input, dict):
            return Prompt(sample.input["prompt"], torch.from_numpy(sample.input["latents"]))
        return Prompt(as_text(sample.input), None)

    @torch.inference_mode()
    def predict(self, prompts: list[Prompt]) -> list[Any]:
        """Give RGB pixels as uint8. A video has its frames first."""
        # With a generator for each prompt, its noise does not depend on the rest of the batch.
        noise: dict[str, Any] = {
            "generator": [torch.Generator(self.device).manual_seed(SEED) for _ in prompts]
        }
        if prompts[0].latents is not None:
            latents = torch.cat([prompt.latents for prompt in prompts])
            # A UNet needs latents in its own precision. Wan keeps them in float32 between steps.
            dtype = self.dtype if "unet" in self.model.components else None
            noise["latents"] = latents.to(self.device, dtype)
        texts = [prompt.text for prompt in prompts]
        output = self.model(prompt=texts, output_type="pt", **noise, **self.decoding)[0]
        if output.isnan().any():
            raise BadInput("The pipeline's output is not a number. Try another system.dtype")
        pixels = output.float().mul(255).round().byte().movedim(-3, -1)
        return list(np.ascontiguousarray(pixels.cpu().numpy()))
