"""The MLLOG line format."""

import gzip
import json
import re
import reprlib
import zlib
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from pydantic_core import from_json

TOKEN = b":::MLLOG "
COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,32}[A-Za-z]")
GARBLED = (ValueError, KeyError, TypeError, OverflowError)
CHUNK_BYTES = 2**16
MAX_RECORD_BYTES = 2**20
MAX_EVENTS = 500_000
MAX_UNREADABLE_LINES = 1000
EventType = Literal["INTERVAL_START", "INTERVAL_END", "POINT_IN_TIME"]
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlist = _brief.maxdict = 20
_brief.maxlevel = 2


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
    problem: str | None = None  # why it could not be read to its end


def format_line(key: str, value: Any, metadata: dict[str, Any], time_ms: int) -> str:
    event_type: EventType = "POINT_IN_TIME"
    if key.endswith(("_start", "_stop")):
        event_type = "INTERVAL_START" if key.endswith("_start") else "INTERVAL_END"
    fields = {
        "namespace": "",
        "time_ms": time_ms,
        "event_type": event_type,
        "key": key,
        "value": value,
        # The official seed checker needs a place in the source on every line.
        "metadata": {"file": "trainbench", "lineno": 0} | metadata,
    }
    return TOKEN.decode() + json.dumps(fields) + "\n"


def parse_line(text: bytes, line: int = 0) -> Event | None:
    """The event on a line that holds TOKEN, or None if it is garbled."""
    record = without_colour(text).rpartition(TOKEN)[2].partition(b"\r")[0]
    try:
        return _event(record, line, keys=None)
    except GARBLED:
        return None


def read_log(path: Path, keys: Container[str] | None = None) -> Log:
    """Every event or, in bounded memory, those with one of `keys`. All lines must parse."""
    log = Log()
    cache_cleared = False
    try:
        for line, record in _records(path):
            try:
                event = _event(record, line, keys)
            except GARBLED:
                if len(log.unreadable_lines) < MAX_UNREADABLE_LINES:
                    log.unreadable_lines.append(line)
                continue
            if event is None:
                continue
            if keys is not None:
                if event.key == "cache_clear" and cache_cleared:
                    continue  # every rank may log it, and once is enough
                cache_cleared |= event.key == "cache_clear"
                if len(log.events) == MAX_EVENTS:
                    log.problem = f"it holds more than {MAX_EVENTS:,} events that the rules read"
                    break
            log.events.append(event)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        log.problem = f"its gzip data is damaged ({error})"
    return log


def open_log(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix == ".gz" else path.open("rb")


def without_colour(text: bytes) -> bytes:
    return COLOUR.sub(b"", text) if b"\x1b" in text else text


def short_repr(value: object) -> str:
    """A logged value, short enough for a message."""
    return _brief.repr(value)


def _event(record: bytes, line: int, keys: Container[str] | None) -> Event | None:
    if len(record) > MAX_RECORD_BYTES:
        raise ValueError("too long")
    # Latin-1, as the official checker reads it, so that no byte is an error.
    fields = from_json(record if record.isascii() else record.decode("latin-1"))
    key, value, metadata = str(fields["key"]), fields["value"], fields["metadata"]
    time_ms = float(fields["time_ms"])
    if keys is not None and key not in keys:
        return None
    return Event(key, value, metadata if isinstance(metadata, dict) else {}, time_ms, line)


def _records(path: Path) -> Iterator[tuple[int, bytes]]:
    """What follows the last TOKEN of each line. A carriage return ends a record as well."""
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
                line += 1 + after.count(b"\n") if after else 1


def _blocks(path: Path) -> Iterator[bytes]:
    """Whole lines without colour codes. Of an overlong line, only what decides its record."""
    rest = b""
    with open_log(path) as file:
        while chunk := file.read(CHUNK_BYTES):
            text = rest + chunk
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            yield without_colour(text[:end])
            rest = text[end:]
            if len(rest) > MAX_RECORD_BYTES:
                rest = _shortened(without_colour(rest))
    yield without_colour(rest) + b"\n"


def _shortened(text: bytes) -> bytes:
    _, found, record = text.rpartition(TOKEN)
    if found and len(record) <= MAX_RECORD_BYTES:
        return found + record
    # The tail may be the start of another TOKEN; the NUL keeps an overlong record unreadable.
    return found + b"\0" + record[-64:]
