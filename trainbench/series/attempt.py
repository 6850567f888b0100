"""The attempts and logs in a series folder, checked against its plan and against each other.

Each is stored twice: an attempt in attempts/K.N/attempt.json and records/K.N.json, and a run's log
in attempts/K.N/mllog.txt and result_K.txt. Either intact copy is enough. Losing both is reported.
"""

import hashlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, cast

from pydantic import Field

from trainbench.config.identity import Difference
from trainbench.core.errors import BadInput, NewerFormat
from trainbench.core.files import write_atomically
from trainbench.core.findings import Finding, error, warning
from trainbench.core.models import Frozen, Stored
from trainbench.launch.system import SETTINGS, System
from trainbench.rules.mllog import Log, read_log
from trainbench.rules.run import first, value_of
from trainbench.series.adapter import adapter_of
from trainbench.series.plan import Plan
from trainbench.series.timestamps import ENDED_KEY

BEFORE_FALLBACK = "before_fallback"  # has the attempts whose settings ran out of memory
SET_ASIDE = "set_aside"  # the folder that keeps the files that a repair has replaced
Outcome = Literal["running", "finished", "failed", "interrupted"]
EARLY_FAILURE_MESSAGE = "A rank failed before run_stop arrived, so it may not have done its share."


class Reads(Frozen):
    """What the nodes saw of the user's files during an attempt. Pinned files are left out."""

    files: dict[str, str]  # the fingerprint of each file that was read
    written: list[str]  # by the command or by a person; the nodes cannot tell which
    outputs: list[str]  # known to be written by the command
    added: list[str]  # read, and newer than the series' first run
    missing: list[str]  # read by every earlier run, and gone when this one started
    is_complete: bool  # whether every file could be watched
    carried: list[str] = Field(default_factory=list)  # read, and left behind by earlier training
    cached: list[str] = Field(default_factory=list)  # the same, but named like a cache of data
    # Hashes of the shell's variables that each of the files mentions.
    variables: dict[str, dict[str, str]] = Field(default_factory=dict)
    # Hashes of all variables that may be settings, whether or not a file mentions them.
    environment: dict[str, str] | None = None
    reads_any_variable: bool = False  # the code may read variables that it does not name
    rewritten: list[str] = Field(default_factory=list)  # settings that were read and then written
    ended: float | None = None  # in Unix time, by the nodes' clocks


class Attempt(Stored):
    """The record of one try at a run, and of the system that it ran on."""

    newest_format: ClassVar[int] = 2
    format: int = 2
    run: int
    number: int  # from 1
    series: str | None = None  # the id of its plan
    plan_digest: str | None = None  # a hash of the parts of the plan that decide the score
    started: datetime = Field(default_factory=lambda: datetime.now(UTC))
    outcome: Outcome = "running"
    reason: str | None = None
    hosts: list[str] = Field(default_factory=list)
    system: System | None = None
    files: dict[str, str] = Field(default_factory=dict)  # fingerprints of the user's files
    reads: Reads | None = None  # None if the nodes were not watched to the end
    details: dict[str, str] = Field(default_factory=dict)  # facts of the first node that may vary
    log_digest: str | None = None  # a hash of its MLLOG, once it has finished
    findings: list[Finding] = Field(default_factory=list)  # about its power meter

    @property
    def name(self) -> str:
        return f"{self.run}.{self.number}"

    @property
    def system_facts(self) -> dict[str, str]:
        return self.system.facts if self.system else {}

    def system_changes(self, earlier: "Attempt") -> list[Difference]:
        if not (self.system and earlier.system):
            return []
        if min(self.format, earlier.format) > 1:
            return self.system.differences(earlier.system)
        return self._as_in_format_1().differences(earlier._as_in_format_1())

    def _as_in_format_1(self) -> System:
        """Format 1 recorded only the first node's settings, and only NCCL's variables."""
        assert self.system
        known = (key for key in self.details if key in SETTINGS or key.startswith("NCCL_"))
        settings = {key: self.details[key] for key in known}
        system = self.system.replace(software=self.system.software | self.files, settings=settings)
        if system.hardware.get("gpu", "").startswith("AMD"):  # it recorded no AMD GPU either
            hardware, settings = _without_gpus(system.hardware), _without_gpus(settings)
            return system.replace(hardware=hardware, settings=settings)
        return system


def _without_gpus(facts: dict[str, str]) -> dict[str, str]:
    return {key: text for key, text in facts.items() if not key.startswith("gpu")}


def finished(attempts: Iterable[Attempt], *, or_running: bool = False) -> list[Attempt]:
    """The attempts that gave a run its log, oldest first. Each of them has a `system`."""
    outcomes = ("finished", "running") if or_running else ("finished",)
    found = (attempt for attempt in attempts if attempt.outcome in outcomes and attempt.system)
    return sorted(found, key=lambda attempt: attempt.started)


