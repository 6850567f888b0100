"""Reading inside downloaded archives. Nothing is ever unpacked to a path that an archive names."""

import gzip
import hashlib
import io
import lzma
import tarfile
import zlib
from fnmatch import fnmatch
from pathlib import Path

from trainbench.config.data import Source
from trainbench.core.errors import BadInput
from trainbench.core.files import sha256_of

DAMAGED = (tarfile.TarError, gzip.BadGzipFile, lzma.LZMAError, zlib.error, EOFError)
AR_MAGIC, AR_HEADER_BYTES, AR_SIZE = b"!<arch>\n", 60, slice(48, 58)


def members(archive: Path | io.BytesIO, pattern: str) -> dict[str, bytes]:
    """The files of a tar archive that match, in name order."""
    found = {}
    with (
        archive.open("rb") if isinstance(archive, Path) else archive as file,
        tarfile.open(fileobj=file) as tar,
    ):
        for member in tar:  # in stored order, because a compressed archive cannot seek
            if fnmatch(member.name, pattern) and (content := tar.extractfile(member)):
                found[member.name] = content.read()
    return dict(sorted(found.items()))


def content_sha256(path: Path, source: Source) -> str:
    try:
        if source.members:
            return hashlib.sha256(b"".join(members(path, source.members).values())).hexdigest()
        if source.gunzipped:
            with gzip.open(path) as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    except DAMAGED as error:
        kind = "tar archive" if source.members else "gzip file"
        raise BadInput(f"{path} is not a whole {kind}. Get the file again.") from error
    return sha256_of(path)


def from_deb(package: Path, name: str) -> bytes:
    """One file of a Debian package, which is an ar archive with a tar archive inside."""
    with package.open("rb") as file:
        is_ar = file.read(len(AR_MAGIC)) == AR_MAGIC
        while is_ar and (size := (header := file.read(AR_HEADER_BYTES))[AR_SIZE]).strip().isdigit():
            content = file.read(int(size) + int(size) % 2)
            if header.startswith(b"data.tar"):
                try:
                    return members(io.BytesIO(content), f".{name}")[f".{name}"]
                except (KeyError, *DAMAGED):
                    break
    raise BadInput(f"What was downloaded is not a whole Debian package with {name} in it.")
