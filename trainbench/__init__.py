"""Time-to-train benchmarks, scored and checked by the MLPerf Training rules."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainbench.training.clock import Clock as Clock

__version__ = "0.3.0.dev0"


def __getattr__(name: str) -> object:
    """`from trainbench import Clock`, without making every command import torch."""
    if name == "Clock":
        return import_module("trainbench.training.clock").Clock
    raise AttributeError(f"module 'trainbench' has no attribute {name!r}")
