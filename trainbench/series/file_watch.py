"""Records, on a node, which of the user's files are read and written during an attempt.

inotify sees every program on the node, in any language or container, and needs no privileges. While
the attempt runs, a small process collects the events, and samples the ranks' open files. Files are
hashed after the attempt has ended.
"""

import ctypes
import math
import os
import re
import select
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from trainbench.config.data import UserFiles
from trainbench.config.file_kinds import (
    SETTINGS,
    is_our_config,
    is_script,
    is_script_or_settings,
    looks_like_output,
    matches_any,
)
from trainbench.config.named_files import MAX_DATA_FILES, searchable_text
from trainbench.config.script_text import ANY_VARIABLE, reads_any_variable, variables_among
from trainbench.config.variables import possible_settings
from trainbench.core.files import fingerprint_of
from trainbench.core.models import Frozen, digest
from trainbench.launch.protocol import SCRATCH
from trainbench.series.node import hashed_variables
from trainbench.series.open_files import OpenFiles
from trainbench.series.watched_folders import (
    WatchedFolders,
    base_folder,
    entries_of,
    group_of,
    is_home_dotfile,
)

MAX_FILES = 5000
BATCH_S = 0.05  # events are read in batches, so that the watcher seldom wakes
CLOCK_SKEW_S = 2  # between a node and its file server
SOCKET = "file_watch"
# The records that MLflow and Weights & Biases keep. A script may save checkpoints among them.
TRACKER_FILE = re.compile(
    r"/mlflow\.db[^/]*$|/mlruns/(.*/)?(meta\.yaml$|(params|tags|metrics|inputs|outputs)/)"
    r"|/wandb/(.*/)?((settings|config\.yaml|requirements\.txt|wandb-.*|.*\.(wandb|log))$|tmp/)"
)

# From <sys/inotify.h>.
EVENT = struct.Struct("iIII")
MODIFY, CLOSE_WRITE, CLOSE_NOWRITE, OPEN = 0x2, 0x8, 0x10, 0x20
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
OVERFLOW, IS_FOLDER = 0x4000, 0x40000000
WRITES = MODIFY | MOVED_FROM | MOVED_TO | CREATE | DELETE


class WatchRequest(Frozen):
    user_files: UserFiles
    outputs: list[str]  # the patterns of benchmark.command.outputs
    not_inherited: set[str]  # the variables that the command does not take from the shell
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
    rewritten: set[str] = Field(default_factory=set)  # settings that were read, and then written
    environment: dict[str, str] | None = None  # hashes of `possible_settings`
    reads_any_variable: bool = False  # the code may read variables that it does not name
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
    base = base_folder(request.user_files)
    found = {name: _fingerprint(base / name) for name in request.names}
    return {name: fingerprint for name, fingerprint in found.items() if fingerprint}


def variables(request: WatchRequest) -> dict[str, dict[str, str]]:
    """Hashes of the variables that each of the named files mentions."""
    base = base_folder(request.user_files)
    inherited = os.environ.keys() - request.not_inherited
    found = {
        name: hashed_variables(variables_among(inherited, searchable_text(base / name)))
        for name in request.names
    }
    return {name: hashes for name, hashes in found.items() if hashes}


