"""Number formats: which ones a device supports, TF32 for fp32, and FP8 through torchao."""

import os
from collections.abc import Iterable

import torch

from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.core.importing import needing
from trainbench.training.deepspeed_internals import deepspeed

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# The first compute capability with each format. AMD numbers its GPUs too: 9.4 is the MI300.
TF32_CAPABILITY, FP8_CAPABILITY, AMD_FP8_CAPABILITY = (8, 0), (8, 9), (9, 4)
FP8_ALIGNMENT = 16  # an FP8 matmul needs both sides of a weight to be multiples of this
# Layers with these names stay in bf16, because rounding their output or gradient hurts the most.
KEPT_IN_BF16 = {"lm_head", "gate", "router", "lora_A", "lora_B"}


def check_precision(config: Config) -> None:
    settings, accelerator = config.built_in.deepspeed, deepspeed.get_accelerator()
    is_supported = {"fp16": accelerator.is_fp16_supported, "bf16": accelerator.is_bf16_supported}
    if settings.dtype in is_supported and not is_supported[settings.dtype]():
        raise BadInput(
            f"This {'CPU' if config.device == 'cpu' else 'GPU'} does not support {settings.dtype}. "
            "Choose another benchmark.deepspeed.precision or, in a DeepSpeed file, "
            f"switch {settings.dtype}.enabled off."
        )
    if settings.precision == "fp8" and config.device == "cuda":
        needed = AMD_FP8_CAPABILITY if torch.version.hip else FP8_CAPABILITY
        if torch.cuda.get_device_capability() < needed:
            raise BadInput(
                f"The {torch.cuda.get_device_name()} has no FP8 matmuls, which need an Ada, Hopper "
                "or MI300 GPU, or a later one. Use precision=bf16."
            )


def tune_gpu_kernels(dtype: torch.dtype, device: torch.device, steady_shapes: bool) -> bool:
    """Choose the fastest kernels that MLPerf's rules allow. True if matmuls now run in TF32."""
    if device.type != "cuda":
        return False
    # cuDNN times its algorithms for each new shape, so this pays only if the warm-up sees them all.
    torch.backends.cudnn.benchmark = steady_shapes
    if dtype != torch.float32:
        return False  # the few fp32 matmuls of a 16-bit model are those that need the precision
    uses_tf32 = (
        not torch.version.hip
        and torch.cuda.get_device_capability(device) >= TF32_CAPABILITY
        and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"  # NVIDIA's own switch for exact fp32
    )
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = uses_tf32
    return uses_tf32


def convert_to_fp8(parts: Iterable[torch.nn.Module], device: torch.device) -> None:
    """Run the matmuls of the parts' linear layers in FP8, with one dynamic scale per tensor.

    The weights stay in bf16, so ZeRO treats them as usual. A CPU emulates the rounding.
    """
    with needing("fp8"):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # Padding lets a micro-batch have any number of tokens.
    recipe = Float8LinearConfig(emulate=device.type != "cuda", pad_inner_dim=True)
    parts = [part for part in parts if any(_suits_fp8(m, n) for n, m in part.named_modules() if n)]
    if not parts:
        raise BadInput(
            "No layer of this model can run in FP8, which needs a torch.nn.Linear whose sizes are "
            f"multiples of {FP8_ALIGNMENT}. Use precision=bf16."
        )
    for part in parts:
        convert_to_float8_training(part, config=recipe, module_filter_fn=_suits_fp8)


def _suits_fp8(layer: torch.nn.Module, name: str) -> bool:
    return (
        type(layer) is torch.nn.Linear  # a subclass has a forward pass of its own
        and layer.in_features % FP8_ALIGNMENT == layer.out_features % FP8_ALIGNMENT == 0
        and KEPT_IN_BF16.isdisjoint(name.split("."))
    )
