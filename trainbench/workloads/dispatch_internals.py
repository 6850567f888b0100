"""Runs a model that has no weights, through torch's dispatcher, whose Python hooks are private.

tests/training/test_flops.py fails when they change. Run it before raising the upper bound on torch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
KNOWN_NAMESPACES = ("aten", "prim", "prims", "profiler")
# Operators with these tags need the values of their inputs, which meta tensors do not have.
NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
MAX_INVENTED = 2**24  # how many random numbers may stand in for one tensor


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a parameter, or a view of one."""
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def gets_gradient(tensor: torch.Tensor) -> bool:
    """Whether the backward pass of the running operator will compute this operand's gradient."""
    # A custom autograd function records nothing in its forward pass, and has a backward pass of
    # its own. Unlike `no_grad`, it also switches forward-mode gradients off.
    if not torch._C._is_fwd_grad_enabled():
        return tensor.requires_grad or not is_weight(tensor)
    return tensor.requires_grad and torch.is_grad_enabled()


class Weightless(TorchDispatchMode):
    """Lets a model on the meta device run on a real batch, and reports each operator.

    Numbers that depend on weights stay on the meta device, so they cost nothing. Indices and masks
    are real, because shapes and branches depend on them. Where one of those comes from weights, as
    a router's choice of experts does, it is computed from random numbers in their place.
    """

    def __init__(self, report: Callable[[Any, tuple[Any, ...], Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.report = report
        self.results: dict[str, Any] = {}
        self.invented: dict[str, Any] = {}

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if operator.namespace not in KNOWN_NAMESPACES:  # a collective, or a kernel of unknown cost
            raise NotImplementedError(f"it calls {operator}")
        result = self._run(operator, args, kwargs or {})
        self.report(operator.overloadpacket, args, result)
        return result

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        weightless = [tensor for tensor in _tensors_in(args, kwargs) if tensor.is_meta]
        if operator is aten.histc.default:  # unlike a GPU, a CPU counts only floats
            return operator(_with_values(args[0]).float(), *args[1:]).to(args[0].dtype)
        if not weightless:
            return _run_on_cpu(operator, args, kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if operator.overloadpacket.__name__.endswith("_"):  # in place, so no shape changes
            return args[0]
        if operator.overloadpacket is aten._grouped_mm:  # the meta kernel takes only bf16
            return args[0].new_empty(*args[0].shape[:-1], args[1].shape[-1])
        if operator is aten.index.Tensor:  # it works on the meta device, if masks are real
            return operator(args[0].to("meta"), _with_values(args[1]))
        if NEEDS_VALUES.intersection(operator.tags):
            return operator(*_with_values(args), **_with_values(kwargs))
        # Most meta kernels are slow Python, and the next layer repeats this call.
        key = repr((operator, tree_map_only(torch.Tensor, _layout, (args, kwargs))))
        if key not in self.results:
            self.results[key] = _run_on_meta(operator, args, kwargs)
        makes_indices = not all(map(_is_float, _tensors_in(self.results[key])))
        if makes_indices and all(_is_float(x) and x.numel() <= MAX_INVENTED for x in weightless):
            return self._invented(key, operator, args, kwargs)
        return tree_map_only(torch.Tensor, _empty_like, self.results[key])

    def _invented(self, key: str, operator: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """A result from random numbers. All layers share it, unless an input has real values."""
        if key not in self.invented or not all(x.is_meta for x in _tensors_in(args, kwargs)):
            self.invented[key] = _run_on_cpu(operator, _with_values(args), _with_values(kwargs))
        return tree_map_only(
            torch.Tensor,
            lambda x: _empty_like(x) if _is_float(x) else x.clone(),
            self.invented[key],
        )


def _run_on_meta(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, _empty_like, (args, kwargs))
    return operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))


def _run_on_cpu(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Models create positions and masks on their weights' device, and those must be real."""
    if "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("cpu")}
    return operator(*args, **kwargs)


def _with_values(tree: Any) -> Any:
    def invent(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        make = torch.rand if _is_float(tensor) else torch.zeros
        return make(tensor.shape, dtype=tensor.dtype)

    return tree_map_only(torch.Tensor, invent, tree)


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _tensors_in(*trees: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
