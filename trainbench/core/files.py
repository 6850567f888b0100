"""Where the bundled files are, and how files are written and hashed."""

import hashlib
import os
import uuid
from datetime import datetime
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
REPORT = "report.html"
FULLY_HASHED_BYTES = 2**22


def bundled(folder: str) -> Path:
    """Find a data folder, which is inside the package in a wheel and beside it in a checkout."""
    packaged = PACKAGE / "_data"
    return (packaged if packaged.is_dir() else PACKAGE.parent) / folder


def expanded(path: object) -> Path:
    """Expand ~ as a shell does, which leaves an unknown user's name as typed."""
    return Path(os.path.expanduser(str(path)))  # noqa: PTH111


def out_folder(chosen: Path | None, name: str) -> Path:
    """The folder that out= names, or else a new folder under ./results."""
    stamp = f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
    return expanded(chosen or Path("results", f"{name}-{stamp}")).absolute()


def write_atomically(path: Path, content: str | bytes) -> None:
    """Readers see the old file or the whole new one, even after a crash or on a full disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint_of(path: Path) -> str:
    """A short, cheap hash. Of a large file it covers only the size, the start and the end."""
    if (size := path.stat().st_size) <= FULLY_HASHED_BYTES:
        return sha256_of(path)[:16]
    with path.open("rb") as file:
        start = file.read(FULLY_HASHED_BYTES // 2)
        file.seek(-len(start), os.SEEK_END)
        return hashlib.sha256(b"%d %s%s" % (size, start, file.read())).hexdigest()[:16]
