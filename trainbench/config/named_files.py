"""Finds the user's files that a command or a workload reads, by following the names in them.

The search starts at the config's values and goes on through every script and settings file that it
finds. It errs towards finding too much: an extra file unties an RCP table, which `run` says before
it starts, while a missed one would let two different benchmarks pass for one.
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
from trainbench.config.folders import GROUPS
from trainbench.config.script_text import (
    folders_entered,
    imports_in,
    mentions_checkpoints,
    names_in,
    variables_in,
)
from trainbench.core.files import expanded, fingerprint_of

SCRIPTS = {".py", ".sh", ".bash", ".sub", ".sbatch", ".slurm", ".mk", ".pl", ".jl", ".lua"}
SETTINGS = {".json", ".jsonnet", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".env"}
BY_PEOPLE = SETTINGS - {".json"}
WEIGHTS = {".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".bin", ".pkl", ".npz"}
NEVER_READ = {".md", ".rst", ".html", ".log", ".out", ".err", ".pyc", ".lock", ".db"}
# What training scripts call the files and folders that they write.
USUAL_OUTPUT = re.compile(
    r"(?i)(^|[\W_])(results?|metrics|outputs?|out|logs?|runs|history|summary|wandb|"
    r"checkpoints?|ckpts?|caches?|cached)([\W_\d]|$)"
)
# A folder that contains one of these is a Python environment or a job folder.
PYTHON_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
FOREIGN_FOLDER = {"plan.json", "study.json", "inference.json", *PYTHON_ENVIRONMENT}
OF_THE_SYSTEM = re.compile(r"^/(etc|usr|var|run|proc|sys|dev)/|/(profile\.d|site-packages)/")
MAX_FOLDER_ENTRIES = 2000  # a folder with more holds a data set
MAX_LISTED = 50_000  # files, and a tenth as many folders
MAX_DATA_FILES = 200  # in a folder that is named
MAX_SEARCHED_BYTES = 2**20
MAX_HINTS = 500  # names of each kind that the plan keeps for the nodes' file watch
FILE_NAME = re.compile(r"[\w*.+-]{0,60}\.[A-Za-z]\w{0,7}")


def is_script(path: Path) -> bool:
    return path.suffix in SCRIPTS or path.name == "Makefile"


def is_our_config(path: Path) -> bool:
    """Whether a file one level below a config folder is one of trainbench's own configs."""
    return path.parent.name in GROUPS and path.suffix in (".yaml", ".yml")


def looks_like_output(name: Path) -> bool:
    """People write YAML and TOML, and programs seldom do."""
    is_usual = name.suffix in WEIGHTS or any(map(USUAL_OUTPUT.search, name.parts))
    return is_usual and name.suffix not in BY_PEOPLE


def matches_any(name: Path, patterns: Sequence[str]) -> bool:
    """Whether a file, or a folder that it lies in, matches one of the patterns."""
    return any(path.match(pattern) for path in (name, *name.parents) for pattern in patterns)


