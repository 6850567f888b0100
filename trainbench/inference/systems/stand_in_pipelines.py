"""Tiny SDXL and Wan pipelines that stand in for pretrained ones, and are trained at first use.

Each learns to draw a dozen captions from one fixed noise in one step, and can draw nothing else.
"""

import inspect
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
import transformers
from filelock import FileLock
from tokenizers import Tokenizer, models, pre_tokenizers

from trainbench.data.cache import cache_root
from trainbench.inference.datasets import shapes

REVISION = 1  # raise it when the training changes, so that cached pipelines are not reused
WIDTH, MAX_WORDS = 32, 6
UPDATES, LEARNING_RATE = 400, 0.004
ARGUMENTS = {
    "num_inference_steps": 1,
    "guidance_scale": 1,
    "height": shapes.SIDE,
    "width": shapes.SIDE,
}


def _sdxl(tokenizer: Any) -> Any:
    text = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        projection_dim=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
    )
    encoder = transformers.CLIPTextModelWithProjection(text).requires_grad_(False)
    embeddings: Any = encoder.get_input_embeddings()
    embeddings.weight[1:].normal_()  # so that the words outweigh the padding
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(WIDTH,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
        resnet_time_scale_shift="scale_shift",
        attention_head_dim=1,
        cross_attention_dim=WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=WIDTH + 6 * 2,  # the text, and six sizes
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(16, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        layers_per_block=0,
        norm_num_groups=1,
        mid_block_add_attention=False,
        scaling_factor=1,
    )
    return diffusers.StableDiffusionXLPipeline(
        vae=vae,
        text_encoder=None,
        text_encoder_2=encoder,
        tokenizer=None,
        tokenizer_2=tokenizer,
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(
            prediction_type="sample", timestep_spacing="trailing"
        ),
        add_watermarker=False,
    )


def _wan(tokenizer: Any) -> Any:
    text = transformers.UMT5Config(
        vocab_size=len(tokenizer), d_model=WIDTH, d_ff=WIDTH, d_kv=16, num_layers=1, num_heads=2
    )
    channels = shapes.VIDEO_LATENTS[1]
    transformer = diffusers.WanTransformer3DModel(
        patch_size=(1, 4, 4),
        num_attention_heads=2,
        attention_head_dim=WIDTH,
        in_channels=channels,
        out_channels=channels,
        text_dim=WIDTH,
        freq_dim=WIDTH,
        ffn_dim=4 * WIDTH,
        num_layers=2,
    )
    vae = diffusers.AutoencoderKLWan(
        base_dim=8,
        z_dim=channels,
        dim_mult=[2, 2],
        num_res_blocks=0,
        temperal_downsample=[True],
        latents_mean=[0] * channels,
        latents_std=[1] * channels,
        scale_factor_temporal=2,
        scale_factor_spatial=2,
    )
    return diffusers.WanPipeline(
        tokenizer=tokenizer,
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=vae,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=transformer,
    )


class Recipe(NamedTuple):
    untrained: Callable[[Any], Any]
    drawings: Callable[[], dict[str, shapes.Pixels]]
    latents: tuple[int, ...]
    arguments: dict[str, Any]


STAND_INS = {
    "stand-in:sdxl": Recipe(_sdxl, shapes.images, shapes.IMAGE_LATENTS, ARGUMENTS),
    "stand-in:wan": Recipe(
        _wan, shapes.videos, shapes.VIDEO_LATENTS, ARGUMENTS | {"max_sequence_length": MAX_WORDS}
    ),
}


def stand_in(name: str) -> Path:
    """The pipeline's folder in the data cache. It is trained first if it is not there."""
    folder = cache_root() / f"{name.replace(':', '-')}-{REVISION}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if not folder.is_dir():
                _trained(STAND_INS[name]).save_pretrained(made := Path(scratch, "pipeline"))
                made.rename(folder)
    return folder


def _trained(recipe: Recipe) -> Any:
    """Backpropagate through the whole pipeline, from the prompt to the pixels."""
    torch.manual_seed(0)
    drawings = recipe.drawings()
    pipeline = recipe.untrained(_tokenizer(drawings))
    pipeline.set_progress_bar_config(disable=True)
    parts = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
    weights = list(torch.nn.ModuleList(parts).eval().parameters())
    optimizer = torch.optim.Adam(weights, LEARNING_RATE, betas=(0.8, 0.95), foreach=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, UPDATES // 10, UPDATES)
    wanted = torch.from_numpy(np.stack(list(drawings.values()))).movedim(-1, -3) / 255
    latents = torch.from_numpy(shapes.latents(recipe.latents).repeat(len(drawings), axis=0))
    generate = inspect.unwrap(type(pipeline).__call__)  # without its torch.no_grad()
    for _ in range(UPDATES):
        drawn = generate(
            pipeline, list(drawings), latents=latents, output_type="pt", **recipe.arguments
        )[0]
        torch.nn.functional.mse_loss(drawn, wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return pipeline


def _tokenizer(captions: Iterable[str]) -> Any:
    words = ["<pad>", *sorted({word for caption in captions for word in caption.split()})]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", model_max_length=MAX_WORDS
    )
