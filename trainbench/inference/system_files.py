"""Fingerprints of the user's code and files behind a system, to notice when they change."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from trainbench.config.file_kinds import WEIGHTS
from trainbench.config.inference import System
from trainbench.config.named_files import MAX_FOLDER_ENTRIES, named_files
from trainbench.config.revision import modules_behind
from trainbench.core.files import fingerprint_of
from trainbench.core.models import digest, leaves

MODEL_SUFFIXES = WEIGHTS | {".gguf", ".onnx", ".engine", ".plan", ".tflite"}


def system_files(
    system: System, sources: Mapping[str, str], config_dirs: Sequence[Path]
) -> dict[str, str]:
    """Find the system's modules, and the files that they, its options or its server command name.

    A file in a config folder is named relative to it, so that a project can move.
    """
    folders = [Path(os.path.normpath(folder)) for folder in config_dirs]
    modules = module_fingerprints(system, sources)
    options = [value for _, value in leaves(system.options) if isinstance(value, str)]
    command = system.serve or []
    searches = [
        named_files(options, folders, Path.cwd(), frozen_code=[sources[m] for m in modules])
    ]
    if command:
        searches.append(named_files(command, folders, Path.cwd()))
    files = {path: fingerprint for found in searches for path, fingerprint in found.files.items()}
    # Outside the config folders, that search finds only scripts and settings.
    words = [*options, *(word.rpartition("=")[2] for word in " ".join(command).split())]
    outside = [path for found in searches for path in found.outside]
    for path in (*outside, *_paths_and_their_entries(words)):
        if path.suffix in MODEL_SUFFIXES:
            with suppress(OSError):  # it may exist only on the node
                files[path] = fingerprint_of(path)

    def name_of(path: Path) -> str:
        inside = (path.relative_to(folder) for folder in folders if path.is_relative_to(folder))
        return str(next(inside, path))

    return {name_of(path): fingerprint for path, fingerprint in files.items()} | modules


def module_fingerprints(system: System, sources: Mapping[str, str]) -> dict[str, str]:
    """Fingerprint those of a plan's Python files that the system imports."""
    return {name: digest(sources[name])[:16] for name in modules_behind(system.target, sources)}


def _paths_and_their_entries(words: Iterable[str]) -> Iterator[Path]:
    for word in filter(None, words):
        path = Path(os.path.abspath(os.path.expanduser(word)))  # noqa: PTH100, PTH111
        yield path
        with suppress(OSError, ValueError):  # most words are not the name of a folder
            yield from islice(path.iterdir(), MAX_FOLDER_ENTRIES)
