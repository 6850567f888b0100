"""Times work on a device without waiting for it."""

import time
from itertools import pairwise

import torch


class Stopwatch:
    """Times work on a device. On a GPU its marks are CUDA events, which do not block the host."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []

    def mark(self) -> None:
        if self._on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    def laps(self) -> list[float]:
        """The seconds between the marks so far, which are then forgotten."""
        if self._events:
            self._events[-1].synchronize()
        laps = [start.elapsed_time(end) / 1000 for start, end in pairwise(self._events)]
        laps += [end - start for start, end in pairwise(self._times)]
        self._events, self._times = [], []
        return laps
