"""Data sets that the user downloads. They are read in place, and are too large to hash whole."""

import glob
import hashlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from trainbench.config.data import Data, Supplied
from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen

SIZED_FILES = 8192  # how many files' sizes go into a fingerprint
READ_FILES = 64  # how many files' contents go into it
READ_BYTES = 4096  # at each end of a file
# A file that starts like this is an error page or a Git LFS pointer.
BAD_DOWNLOAD = (b"<!doctype html", b"<html", b"version https://git-lfs")
SHARD = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.\w+)")  # as in model-00002-of-00030.safetensors
BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
MAX_REQUIRED = 1_000_000
MAX_LISTED = 100


class Part(Frozen):
    """The files that one pattern matched."""

    count: int
    fingerprint: str


class Inventory(Frozen):
    """What each file pattern matched. It detects a changed copy, but cannot prove one correct."""

    parts: dict[str, Part]

    def problem_in(self, folder: Path) -> str | None:
        for pattern, expected in self.parts.items():
            try:
                found = _fingerprint(folder, matching(folder, pattern))
            except BadInput as error:
                return str(error)
            if found.count != expected.count:
                return f"{folder / pattern} matches {found.count:,} files, not {expected.count:,}"
            if found != expected:
                return f"{folder / pattern} differs from when the series was planned"
        return None


def matching(folder: Path, pattern: str) -> list[str]:
    """Unlike Path.glob, this leaves out hidden files, such as the `._` copies that macOS adds."""
    return sorted(glob.glob(pattern, root_dir=folder))  # noqa: PTH207


def take_inventory(data: Data, folder: Path) -> Inventory:
    names = {pattern: matching(folder, pattern) for pattern in data.patterns}
    lines = [
        f"- {part.what}. {part.how}\n  Missing: {listed(missing)}"
        for part in data.supplied
        if (missing := _missing(part, folder, names))
    ]
    if lines:
        raise BadInput(
            f"The data set {data.name} is too large to fetch for you. Download this into {folder}, "
            "or link it there, or name its folder with benchmark.data.folder=.\n" + "\n".join(lines)
        )
    try:
        return Inventory(
            parts={pattern: _fingerprint(folder, found) for pattern, found in names.items()}
        )
    except BadInput as error:
        raise BadInput(f"The data set {data.name} is damaged: {error}.") from error


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more


def _missing(part: Supplied, folder: Path, matches: dict[str, list[str]]) -> list[str]:
    unmatched = [pattern for pattern in part.files if not matches[pattern]]
    if unmatched == part.files:  # nothing has been downloaded yet, so the patterns say enough
        return unmatched
    expanded = (name for pattern in part.required for name in _expanded(pattern))
    if len(required := list(islice(expanded, MAX_REQUIRED + 1))) > MAX_REQUIRED:
        raise BadInput(f"data.supplied.required may name {MAX_REQUIRED:,} files at most.")
    absent = [name for name in required if not (folder / name).exists()]
    shards = _missing_shards({name for pattern in part.files for name in matches[pattern]})
    return list(dict.fromkeys([*absent, *shards, *unmatched]))


def _expanded(pattern: str) -> Iterator[str]:
    if not (braces := BRACES.search(pattern)):
        yield pattern
        return
    first, last, words = braces.groups()
    choices: Iterable[object] = words.split(",") if words else range(int(first), int(last) + 1)
    width = len(first) if first and first.startswith("0") else 0
    for choice in choices:
        start = pattern[: braces.start()] + str(choice).zfill(width)
        yield from _expanded(start + pattern[braces.end() :])


def _missing_shards(names: set[str]) -> Iterator[str]:
    """The absent members of each set of files whose names say how many there are."""
    sets = {shard.groups() for name in names if (shard := SHARD.fullmatch(name))}
    for start, end, count in sorted(sets):
        shards = [f"{start}{number:05}{end}" for number in range(int(count) + 1)]
        # Transformers numbers a checkpoint's shards from 1, and Datasets numbers its own from 0.
        is_checkpoint = end.endswith((".safetensors", ".bin"))
        from_one = shards[-1] in names or (is_checkpoint and shards[0] not in names)
        yield from (name for name in (shards[1:] if from_one else shards[:-1]) if name not in names)


def _fingerprint(folder: Path, names: Sequence[str]) -> Part:
    """Hash every name, but the sizes and ends of only some files, since there may be millions."""
    fingerprint = hashlib.sha256(os.fsencode("\n".join(names)))
    try:
        for name in _evenly_spaced(names, SIZED_FILES):
            fingerprint.update(b" %d" % (folder / name).stat().st_size)
        for name in _evenly_spaced(names, READ_FILES):
            with (folder / name).open("rb") as file:
                fingerprint.update(start := file.read(READ_BYTES))
                if start.lstrip().lower().startswith(BAD_DOWNLOAD) and not name.endswith("html"):
                    raise BadInput(f"{folder / name} is a web page or a pointer, and not the file")
                file.seek(max(file.seek(0, os.SEEK_END) - READ_BYTES, 0))
                fingerprint.update(file.read())
    except OSError as error:
        raise BadInput(f"cannot read {error.filename}: {error.strerror}") from error
    return Part(count=len(names), fingerprint=fingerprint.hexdigest())


def _evenly_spaced(names: Sequence[str], limit: int) -> Sequence[str]:
    stride = max(math.ceil(len(names) / limit), 1)
    return names[::stride]
