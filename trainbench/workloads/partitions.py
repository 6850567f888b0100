"""For a model built under `benchmark.deepspeed.partitioned`, where parameters look empty."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from transformers.initialization import no_init_weights

from trainbench.core.errors import BadInput


def is_partitioning() -> bool:
    """Whether a module that is created now has its parameters partitioned at once."""
    deepspeed = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    return bool(deepspeed and deepspeed.zero_init_context)


def shape_of(tensor: torch.Tensor) -> torch.Size:
    return getattr(tensor, "ds_shape", tensor.shape)


def partition_of(tensor: Any) -> tuple[torch.Tensor, int] | None:
    """This rank's elements and where they start, if they lie in memory, once and unquantised."""
    held = getattr(tensor, "ds_tensor", None)
    if held is None:
        return tensor.view(-1), 0
    has_copy = getattr(tensor, "ds_secondary_tensor", None) is not None
    if has_copy or len(held) != held.ds_numel or not held.is_floating_point():
        return None
    start = dist.get_rank(tensor.ds_process_group) * len(held)
    return held[: max(tensor.ds_numel - start, 0)], start


def whole(module: torch.nn.Module) -> AbstractContextManager[None]:
    """The module's own parameters, gathered so that they can be changed."""
    return gathered(list(module.parameters(recurse=False)))


@contextmanager
def gathered(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """Rank 0's changes count."""
    gathering: AbstractContextManager[object] = nullcontext()
    if any(hasattr(parameter, "ds_tensor") for parameter in parameters):
        gathering = sys.modules["deepspeed"].zero.GatheredParameters(parameters, modifier_rank=0)
    with gathering, torch.no_grad():
        yield


FLOAT_TYPES = ("F32", "F16", "BF16")
# Parameters that checkpoints may hold in parts, one after the other.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
VOCABULARY_ROWS = ("embed_tokens.weight", "lm_head.weight")


def initialised(build: Callable[[], Any]) -> Any:
    """A model whose weights are drawn one module at a time, alike whether partitioned or not."""
    with no_init_weights():
        model = build()
    model.tie_weights()
    for module in model.modules():
        with whole(module):
            model._init_weights(module)
    return model


class Checkpoint:
    """A folder of safetensors files. Each rank reads only the part of a tensor that it holds."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.slices = folder, dict[str, Any]()
        for path in sorted(folder.glob("*.safetensors")):
            try:
                file: Any = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise BadInput(f"Cannot read {path}: {error}. Download it again.") from error
            self.slices |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118

    @torch.no_grad()
    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in tensors:
            parts = self._parts(name, shape_of(tensor))
            if partition := partition_of(tensor):
                _copy(parts, *partition)
                continue
            with gathered([tensor]):
                if dist.get_rank() == 0:
                    _copy(parts, tensor.view(-1), 0)

    def _parts(self, name: str, shape: torch.Size) -> list[Any]:
        """The stored tensors whose elements, one after the other, make up this one."""
        names = [name] if name in self.slices else _unfused(name, shape)
        if missing := next((part for part in names if part not in self.slices), None):
            raise BadInput(
                f"The checkpoint in {self.folder} lacks {missing}. It must be the whole model, as "
                "Transformers' .safetensors files."
            )
        parts = [self.slices[part] for part in names]
        if (kind := parts[0].get_dtype()) not in FLOAT_TYPES:
            raise BadInput(f"{self.folder} holds {kind} weights. Use the checkpoint in BF16.")
        shapes = [part.get_shape() for part in parts]
        spare = sum(map(math.prod, shapes)) - shape.numel()
        # A smaller vocabulary takes the first rows, as the references do.
        fits = spare == 0 or (spare > 0 and name.endswith(VOCABULARY_ROWS))
        if not fits or (len(shape) > 1 and any(one[-1] != shape[-1] for one in shapes)):
            raise BadInput(
                f"The checkpoint in {self.folder} is of another model: {names[0]} has the shape "
                f"{shapes[0]}, which does not fit {list(shape)}."
            )
        return parts


def _unfused(name: str, shape: torch.Size) -> list[str]:
    owner, _, projection = name.removesuffix(".weight").rpartition(".")
    owners = [f"{owner}.{expert}" for expert in range(shape[0])] if len(shape) == 3 else [owner]
    if len(shape) < 3 and projection not in FUSED:
        return [name]
    return [
        f"{one}.{part}.weight" for one in owners for part in FUSED.get(projection, [projection])
    ]


def _copy(parts: list[Any], into: torch.Tensor, start: int) -> None:
    """Fill `into` with the parts' elements from `start` on."""
    for part in parts:
        rows, *rest = part.get_shape()
        width = math.prod(rest)
        first, stop = max(start, 0), min(start + len(into), rows * width)
        if first < stop:
            read = part[first // width : math.ceil(stop / width)].flatten()
            into[first - start : stop - start] = read[first % width :][: stop - first]
        start -= rows * width
