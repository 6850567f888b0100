"""Reads and writes MLLOG lines, the log format of MLPerf: `:::MLLOG ` and a JSON object."""

import gzip
import json
import re
import reprlib
import zlib
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json

TOKEN = b":::MLLOG "
COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,32}[A-Za-z]")
PARSE_ERRORS = (ValueError, KeyError, TypeError, OverflowError)
CHUNK_BYTES = 2**16
MAX_RECORD_BYTES = 2**20
MAX_EVENTS = 500_000
MAX_UNREADABLE_LINES = 1000
_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 80
_repr.maxlist = _repr.maxdict = 20
_repr.maxlevel = 2


@dataclass(slots=True)
class Event:
    key: str
    value: Any
    metadata: dict[str, Any]
    time_ms: float
    line: int = 0


@dataclass(slots=True)
class Log:
    events: list[Event] = field(default_factory=list)
    unreadable_lines: list[int] = field(default_factory=list)
    problem: str | None = None  # why the file could not be read to its end
    lacks_times: bool = False  # the first unreadable line is whole, except that it has no time_ms


def format_line(key: str, value: Any, metadata: dict[str, Any], time_ms: int) -> str:
    event_type = "POINT_IN_TIME"
    if key.endswith(("_start", "_stop")):
        event_type = "INTERVAL_START" if key.endswith("_start") else "INTERVAL_END"
    fields = {
        "namespace": "",
        "time_ms": time_ms,
        "event_type": event_type,
        "key": key,
        "value": value,
        # The official seed checker needs a source file and line number on every line.
        "metadata": {"file": "trainbench", "lineno": 0} | metadata,
    }
    return TOKEN.decode() + json.dumps(fields) + "\n"


def parse_line(text: bytes, line: int = 0) -> Event | None:
    """Parse a line that contains TOKEN. Return None if it is garbled."""
    record = without_colour(text).rpartition(TOKEN)[2].partition(b"\r")[0]
    try:
        return _event(record, line, keys=None)
    except PARSE_ERRORS:
        return None


def read_log(path: Path, keys: Container[str] | None = None) -> Log:
    """Read a log's events. With `keys`, keep only those, so that memory stays bounded.

    Every MLLOG line is parsed even then, because one garbled line makes a log non-compliant.
    """
    log = Log()
    cache_cleared = False
    try:
        for line, record in _records(path):
            try:
                event = _event(record, line, keys)
            except PARSE_ERRORS as error:
                if not log.unreadable_lines:
                    log.lacks_times = error.args == ("time_ms",)
                if len(log.unreadable_lines) < MAX_UNREADABLE_LINES:
                    log.unreadable_lines.append(line)
                continue
            if event is None:
                continue
            if keys is not None:
                if event.key == "cache_clear" and cache_cleared:
                    continue  # keep only the first, since every rank may log it
                cache_cleared |= event.key == "cache_clear"
                if len(log.events) == MAX_EVENTS:
                    log.problem = f"it holds more than {MAX_EVENTS:,} events that the rules read"
                    break
            log.events.append(event)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        log.problem = f"its gzip data is damaged ({error})"
    return log


def read_or_explain(path: Path, keys: Container[str]) -> Log:
    """Like `read_log`, but a file that cannot be opened gives a log that says why."""
    try:
        return read_log(path, keys) if path.is_file() else Log(problem="it is not a regular file")
    except OSError as problem:
        return Log(problem=problem.strerror)


def open_log(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix == ".gz" else path.open("rb")


def without_colour(text: bytes) -> bytes:
    return COLOUR.sub(b"", text) if b"\x1b" in text else text


def short_repr(value: object) -> str:
    """Format a logged value, shortened to fit into a message."""
    return _repr.repr(value)


def _event(record: bytes, line: int, keys: Container[str] | None) -> Event | None:
    if len(record) > MAX_RECORD_BYTES:
        raise ValueError("too long")
    # The official checker decodes as Latin-1, in which every byte is valid.
    fields = from_json(record if record.isascii() else record.decode("latin-1"))
    key, value, metadata = str(fields["key"]), fields["value"], fields["metadata"]
    time_ms = float(fields["time_ms"])
    if keys is not None and key not in keys:
        return None
    return Event(key, value, metadata if isinstance(metadata, dict) else {}, time_ms, line)


def _records(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield each line's number and the text after its last TOKEN, up to a CR or LF."""
    line = 1
    for block in _blocks(path):
        before, *pieces = block.split(TOKEN)
        line += before.count(b"\n")
        for piece in pieces:
            record, newline, after = piece.partition(b"\n")
            record, carriage_return, _ = record.partition(b"\r")
            if newline or carriage_return:
                yield line, record
            if newline:
                line += (1 + after.count(b"\n")) if after else 1


def _blocks(path: Path) -> Iterator[bytes]:
    """Yield the file in blocks of whole lines, without colour codes."""
    rest = b""
    with open_log(path) as file:
        while chunk := file.read(CHUNK_BYTES):
            text = rest + chunk
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            yield without_colour(text[:end])
            rest = text[end:]
            if len(rest) > MAX_RECORD_BYTES:
                rest = _truncated(without_colour(rest))
    yield without_colour(rest) + b"\n"


def _truncated(text: bytes) -> bytes:
    """Cut an overlong line down to the part that affects how it is parsed."""
    _, found, record = text.rpartition(TOKEN)
    if found and len(record) <= MAX_RECORD_BYTES:
        return found + record
    # The tail may be the start of another TOKEN; the NUL keeps an overlong record unreadable.
    return found + b"\0" + record[-64:]
