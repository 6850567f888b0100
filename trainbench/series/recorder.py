"""Writes what the ranks of an attempt print to its folder, and follows the run's state."""

import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from trainbench.rules.mllog import TOKEN, Event, format_line, parse_line
from trainbench.rules.run import number
from trainbench.series.timestamps import ARRIVAL_KEY, PREFIX, TIMED_KEYS

# These are matched as text, since shells and C print a NaN in ways that JSON does not know.
QUALITY = re.compile(rb'"key":\s*"(eval_accuracy|eval_loss|eval_error|train_loss)"')
NOT_FINITE = re.compile(rb'(?i)"value":\s*"?[-+]?(nan|inf|null)')
DRIVER_EVENT = re.compile(rb'"key":\s*"%s' % PREFIX.encode())

# Given a rank, this returns the time of the launch and the present time by its node's clock.
NodeClock = Callable[[int], tuple[int, int]]


class Recorder:
    """Everything goes to output.log, and the MLLOG lines alone to mllog.txt."""

    def __init__(self, folder: Path) -> None:
        self._output = (folder / "output.log").open("ab")
        self._mllog = (folder / "mllog.txt").open("ab")
        self._not_finite: set[bytes] = set()  # the keys whose latest value is not a number
        self.logged_at = time.monotonic()
        self.started_at: float | None = None  # when run_start arrived
        self.stopped_at: float | None = None  # when run_stop arrived
        self.is_over = self.succeeded = False  # whether the run has ended, and with success
        self.stopped_ms: int | None = None  # run_stop's own timestamp
        # This is called with True at run_start, and with False at run_stop.
        self.on_clock: Callable[[bool], None] = lambda running: None
        self.node_clock: NodeClock | None = None  # given for a wrapped command

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._output:
            self._mllog.close()

    def __call__(self, rank: int, line: str) -> None:
        text = line.encode()
        self._output.write(b"%d: %s\n" % (rank, text))
        self._output.flush()
        for record in line.split(TOKEN.decode())[1:]:
            self._note(rank, TOKEN + _leading_object(record).encode())

    @property
    def has_diverged(self) -> bool:
        return bool(self._not_finite)

    def has_enough(self) -> bool:
        """Whether to end a wrapped command before its run is over. Only a short run does."""
        return False

    def _note(self, rank: int, line: bytes) -> None:
        if DRIVER_EVENT.search(line):
            return  # drop it: only the driver logs such events, so the command printed an old log
        quality = QUALITY.search(line)
        if quality and self.started_at:
            self._not_finite.discard(quality[1])
            if NOT_FINITE.search(line):
                self._not_finite.add(quality[1])
        # A rank that is still training when another logs run_stop lengthens the run.
        is_late_progress = self.is_over and b'"samples_count"' in line
        event = parse_line(line) if quality or is_late_progress or b"run_st" in line else None
        is_timed = is_late_progress or (event and event.key in TIMED_KEYS)
        # Write both lines at once, so that a killed driver leaves no event without its arrival.
        self.log(line + b"\n" + (self._arrival(rank, event) if event and is_timed else b""))
        if event and event.key == "run_start" and not self.started_at:
            self.started_at = self.logged_at
            self.on_clock(True)
        elif event and event.key == "run_stop" and not self.is_over:
            self.stopped_at = self.logged_at
            self.on_clock(False)
            self.is_over, self.stopped_ms = True, int(number(event.time_ms) or 0)
            self.succeeded = event.metadata.get("status") == "success"

    def _arrival(self, rank: int, event: Event) -> bytes:
        if not self.node_clock:
            return b""
        launched, now = self.node_clock(rank)
        metadata = {"process": rank, "launched_ms": launched}
        # Leave the event's key out, because the official checker finds keys anywhere in a line.
        return format_line(ARRIVAL_KEY, None, metadata, now).encode()

    def log(self, line: bytes) -> None:
        self.logged_at = time.monotonic()
        self._mllog.write(line)
        self._mllog.flush()

    def add(self, key: str, value: object, time_ms: int, **metadata: object) -> None:
        """Log an event of the driver's own."""
        self.log(format_line(key, value, metadata, time_ms).encode())


def _leading_object(record: str) -> str:
    """Cut off the text after the JSON object, which another rank may have printed on its line."""
    try:
        return record[: json.JSONDecoder().raw_decode(record)[1]]
    except (ValueError, RecursionError):
        return record.rstrip()
