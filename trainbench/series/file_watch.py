"""Records, on a node, which of the user's files are read and written during an attempt.

inotify sees every program on the node, in any language or container, and needs no privileges. While
the attempt runs, a small process only collects the events. Files are hashed after it has ended.
"""

import ctypes
import json
import math
import os
import re
import select
import socket
import struct
import sysconfig
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from pydantic import Field

from trainbench.config.data import UserFiles
from trainbench.config.named_files import (
    FOREIGN_MARKERS,
    MAX_DATA_FILES,
    PYTHON_ENVIRONMENT,
    SETTINGS,
    SYSTEM_PATH,
    is_our_config,
    is_script,
    is_script_or_settings,
    looks_like_output,
    matches_any,
    searchable_text,
)
from trainbench.config.script_text import variables_among
from trainbench.core.files import PACKAGE, expanded, fingerprint_of
from trainbench.core.models import Frozen, digest
from trainbench.launch.protocol import SCRATCH
from trainbench.series.node import hashed_variables

MAX_WATCHES = 2000  # older kernels allow a user 8,192
MAX_FOLDER_ENTRIES = 10_000
MAX_ENTRIES = 200_000  # in all folders together
MAX_FILES = 5000
OUTSIDE_DEPTH = 2  # the levels watched below a folder that the code merely names
BATCH_S = 0.05  # events are read in batches, so that the watcher seldom wakes
CLOCK_SKEW_S = 2  # between a node and its file server
SOCKET = "file_watch"
SAVE_FOLDER_VARIABLE = re.compile(r"CKPT|CHECKPOINT|^(OUT|OUTPUT|SAVE|RUN|EXP|WORK)_?(DIR|PATH)$")
SKIPPED_FOLDERS = {"mlartifacts", "mlruns", "wandb", "node_modules", "site-packages"}

# From <sys/inotify.h>.
EVENT = struct.Struct("iIII")
MODIFY, CLOSE_WRITE, CLOSE_NOWRITE, OPEN = 0x2, 0x8, 0x10, 0x20
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
OVERFLOW, IS_FOLDER = 0x4000, 0x40000000
WRITES = MODIFY | MOVED_FROM | MOVED_TO | CREATE | DELETE


class WatchRequest(Frozen):
    user_files: UserFiles
    outputs: list[str]  # the patterns of benchmark.command.outputs
    stated_variables: set[str]  # the config sets them, and so the shell does not
    data_folder: Path | None  # its content is checked in other ways
    series_started: float | None  # when the first finished run began, in Unix time
    names: list[str] = Field(default_factory=list)  # for `fingerprints` and `variables`


class NodeReport(Frozen):
    """Files are named relative to the first watched folder, or else by their absolute path.

    `shards/*.npy` stands for the names and sizes of all such files, and `cache/` for a new folder.
    """

    read: dict[str, str] = Field(default_factory=dict)  # fingerprints, taken after the attempt
    written: set[str] = Field(default_factory=set)
    written_first: set[str] = Field(default_factory=set)  # before anything had read them
    outputs: set[str] = Field(default_factory=set)  # judged by their name or by the user's code
    recent: set[str] = Field(default_factory=set)  # read, and newer than the series' first run
    # When each file that was read before any write to it was last modified. Outputs are included.
    modified: dict[str, float] = Field(default_factory=dict)
    made: set[str] = Field(default_factory=set)  # like `written_first`, but with outputs
    variables: dict[str, dict[str, str]] = Field(default_factory=dict)  # see `variables`
    ended: float = Field(default_factory=time.time)
    is_complete: bool = False  # no limit was reached, and no event was lost


def start(request: WatchRequest) -> None:
    """Leave a watcher running until `stop` is called or the agent ends."""
    # A failure must not cost the run. `stop` then returns an incomplete report.
    with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        watcher = _Watcher(request)
        os.chdir(os.environ[SCRATCH])  # a socket's path must be short
        Path(SOCKET).unlink(missing_ok=True)
        server.bind(SOCKET)
        server.listen()
        if os.fork() == 0:
            try:
                watcher.collect_until(server)
                server.accept()[0].sendall(watcher.report().model_dump_json().encode())
            finally:
                os._exit(0)


def stop() -> NodeReport:
    os.chdir(os.environ[SCRATCH])
    with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as client:
        client.connect(SOCKET)
        return NodeReport.model_validate_json(client.makefile("rb").read())
    return NodeReport()


def fingerprints(request: WatchRequest) -> dict[str, str]:
    """The current fingerprints of the named files, without those that are missing."""
    base = _base_folder(request.user_files)
    found = {name: _fingerprint(base / name) for name in request.names}
    return {name: fingerprint for name, fingerprint in found.items() if fingerprint}


