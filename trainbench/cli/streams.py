"""The command's standard streams: its debug log, and a terminal that may go away."""

import errno
import io
import logging
import os
import sys
from typing import Any

from trainbench.core.redaction import redact


class _Terminal(io.FileIO):
    """Discards output once the terminal is gone, as after `& disown; exit`, so the job goes on."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            return len(data)


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


def survive_closed_terminal() -> None:
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and stream.isatty():
            raw = io.BufferedWriter(_Terminal(stream.fileno(), "w", closefd=False))
            text = io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True)
            setattr(sys, name, text)


def show_debug_log() -> None:
    handler, logger = logging.StreamHandler(), logging.getLogger("trainbench")
    handler.setFormatter(_RedactingFormatter("%(asctime)s %(name)s: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # a library's own handler would print it again, unmasked
