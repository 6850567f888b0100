"""Finds the user's files that a command or a workload reads, by following the names in them.

The search starts at the config's values and goes on through every script and settings file that it
finds. It makes the revision, which is needed before anything runs. What it misses is caught during
the runs, by `trainbench.series.file_watch`.
"""

import fnmatch
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from trainbench.config.data import UserFiles
from trainbench.config.file_kinds import (
    FOREIGN_MARKERS,
    LEFT_TO_THE_WATCH,
    SCRIPTS,
    SETTINGS,
    SYSTEM_PATH,
    is_our_config,
    is_python_environment,
    is_script,
    is_script_or_settings,
    looks_like_output,
    matches_any,
)
from trainbench.config.script_text import (
    conda_environments_in,
    folders_entered,
    imports_in,
    mentions_checkpoints,
    names_in,
    variables_in,
)
from trainbench.core.files import expanded, fingerprint_of

MAX_FOLDER_ENTRIES = 2000  # a folder with more is taken for a data set
MAX_LISTED_FILES, MAX_LISTED_FOLDERS = 50_000, 5000
MAX_DATA_FILES = 200  # hashed in one folder or for one pattern
MAX_SEARCHED_BYTES = 2**20
MAX_HINTS = 500  # names of each kind that the plan keeps for the nodes' file watch
FILE_NAME = re.compile(r"[\w*.+-]{0,60}\.[A-Za-z]\w{0,7}")


def named_files(
    values: Sequence[str],
    folders: Sequence[Path],
    workdir: Path,
    *,
    frozen_code: Iterable[str] | None = None,
    outputs: Sequence[str] = (),
) -> UserFiles:
    """Find the files that `values` lead to: a command's words, or a workload's options.

    A name is looked up as a path from `workdir`, and as a file's name anywhere in `folders`.
    `frozen_code` is given only for a workload, and is the text of its modules.
    """
    search = _Search(folders, workdir, outputs, is_workload=frozen_code is not None)
    search.read(" ".join(values), workdir, is_stated=True)
    for value in values:  # also unsplit, since a path may contain spaces
        search.follow(value, workdir, is_stated=True)
    for text in frozen_code or ():
        search.read(text, workdir, is_python=True)
    for path in search.found:  # the list grows as files are found
        if not search.is_output(path) and (text := searchable_text(path)):
            search.read(text, path.parent, is_python=path.suffix == ".py")
    files = sorted(path for path in search.found if not search.is_output(path))
    return UserFiles(
        # An empty file is a flag or a package's marker, and holds nothing that could change.
        files={path: fingerprint_of(path) for path in files if path.stat().st_size},
        variables=sorted(search.variables),
        may_resume=search.may_resume,
        is_workload=frozen_code is not None,
        folders=list(dict.fromkeys(folders)),
        outside=sorted(search.outside)[:MAX_HINTS],
        wanted=list(search.wanted)[:MAX_HINTS],
        written=sorted(filter(FILE_NAME.fullmatch, search.written))[:MAX_HINTS],
    )


