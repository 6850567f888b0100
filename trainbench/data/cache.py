"""The data cache: one folder of prepared files per data set, with a manifest of their hashes."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from trainbench.config.data import Data
from trainbench.core.errors import BadInput
from trainbench.core.files import expanded, sha256_of
from trainbench.core.importing import make_importable, resolve
from trainbench.core.models import Frozen, Stored
from trainbench.data.supplied import Inventory, take_inventory

MANIFEST = ".manifest.json"


class PreparedFile(Frozen):
    size: int
    sha256: str


class Manifest(Stored):
    files: dict[str, PreparedFile]


class Prepared(Frozen):
    """A verified data set, as a job's plan records it."""

    folder: Path
    files: dict[str, PreparedFile]
    supplied: Inventory | None = None  # set in place of `files` if the user supplies the data


def cache_root() -> Path:
    chosen = os.environ.get("TRAINBENCH_DATA")
    return expanded(chosen).absolute() if chosen else user_cache_path("trainbench")


def folder_of(data: Data) -> Path:
    if data.supplied:
        return expanded(data.folder).absolute() if data.folder else cache_root() / data.name
    folder = cache_root() / f"{data.name}-{data.digest[:12]}"
    # A folder that 0.2.0 prepared is reused, unless the preparation reads other files of the user:
    # 0.2.0 did not record those, so they may have changed.
    if data.user_files and not data.user_files.files and not folder.is_dir():
        stored = cache_root() / f"{data.name}-{data.format_1_digest[:12]}"
        return stored if stored.is_dir() else folder
    return folder


def find_damage(
    folder: Path, files: dict[str, PreparedFile], hash_below: float = 2**63
) -> str | None:
    """What is wrong with the first file that differs from its manifest entry."""
    for name, expected in files.items():
        path = folder / name
        if not path.is_file():
            return f"{path} is missing"
        if (size := path.stat().st_size) != expected.size:
            return f"{path} has {size:,} bytes instead of {expected.size:,}"
        if size < hash_below and sha256_of(path) != expected.sha256:
            return f"{path} does not match its SHA-256"
    return None


def verify(data: Data) -> Prepared:
    folder = folder_of(data)
    if data.supplied:
        return Prepared(folder=folder, files={}, supplied=take_inventory(data, folder))
    if not folder.is_dir():
        raise BadInput(f"{data.name} is not in {cache_root()}. Run `trainbench data fetch`.")
    try:
        files = Manifest.load(folder / MANIFEST).files
        problem = find_damage(folder, files) or _pin_mismatch(data, files)
    except (BadInput, FileNotFoundError):
        problem = f"{folder / MANIFEST} is missing or unreadable"
    if problem:
        raise BadInput(
            f"The data set {data.name} is damaged: {problem}. `trainbench data fetch` repairs it."
        )
    return Prepared(folder=folder, files=files)


def fetch(
    data: Data, sources: Mapping[str, str], origin: Path | None = None, *, repair: bool = False
) -> Prepared:
    """The data set, prepared first if it is absent or, with `repair`, damaged.

    `sources` are the user's Python files, which may define the preparation. `origin` is a
    folder to copy the source files from.
    """
    folder = folder_of(data)
    if data.supplied and origin:
        raise BadInput(
            f"{data.name} is read in place, so --from has nothing to copy. Pass "
            f"benchmark.data.folder={origin} to each command, or link {folder} to it."
        )
    if data.supplied or (folder.is_dir() and not repair):
        return verify(data)  # takes no lock, so a site's cache may be read-only
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(
            f"Cannot use {folder.parent} as the data cache: {error.strerror}. "
            "Set TRAINBENCH_DATA to a folder that you can write."
        ) from error
    with FileLock(f"{folder}.lock"):
        try:
            return verify(data)
        except BadInput:
            from trainbench.data.sources import obtain_sources  # slow to import, and seldom needed

            paths = obtain_sources(data, cache_root() / "sources", origin)
            return _prepare(data, paths, sources)


def _prepare(data: Data, paths: list[Path], sources: Mapping[str, str]) -> Prepared:
    folder = folder_of(data)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        out = Path(scratch, "new")
        out.mkdir()
        if data.prepare:
            make_importable(sources, Path(scratch, "code"))
            prepare, arguments = resolve(data.prepare)
            try:
                prepare(paths, out, **arguments)
            except (OSError, BadInput):
                raise
            except Exception as error:  # the user's own code
                raise BadInput(f"Preparing {data.name} failed: {error!r}.") from error
        else:
            for source, path in zip(data.sources, paths, strict=True):
                (out / source.file).symlink_to(path)
        files = {
            path.relative_to(out).as_posix(): PreparedFile(
                size=path.stat().st_size, sha256=sha256_of(path)
            )
            for path in sorted(out.rglob("*"))
            if path.is_file()
        }
        if problem := _pin_mismatch(data, files):
            raise BadInput(f"Preparing {data.name} went wrong: {problem}.")
        Manifest(files=files).save(out / MANIFEST)
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        out.rename(folder)
    return Prepared(folder=folder, files=files)


def _pin_mismatch(data: Data, files: dict[str, PreparedFile]) -> str | None:
    for name, sha256 in data.prepared.items():
        if name not in files or files[name].sha256 != sha256:
            return f"{name} does not match the SHA-256 that the config pins"
    return None
