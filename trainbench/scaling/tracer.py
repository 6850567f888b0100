"""Counts the collectives that a training step calls, with their sizes and groups."""

import inspect
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from trainbench.scaling.profile import Traffic
from trainbench.training import gloo
from trainbench.training.torch_internals import wrap_collective

# The functions of torch.distributed that are traced, and the collective that each one runs.
COLLECTIVES = {
    "all_reduce": "all_reduce",
    "barrier": "all_reduce",
    "reduce": "reduce",
    "broadcast": "broadcast",
    "all_gather": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "all_gather_single": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "reduce_scatter_tensor": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "all_to_all": "all_to_all",
    "all_to_all_single": "all_to_all",
}


class Call(NamedTuple):
    collective: str
    ranks: int
    bytes: int
    seconds: float
    micro_step: int


class Tracer:
    """Counts and times the collectives of a step, by wrapping the functions of torch.distributed.

    Create it before the engine, because DeepSpeed keeps references to some of those functions.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._calls: list[Call] | None = None
        self._waits = False
        self.micro_step: Callable[[], int] = lambda: 0
        for name, collective in COLLECTIVES.items():
            wrap_collective(name, partial(self._wrap, collective=collective))
        for name in ("all_to_all", "all_gather"):
            setattr(gloo, name, self._wrap(getattr(gloo, name), collective=name))

    @contextmanager
    def recording(self, *, waits: bool) -> Iterator[list[Call]]:
        """Collect the calls. If `waits` is true, also wait for each one to finish, and time it."""
        self._calls, self._waits = [], waits
        yield self._calls
        self._calls = None

    def now(self) -> float:
        """The time, read after the device has finished its queued work."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def _wrap(self, function: Callable[..., Any], collective: str) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @wraps(function)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if self._calls is None:
                return function(*arguments, **options)
            started = self.now() if self._waits else 0
            work = function(*arguments, **options)
            if work and self._waits:
                work.wait()
            given = signature.bind(*arguments, **options).arguments
            ranks = dist.get_world_size(given.get("group"))
            size = max(map(_size, given.values()), default=0)
            if ranks > 1:
                seconds = self.now() - started if self._waits else 0
                self._calls.append(Call(collective, ranks, size, seconds, self.micro_step()))
            return work

        return wrapper


def _size(argument: object) -> int:
    if isinstance(argument, list):
        return sum(map(_size, argument))
    return argument.nbytes if isinstance(argument, torch.Tensor) else 0


def traffic_of(calls: list[Call], steps: int, accumulation: int) -> list[Traffic]:
    """The traffic of a mean step, from the calls of several."""
    sums: defaultdict[tuple[str, int], np.ndarray] = defaultdict(lambda: np.zeros(4))
    for call in calls:
        # Each further micro-batch would repeat the calls of the first.
        is_repeated = accumulation > 1 and call.micro_step == 0
        repeated = [1, call.bytes] if is_repeated else [0, 0]
        sums[call.collective, call.ranks] += [1, call.bytes, *repeated]
    names = "calls", "bytes", "repeated_calls", "repeated_bytes"
    return [
        Traffic(collective=name, ranks=ranks, **dict(zip(names, total / steps, strict=True)))
        for (name, ranks), total in sums.items()
    ]
