"""Lets a system time the stages of a request, such as retrieval and generation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import NamedTuple


class StageTime(NamedTuple):
    positions: Sequence[int]  # the requests that were served together
    name: str
    seconds: float


# The list that collects stage times, and the requests that this thread or task is serving.
SERVING: ContextVar[tuple[list[StageTime], Sequence[int]]] = ContextVar("serving")


def report_stage(name: str, seconds: float) -> None:
    """Add time to a stage of the current request, or of each request of the current batch."""
    if serving := SERVING.get(None):
        collected, positions = serving
        collected.append(StageTime(positions, name, seconds))


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Time a block as a stage. Work on a GPU must be finished when the block ends."""
    started = perf_counter()
    try:
        yield
    finally:
        report_stage(name, perf_counter() - started)