def variables(request: WatchRequest) -> dict[str, dict[str, str]]:
    """Hashes of the variables that each of the named files mentions."""
    base = _base_folder(request.user_files)
    inherited = os.environ.keys() - request.stated_variables
    found = {
        name: hashed_variables(variables_among(inherited, searchable_text(base / name)))
        for name in request.names
    }
    return {name: hashes for name, hashes in found.items() if hashes}


class _Watcher:
    def __init__(self, request: WatchRequest) -> None:
        self._request, self._base = request, _base_folder(request.user_files)
        self._tree, self._started = _Tree(request), time.time()
        self._is_complete = self._tree.is_complete
        self._read: set[Path] = set()
        self._listed: set[Path] = set()
        self._written: set[Path] = set()
        self._written_first: set[Path] = set()
        self._opened_since_write: set[Path] = set()
        self._new_folders: set[Path] = set()
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), "inotify is not available")
        # With symlinks, several paths lead to one watch.
        self._paths: defaultdict[int, list[Path]] = defaultdict(list)
        mask = WRITES | OPEN | CLOSE_WRITE | CLOSE_NOWRITE
        for path in (*self._tree.folders, *self._tree.single_files):
            watch = self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), mask)
            self._paths[watch].append(path)
            self._is_complete &= watch >= 0

    def collect_until(self, server: socket.socket) -> None:
        is_asked = False
        while not is_asked:
            select.select([server, self._descriptor], [], [])
            is_asked = bool(select.select([server], [], [], BATCH_S)[0])
            with suppress(BlockingIOError):
                # The kernel's queue fits into one read of this size.
                self._note_events(os.read(self._descriptor, 2**23))

    def _note_events(self, events: bytes) -> None:
        offset = 0
        while offset < len(events):
            watch, mask, _, length = EVENT.unpack_from(events, offset)
            offset += EVENT.size + length
            name = os.fsdecode(events[offset - length : offset].rstrip(b"\0"))
            self._is_complete &= not mask & OVERFLOW
            for path in self._paths.get(watch, ()):
                if mask & IS_FOLDER:
                    self._note_folder(path, name, mask)
                elif path.name != "__pycache__":
                    self._note_file(self._tree.grouped(path / name), mask)
                elif mask & CLOSE_NOWRITE:  # Python reads the compiled module in its source's place
                    self._note_file(path.parent / f"{name.partition('.')[0]}.py", mask)
                # A data loader may open thousands of files a second, and the first one is enough.
                if self._tree.data_sets.get(path) in self._read:
                    self._libc.inotify_rm_watch(self._descriptor, watch)
                    self._paths.pop(watch, None)

    def _note_folder(self, parent: Path, name: str, mask: int) -> None:
        if not name and mask & OPEN:
            self._listed.add(parent)
        elif name and mask & WRITES:
            is_new = parent / name not in self._tree.folders
            self._remember(self._new_folders if is_new else self._written, parent / name)

    def _note_file(self, path: Path, mask: int) -> None:
        if mask & WRITES:
            self._remember(self._written, path)
            self._opened_since_write.discard(path)
            if path not in self._read:
                self._remember(self._written_first, path)
        elif mask & OPEN and path in self._written:
            self._opened_since_write.add(path)
        elif mask & CLOSE_NOWRITE or (mask & CLOSE_WRITE and path not in self._written):
            self._remember(self._read, path)
            if path not in self._opened_since_write:  # it was already open when it was written
                self._written_first.discard(path)

    def _remember(self, paths: set[Path], path: Path) -> None:
        if len(paths) < MAX_FILES:
            paths.add(path)
        elif paths is self._read and path not in paths:
            self._is_complete = False

    def report(self) -> NodeReport:
        read = self._files_read()
        written = self._files_written(read)
        written_first = self._written_first & written
        written_first |= {_group_of(path) for path in written_first & read} & written
        found = {self._name(path): _fingerprint(path) for path in read}
        deleted = self._names(
            path for path in (read & written) - written_first if not path.exists()
        )
        since = self._request.series_started or math.inf
        outputs = self._names(filter(self._is_meant_as_output, written))
        modified = {
            self._name(path): _modified_at(path) or time.time()  # deleting a file also changes it
            for path in self._read - self._written_first
            if _is_user_file(path) and (_has_content(path) or path in self._written)
        }
        return NodeReport(
            modified=modified,
            variables=variables(self._request.replace(names=list(found))),
            read={name: found[name] for name in found if found[name] or name in deleted},
            written=self._names(written),
            written_first=self._names(written_first),
            made=self._names(self._written_first),
            outputs=outputs | {f"{name}/" for name in self._names(self._new_folders)},
            recent=self._names(path for path in read if _changed_at(path) > since),
            is_complete=self._is_complete,
        )

    def _files_read(self) -> set[Path]:
        read = set(filter(self._may_be_input, self._read))
        data = {path for path in read if not is_script_or_settings(path)}
        if len(data) > MAX_DATA_FILES:  # too many to hash after every run
            return (read - data) | set(map(_group_of, data))
        # What a program finds by listing a folder changes when a file is added or removed there.
        listed = self._listed - self._tree.code_folders
        return read | {_group_of(path) for path in data if path.parent in listed}

    def _files_written(self, read: set[Path]) -> set[Path]:
        written = set(filter(self._may_be_input, self._written))
        # Settings that the code looks for, and that nothing has read yet, come from the user.
        written -= {path for path in written - read if self._is_looked_for(path)}
        written |= read & {_group_of(path) for path in written if not _is_library_cache(path)}
        for path in read:
            is_moved = not self._written.isdisjoint(path.parents)
            # inotify does not see what another host writes to a shared file system.
            if is_moved or _modified_at(path) > self._started + CLOCK_SKEW_S:
                written.add(path)
        return written

    def _may_be_input(self, path: Path) -> bool:
        user_files = self._request.user_files
        in_config_folder = any(map(path.is_relative_to, user_files.folders))
        return _is_user_file(path) and not (
            path in user_files.files  # these are checked before every run anyway
            or matches_any(Path(self._name(path)), self._request.outputs)
            # The plan holds our own configs and a workload's modules.
            or (path.parent.parent in user_files.folders and is_our_config(path))
            or (user_files.has_code and in_config_folder and path.suffix == ".py")
        )

    def _is_looked_for(self, path: Path) -> bool:
        is_settings = is_script(path) or path.suffix in SETTINGS
        return is_settings and self._request.user_files.looks_for(path)

    def _is_meant_as_output(self, path: Path) -> bool:
        name = Path(self._name(path))
        is_named = not set(name.parts).isdisjoint(self._request.user_files.written)
        return not is_script(path) and (is_named or looks_like_output(name))

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self._base) if path.is_relative_to(self._base) else path)

    def _names(self, paths: Iterable[Path]) -> set[str]:
        return set(filter(str.isprintable, map(self._name, paths)))


