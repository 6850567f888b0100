"""Prepares text as byte tokens."""

import tarfile
from fnmatch import fnmatch
from pathlib import Path


def join_members(sources: list[Path], out: Path, pattern: str) -> None:
    """Write the matching files of tar archives, in name order, to `tokens.bin`."""
    with (out / "tokens.bin").open("wb") as tokens:
        for source in sources:
            with tarfile.open(source) as archive:
                for name in sorted(name for name in archive.getnames() if fnmatch(name, pattern)):
                    if member := archive.extractfile(name):
                        tokens.write(member.read())
