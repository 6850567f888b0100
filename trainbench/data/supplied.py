"""Data sets that the user downloads. They are read in place, and are too large to hash whole."""

import glob
import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

from trainbench.config.data import Data
from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen

SIZED_FILES = 8192  # how many files' sizes go into a fingerprint
READ_FILES = 64  # how many files' contents go into it
READ_BYTES = 4096  # at each end of a file
# A file that starts like this is an error page or a Git LFS pointer.
BAD_DOWNLOAD = (b"<!doctype html", b"<html", b"version https://git-lfs")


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
        f"- {part.what}. {part.how}\n  Missing: {', '.join(missing)}"
        for part in data.supplied
        if (missing := [pattern for pattern in part.files if not names[pattern]])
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