class _Tree:
    """The folders to watch, found breadth first and within the limits."""

    def __init__(self, request: WatchRequest) -> None:
        self.folders: dict[Path, None] = {}  # in the order in which they were found
        self.single_files: list[Path] = []  # symlinks, and files whose folder is not watched
        self.code_folders: set[Path] = set(request.user_files.folders)
        self.data_sets: dict[Path, Path] = {}  # folders that hold one large group and nothing else
        self.is_complete = True
        self._large_groups: set[Path] = set()
        self._skipped, self._entries = {PACKAGE, request.data_folder}, 0
        for root, depth in _roots(request.user_files):
            if os.path.isdir(root):  # noqa: PTH112  (pathlib raises if access is denied)
                self._walk(root, depth)
            elif os.path.isfile(root):  # noqa: PTH113
                self.single_files.append(root)

    def grouped(self, path: Path) -> Path:
        """The file's group if that is large, and otherwise the file itself."""
        return _group_of(path) if _group_of(path) in self._large_groups else path

    def _walk(self, root: Path, depth: float) -> None:
        queue = deque([(root, depth)])
        while queue:
            watches = len(self.folders) + len(self.single_files)
            if watches >= MAX_WATCHES or self._entries > MAX_ENTRIES:
                self.is_complete = False
                return
            folder, levels = queue.popleft()
            if folder not in self.folders and folder not in self._skipped:
                with suppress(OSError):
                    inner = self._add(folder, is_root=folder == root)
                    queue += [(path, levels - 1) for path in inner if levels > 0]

    def _add(self, folder: Path, *, is_root: bool) -> list[Path]:
        """Watch a folder, and return the subfolders to visit next."""
        entries = _entries_of(folder)
        self._entries += len(entries)
        is_foreign = any(entry.name in FOREIGN_MARKERS for entry in entries)
        if not is_root and (is_foreign or len(entries) > MAX_FOLDER_ENTRIES):
            return []
        self.folders[folder] = None
        files = {Path(entry): entry.is_symlink() for entry in entries if entry.is_file()}
        groups = Counter(_group_of(path) for path in files if not is_script(path))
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
    base = _base_folder(user_files)
    repository = [folder for folder in base.parents if (folder / ".git").exists()][:1]
    importable = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    projects = [*(base / name for name in importable), *repository, *_editable_installs()]
    if user_files.is_workload:
        projects.append(Path.cwd())
    # Where a command saves is no part of its identity, but it may resume from there.
    names = [*user_files.variables, *filter(SAVE_FOLDER_VARIABLE.search, os.environ)]
    values = (os.environ.get(name, "") for name in names)
    named = [*user_files.outside, *(Path(value) for value in values if value.startswith("/"))]
    places = [(path, math.inf) for path in projects]
    places += [(path.parent, OUTSIDE_DEPTH) for path in user_files.files if is_script(path)]
    folders = list(filter(os.path.isdir, named))
    places += [(path, OUTSIDE_DEPTH) for path in folders]
    places += [(path.parent, 0) for path in named if path not in folders]
    # These folders are too large to watch, or contain trainbench's own files.
    shared = {Path("/"), Path(tempfile.gettempdir()), Path(os.environ[SCRATCH]), PACKAGE.parent}
    for path, depth in places:
        folder = Path(os.path.normpath(path))
        if folder not in shared and not _is_installed_software(folder):
            yield folder, 0 if folder == expanded("~") else depth
    yield from ((path, 0) for path in named if path.parent in shared and path not in folders)


