"""A series on disk. Its state is whatever these files say.

plan.json                 frozen before the first run
attempts/RUN.TRY/         attempt.json, output.log (all ranks) and mllog.txt
result_RUN.txt            the MLLOG of the attempt that finished the run
result.json               derived from the above
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from trainbench.errors import BadInput
from trainbench.files import write_atomically
from trainbench.models import Stored
from trainbench.rules.mllog import Log, read_log
from trainbench.rules.result import Result
from trainbench.rules.run import first
from trainbench.series.amendment import Amendment
from trainbench.series.attempt import Attempt
from trainbench.series.locks import is_owned, owning
from trainbench.series.plan import Plan
from trainbench.series.verdict import is_lost, judge_series
from trainbench.series.wrapped import ENDED

OUR_FILES = ["plan.json", "result.json", "result_*.txt", "attempts", "cancel", "stop.json"]
OUR_FILES += ["job.json", "job.sbatch", "driver.log", "amendment.json"]


class Stop(Stored):
    """Why the driver last ended before the series did."""

    message: str
    exit_code: int


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.plan_file = self.path / "plan.json"
        self.result_file = self.path / "result.json"
        self.amendment_file = self.path / "amendment.json"
        self.cancel_file = self.path / "cancel"
        self.stop_file = self.path / "stop.json"
        self.job_file = self.path / "job.json"
        self.driver_log = self.path / "driver.log"
        self._logs: dict[int, Log] = {}
        self._is_lost: dict[int, bool] = {}  # by the number of finished runs

    @cached_property
    def plan(self) -> Plan:
        """With the launcher settings that `resume` has changed."""
        if not self.amendment_file.exists():
            return self.frozen_plan
        config = Amendment.load(self.amendment_file).applied_to(self.frozen_plan.config)
        return self.frozen_plan.replace(config=config)

    def amend(self, overrides: Sequence[str]) -> None:
        earlier = (
            Amendment.load(self.amendment_file) if self.amendment_file.exists() else Amendment()
        )
        amendment = earlier.with_overrides(overrides)
        amendment.applied_to(self.frozen_plan.config)
        amendment.save(self.amendment_file)
        vars(self).pop("plan", None)

    @cached_property
    def frozen_plan(self) -> Plan:
        if not self.plan_file.is_file():
            raise BadInput(
                f"{self.path} is not a series folder: it has no plan.json. "
                "Name the folder that `trainbench run` printed."
            )
        plan = Plan.load(self.plan_file)
        if plan.rcp and plan.rcp.table.digest != plan.rcp.digest:
            raise BadInput(f"The RCP table in {self.plan_file} has been changed. Restore the file.")
        return plan

    def check_unused(self) -> None:
        if self.plan_file.exists():
            raise BadInput(
                f"{self.path} already holds a series. Carry it on with `trainbench resume "
                f"{self.path}`, or choose another out=."
            )
        if taken := next((path for name in OUR_FILES for path in self.path.glob(name)), None):
            raise BadInput(f"{taken} would be overwritten. Choose another out=.")
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir():
            raise BadInput(f"{nearest} is a file. Choose a folder as out=.")

    def create(self, plan: Plan) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with owning(self.lock(), f"{self.path} already holds a series. Choose another out=."):
                self.check_unused()
                plan.save(self.plan_file)
        except PermissionError:
            raise BadInput(f"You cannot write to {self.path}. Choose another out=.") from None

    def discard_if_untried(self) -> None:
        if self.attempts() or self.is_driven():
            return
        for pattern in (*OUR_FILES, ".lock*", ".ended.*", "attempts/.lock*"):
            for path in self.path.glob(pattern):
                if path.is_file():
                    path.unlink()
        for folder in (self.path / "attempts", self.path):
            with suppress(OSError):  # not empty: it holds files of the user's
                folder.rmdir()

    def lock(self, run: int | None = None) -> Path:
        """The series' lock, or one run's: the tasks of a job array each own a run."""
        return self.path / (".lock" if run is None else f"attempts/.lock.{run}")

    @property
    def busy_message(self) -> str:
        return f"{self.path} is being run by another process. See `trainbench status {self.path}`."

    def is_driven(self) -> bool:
        return any(map(is_owned, [self.lock(), *self.path.glob("attempts/.lock.*")]))

    def log_file(self, run: int) -> Path:
        return self.path / f"result_{run}.txt"

    def attempt_folder(self, attempt: Attempt) -> Path:
        return self.path / "attempts" / f"{attempt.run}.{attempt.number}"

    def attempt_log(self, attempt: Attempt) -> Log:
        path = self.attempt_folder(attempt) / "mllog.txt"
        return read_log(path) if path.exists() else Log()

    def attempts(self, run: int | None = None) -> list[Attempt]:
        paths = self.path.glob(f"attempts/{'*' if run is None else run}.*/attempt.json")
        return sorted(map(Attempt.load, paths), key=lambda attempt: (attempt.run, attempt.number))

    def save(self, attempt: Attempt) -> None:
        folder = self.attempt_folder(attempt)
        folder.mkdir(parents=True, exist_ok=True)
        attempt.save(folder / "attempt.json")
        if attempt.outcome == "finished":
            write_atomically(self.log_file(attempt.run), (folder / "mllog.txt").read_bytes())

    def settle(self, run: int) -> None:
        """Close what a dead driver left open. A run that had stopped its clock is not repeated."""
        for attempt in self.attempts(run):
            if attempt.outcome == "finished" or self._ended_unnoticed(attempt):
                if not self.log_file(run).exists():
                    self.save(attempt.replace(outcome="finished"))
            elif attempt.outcome == "running":
                self.save(attempt.replace(outcome="interrupted", reason="The driver was killed."))

    def _ended_unnoticed(self, attempt: Attempt) -> bool:
        log = self.attempt_log(attempt)
        stop = first(log, "run_stop")
        if attempt.outcome == "running":
            return bool(stop or first(log, ENDED))
        return bool(stop and stop.metadata.get("status") == "success")

    def logs(self) -> dict[int, Log]:
        """Of the finished runs, in launch order."""
        for run in range(len(self.plan.seeds)):
            if run not in self._logs and self.log_file(run).exists():
                self._logs[run] = read_log(self.log_file(run))
        return dict(sorted(self._logs.items()))

    def remaining(self) -> list[int]:
        """The runs still to do: none once no outcome of theirs could save the series."""
        logs = self.logs()
        if len(logs) not in self._is_lost:
            self._is_lost[len(logs)] = is_lost(self.plan, self._named(logs))
        runs = range(len(self.plan.seeds))
        return [] if self._is_lost[len(logs)] else [run for run in runs if run not in logs]

    def _named(self, logs: dict[int, Log]) -> dict[str, Log]:
        return {self.log_file(run).name: log for run, log in logs.items()}

    def save_result(self) -> Result:
        # The tasks of an array may end together, and the older result must not land last.
        with FileLock(self.path / ".lock.result"):
            result = self.result()
            result.save(self.result_file)
        return result

    def result(self) -> Result:
        return judge_series(self.plan, self._named(self.logs()), self.attempts())