def systems_of(attempts: Iterable[Attempt]) -> list[System]:
    return [cast(System, attempt.system) for attempt in finished(attempts)]


def facts_of(attempts: Iterable[Attempt]) -> dict[str, str]:
    """Everything that the latest finished attempt recorded about its nodes."""
    if not (done := finished(attempts)):
        return {}
    last = done[-1]
    return last.details | last.system_facts | last.files | {"hosts": " ".join(last.hosts)}


class FoundLog(NamedTuple):
    path: Path
    log: Log


class Records:
    """Reads and writes the attempts and logs of one series folder."""

    def __init__(self, path: Path, plan: Plan, plan_digest: str) -> None:
        self._path, self._plan, self._plan_digest = path, plan, plan_digest
        self._logs: dict[int, FoundLog] = {}  # a run that is done stays done, until a fallback
        self._fallbacks: set[Path] = set()
        self._attempts: dict[tuple[Path, int, int, int], Attempt] = {}

    def result_file(self, run: int) -> Path:
        return self._path / f"result_{run}.txt"

    def folder_of(self, attempt: Attempt) -> Path:
        return self._path / "attempts" / attempt.name

    def monitoring_file(self, attempt: Attempt) -> Path:
        return self._path / "monitoring" / f"{attempt.name}.json"

    def log_of(self, attempt: Attempt) -> Log:
        path = self.folder_of(attempt) / "mllog.txt"
        return read_log(path) if path.exists() else Log()

    def new_attempt(self, run: int) -> Attempt:
        taken = self._record_files(run).keys() | {p.name for p in self._path.glob("attempts/*")}
        number = next(number for number in count(1) if f"{run}.{number}" not in taken)
        return Attempt(run=run, number=number, series=self._plan.id, plan_digest=self._plan_digest)

    def attempts(self, run: int | None = None) -> list[Attempt]:
        found = (
            self._intact_attempt(name, paths) for name, paths in self._record_files(run).items()
        )
        return sorted(filter(None, found), key=lambda attempt: (attempt.run, attempt.number))

    def save(self, attempt: Attempt) -> None:
        folder, log = self.folder_of(attempt), b""
        if attempt.outcome == "finished":
            log = (folder / "mllog.txt").read_bytes()
            attempt = attempt.replace(log_digest=_digest(log))
        for path in (folder / "attempt.json", self._path / "records" / f"{attempt.name}.json"):
            path.parent.mkdir(parents=True, exist_ok=True)
            attempt.save(path)
        if log:
            self._write_result(attempt.run, log)

    def logs(self) -> dict[int, FoundLog]:
        """The logs of the finished runs, in launch order."""
        # A process that only follows the series must also forget the runs that were set aside.
        if (moved := set(self._path.glob(f"{BEFORE_FALLBACK}/*/*"))) != self._fallbacks:
            self._fallbacks, self._logs = moved, {}
        missing = [run for run in range(len(self._plan.seeds)) if run not in self._logs]
        last = {attempt.run: attempt for attempt in finished(self.attempts())} if missing else {}
        for run in missing:
            if found := self._intact_log(run, last.get(run)):
                self._logs[run] = found
        return dict(sorted(self._logs.items()))

    def log_paths(self) -> dict[str, Path]:
        """The path of an intact copy of each log, by the log's name in the result."""
        paths = {self.result_file(run): found.path for run, found in self.logs().items()}
        return {
            path.name: path if path.is_file() and not _differ(path, found) else found
            for path, found in paths.items()
        }

    def repair(self, run: int) -> None:
        """Make result_K.txt the log that is scored."""
        path, found = self.result_file(run), self.logs().get(run)
        if found and found.path != path:
            self._write_result(run, found.path.read_bytes())
            self._logs[run] = found._replace(path=path)

    def findings(self) -> Iterator[Finding]:
        attempts, logs = self.attempts(), self.logs()
        if any(attempt.plan_digest not in (None, self._plan_digest) for attempt in attempts):
            message = "The plan has been edited since the runs were made. Restore plan.json."
            yield error("plan_changed", message, "plan.json")
        for name in sorted(
            self._record_files(None).keys() - {attempt.name for attempt in attempts}
        ):
            message = f"The record of attempt {name} is damaged or comes from another series."
            yield warning("unrecorded", f"{message} The result is provisional.", f"attempts/{name}")
        for run in range(len(self._plan.seeds)):
            done = finished(attempt for attempt in attempts if attempt.run == run)
            yield from self._run_findings(run, done, logs.get(run))
        planned = {self.result_file(run) for run in range(len(self._plan.seeds))}
        for path in sorted(set(self._path.glob("result_*.txt")) - planned):
            yield warning("foreign_log", "Left out: the plan has no such run.", path.name)
        if replaced := sorted(path.name for path in self._path.glob(f"{SET_ASIDE}/*")):
            message = (
                f"These files were damaged or foreign, and were replaced: {', '.join(replaced)}."
            )
            yield warning("repaired", message, SET_ASIDE)

    def is_unrecorded(self) -> bool:
        """Whether some run has a log and no record of its system."""
        return bool(self.logs().keys() - {attempt.run for attempt in finished(self.attempts())})

    def _run_findings(
        self, run: int, done: list[Attempt], found: FoundLog | None
    ) -> Iterator[Finding]:
        path = self.result_file(run)
        if found and not done and not finished(self.attempts(run)):  # reread, in case it just ended
            message = (
                f"The record of run {run} is missing from attempts/, so its system and any retries "
                "are not known. The result is provisional."
            )
            yield warning("unrecorded", message, path.name)
        elif found and found.path != path and _differ(path, found.path):
            source = found.path.relative_to(self._path)
            message = f"This file is damaged or foreign. The run is scored from {source}."
            yield warning("repaired", message, path.name)
        elif not found and not done and path.exists():
            message = "Left out: this is not a whole log of this series' run."
            yield warning("foreign_log", message, path.name)
        if len(done) > (1 if found else 0):
            message = (
                f"Run {run} had finished, and both copies of its log are missing or damaged. "
                "Repeating a run is a second try at it, so the result is provisional."
            )
            yield warning("log_lost", message, path.name)

    def _record_files(self, run: int | None) -> dict[str, list[Path]]:
        """The paths of both copies of each record, by the attempt's name."""
        pattern, files = f"{'*' if run is None else run}.*", dict[str, list[Path]]()
        for path in self._path.glob(f"attempts/{pattern}/attempt.json"):
            files[path.parent.name] = [path]
        for path in self._path.glob(f"records/{pattern}.json"):
            if not path.name.startswith("."):
                files.setdefault(path.stem, []).append(path)
        return files

    def _intact_attempt(self, name: str, paths: list[Path]) -> Attempt | None:
        for path in paths:
            try:
                attempt = self._loaded(path)
            except NewerFormat:
                raise
            except BadInput:
                continue
            is_ours = attempt.series == self._plan.id or attempt.format == self._plan.format == 1
            if is_ours and attempt.name == name:
                return attempt
        return None

    def _loaded(self, path: Path) -> Attempt:
        """Load a record through a cache, because the driver reads all records after every run."""
        status = path.stat()
        stamp = (path, status.st_ino, status.st_mtime_ns, status.st_size)
        if stamp not in self._attempts:
            self._attempts[stamp] = Attempt.load(path)
        return self._attempts[stamp]

    def _intact_log(self, run: int, attempt: Attempt | None) -> FoundLog | None:
        paths = [self.result_file(run)]
        if attempt:
            paths.append(self.folder_of(attempt) / "mllog.txt")
        digests = {path: _digest(path.read_bytes()) for path in paths if path.is_file()}
        if attempt and attempt.log_digest:
            intact = (path for path, found in digests.items() if found == attempt.log_digest)
            return next((FoundLog(path, read_log(path)) for path in intact), None)
        # Without a digest, prefer the attempt's own copy, which is less likely to have been edited.
        are_equal = len(set(digests.values())) == 1
        for path in list(digests)[:1] if are_equal else reversed(digests):
            log = read_log(path)
            if (first(log, "run_stop") or first(log, ENDED_KEY)) and self._is_of_run(log, run):
                return FoundLog(path, log)
        return None

    def _is_of_run(self, log: Log, run: int) -> bool:
        start = first(log, "cache_clear")
        metadata = start.metadata if start else {}
        if "series" in metadata or self._plan.format > 1:
            return (metadata.get("series"), metadata.get("run")) == (self._plan.id, run)
        return value_of(log, "seed") == self._plan.seeds[run] or not self._logs_its_seeds

    @cached_property
    def _logs_its_seeds(self) -> bool:
        """Whether the logs state the planned seeds, by which format 1 matches a log to its run."""
        seeds = self._plan.seeds
        paths = (*self._path.glob("result_*.txt"), *self._path.glob("attempts/*/mllog.txt"))
        return adapter_of(self._plan.config).logs_planned_seed or any(
            value_of(read_log(path, {"seed"}), "seed") in seeds for path in paths
        )

    def _write_result(self, run: int, content: bytes) -> None:
        path = self.result_file(run)
        if path.is_file() and path.read_bytes() != content:
            (aside := self._path / SET_ASIDE).mkdir(exist_ok=True)
            names = (aside / f"{path.name}.{number}" for number in count(1))
            path.rename(next(name for name in names if not name.exists()))
        write_atomically(path, content)


def _differ(path: Path, other: Path) -> bool:
    return path.is_file() and path.read_bytes() != other.read_bytes()


def _digest(log: bytes) -> str:
    """Hash a log regardless of its line ends, which Windows or git may have converted."""
    return hashlib.sha256(log.replace(b"\r\n", b"\n")).hexdigest()