def named_files(
    values: Sequence[str],
    folders: Sequence[Path],
    workdir: Path,
    *,
    frozen_code: Iterable[str] | None = None,
    outputs: Sequence[str] = (),
) -> UserFiles:
    """The files behind a command's words or, given its `frozen_code`, behind a workload's options.

    A name is looked up as a path from `workdir`, and as a file's name anywhere in `folders`.
    """
    search = _Search(folders, workdir, outputs, of_workload=frozen_code is not None)
    search.read(" ".join(values), workdir, is_stated=True)
    for value in values:  # whole, since a path may hold spaces
        search.follow(value, workdir, is_stated=True)
    for text in frozen_code or ():
        search.read(text, workdir, is_python=True)
    for path in search.found:  # grows on the way
        is_text = not path.suffix or is_script_or_settings(path)
        if is_text and path.stat().st_size <= MAX_SEARCHED_BYTES and not search.is_output(path):
            text = path.read_text(errors="replace")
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
        self, folders: Sequence[Path], workdir: Path, outputs: Sequence[str], *, of_workload: bool
    ) -> None:
        self.found: list[Path] = []
        self.variables: set[str] = set()
        self.may_resume = False
        self.outside: set[Path] = set()
        self.wanted: dict[str, None] = {}  # in the order in which they were met
        self._folders, self._outputs = list(dict.fromkeys(folders)), outputs
        self._of_workload = of_workload
        self._starts = [workdir]  # and the folders that a script changes to or imports from
        self._seen: set[object] = set()
        self._read: set[str] = set()
        self.written: set[str] = set()
        self._stated: set[Path] = set()
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_folder: dict[str, list[Path]] = defaultdict(list)
        for folder in self._folders:
            for path in islice(_files_under(folder), MAX_LISTED):
                self._by_name[path.name].append(path)
                self._by_stem[path.stem].append(path)
                for part in path.parts[len(folder.parts) : -1]:
                    self._by_folder[part].append(path)

    def read(
        self, text: str, place: Path, *, is_python: bool = False, is_stated: bool = False
    ) -> None:
        """`place` is the text's own folder. `is_stated` is true of the config's values."""
        self.variables |= variables_in(text)
        self.may_resume |= mentions_checkpoints(text)
        starts = (place, place.parent) if is_python else self._starts[:1]
        entered = [start / expanded(name) for name in folders_entered(text) for start in starts]
        outside = [path.resolve() for path in entered if os.path.isdir(path)]  # noqa: PTH112
        self._starts = list(dict.fromkeys([*self._starts, *outside]))
        for module in imports_in(text):
            self._import(module, place)
            if module not in sys.stdlib_module_names:
                self.wanted[f"{module}.py"] = None
        read, written = names_in(text, is_python=is_python)
        self._read |= {name.rpartition("/")[2] for name in read}
        self.written |= {Path(name).name for name in written}
        for name in read:
            self.follow(name, place, is_stated=is_stated)
            self._note_hints(name, place)

    def _note_hints(self, name: str, place: Path) -> None:
        """The file need not exist yet, or on this machine."""
        parent, _, last = name.rpartition("/")
        if FILE_NAME.fullmatch(last) and not last.startswith("*"):
            self.wanted[last] = None
        elif FILE_NAME.fullmatch(last) and (folder := Path(parent).name.strip("*.")):
            self.wanted[f"{folder}/{last}"] = None
        if name.startswith(("/", "~/", "..")) and name.isprintable() and len(name) < 256:
            for start in (place, self._starts[0]):
                path = Path(os.path.normpath(start / expanded(name.partition("*")[0])))
                # Most words that start with a slash, such as the rest of a URL, are no paths.
                is_path = os.path.isdir(Path(*path.parts[:2]))  # noqa: PTH112
                if is_path and not (self._folder_of(path) or OF_THE_SYSTEM.search(f"{path}/")):
                    self.outside.add(path)

    def follow(self, name: str, place: Path, *, is_stated: bool = False) -> None:
        for start in (place, *self._starts):
            if self._is_new((start, name)) and "*" not in name and "\0" not in name:
                path = os.path.join(start, os.path.expanduser(name))  # noqa: PTH111, PTH118
                if os.access(path, os.R_OK):  # most words are no path, and pathlib is slow
                    self._visit(Path(os.path.normpath(path)), is_stated)
        if self._is_new(("name", name)):
            self._look_up(name)
            if all(map(str.isidentifier, name.split("."))):  # as in `python -m package.train`
                self._import(name.partition(".")[0], place)

    def is_output(self, path: Path) -> bool:
        inner = path.relative_to(self._folder_of(path) or path.parent)
        if matches_any(inner, self._outputs):
            return True
        if is_script(path):  # a script in a folder that is written to is still run
            return path.name in self.written
        if not (self._of_workload or path in self._stated) and looks_like_output(inner):
            return True
        # Scripts often save a copy of their settings under the same name, beside their outputs.
        is_read = path.suffix in SETTINGS and path.name in self._read
        return not self.written.isdisjoint(inner.parts[:-1] if is_read else inner.parts)

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _folder_of(self, path: Path) -> Path | None:
        return next(
            (one for one in self._folders if path.parts[: len(one.parts)] == one.parts), None
        )

    def _visit(self, path: Path, is_stated: bool) -> None:
        is_ours = self._folder_of(path)
        is_users = is_stated or not OF_THE_SYSTEM.search(f"{path}/")
        if path.is_file():
            is_installed = (path.parent.parent / "pyvenv.cfg").exists()
            if not is_installed and (is_ours or (is_users and is_script_or_settings(path))):
                self._add([path])
                self._stated |= {path} if is_stated else set()
        elif path.is_dir() and is_stated and self._of_workload:  # such as a Hugging Face model's
            entries = islice(path.iterdir(), MAX_FOLDER_ENTRIES)
            self._add(one for one in entries if one.suffix in SETTINGS and one.is_file())
        elif is_ours and path not in self._folders:
            self._add_few(p for p in self._by_folder.get(path.name, ()) if p.is_relative_to(path))

    def _add_few(self, paths: Iterable[Path]) -> None:
        """Files of any kind, unless they are too many to hash before every run."""
        found = list(islice(paths, MAX_DATA_FILES + 1))
        self._add(found if len(found) <= MAX_DATA_FILES else ())

    def _look_up(self, name: str) -> None:
        """Among the files of our folders, wherever they lie."""
        parent, _, last = name.rstrip("/").rpartition("/")
        if "*" in last:  # a name with a variable in it stands for all that fit
            stem, suffix = os.path.splitext(last)  # noqa: PTH122
            is_telling = re.search(r"[^\W_]", stem) and suffix in SCRIPTS | SETTINGS
            for fitting in fnmatch.filter(self._by_name, last) if is_telling else ():
                self._add(self._by_name[fitting])
            inside = self._by_folder.get(Path(parent).name, ())
            self._add(
                p for p in inside if fnmatch.fnmatch(p.name, last) and is_script_or_settings(p)
            )
            if suffix and "*" not in suffix and parent in ("", "."):  # in the working directory
                alike = (
                    p for one in fnmatch.filter(self._by_name, last) for p in self._by_name[one]
                )
                self._add_few(path for path in alike if path.parent == self._starts[0])
            self._add_few(path for path in inside if fnmatch.fnmatch(path.name, last))
            return
        namesakes = self._by_stem.get(last, ())  # as in "data/train" + ".csv"
        self._add(path for path in namesakes if parent and path.parent.name == Path(parent).name)
        self._add(self._by_name.get("Makefile" if last == "make" else last, ()))
        self._add(path for path in self._by_stem.get(last, ()) if path.suffix in SETTINGS)
        inside = self._by_folder.get(last, ())
        self._add(path for path in inside if self._of_workload or is_script_or_settings(path))

    def _import(self, module: str, place: Path) -> None:
        """A package counts whole."""
        paths = []
        if self._is_new(("module", module)):
            paths = [*self._by_stem.get(module, ()), *self._by_folder.get(module, ())]
        for start in (place, *self._starts[1:]):
            if self._is_new((start, "module", module)) and not self._folder_of(start):
                paths += [start / f"{module}.py", *islice(_files_under(start / module), MAX_LISTED)]
        self._add(path for path in paths if path.suffix == ".py")

    def _add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            # A workload's modules are frozen into the plan, so those on disk are never read.
            is_read = path.suffix not in NEVER_READ and not (self._of_workload and is_script(path))
            if is_read and self._is_new(path) and os.access(path, os.R_OK):
                self.found.append(path)


