"""A rank's pipe to its agent, which carries its heartbeat and then its return value."""

import os
import threading
import time

VARIABLE = "TRAINBENCH_HEARTBEAT_FD"
INTERVAL_S = 0.25
# What a rank tells its agent. Each is white space, so that the JSON that follows still parses.
JOINING = b"\n"  # it has started to join the process group
INITIALISING = b"\r"  # it has joined, and has not yet finished any work
WORK_DONE = b" "  # it has finished a batch, or another piece of work
PYTHON_ADVANCED = b"\t"  # from a rank whose CPU time proves nothing, because it spins as it waits

_writing = threading.Lock()


def send(sign: bytes) -> None:
    with _writing:
        os.write(int(os.environ[VARIABLE]), sign)


def finish(value: bytes) -> None:
    _writing.acquire()  # never released, so that no other thread writes during or after this
    with os.fdopen(int(os.environ[VARIABLE]), "wb") as pipe:
        pipe.write(value)


class Heartbeat:
    """Call this whenever work advances, so that the watchdog can tell slow from stuck."""

    def __init__(self) -> None:
        self._last = 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) - self._last > INTERVAL_S:
            self._last = now
            send(WORK_DONE)
