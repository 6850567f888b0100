"""A rank's pipe to its agent, which carries its heartbeat and then its return value."""

import os
import time

VARIABLE = "TRAINBENCH_HEARTBEAT_FD"
INTERVAL_S = 0.25


class Heartbeat:
    """Call this whenever work advances, so that the watchdog can tell slow from stuck."""

    def __init__(self) -> None:
        self._descriptor = int(os.environ[VARIABLE])
        self._last = 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._last > INTERVAL_S:
            self._last = now
            os.write(self._descriptor, b" ")  # white space, so the JSON that follows still parses

    def finish(self, value: bytes) -> None:
        with os.fdopen(self._descriptor, "wb") as pipe:
            pipe.write(value)
