"""Chooses the folders in which a node watches for the files that a run reads and writes."""

import math
import os
import re
import tempfile
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from trainbench.config.data import UserFiles
from trainbench.config.file_kinds import (
    FOREIGN_MARKERS,
    SYSTEM_PATH,
    WEIGHTS,
    is_python_environment,
    is_script,
)
from trainbench.config.named_files import MAX_DATA_FILES
from trainbench.core.files import PACKAGE, expanded
from trainbench.launch.protocol import SCRATCH
from trainbench.series.python_environments import editable_checkouts

MAX_WATCHES = 2000  # older kernels allow a user 8,192
MAX_FOLDER_ENTRIES = 10_000
MAX_ENTRIES = 200_000  # in all folders together
OUTSIDE_DEPTH = 2  # the levels watched below a folder that the code merely names
NAMED_DEPTH = 5  # it may hold nested data, so these levels get the watches that are left
SAVE_FOLDER_VARIABLE = re.compile(r"CKPT|CHECKPOINT|^(OUT|OUTPUT|SAVE|RUN|EXP|WORK)_?(DIR|PATH)$")
# The folders of version control, editors and development tools.
SKIPPED_FOLDER = re.compile(
    r"mlartifacts|node_modules|site-packages"
    r"|\.(git|hg|svn|jj|dvc|idea|vscode|tox|nox|ipynb_checkpoints|(mypy|ruff|pytest)_cache)"
)
TRACKER_FOLDERS = {"mlruns", "wandb"}


class WatchedFolders:
    """The folders to watch, found breadth first and within the limits."""

    def __init__(self, user_files: UserFiles, data_folder: Path | None) -> None:
        self.folders: dict[Path, None] = {}  # in the order in which they were found
        self.single_files: list[Path] = []  # symlinks, and files whose folder is not watched
        self.code_folders: set[Path] = set(user_files.folders)
        self.data_sets: dict[Path, Path] = {}  # folders with just one large `group_of` files
        self.is_complete = True
        self._large_groups: set[Path] = set()
        self._skipped, self._entries = {PACKAGE, data_folder}, 0
        self._postponed: list[tuple[Path, float]] = []
        for root, depth in _roots(user_files):
            if os.path.isdir(root):  # noqa: PTH112  (pathlib raises if access is denied)
                self._walk(root, depth)
            elif os.path.isfile(root):  # noqa: PTH113
                self.single_files.append(root)
        # Hidden folders and those of trackers may be huge, so they get the watches that are left.
        is_complete = self.is_complete
        for root, depth in self._postponed:  # the list grows as folders are found
            self._walk(root, depth, is_named=False)
        self.is_complete = is_complete

    def grouped(self, path: Path) -> Path:
        """The file's group if that is large, and otherwise the file itself."""
        return group_of(path) if group_of(path) in self._large_groups else path

    def _walk(self, root: Path, depth: float, *, is_named: bool = True) -> None:
        queue = deque([(root, depth)])
        while queue:
            watches = len(self.folders) + len(self.single_files)
            if watches >= MAX_WATCHES or self._entries > MAX_ENTRIES:
                self.is_complete = False
                return
            folder, levels = queue.popleft()
            if folder not in self.folders and folder not in self._skipped:
                with suppress(OSError):
                    inner = self._add(folder, is_root=is_named and folder == root)
                    is_deep = depth == NAMED_DEPTH and depth - levels >= OUTSIDE_DEPTH
                    for path in inner if levels > 0 else ():
                        is_minor = is_deep or path.name[0] == "." or path.name in TRACKER_FOLDERS
                        (self._postponed if is_minor else queue).append((path, levels - 1))

    def _add(self, folder: Path, *, is_root: bool) -> list[Path]:
        """Watch a folder, and return the subfolders to visit next."""
        entries = entries_of(folder)
        self._entries += len(entries)
        is_foreign = any(entry.name in FOREIGN_MARKERS for entry in entries)
        if not is_root and (is_foreign or len(entries) > MAX_FOLDER_ENTRIES):
            return []
        self.folders[folder] = None
        files = {Path(entry): entry.is_symlink() for entry in entries if entry.is_file()}
        groups = Counter(group_of(path) for path in files if not is_script(path))
        if groups.total() < len(files):
            self.code_folders.add(folder)
        for group, size in groups.items():
            if size > MAX_DATA_FILES:
                self._large_groups.add(group)
            if size > MAX_DATA_FILES and size == len(files):
                self.data_sets[folder] = group
        self.single_files += [path for path in files if files[path] and self.grouped(path) == path]
        inner = [Path(entry) for entry in entries if entry.is_dir() and _is_followed(entry)]
        return sorted(inner) if is_root or len(inner) <= MAX_DATA_FILES else []


def _roots(user_files: UserFiles) -> Iterator[tuple[Path, float]]:
    """The places to watch, most important first, each with the number of levels below it."""
    yield from ((folder, math.inf) for folder in user_files.folders)
    base = base_folder(user_files)
    repository = [folder for folder in base.parents if (folder / ".git").exists()][:1]
    importable = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    projects = [*(base / name for name in importable), *repository, *editable_checkouts(user_files)]
    if user_files.is_workload:
        projects.append(Path.cwd())
    # Where a command saves is no part of its identity, but it may resume from there.
    names = [*user_files.variables, *filter(SAVE_FOLDER_VARIABLE.search, os.environ)]
    values = (os.environ.get(name, "") for name in names)
    named = [*user_files.outside, *(Path(value) for value in values if value.startswith("/"))]
    places = [(path, math.inf) for path in projects]
    places += [(path.parent, OUTSIDE_DEPTH) for path in user_files.files if is_script(path)]
    folders = list(filter(os.path.isdir, named))
    places += [(path, NAMED_DEPTH) for path in folders]
    places += [(path.parent, 0) for path in named if path not in folders]
    # These folders are too large to watch, or contain trainbench's own files.
    shared = {Path("/"), Path(tempfile.gettempdir()), Path(os.environ[SCRATCH]), PACKAGE.parent}
    for path, depth in places:
        folder = Path(os.path.normpath(path))
        if folder not in shared and not _is_installed_software(folder):
            yield folder, 0 if folder == expanded("~") else depth
    yield from ((path, 0) for path in named if path.parent in shared and path not in folders)
    # The code may join a checkpoint's name to a folder that it never spells out.
    weights = [name for name in (*user_files.wanted, *user_files.written) if _is_weights(name)]
    for folder in (Path(tempfile.gettempdir()), expanded("~"), expanded("~/.cache")):
        yield from ((folder / name, 0) for name in weights)


def _is_weights(name: str) -> bool:
    return Path(name).suffix in WEIGHTS and "*" not in name


def _is_installed_software(folder: Path) -> bool:
    is_in_environment = any(map(is_python_environment, (folder, *folder.parents)))
    return is_in_environment or bool(SYSTEM_PATH.search(f"{folder}/"))


def base_folder(user_files: UserFiles) -> Path:
    return user_files.folders[0] if user_files.folders else Path.cwd()


def entries_of(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        return list(islice(listing, MAX_FOLDER_ENTRIES + 1))


def _is_followed(folder: os.DirEntry[str]) -> bool:
    path = Path(folder)
    is_loop = folder.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())
    return not (is_loop or is_home_dotfile(path) or SKIPPED_FOLDER.fullmatch(folder.name))


def is_home_dotfile(path: Path) -> bool:
    return path.name.startswith(".") and path.parent == expanded("~")


def group_of(path: Path) -> Path:
    """A group is all the files in one folder that have one suffix, such as `shards/*.npy`."""
    return path.with_name(f"*{path.suffix}")
