"""Shows how far a test has come and how long it will still take."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.text import Text

from trainbench.inference.loadgen.protocol import LoadTest
from trainbench.report.terminal import console
from trainbench.report.text import duration

LOG_INTERVAL_S = 60  # between the lines that are printed where there is no terminal


def seconds_left(test: LoadTest, ended: int, elapsed_s: float) -> float | None:
    """A test runs until it has both its duration and its number of requests."""
    needed = test.min_queries
    if test.kind == "accuracy" and not test.dataset:
        needed = len(test.samples) if test.samples else test.traffic.samples
    if test.kind == "trace":
        return max(test.arrivals[-1] - elapsed_s, 0)
    if test.kind == "repeats" or not (ended or test.duration_s):
        return None
    for_requests = elapsed_s * (needed - ended) / ended if ended else 0
    return max(test.duration_s - elapsed_s, for_requests, 0)


@contextmanager
def showing_progress(name: str, test: LoadTest, later_s: float) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of ended requests.

    `later_s` is the least time that the benchmark's later tests will take.
    """
    out = console(stderr=True)
    began = printed_at = time.monotonic()

    def update(ended: int) -> None:
        nonlocal began, printed_at
        now, line = time.monotonic(), f"{name}: {ended:,} requests"
        if not ended:  # the model may still be loading
            began = now
        if left := seconds_left(test, ended, now - began):
            line += f", about {duration(left)} left"
        if later_s:
            line += f", and then at least {duration(later_s)}"
        status.update(Text(line))
        if not out.is_terminal and now > printed_at + LOG_INTERVAL_S:
            printed_at = now
            out.print(line)

    with out.status(Text(name), refresh_per_second=2) as status:
        yield update
