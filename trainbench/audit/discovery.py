"""Finds the result sets (the logs behind one score) under a path, and reads each log once."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainbench.audit.tree import submitter_of
from trainbench.core.errors import BadInput
from trainbench.core.files import REPORT
from trainbench.core.findings import Finding, error, note, warning
from trainbench.jobs.kinds import KINDS, MAX_DEPTH, TRACKING_STORES, kind_at
from trainbench.rules.mllog import Log, open_log, read_or_explain
from trainbench.rules.official import rulesets_with
from trainbench.rules.run import first, number, value_of
from trainbench.rules.submission import judged_keys

RESULT_NAME = re.compile(r"result_.*\.txt(\.gz)?")
SIDE_FILES = ("scaling.json", "package_checker_params", REPORT)
# Never read as logs: source code and documents may quote MLLOG lines, and checkpoints are large.
NOT_LOGS = frozenset(
    {".py", ".sh", ".sub", ".md", ".html", ".ipynb", ".db", ".tar", ".sqsh", ".sif"}
    | {".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".npy", ".npz"}
)
UNKNOWN = "unknown"
MISSING_SERIES = "missing_series"
NO_RUN = "it is empty or holds no MLLOG line of a run"
NO_TIMES = "its MLLOG lines have no time_ms, so the run cannot be timed"
OLD_FORMAT = re.compile(rb":::MLPv0\.5\.0 |:::MLL \d")
OLD_FORMAT_SEARCH_BYTES = 2**18
MAX_LISTED = 20  # how many ignored files of a folder are named in findings


@dataclass
class SeriesFolder:
    folder: Path


@dataclass
class MissingSeries:
    """A series that a suite lists, but of which nothing is on disk."""

    folder: Path
    reason: str


@dataclass
class LogSet:
    """The logs of one benchmark in one folder, which are scored together."""

    folder: Path
    benchmark: str
    logs: list[tuple[str, Log]]  # in launch order
    findings: list[Finding] = field(default_factory=list)


RunSet = SeriesFolder | MissingSeries | LogSet


def discover(path: Path) -> Iterator[RunSet]:
    if path.is_dir():
        yield from _walk(path, set(), MAX_DEPTH)
        return
    logs = [(as_text(path.name), log := _read(path))]
    if not log.events:
        raise BadInput(f"{path} cannot be audited: {_why_not_a_run(log)}.")
    yield LogSet(path.parent, _benchmarks(logs)[0], logs)


def _read(path: Path) -> Log:
    log = read_or_explain(path, judged_keys())
    if not (log.events or log.unreadable_lines or log.problem):
        with suppress(OSError), open_log(path) as file:
            if OLD_FORMAT.search(file.read(OLD_FORMAT_SEARCH_BYTES)):
                log.problem = "it has the log format of MLPerf 0.5 or 0.6, which predates MLLOG"
    return log


def _why_not_a_run(log: Log) -> str:
    return log.problem or (NO_TIMES if log.lacks_times else NO_RUN)


def left_out(name: str, log: Log) -> Finding:
    return warning("not_a_log", f"Left out: {_why_not_a_run(log)}.", name)


def as_text(name: str) -> str:
    """Replace the bytes of a file name that JSON cannot represent."""
    return name.encode(errors="replace").decode()


def _walk(folder: Path, visited: set[Path], depth_left: int) -> Iterator[RunSet]:
    if folder.resolve() in visited or depth_left < 0:
        return
    visited.add(folder.resolve())
    try:
        entries = sorted(
            (entry for entry in folder.iterdir() if not entry.name.startswith(".")),
            key=_natural_order,
        )
        folders = [entry for entry in entries if entry.is_dir()]
    except OSError as problem:
        unread = error("unreadable", f"The folder cannot be read: {problem.strerror}.")
        yield LogSet(folder, UNKNOWN, [], [unread])
        return
    # Look only for built-in kinds of job: plug-ins have no training runs, and are slow to find.
    job_type = kind_at(folder) if any(entry.name in KINDS for entry in entries) else None
    kind = job_type.kind if job_type else None
    if kind == "series":
        yield SeriesFolder(folder)
        return
    files = [entry for entry in entries if not entry.is_dir() and entry.name not in SIDE_FILES]
    sets: list[LogSet] = []
    if folder / "results" in folders and folder / "systems" in folders:
        folders = [folder / "results"]  # the rest of a submission is source code
    elif any(RESULT_NAME.fullmatch(file.name) for file in files):
        sets = [_result_set(folder, files)]
    else:
        sets = list(_loose_sets(folder, files))
    if not sets and submitter_of(folder) and rulesets_with(folder.name):
        sets = [LogSet(folder, folder.name, [])]
    yield from sets
    for child in folders:
        if not (sets and child.name == "power") and child.name not in TRACKING_STORES:
            yield from _walk(child, visited, depth_left - 1)
    if kind == "suite":
        yield from _missing_series(folder)


def _missing_series(suite: Path) -> Iterator[MissingSeries]:
    from trainbench.series.suite_summary import SUMMARY, Summary

    try:
        entries = Summary.load(suite / SUMMARY).series
    except (BadInput, OSError):
        return  # another program's file of the same name
    for entry in entries:
        if not any((suite / entry.folder).glob("*")):
            reason = "Its folder is gone or empty." if entry.result else "It has not begun."
            yield MissingSeries(suite / entry.folder, entry.problem or reason)


def _result_set(folder: Path, files: list[Path]) -> LogSet:
    """Take the files named result_*.txt as the runs, whatever they contain."""
    named = [file for file in files if RESULT_NAME.fullmatch(file.name)]
    logs = [(as_text(file.name), _read(file)) for file in named]
    others = [as_text(file.name) for file in files if not RESULT_NAME.fullmatch(file.name)]
    message = "Left out: beside files named result_*.txt, only those are runs."
    notes = [note("not_a_log", message, file=name) for name in others]
    return LogSet(folder, _benchmarks(logs)[0], _in_launch_order(logs), notes[:MAX_LISTED])


def _loose_sets(folder: Path, files: list[Path]) -> Iterator[LogSet]:
    """Group the logs among files of any name into one set for each benchmark."""
    logs, other_files = [], []
    for file in files:
        log = Log() if file.suffix in NOT_LOGS else _read(file)
        keys = ("submission_benchmark", "init_start", "run_start")
        if any(first(log, key) for key in keys) or (log.lacks_times and not log.events):
            logs.append((as_text(file.name), log))
        else:
            other_files.append(left_out(as_text(file.name), log))
    if logs:
        benchmarks = _benchmarks(logs)
        for benchmark in benchmarks:
            own = [pair for pair in logs if (_benchmark(pair[1]) or benchmarks[0]) == benchmark]
            yield LogSet(folder, benchmark, _in_launch_order(own), other_files[:MAX_LISTED])


def _benchmark(log: Log) -> str | None:
    name = value_of(log, "submission_benchmark")
    return name if isinstance(name, str) and 0 < len(name) <= 200 else None


def _benchmarks(logs: list[tuple[str, Log]]) -> list[str]:
    """List the benchmarks that the logs name, the most frequent first."""
    counts = Counter(name for _, log in logs if (name := _benchmark(log)))
    return [name for name, _ in counts.most_common()] or [UNKNOWN]


def _in_launch_order(logs: list[tuple[str, Log]]) -> list[tuple[str, Log]]:
    def launched(named: tuple[str, Log]) -> tuple[bool, float]:
        events = named[1].events
        time_ms = number(events[0].time_ms) if events else None
        return time_ms is None, time_ms or 0

    return sorted(logs, key=launched)


def _natural_order(path: Path) -> list[str]:
    """A sort key that puts result_2 before result_10."""
    return [part.zfill(32) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]
