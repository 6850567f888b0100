"""A series on disk. Its state is whatever these files say.

plan.json                 frozen before the first run
attempts/RUN.TRY/         attempt.json, output.log (all ranks) and mllog.txt
records/RUN.TRY.json      a second copy of attempt.json
result_RUN.txt            the MLLOG of the attempt that finished the run
result.json               derived from the above
"""

from functools import cached_property
from pathlib import Path
from typing import ClassVar

from filelock import FileLock

from trainbench.config.benchmark import BuiltIn
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.data.cache import Prepared
from trainbench.jobs.job import Job
from trainbench.rules.mllog import Log
from trainbench.rules.performance import peak_flops_of, throttling, with_performance
from trainbench.rules.result import Result
from trainbench.rules.run import first
from trainbench.series.attempt import MIXED, Attempt, finished, systems_of
from trainbench.series.plan import Plan, plan_digest
from trainbench.series.receipts import ENDED
from trainbench.series.records import SET_ASIDE, Records
from trainbench.series.verdict import Evidence, is_lost, judge_series


class Series(Job):
    plan_name = "plan.json"
    own_files: ClassVar = ["result.json", "result_*.txt", "attempts", "records", SET_ASIDE]

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.result_file = self.path / "result.json"
        self._is_lost: dict[int, bool] = {}  # by the number of finished runs

    @cached_property
    def plan(self) -> Plan:
        """With the launcher settings that `resume` has changed."""
        return self.frozen_plan.replace(config=self.amendment().applied_to(self.frozen_plan.config))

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

    @cached_property
    def records(self) -> Records:
        return Records(self.path, self.frozen_plan, plan_digest(self.plan_file))

    @property
    def config(self) -> Config:
        return self.plan.config

    @property
    def datasets(self) -> list[Prepared]:
        return [self.plan.data] if self.plan.data else []

    def progress(self) -> str:
        return f"{len(self.logs())} of {len(self.plan.seeds)} runs"

    def is_begun(self) -> bool:
        return bool(self.attempts())

    def has_result(self) -> bool:
        return bool(self.logs())

    def may_restart(self, restarts: int) -> bool:
        remaining, retries = self.remaining(), self.config.launcher.retries
        tries = max((a.number for a in self.attempts() if a.run in remaining), default=0)
        return tries <= retries and restarts < len(self.plan.seeds) * (retries + 1)

    def recover(self) -> None:
        for run in range(len(self.plan.seeds)):
            self.settle(run)

    def attempts(self, run: int | None = None) -> list[Attempt]:
        return self.records.attempts(run)

    def log_file(self, run: int) -> Path:
        return self.records.result_file(run)

    def attempt_log(self, attempt: Attempt) -> Log:
        return self.records.log_of(attempt)

    def settle(self, run: int) -> None:
        """Close what a dead driver left open. A run that had stopped its clock is not repeated."""
        attempts = self.attempts(run)
        for attempt in [] if finished(attempts) and run in self.logs() else attempts:
            if attempt.outcome != "finished" and self._ended_unnoticed(attempt):
                self.records.save(attempt.replace(outcome="finished"))
            elif attempt.outcome == "running":
                reason = "The driver was killed."
                self.records.save(attempt.replace(outcome="interrupted", reason=reason))
        self.records.repair(run)

    def _ended_unnoticed(self, attempt: Attempt) -> bool:
        log = self.attempt_log(attempt)
        stop = first(log, "run_stop")
        if attempt.outcome == "running":
            return bool(stop or first(log, ENDED))
        return bool(stop and stop.metadata.get("status") == "success")

    def logs(self) -> dict[int, Log]:
        """Of the finished runs, in launch order."""
        return {run: found.log for run, found in self.records.logs().items()}

    def log_paths(self) -> dict[str, Path]:
        return self.records.sound_paths()

    def remaining(self) -> list[int]:
        """The runs still to do: none once no outcome of theirs could save the series."""
        logs = self.logs()
        runs = [run for run in range(len(self.plan.seeds)) if run not in logs]
        if runs and len(logs) not in self._is_lost:
            self._is_lost[len(logs)] = is_lost(self.plan, judge_series(self.plan, self._evidence()))
        return [] if runs and self._is_lost[len(logs)] else runs

    def _name(self, run: int) -> str:
        return self.log_file(run).name

    def _evidence(self) -> Evidence:
        logs = {self._name(run): log for run, log in self.logs().items()}
        attempts, abandoned = self.attempts(), dict[str, list[Log]]()
        for attempt in attempts:
            if attempt.outcome in ("failed", "interrupted"):
                abandoned.setdefault(self._name(attempt.run), []).append(self.attempt_log(attempt))
        return Evidence(logs, attempts, abandoned, list(self.records.findings()))

    def save_result(self) -> Result:
        # The tasks of an array may end together, and the older result must not land last.
        with FileLock(self.path / ".lock.result"):
            result = self.result()
            result.save(self.result_file)
        return result

    def result(self) -> Result:
        evidence = self._evidence()
        result = judge_series(self.plan, evidence)
        result = with_performance(result, evidence.logs, self._peak(evidence.attempts))
        return result.with_findings(throttling(result))

    def _peak(self, attempts: list[Attempt]) -> float | None:
        """FLOP/s of all ranks. A GPU's own figure holds for 16 bits, which tensor cores take."""
        config, systems = self.config, systems_of(attempts)
        if config.launcher.peak_tflops:
            return 1e12 * config.launcher.peak_tflops * config.ranks
        gpus = {system.hardware.get("gpu", "") for system in systems}
        built_in = isinstance(config.benchmark, BuiltIn)
        if len(gpus) != 1 or not built_in or config.built_in.deepspeed.precision == "fp32":
            return None
        peak = None if MIXED in (gpu := gpus.pop()) else peak_flops_of(gpu)
        return peak and peak * config.ranks
