"""A process's private line to its agent, for signs of life and for its return value."""

import os
import time

VARIABLE = "TRAINBENCH_PULSE_FD"
INTERVAL_S = 0.25


class Pulse:
    """Call it whenever work has advanced, and the watchdog knows a slow run from a stuck one."""

    def __init__(self) -> None:
        self._descriptor = int(os.environ[VARIABLE])
        self._last = 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._last > INTERVAL_S:
            self._last = now
            os.write(self._descriptor, b" ")  # white space, so the JSON that follows still parses

    def finish(self, value: bytes) -> None:
        with os.fdopen(self._descriptor, "wb") as line:
            line.write(value)