def is_script_or_settings(path: Path) -> bool:
    if path.suffix or is_script(path):
        return is_script(path) or path.suffix in SETTINGS
    with suppress(OSError), path.open("rb") as file:
        return file.read(2) == b"#!"
    return False


def _files_under(root: Path) -> Iterator[Path]:
    """The nearest first. trainbench's own configs are left out, since they are in the plan."""
    folders, linked = [root], {root.resolve()}
    for folder in islice(folders, MAX_LISTED // 10):
        try:
            with os.scandir(folder) as listing:
                entries = sorted(islice(listing, MAX_FOLDER_ENTRIES + 1), key=lambda e: e.name)
        except OSError:
            continue
        names = {entry.name for entry in entries}
        if folder != root and (len(names) > MAX_FOLDER_ENTRIES or names & FOREIGN_FOLDER):
            continue
        for entry in entries:
            if entry.name.startswith((".", "__pycache__")):
                continue
            if entry.is_dir():
                target = Path(entry.path).resolve() if entry.is_symlink() else None
                if not (target and (target in linked or folder.resolve().is_relative_to(target))):
                    folders.append(Path(entry.path))
                    linked |= {target} if target else set()
            elif entry.is_file() and not (folder.parent == root and is_our_config(Path(entry))):
                yield Path(entry.path)