class _Search:
    def __init__(
        self, folders: Sequence[Path], workdir: Path, outputs: Sequence[str], *, is_workload: bool
    ) -> None:
        self.found: list[Path] = []
        self.variables: set[str] = set()
        self.may_resume = False
        self.outside: set[Path] = set()
        self.wanted: dict[str, None] = {}  # in the order in which they were met
        self._folders, self._outputs = list(dict.fromkeys(folders)), outputs
        self._is_workload = is_workload
        self._base_folders = [workdir]  # and the folders that a script changes to or imports from
        self._seen: set[object] = set()
        self._read: set[str] = set()
        self.written: set[str] = set()
        self._stated: set[Path] = set()
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_folder: dict[str, list[Path]] = defaultdict(list)
        for folder in self._folders:
            for path in islice(_files_under(folder), MAX_LISTED_FILES):
                self._by_name[path.name].append(path)
                self._by_stem[path.stem].append(path)
                for part in path.parts[len(folder.parts) : -1]:
                    self._by_folder[part].append(path)

    def read(
        self, text: str, place: Path, *, is_python: bool = False, is_stated: bool = False
    ) -> None:
        """Follow the names in a text from the folder `place`. `is_stated` marks config values."""
        self.variables |= variables_in(text)
        self.may_resume |= mentions_checkpoints(text)
        for name in conda_environments_in(text):
            self.outside.update(_conda_folders(name))
        starts = (place, place.parent) if is_python else self._base_folders[:1]
        entered = [start / expanded(name) for name in folders_entered(text) for start in starts]
        outside = [path.resolve() for path in entered if os.path.isdir(path)]  # noqa: PTH112
        self._base_folders = list(dict.fromkeys([*self._base_folders, *outside]))
        for module in imports_in(text):
            self._import(module, place)
            if module not in sys.stdlib_module_names:
                self.wanted[f"{module}.py"] = None
        read, written = names_in(text, is_python=is_python)
        self._read |= {name.rpartition("/")[2] for name in read}
        self.written |= {Path(name).name for name in written}
        for name in read:
            self.follow(name, place, is_stated=is_stated)
            self._note_wanted(name)
        for name in (*read, *written):  # a program may first read the file that it later writes
            self._note_outside(name, place)

    def _note_wanted(self, name: str) -> None:
        """Keep a name for the file watch, since the file may appear later or only on the nodes."""
        parent, _, last = name.rpartition("/")
        if FILE_NAME.fullmatch(last) and not last.startswith("*"):
            self.wanted[last] = None
        elif FILE_NAME.fullmatch(last) and (folder := Path(parent).name.strip("*.")):
            self.wanted[f"{folder}/{last}"] = None

    def _note_outside(self, name: str, place: Path) -> None:
        if name.startswith("//"):  # part of a URL or of a sed command, and not the root folder
            return
        if name.startswith(("/", "~/", "..")) and name.isprintable() and len(name) < 256:
            for start in (place, self._base_folders[0]):
                path = Path(os.path.normpath(start / expanded(name.partition("*")[0])))
                # Most words that start with a slash, such as the rest of a URL, are no paths.
                is_path = os.path.isdir(Path(*path.parts[:2]))  # noqa: PTH112
                if is_path and not (
                    self._searched_folder_of(path) or SYSTEM_PATH.search(f"{path}/")
                ):
                    self.outside.add(path)

    def follow(self, name: str, place: Path, *, is_stated: bool = False) -> None:
        for start in (place, *self._base_folders):
            if self._is_new((start, name)) and "*" not in name and "\0" not in name:
                path = os.path.join(start, os.path.expanduser(name))  # noqa: PTH111, PTH118
                if os.access(path, os.R_OK):  # most words are no path, and pathlib is slow
                    self._visit(Path(os.path.normpath(path)), is_stated)
        if self._is_new(("name", name)):
            self._look_up(name)
            if all(map(str.isidentifier, name.split("."))):  # as in `python -m package.train`
                self._import(name.partition(".")[0], place)

    def is_output(self, path: Path) -> bool:
        inner = path.relative_to(self._searched_folder_of(path) or path.parent)
        absolute = [pattern for pattern in self._outputs if pattern.startswith("/")]
        if matches_any(inner, self._outputs) or matches_any(path, absolute):
            return True
        if is_script(path):  # a script in a folder that is written to is still run
            return path.name in self.written
        if not (self._is_workload or path in self._stated) and looks_like_output(inner):
            return True
        # Scripts often save a copy of their settings under the same name, beside their outputs.
        is_read = path.suffix in SETTINGS and path.name in self._read
        return not self.written.isdisjoint(inner.parts[:-1] if is_read else inner.parts)

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _searched_folder_of(self, path: Path) -> Path | None:
        for folder in self._folders:
            if path.parts[: len(folder.parts)] == folder.parts:  # faster than is_relative_to
                return folder
        return None

    def _visit(self, path: Path, is_stated: bool) -> None:
        is_inside = self._searched_folder_of(path)
        is_users = is_stated or not SYSTEM_PATH.search(f"{path}/")
        if path.is_file():
            is_installed = (path.parent.parent / "pyvenv.cfg").exists()
            if path.parent.name == "bin" and is_python_environment(path.parent.parent):
                self.outside.add(path.parent.parent)
            if not is_installed and (is_inside or (is_users and is_script_or_settings(path))):
                self._add([path])
                if is_stated:
                    self._stated.add(path)
        elif path.is_dir() and is_stated and self._is_workload:  # a Hugging Face model, say
            entries = islice(path.iterdir(), MAX_FOLDER_ENTRIES)
            self._add(one for one in entries if one.suffix in SETTINGS and one.is_file())
        elif is_inside and path not in self._folders:
            self._add_if_few(
                p for p in self._by_folder.get(path.name, ()) if p.is_relative_to(path)
            )

    def _add_if_few(self, paths: Iterable[Path]) -> None:
        """Add files of any kind, unless they are too many to hash before every run."""
        found = list(islice(paths, MAX_DATA_FILES + 1))
        self._add(found if len(found) <= MAX_DATA_FILES else ())

    def _look_up(self, name: str) -> None:
        """Add the files of that name, anywhere in the searched folders."""
        parent, _, last = name.rstrip("/").rpartition("/")
        if "*" in last:
            self._look_up_pattern(parent, last)
            return
        same_stem = self._by_stem.get(last, ())
        if parent:  # as in "data/train" + ".csv"
            self._add(path for path in same_stem if path.parent.name == Path(parent).name)
        self._add(self._by_name.get("Makefile" if last == "make" else last, ()))
        self._add(path for path in same_stem if path.suffix in SETTINGS)
        inside = self._by_folder.get(last, ())
        self._add(path for path in inside if self._is_workload or is_script_or_settings(path))

    def _look_up_pattern(self, parent: str, pattern: str) -> None:
        """A name with a variable in it stands for all the files that match it."""
        stem, suffix = os.path.splitext(pattern)  # noqa: PTH122
        is_specific = re.search(r"[^\W_]", stem) and suffix in SCRIPTS | SETTINGS
        is_in_workdir = suffix and "*" not in suffix and parent in ("", ".")
        if is_specific or is_in_workdir:
            names = fnmatch.filter(self._by_name, pattern)
            anywhere = [path for name in names for path in self._by_name[name]]
            in_workdir = (path for path in anywhere if path.parent == self._base_folders[0])
            if is_specific:
                self._add(anywhere)
            if is_in_workdir:
                self._add_if_few(in_workdir)
        inside = self._by_folder.get(Path(parent).name, ())
        matching = [path for path in inside if fnmatch.fnmatch(path.name, pattern)]
        self._add(filter(is_script_or_settings, matching))
        self._add_if_few(matching)

    def _import(self, module: str, place: Path) -> None:
        """Add a module, or all the modules of a package."""
        paths = []
        if self._is_new(("module", module)):
            paths = [*self._by_stem.get(module, ()), *self._by_folder.get(module, ())]
        for start in (place, *self._base_folders[1:]):
            if self._is_new((start, "module", module)) and not self._searched_folder_of(start):
                paths += [
                    start / f"{module}.py",
                    *islice(_files_under(start / module), MAX_LISTED_FILES),
                ]
        self._add(path for path in paths if path.suffix == ".py")

    def _add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            # A workload's modules are frozen into the plan, so those on disk are never read.
            is_frozen = self._is_workload and is_script(path)
            is_read = not (is_frozen or path.suffix in LEFT_TO_THE_WATCH)
            if is_read and self._is_new(path) and os.access(path, os.R_OK):
                self.found.append(path)


