"""The base of the displays that show a job's progress on standard error."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainbench.report.text import printable

REFRESH_S = 0.5


class Display(ABC):
    def __init__(self) -> None:
        # Importing rich is slow, and every job imports this module even if it shows nothing.
        from trainbench.report.terminal import console

        self._console = console(stderr=True)
        self._last_line_time = time.monotonic()
        self._job_text = ""

    @abstractmethod
    def refresh(self) -> None:
        """Read the job's folder, and print what has changed."""

    def note_job(self, text: str) -> None:
        """Print the scheduler's state of the job, if it has changed."""
        if text != self._job_text:
            self._job_text = text
            self._say(text[0].upper() + text[1:])

    def close(self) -> None:
        with suppress(OSError):
            self.refresh()

    def _say(self, text: str) -> None:
        self._last_line_time = time.monotonic()
        self._console.print(printable(text))


@contextmanager
def showing(display: Display) -> Iterator[Display]:
    """Refresh the display from a thread, so that a slow terminal never delays a run."""
    done = threading.Event()

    def keep_fresh() -> None:
        while not done.wait(REFRESH_S):
            with suppress(OSError):
                display.refresh()

    thread = threading.Thread(target=keep_fresh, daemon=True)
    thread.start()
    try:
        yield display
    finally:
        done.set()
        thread.join()
        display.close()
