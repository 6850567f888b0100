"""Requests to stop: a signal, or the file that `cancel` leaves."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainbench.core.errors import TrainbenchError
from trainbench.launch.link import Poll

LOOK_S = 0.25
SIGNAL_LAG_S = 0.3  # between one signal reaching the ranks, the agents and the driver
MESSAGES = {
    signal.SIGINT: "Interrupted from the keyboard.",
    signal.SIGTERM: "The driver was told to terminate.",
    signal.SIGHUP: "The driver's terminal closed.",
    signal.SIGUSR1: "The job was about to reach its time limit, launcher.time.",
}


class Stopped(TrainbenchError):
    exit_code = 3

    def __init__(self, message: str, by: int | None = None) -> None:
        super().__init__(message)
        self.by = by


@contextmanager
def stop_requests(cancel_file: Path) -> Iterator[Poll]:
    """A poll that raises Stopped. Signals only set a flag, so no write is ever cut short."""
    received: list[int] = []
    looked = 0.0

    def poll() -> None:
        nonlocal looked
        if received or time.monotonic() - looked > LOOK_S:
            looked = time.monotonic()
            if cancel_file.exists():
                raise Stopped("Cancelled.")
        if received:
            raise Stopped(MESSAGES[signal.Signals(received[0])], received[0])

    in_main = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in MESSAGES
        # nohup asks for the hang-up to be ignored
        if in_main and (number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN)
    }
    try:
        yield poll
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
