"""Finds the user's files that a command or a workload reads, by following the names in them.

The search starts at the config's values and goes on through every script and settings file that it
finds. It errs towards finding too much: an extra file unties an RCP table, which `run` says before
it starts, while a missed one would let two different benchmarks pass for one.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

from trainbench.config.folders import GROUPS
from trainbench.files import expanded

SCRIPTS = {".py", ".sh", ".bash", ".sub", ".sbatch", ".slurm", ".mk", ".pl", ".jl", ".lua"}
SETTINGS = {".json", ".jsonnet", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".env"}
NEVER_READ = {".md", ".rst", ".html", ".log", ".out", ".err", ".pyc", ".lock", ".db"}
# A folder that holds one of these is a job's, a virtual environment or a cache.
FOREIGN_FOLDER = {"plan.json", "study.json", "inference.json", "pyvenv.cfg", "conda-meta"}
OF_THE_SYSTEM = re.compile(r"^/(etc|usr|var|run|proc|sys|dev)/|/(profile\.d|site-packages)/")
MAX_FOLDER_ENTRIES = 2000  # a folder with more holds a data set
MAX_LISTED_FILES = 50_000
MAX_SEARCHED_BYTES = 2**20

PLACEHOLDER = re.compile(r"\$\{[^{}]{0,99}\}|\$\w+|\{[\w.:]{0,99}\}|%[sd]")
NAME = re.compile(r"[\w.*/~+@-]+")
QUOTED = re.compile(r""""([^"\n]{1,300})"|'([^'\n]{1,300})'""")
COMMENT = re.compile(r"(?m)(^|\s)#\s.*")
IMPORT = re.compile(r"(?m)(?:\bfrom[ \t]+\.*(\w*)[\w.]*[ \t]+)?\bimport[ \t]+([\w., \t]*)")
VARIABLE = re.compile(r"""(?:\$\{?|(?:environ|getenv)(?:\.get)?[\[(]["'])([A-Z][A-Z0-9_]*)""")
# Shells and schedulers set these anew for each login or job.
OF_THE_SESSION = re.compile(
    r"(SLURMD?|RAY|TRAINBENCH|SSH|XDG|PMIX?)_\w+|\w*(PATH|PWD|DIR|VISIBLE_DEVICES)"
    r"|HOME|HOSTNAME|USER|SHLVL|TERM|RANK|LOCAL_RANK|WORLD_SIZE|MASTER_(ADDR|PORT)"
)
# The ways in which shell and Python name what they write, just before the name and just after it.
WRITES_BEFORE = re.compile(
    r"""(>|\b(tee|touch|mkdir|rm)(\s+-\w+)*\s|(save\w*|to_csv|to_json)\(([^()]*,)?"""
    r"""|(?<![a-z])(out|output|log|logging|save|result)s?([-_]?(dir|file|path))?["']?[=:\s])"""
    r"""\s*f?["']?$""",
    re.IGNORECASE,
)
WRITES_AFTER = re.compile(r"""["'](,\s*(mode=)?["'][wax]|\)\.(write_|touch|mkdir|open\(.[wa]))""")


def is_script(path: Path) -> bool:
    return path.suffix in SCRIPTS or path.name == "Makefile"


def named_variables(texts: Iterable[str], paths: Iterable[Path]) -> list[str]:
    """The variables that some code, and the scripts among `paths`, read from the environment."""
    scripts = (path for path in paths if _may_name_files(path) and path.suffix not in SETTINGS)
    every = [*texts, *(path.read_text(errors="replace") for path in scripts)]
    names = {name for text in every for name in VARIABLE.findall(text)}
    return sorted(name for name in names if not OF_THE_SESSION.fullmatch(name))


def named_files(
    values: Sequence[str],
    folders: Sequence[Path],
    workdir: Path,
    *,
    frozen_code: Iterable[str] | None = None,
    outputs: Sequence[str] = (),
) -> list[Path]:
    """The files behind a command's words or, given its `frozen_code`, behind a workload's options.

    A name is looked up as a path from `workdir`, and as a file's name anywhere in `folders`.
    """
    search = _Search(folders, workdir, of_workload=frozen_code is not None)
    for value in values:
        search.follow(value, workdir, is_stated=True)
    search.read(" ".join(values), workdir, is_stated=True)
    for text in frozen_code or ():
        search.read(text, workdir, is_python=True)
    for path in search.found:  # grows on the way
        if _may_name_files(path) and not search.is_output(path, outputs):
            text = path.read_text(errors="replace")
            search.read(text, path.parent, is_python=path.suffix == ".py")
    return sorted(path for path in search.found if not search.is_output(path, outputs))


