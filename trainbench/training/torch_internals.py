"""Every use of a private or undocumented part of torch, each with its reason.

tests/unit/test_library_internals.py fails when one of them changes. Run it before raising the
upper bound on torch in pyproject.toml.
"""

import json
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist


def import_lazy_modules() -> None:
    """Import what torch's optimisers load on first use, so that forked ranks already have it."""
    import_module("torch._dynamo")


def set_default_nccl_timeout(timeout: timedelta) -> None:
    """Set the timeout of every NCCL process group that is created from now on.

    The public `timeout` argument reaches only one group, and DeepSpeed creates its own groups
    without passing it.
    """
    dist.distributed_c10d.default_pg_nccl_timeout = timeout  # type: ignore[attr-defined]


def wrap_collective(name: str, wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace a function of torch.distributed, if this release has it, with `wrapper(function)`.

    Torch has no hook around a collective, and DeepSpeed's own log of collectives misses those that
    a workload calls directly.
    """
    if hasattr(dist, name):
        setattr(dist, name, wrapper(getattr(dist, name)))


def flight_record(backend: str) -> list[dict[str, Any]]:
    """This rank's latest collectives, oldest first. Torch itself dumps them only as it aborts."""
    name = "_dump_nccl_trace_json" if backend == "nccl" else "_dump_fr_trace_json"
    return list(json.loads(getattr(torch._C._distributed_c10d, name)()).get("entries", []))


def spin_gpu(cycles: int) -> None:
    """Keep the current CUDA stream busy for this many clock cycles, without blocking the host.

    No public operation takes a chosen time without using memory bandwidth.
    """
    torch.cuda._sleep(cycles)


class OneDnnLinear(torch.nn.Linear):
    """A linear layer whose fp32 matmuls on the CPU run in oneDNN rather than in MKL.

    The public route, `torch.utils.mkldnn`, is for inference only. This calls the operator that
    torch.compile emits, and adds its backward pass.
    """

    def forward(self, input: torch.Tensor) -> Any:
        return _OneDnnFunction.apply(input, self.weight, self.bias)  # type: ignore[no-untyped-call]


class _OneDnnFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Any, weight: Any, bias: Any) -> Any:
        context.save_for_backward(inputs, weight)
        return _linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        inputs, weight = context.saved_tensors
        flat = gradient.flatten(0, -2)
        return (
            _linear(gradient, weight.t()) if context.needs_input_grad[0] else None,
            _linear(flat.t(), inputs.flatten(0, -2).t()),
            flat.sum(0) if context.needs_input_grad[2] else None,
        )


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