def _is_installed_software(folder: Path) -> bool:
    markers = (step / name for step in (folder, *folder.parents) for name in PYTHON_ENVIRONMENT)
    return bool(SYSTEM_PATH.search(f"{folder}/")) or any(map(os.path.exists, markers))


def _editable_installs() -> Iterator[Path]:
    """The checkouts behind `pip install -e`."""
    for record in sorted(Path(sysconfig.get_path("purelib")).glob("*.dist-info/direct_url.json")):
        with suppress(OSError, ValueError, KeyError):
            origin = json.loads(record.read_bytes())
            if origin["dir_info"]["editable"] and not record.parent.name.startswith("trainbench-"):
                yield Path(unquote(origin["url"].removeprefix("file://")))


def _base_folder(user_files: UserFiles) -> Path:
    return user_files.folders[0] if user_files.folders else Path.cwd()


def _entries_of(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        return list(islice(listing, MAX_FOLDER_ENTRIES + 1))


def _is_followed(folder: os.DirEntry[str]) -> bool:
    path = Path(folder)
    is_loop = folder.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())
    is_hidden = folder.name.startswith(".") and not folder.name.startswith((".checkpoint", ".ckpt"))
    return not (is_loop or is_hidden or folder.name in SKIPPED_FOLDERS)


def _is_user_file(path: Path) -> bool:
    """False for the tracking store, a shell's own files, and names that JSON cannot store."""
    is_home_dotfile = path.name.startswith(".") and path.parent == expanded("~")
    return str(path).isprintable() and not (is_home_dotfile or path.name.startswith("mlflow.db"))


def _has_content(path: Path) -> bool:
    with suppress(OSError):
        return any(file.stat().st_size for file in _members(path))
    return False


def _group_of(path: Path) -> Path:
    """A group is all the files in one folder that have one suffix, such as `shards/*.npy`."""
    return path.with_name(f"*{path.suffix}")


def _is_library_cache(path: Path) -> bool:
    """Whether this is a cache that a library keeps beside the data, and so no part of it."""
    return path.name.startswith(".") or "cache" in path.name.lower()


def _members(path: Path) -> list[Path]:
    """The files of a group. Any other path is its own only member."""
    if path != _group_of(path):
        return [path]
    files = (Path(entry) for entry in _entries_of(path.parent) if entry.is_file())
    return [file for file in files if file.suffix == path.suffix and not _is_library_cache(file)]


def _fingerprint(path: Path) -> str:
    """Fingerprint a file or group. A missing file, or an empty flag or lock file, has none."""
    with suppress(OSError):
        if path == _group_of(path):
            sizes = sorted((ascii(file.name), file.stat().st_size) for file in _members(path))
            return digest(sizes)[:16] if sizes else ""
        if path.is_file() and (path.stat().st_size or is_script_or_settings(path)):
            return fingerprint_of(path)
    return ""


def _modified_at(path: Path) -> float:
    """When the file was last written, or a symlink on the way to it was set."""
    with suppress(OSError):
        statuses = [file.stat() for file in _members(path)]
        statuses += [step.lstat() for step in (path, *path.parents) if step.is_symlink()]
        # An archive may set a modification time that lies in the future.
        return max((min(status.st_mtime, status.st_ctime) for status in statuses), default=0)
    return 0


def _changed_at(path: Path) -> float:
    """Unlike the modification time, this also tells when a file was renamed."""
    with suppress(OSError):
        return path.lstat().st_ctime
    return 0
