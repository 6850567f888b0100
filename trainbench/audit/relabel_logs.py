"""Sets labels, such as submission_org, in the result logs of a folder. Nothing else changes.

Usage: python relabel_logs.py FOLDER KEY=VALUE...

A submission must include every script that changed its logs, so this one imports only the standard
library, and `trainbench export` copies it into the package.
"""

import json
import sys
from pathlib import Path

TOKEN = b":::MLLOG "


def relabel(folder: Path, labels: dict[str, str]) -> None:
    for path in folder.glob("result_*.txt"):
        lines = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join(_relabelled(line, labels) for line in lines))


def _relabelled(line: bytes, labels: dict[str, str]) -> bytes:
    prefix, token, record = line.partition(TOKEN)
    try:
        event = json.loads(record)
        event["value"] = labels[event["key"]]
    except (ValueError, KeyError, TypeError):
        return line
    return prefix + token + json.dumps(event).encode() + b"\n"


if __name__ == "__main__":
    relabel(Path(sys.argv[1]), dict(word.split("=", 1) for word in sys.argv[2:]))