class _Search:
    def __init__(self, folders: Sequence[Path], workdir: Path, *, of_workload: bool) -> None:
        self.found: list[Path] = []
        self._folders, self._of_workload = list(dict.fromkeys(folders)), of_workload
        self._places = [workdir]  # where a relative path may start
        self._seen: set[object] = set()
        self._written: set[str] = set()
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
        text = PLACEHOLDER.sub("*", COMMENT.sub("", text))
        for package, names in IMPORT.findall(text):
            for module in [package] if package else re.findall(r"(?<![\w.])\w+", names):
                self._import(module)
        quoted = [found.span(found.lastindex or 0) for found in QUOTED.finditer(text)]
        # Outside its strings, Python names variables and not files.
        spans = quoted if is_python else [(0, len(text))]
        words = [word.span() for span in spans for word in NAME.finditer(text, *span)]
        for start, end in dict.fromkeys([*quoted, *words]):
            name, before = text[start:end], text[max(start - 60, 0) : start]
            if WRITES_BEFORE.search(before) or WRITES_AFTER.match(text, end):
                self._written.add(Path(name).name)
            else:
                self.follow(name, place, is_stated=is_stated)

    def follow(self, name: str, place: Path, *, is_stated: bool = False) -> None:
        """`is_stated` is true of a name that stands in the config itself."""
        if (name, place) in self._seen or "\0" in name:
            return None
        self._seen.add((name, place))
        last = name.rstrip("/").rpartition("/")[2]
        if "*" in last:
            return self._match(name, last)
        paths = (Path(os.path.normpath(base / expanded(name))) for base in (place, *self._places))
        for path in dict.fromkeys(paths):
            with suppress(OSError):  # most words are no path at all
                self._visit(path, is_stated)
        self._add(self._by_name.get("Makefile" if last == "make" else last, ()))
        self._add(path for path in self._by_stem.get(last, ()) if path.suffix in SETTINGS)
        inside = self._by_folder.get(last, ())
        self._add(path for path in inside if self._of_workload or _is_code_or_settings(path))
        if name.replace(".", "_").isidentifier():  # as in `python -m package.train`
            self._import(name.partition(".")[0])
        return None

    def is_output(self, path: Path, patterns: Sequence[str]) -> bool:
        folder = next((one for one in self._folders if path.is_relative_to(one)), path.parent)
        inner = path.relative_to(folder)
        is_listed = any(
            one.match(pattern) for one in (inner, *inner.parents) for pattern in patterns
        )
        return is_listed or not self._written.isdisjoint(inner.parts)

    def _visit(self, path: Path, is_stated: bool) -> None:
        if path.is_file():
            is_ours = any(path.is_relative_to(folder) for folder in self._folders)
            is_users = is_stated or not OF_THE_SYSTEM.search(str(path))
            is_installed = (path.parent.parent / "pyvenv.cfg").exists()
            if not is_installed and (is_ours or (is_users and _is_code_or_settings(path))):
                self._add([path])
        elif path.is_dir() and is_stated and self._of_workload:  # such as a Hugging Face model's
            entries = islice(path.iterdir(), MAX_FOLDER_ENTRIES)
            self._add(one for one in entries if one.suffix in SETTINGS and one.is_file())
        elif path.is_dir() and path not in self._places and not OF_THE_SYSTEM.search(f"{path}/"):
            self._places.append(path)  # the command may change to it

    def _match(self, name: str, pattern: str) -> None:
        """A name with a variable in it stands for all that fit, unless that is any file at all."""
        folder = Path(name).parent.name
        paths: Iterable[Path] = self._by_folder.get(folder, ())
        if re.search(r"[^\W_]", pattern.rpartition(".")[0]):
            paths = (path for alike in self._by_name.values() for path in alike)
        self._add(p for p in paths if fnmatch(p.name, pattern) and _is_code_or_settings(p))

    def _import(self, module: str) -> None:
        paths = [*self._by_stem.get(module, ()), *self._by_folder.get(module, ())]
        paths += filter(os.path.isfile, (place / f"{module}.py" for place in self._places))
        self._add(path for path in paths if path.suffix == ".py")

    def _add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            # A workload's modules are frozen into the plan, so those on disk are never read.
            is_read = path.suffix not in NEVER_READ and not (self._of_workload and is_script(path))
            if is_read and path not in self._seen and os.access(path, os.R_OK):
                self._seen.add(path)
                self.found.append(path)
                if is_script(path) and path.parent not in self._places:
                    self._places.append(path.parent)


def _is_code_or_settings(path: Path) -> bool:
    if path.suffix or is_script(path):
        return is_script(path) or path.suffix in SETTINGS
    with suppress(OSError), path.open("rb") as file:
        return file.read(2) == b"#!"
    return False


def _may_name_files(path: Path) -> bool:
    is_text = not path.suffix or _is_code_or_settings(path)
    return is_text and path.stat().st_size <= MAX_SEARCHED_BYTES


def _files_under(root: Path) -> Iterator[Path]:
    """The nearest first. trainbench's own configs are left out, since they are in the plan."""
    folders = [root]
    for folder in folders:
        try:
            with os.scandir(folder) as listing:
                entries = sorted(islice(listing, MAX_FOLDER_ENTRIES + 1), key=lambda e: e.name)
        except OSError:
            continue
        names = {entry.name for entry in entries}
        if folder != root and (len(names) > MAX_FOLDER_ENTRIES or names & FOREIGN_FOLDER):
            continue
        holds_configs = folder.parent == root and folder.name in GROUPS
        for entry in entries:
            if entry.name.startswith((".", "__pycache__")):
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(Path(entry.path))
            elif entry.is_file() and not (holds_configs and entry.name.endswith((".yaml", ".yml"))):
                yield Path(entry.path)