class _Watcher:
    def __init__(self, request: WatchRequest) -> None:
        self._request, self._base = request, base_folder(request.user_files)
        self._watched, self._started = (
            WatchedFolders(request.user_files, request.data_folder),
            time.time(),
        )
        self._is_complete = self._watched.is_complete
        self._open_files = OpenFiles(agent=os.getppid())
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
        for path in (*self._watched.folders, *self._watched.single_files):
            watch = self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), mask)
            self._paths[watch].append(path)
            self._is_complete &= watch >= 0

    def collect_until(self, server: socket.socket) -> None:
        is_asked = False
        while not is_asked:
            select.select([server, self._descriptor], [], [], self._open_files.pause_s)
            self._open_files.sample_if_due()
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
                    self._note_file(self._watched.grouped(path / name), mask)
                elif mask & CLOSE_NOWRITE:  # Python reads the compiled module in its source's place
                    self._note_file(path.parent / f"{name.partition('.')[0]}.py", mask)
                # A data loader may open thousands of files a second, and the first one is enough.
                if self._watched.data_sets.get(path) in self._read:
                    self._libc.inotify_rm_watch(self._descriptor, watch)
                    self._paths.pop(watch, None)

    def _note_folder(self, parent: Path, name: str, mask: int) -> None:
        if not name and mask & OPEN:
            self._listed.add(parent)
        elif name and mask & WRITES:
            is_new = parent / name not in self._watched.folders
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
        written_first |= {group_of(path) for path in written_first & read} & written
        found = {self._name(path): _fingerprint(path) for path in read}
        deleted = self._names(
            path for path in (read & written) - written_first if not path.exists()
        )
        since = self._request.series_started or math.inf
        outputs = self._names(filter(self._is_meant_as_output, written))
        sampled = self._open_files.modified
        modified = {self._name(path): sampled[path] for path in sampled if _is_user_file(path)}
        modified |= {
            self._name(path): _modified_at(path) or time.time()  # deleting a file also changes it
            for path in self._read - self._written_first
            if _is_user_file(path) and (_has_content(path) or path in self._written)
        }
        return NodeReport(
            modified=modified,
            environment=hashed_variables(possible_settings(os.environ)),
            reads_any_variable=self._reads_any_variable(read),
            variables=variables(self._request.replace(names=list(found))),
            read={name: found[name] for name in found if found[name] or name in deleted},
            written=self._names(written),
            written_first=self._names(written_first),
            made=self._names(self._written_first),
            rewritten=self._names(filter(self._holds_settings, self._read & self._written)),
            outputs=outputs | {f"{name}/" for name in self._names(self._new_folders)},
            recent=self._names(path for path in read if _changed_at(path) > since),
            is_complete=self._is_complete,
        )

    def _reads_any_variable(self, read: set[Path]) -> bool:
        user_files = self._request.user_files
        scripts = list(filter(is_script, read))
        is_code_known = user_files.has_code or scripts or any(map(is_script, user_files.files))
        return (
            not is_code_known
            or ANY_VARIABLE in user_files.variables
            or any(reads_any_variable(searchable_text(path)) for path in scripts)
        )

    def _files_read(self) -> set[Path]:
        read = set(filter(self._may_be_input, self._read))
        data = {path for path in read if not is_script_or_settings(path)}
        if len(data) > MAX_DATA_FILES:  # too many to hash after every run
            return (read - data) | set(map(group_of, data))
        # What a program finds by listing a folder changes when a file is added or removed there.
        listed = self._listed - self._watched.code_folders
        return read | {group_of(path) for path in data if path.parent in listed}

    def _files_written(self, read: set[Path]) -> set[Path]:
        written = set(filter(self._may_be_input, self._written))
        # Settings that the code looks for, and that nothing has read yet, come from the user.
        written -= {path for path in written - read if self._is_looked_for(path)}
        written |= read & {group_of(path) for path in written if not _is_library_cache(path)}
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

    def _holds_settings(self, path: Path) -> bool:
        name = Path(self._name(path))
        is_output = looks_like_output(name) or matches_any(name, self._request.outputs)
        return path.suffix in SETTINGS and _is_user_file(path) and not is_output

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


def _is_user_file(path: Path) -> bool:
    """False for a tracker's or a shell's own files, and for names that JSON cannot store."""
    return str(path).isprintable() and not (is_home_dotfile(path) or TRACKER_FILE.search(str(path)))


def _has_content(path: Path) -> bool:
    with suppress(OSError):
        return any(file.stat().st_size for file in _members(path))
    return False


def _is_library_cache(path: Path) -> bool:
    """Whether this is a cache that a library keeps beside the data, and so no part of it."""
    return path.name.startswith(".") or "cache" in path.name.lower()


def _members(path: Path) -> list[Path]:
    """The files of a group. Any other path is its own only member."""
    if path != group_of(path):
        return [path]
    files = (Path(entry) for entry in entries_of(path.parent) if entry.is_file())
    return [file for file in files if file.suffix == path.suffix and not _is_library_cache(file)]


def _fingerprint(path: Path) -> str:
    """Fingerprint a file or group. A missing file, or an empty flag or lock file, has none."""
    with suppress(OSError):
        if path == group_of(path):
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