def searchable_text(path: Path) -> str:
    """The text of a script or a settings file. It is empty for any other, or very large, file."""
    with suppress(OSError):
        is_text = not path.suffix or is_script_or_settings(path)
        if is_text and path.is_file() and path.stat().st_size <= MAX_SEARCHED_BYTES:
            return path.read_text(errors="replace")
    return ""


def _conda_folders(name: str) -> list[Path]:
    """The folders of a named environment, from the list that conda and mamba keep for each user."""
    with suppress(OSError):
        listed = expanded("~/.conda/environments.txt").read_text(errors="replace").splitlines()
        return [folder for folder in map(Path, listed) if folder.name == name]
    return []


def _files_under(root: Path) -> Iterator[Path]:
    """List files breadth first, without trainbench's own configs, which are in the plan."""
    folders, linked = [root], {root.resolve()}
    for folder in islice(folders, MAX_LISTED_FOLDERS):
        try:
            with os.scandir(folder) as listing:
                entries = sorted(islice(listing, MAX_FOLDER_ENTRIES + 1), key=lambda e: e.name)
        except OSError:
            continue
        names = {entry.name for entry in entries}
        if folder != root and (len(names) > MAX_FOLDER_ENTRIES or names & FOREIGN_MARKERS):
            continue
        for entry in entries:
            if entry.name.startswith((".", "__pycache__")):
                continue
            if entry.is_dir() and entry.is_symlink():
                target = Path(entry).resolve()
                if target not in linked and not folder.resolve().is_relative_to(target):
                    folders.append(Path(entry))
                    linked.add(target)
            elif entry.is_dir():
                folders.append(Path(entry))
            elif entry.is_file() and not (folder.parent == root and is_our_config(Path(entry))):
                yield Path(entry.path)
