"""The attempts and logs in a series folder, checked against its plan and against each other.

Both stand twice: an attempt in attempts/K.N/attempt.json and records/K.N.json, and a run's log in
attempts/K.N/mllog.txt and result_K.txt. Whichever copy is sound is used, so losing one changes
nothing. Losing both is reported.
"""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

from trainbench.config.benchmark import BuiltIn
from trainbench.core.errors import BadInput, NewerFormat
from trainbench.core.files import write_atomically
from trainbench.core.findings import Finding, error, warning
from trainbench.rules.mllog import Log, read_log
from trainbench.rules.run import first, value_of
from trainbench.series.attempt import Attempt, finished
from trainbench.series.plan import Plan
from trainbench.series.receipts import ENDED

SET_ASIDE = "set_aside"  # keeps the files that a repair has replaced


class FoundLog(NamedTuple):
    path: Path
    log: Log


class Records:
    def __init__(self, path: Path, plan: Plan, plan_digest: str) -> None:
        self._path, self._plan, self._plan_digest = path, plan, plan_digest
        self._logs: dict[int, FoundLog] = {}  # a run that is done stays done
        self._attempts: dict[tuple[Path, int, int, int], Attempt] = {}

    def result_file(self, run: int) -> Path:
        return self._path / f"result_{run}.txt"

    def folder_of(self, attempt: Attempt) -> Path:
        return self._path / "attempts" / attempt.name

    def log_of(self, attempt: Attempt) -> Log:
        path = self.folder_of(attempt) / "mllog.txt"
        return read_log(path) if path.exists() else Log()

    def new_attempt(self, run: int) -> Attempt:
        taken = self._record_files(run).keys() | {p.name for p in self._path.glob("attempts/*")}
        number = next(number for number in count(1) if f"{run}.{number}" not in taken)
        return Attempt(run=run, number=number, series=self._plan.id, plan_digest=self._plan_digest)

    def attempts(self, run: int | None = None) -> list[Attempt]:
        found = (self._sound(name, paths) for name, paths in self._record_files(run).items())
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
        """Of the runs that are done, in launch order."""
        missing = [run for run in range(len(self._plan.seeds)) if run not in self._logs]
        last = {one.run: one for one in finished(self.attempts())} if missing else {}
        for run in missing:
            if found := self._sound_log(run, last.get(run)):
                self._logs[run] = found
        return dict(sorted(self._logs.items()))

    def sound_paths(self) -> dict[str, Path]:
        """Where the sound copy of each log lies, by the name that the result gives it."""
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
        if any(one.plan_digest not in (None, self._plan_digest) for one in attempts):
            message = "The plan has been edited since the runs were made. Restore plan.json."
            yield error("plan_changed", message, "plan.json")
        for name in sorted(self._record_files(None).keys() - {one.name for one in attempts}):
            message = f"The record of attempt {name} is damaged or comes from another series."
            yield warning("unrecorded", f"{message} The result is provisional.", f"attempts/{name}")
        for run in range(len(self._plan.seeds)):
            done = finished(one for one in attempts if one.run == run)
            yield from self._about_run(run, done, logs.get(run))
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
        return bool(self.logs().keys() - {one.run for one in finished(self.attempts())})

    def _about_run(
        self, run: int, done: list[Attempt], found: FoundLog | None
    ) -> Iterator[Finding]:
        path = self.result_file(run)
        if found and not done and not finished(self.attempts(run)):  # unless it has just finished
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
        if len(done) > bool(found):
            message = (
                f"Run {run} had finished, and both copies of its log are missing or damaged. "
                "Repeating a run is a second try at it, so the result is provisional."
            )
            yield warning("log_lost", message, path.name)

    def _record_files(self, run: int | None) -> dict[str, list[Path]]:
        """Both copies, by the attempt's name."""
        pattern, files = f"{'*' if run is None else run}.*", dict[str, list[Path]]()
        for path in self._path.glob(f"attempts/{pattern}/attempt.json"):
            files[path.parent.name] = [path]
        for path in self._path.glob(f"records/{pattern}.json"):
            if not path.name.startswith("."):
                files.setdefault(path.stem, []).append(path)
        return files

    def _sound(self, name: str, paths: list[Path]) -> Attempt | None:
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
        """A driver asks after every run, and would otherwise parse every record again."""
        status = path.stat()
        if (
            stamp := (path, status.st_ino, status.st_mtime_ns, status.st_size)
        ) not in self._attempts:
            self._attempts[stamp] = Attempt.load(path)
        return self._attempts[stamp]

    def _sound_log(self, run: int, attempt: Attempt | None) -> FoundLog | None:
        paths = [self.result_file(run)]
        if attempt:
            paths.append(self.folder_of(attempt) / "mllog.txt")
        digests = {path: _digest(path.read_bytes()) for path in paths if path.is_file()}
        if attempt and attempt.log_digest:
            sound = (path for path, found in digests.items() if found == attempt.log_digest)
            return next((FoundLog(path, read_log(path)) for path in sound), None)
        # With no digest to go by, the attempt's own copy is the less likely to have been touched.
        for path in list(digests)[:1] if len(set(digests.values())) == 1 else reversed(digests):
            log = read_log(path)
            if (first(log, "run_stop") or first(log, ENDED)) and self._is_of_run(log, run):
                return FoundLog(path, log)
        return None

    def _is_of_run(self, log: Log, run: int) -> bool:
        start = first(log, "cache_clear")
        marks = start.metadata if start else {}
        if "series" in marks or self._plan.format > 1:
            return (marks.get("series"), marks.get("run")) == (self._plan.id, run)
        return value_of(log, "seed") == self._plan.seeds[run] or not self._logs_its_seeds

    @cached_property
    def _logs_its_seeds(self) -> bool:
        """In format 1 only the seed ties a log to its run, and a command may log another."""
        seeds = self._plan.seeds
        paths = (*self._path.glob("result_*.txt"), *self._path.glob("attempts/*/mllog.txt"))
        return isinstance(self._plan.config.benchmark, BuiltIn) or any(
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
    """A folder that has been through Windows or git may have other line ends."""
    return hashlib.sha256(log.replace(b"\r\n", b"\n")).hexdigest()
