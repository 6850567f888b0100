"""Setting and loading a model's weights, even if ZeRO-3 has partitioned them.

Under `benchmark.deepspeed.partitioned`, a parameter is empty until it is gathered.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open

from trainbench.core.errors import BadInput
from trainbench.data.arrays import problems_of
from trainbench.training.deepspeed_internals import (
    deepspeed,
    full_shape,
    is_partitioned,
    local_partition,
)

FLOAT_TYPES = {"F32", "F16", "BF16"}
# Fused parameters that a checkpoint may store as separate tensors, in this order.
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
VOCABULARY_WEIGHTS = ("embed_tokens.weight", "lm_head.weight")
MAX_LISTED = 5  # problems of a checkpoint, since one missing file can cause hundreds


def whole(module: torch.nn.Module) -> AbstractContextManager[None]:
    """Gather the module's own parameters, so that they can be changed inside the context."""
    return gathered_parameters(list(module.parameters(recurse=False)))


@contextmanager
def gathered_parameters(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """Gather the parameters. On exit, the values that rank 0 has set are partitioned again."""
    gathering: AbstractContextManager[object] = nullcontext()
    if any(map(is_partitioned, parameters)):
        gathering = deepspeed.zero.GatheredParameters(parameters, modifier_rank=0)
    with gathering, torch.no_grad():
        yield


class Checkpoint:
    """A folder of safetensors files. Each rank reads only its own partition of a tensor."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.slices = folder, dict[str, Any]()
        for path in sorted(folder.glob("*.safetensors")):
            try:
                file: Any = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise BadInput(f"Cannot read {path}: {error}. Download it again.") from error
            self.slices |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118

    def problems(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[str]:
        """What would keep these tensors from being loaded, as the files' headers show it."""
        checks = (partial(self._parts, name, full_shape(tensor)) for name, tensor in tensors)
        found = list(dict.fromkeys(problems_of(*checks)))
        yield from found[:MAX_LISTED]
        if more := len(found[MAX_LISTED:]):
            yield f"The checkpoint in {self.folder} has {more:,} more such problems."

    @torch.no_grad()
    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in tensors:
            parts = self._parts(name, full_shape(tensor))
            if partition := local_partition(tensor):
                _copy(parts, *partition)
                continue
            with gathered_parameters([tensor]):
                if dist.get_rank() == 0:
                    _copy(parts, tensor.view(-1), 0)

    def _parts(self, name: str, shape: torch.Size) -> list[Any]:
        """The stored tensors that, concatenated, make up the parameter of this name and shape."""
        names = [name] if name in self.slices else _unfused(name, shape)
        if missing := next((part for part in names if part not in self.slices), None):
            raise BadInput(
                f"The checkpoint in {self.folder} lacks {missing}. It must be the whole model, as "
                "Transformers' .safetensors files."
            )
        parts = [self.slices[part] for part in names]
        if others := {part.get_dtype() for part in parts} - FLOAT_TYPES:
            raise BadInput(f"{self.folder} has {min(others)} weights. Use the checkpoint in BF16.")
        shapes = [part.get_shape() for part in parts]
        extra_elements = sum(map(math.prod, shapes)) - shape.numel()
        # A smaller vocabulary takes the first rows, as the references do.
        fits = extra_elements == 0 or (extra_elements > 0 and name.endswith(VOCABULARY_WEIGHTS))
        if not fits or (len(shape) > 1 and any(stored[-1] != shape[-1] for stored in shapes)):
            raise BadInput(
                f"The checkpoint in {self.folder} is of another model: {names[0]} has the shape "
                f"{shapes[0]}, which does not fit {list(shape)}."
            )
        return parts


def _unfused(name: str, shape: torch.Size) -> list[str]:
    """The names under which a checkpoint stores a fused parameter, or one stacked by expert."""
    module, _, projection = name.removesuffix(".weight").rpartition(".")
    if len(shape) < 3 and projection not in FUSED:
        return [name]
    prefixes = [f"{module}.{expert}" for expert in range(shape[0])] if len(shape) == 3 else [module]
    parts = FUSED.get(projection, [projection])
    return [f"{prefix}.{part}.weight" for prefix in prefixes for part in parts]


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
