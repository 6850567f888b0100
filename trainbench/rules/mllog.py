"""The MLLOG line format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json

TOKEN = b":::MLLOG "
EventType = Literal["INTERVAL_START", "INTERVAL_END", "POINT_IN_TIME"]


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
    try:
        fields = from_json(text.rpartition(TOKEN)[2])
        metadata = dict(fields["metadata"])
        return Event(str(fields["key"]), fields["value"], metadata, float(fields["time_ms"]), line)
    except (ValueError, KeyError, TypeError):
        return None


def read_log(path: Path) -> Log:
    log = Log()
    with path.open("rb") as file:
        for line, text in enumerate(file, start=1):
            if TOKEN in text:
                if event := parse_line(text, line):
                    log.events.append(event)
                else:
                    log.unreadable_lines.append(line)
    return log
