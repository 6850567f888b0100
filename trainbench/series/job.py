"""A series: the runs behind one score. Its state is read from these files.

plan.json                 frozen before the first run
chosen_settings.json      the faster settings that a full size chose for its GPUs
attempts/RUN.TRY/         attempt.json, output.log (all ranks) and mllog.txt
records/RUN.TRY.json      a second copy of attempt.json
monitoring/RUN.TRY.json   the ranks' step times and the nodes' load
result_RUN.txt            the MLLOG of the attempt that finished the run
power/result_RUN/         the readings of launcher.power
result.json               derived from the above
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from trainbench.config.benchmark import BuiltIn
from trainbench.config.launcher import Resources
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput, TrainbenchError
from trainbench.core.files import out_folder
from trainbench.core.locks import is_owned, owning
from trainbench.data.cache import Prepared, folder_of
from trainbench.jobs.job import Job
from trainbench.jobs.plan import Request
from trainbench.launch.pool import NodePool
from trainbench.launch.system import MIXED, System
from trainbench.report.document import Document
from trainbench.report.live import Display
from trainbench.rules.mllog import Log
from trainbench.rules.performance import peak_flops_of, throttling, with_performance
from trainbench.rules.power import with_energy
from trainbench.rules.result import Result
from trainbench.rules.run import first
from trainbench.series.adapter import adapter_of
from trainbench.series.attempt import (
    BEFORE_FALLBACK,
    SET_ASIDE,
    Attempt,
    Records,
    facts_of,
    finished,
    systems_of,
)
from trainbench.series.changes import shell_variables
from trainbench.series.plan import Plan, plan_digest
from trainbench.series.timestamps import ENDED_KEY
from trainbench.series.verdict import Evidence, is_lost, judge_series
from trainbench.tracking.record import Record

if TYPE_CHECKING:
    from trainbench.disturbance.monitoring import Monitored
    from trainbench.series.chosen_settings import ChosenSettings
    from trainbench.series.pool import TrainingPool

CHOSEN_FILE = "chosen_settings.json"
MAY_CHOOSE = (
    "If the GPUs have memory to spare, the first run chooses faster values of recompute, zero and "
    "max_micro_batch, except for those that you have set."
)


class Series(Job[Plan]):
    kind, unit, command = "series", "run", "run"  # as messages name them
    plan_name, plan_type = "plan.json", Plan
    own_files = (
        *("result.json", "result_*.txt", "attempts", "records"),
        *("monitoring", "power", SET_ASIDE, CHOSEN_FILE, BEFORE_FALLBACK),
    )
    has_independent_units = True

    def __init__(self, path: Path, draft: Plan | None = None) -> None:
        super().__init__(path, draft)
        self.result_file = self.path / "result.json"
        self.chosen_file = self.path / CHOSEN_FILE
        self._is_lost: dict[int, bool] = {}  # cached by the number of finished runs

    # Planning and running import Hydra and the launchers, which reading a series does not need.

    @classmethod
    def draft(cls, request: Request) -> "Series":
        from trainbench.series.planning import checked_config, draft_plan

        config = checked_config(request)
        return cls(out_folder(config.out, config.benchmark.name), draft_plan(request, config))

    def prepare(self) -> None:
        from trainbench.series.planning import with_data_and_rcp

        self.draft_plan = with_data_and_rcp(self.plan)

    def trial_pool(self, *, is_submitted: bool) -> NodePool | None:
        from trainbench.series.planning import stand_in_pool

        return stand_in_pool(self.config, self.plan.sources) if is_submitted else self.pool

    def heading(self) -> str:
        from trainbench.series.planning import heading_of

        return heading_of(self.plan)

    def estimates(self) -> list[str]:
        from trainbench.series.built_model import UNKNOWN_MEMORY, as_built

        parameters = self.plan.rcp.table.model_parameters if self.plan.rcp else None
        (built,) = as_built([self.config], self.plan.sources)
        estimate = built.memory_estimate(parameters) if built else UNKNOWN_MEMORY
        lines = [estimate] if estimate else []
        return [*lines, MAY_CHOOSE] if self.plan.chooses_settings else lines

    def warnings(self) -> list[str]:
        warnings, data = list(self.plan.warnings()), self.config.benchmark.data
        # A hand-submitted script fetches the data on a compute node, which may have no internet.
        lacks_data = data and not self.plan.data and not folder_of(data).is_dir()
        if lacks_data and self.launcher.script(self.name, ""):
            warnings.append("Run `trainbench data fetch` before you submit this.")
        return warnings

    @property
    def plan(self) -> Plan:
        """The plan with any launcher settings that `resume` has changed."""
        return self.draft_plan or self._amended_plan

    @cached_property
    def _amended_plan(self) -> Plan:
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

    def amend(self, overrides: Sequence[str]) -> None:
        super().amend(overrides)
        vars(self).pop("_amended_plan", None)

    @cached_property
    def records(self) -> Records:
        return Records(self.path, self.frozen_plan, plan_digest(self.plan_file))

    @property
    def config(self) -> Config:
        return self.plan.config

    def chosen(self) -> "ChosenSettings | None":
        if not self.chosen_file.exists():
            return None
        from trainbench.series.chosen_settings import ChosenSettings

        return ChosenSettings.load(self.chosen_file)

    def config_as_run(self) -> Config:
        """The config with the faster settings that the first run chose, if it chose any."""
        chosen = self.chosen()
        return chosen.applied_to(self.config) if chosen else self.config

    def facts(self) -> dict[str, str]:
        """What the runs met or chose, and the plan cannot say. `compare` lists what differs."""
        attempts, chosen = self.attempts(), self.chosen()
        return facts_of(attempts) | shell_variables(attempts) | (chosen.facts() if chosen else {})

    @property
    def name(self) -> str:
        return self.config.benchmark.name

    @property
    def resources(self) -> Resources:
        return self.config.resources

    @property
    def datasets(self) -> list[Prepared]:
        return [self.plan.data] if self.plan.data else []

    @cached_property
    def pool(self) -> "TrainingPool":
        from trainbench.series.pool import TrainingPool

        return TrainingPool(self.config, self.plan.sources)

    @property
    def total(self) -> int:
        return len(self.plan.seeds)

    @property
    def done(self) -> int:
        return len(self.logs())

    def run_unit(self, unit: int) -> None:
        if not self.plan.chooses_settings:
            return self._attempt(unit)
        from trainbench.series.chosen_settings import fall_back

        chosen = self.chosen()
        try:
            for run in (*(chosen.repeated_runs if chosen else ()), unit):
                self._attempt(run)
        except TrainbenchError as error:
            if not fall_back(self, error):
                raise
            self.pool.close()
            self.run_unit(unit)

    def _attempt(self, unit: int) -> None:
        from trainbench.series.run_attempt import attempt_run

        (self.path / "attempts").mkdir(exist_ok=True)
        # Each run has its own lock, because each task of a job array owns one run.
        with owning(self.path / f"attempts/.lock.{unit}", self.busy_message):
            self.settle(unit)
            if unit in self.remaining():
                attempt_run(self, unit)

    def is_driven(self) -> bool:
        return super().is_driven() or any(map(is_owned, self.path.glob("attempts/.lock.*")))

    def is_begun(self) -> bool:
        return bool(self.attempts()) or any(self.path.glob("result_*.txt"))

    def activity(self) -> tuple[str, str]:
        from trainbench.series.display import Observer, current_line, overall_line

        progress = Observer(self).progress()
        return overall_line(progress), current_line(progress, self.config.benchmark.target)

    def display(self) -> Display:
        from trainbench.series.display import SeriesDisplay

        return SeriesDisplay(self)

    def resume_advice(self) -> str:
        return adapter_of(self.config).resume_advice()

    def document(self) -> Document:
        from trainbench.series.document import series_document

        return series_document(self)

    def record(self) -> Record:
        from trainbench.series.mlflow_record import series_record

        return series_record(self)

    def exit_code(self) -> int:
        return int(self.result().verdict == "invalid")

    def may_restart(self, restarts: int) -> bool:
        remaining, retries = self.remaining(), self.config.launcher.retries
        tries = max((a.number for a in self.attempts() if a.run in remaining), default=0)
        return tries <= retries and restarts < len(self.plan.seeds) * (retries + 1)

    def reopen(self) -> None:
        from trainbench.config.revision import refuse_outdated

        if isinstance(self.config.benchmark, BuiltIn) and self.remaining():
            refuse_outdated(self.config.benchmark, self.plan.sources)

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
        """Close attempts that a dead driver left open. A run that logged its end is kept."""
        attempts = self.attempts(run)
        for attempt in [] if finished(attempts) and run in self.logs() else attempts:
            if attempt.outcome != "finished" and self._log_shows_end(attempt):
                self.records.save(attempt.replace(outcome="finished"))
            elif attempt.outcome == "running":
                reason = "The driver was killed."
                self.records.save(attempt.replace(outcome="interrupted", reason=reason))
        self.records.repair(run)

    def _log_shows_end(self, attempt: Attempt) -> bool:
        log = self.attempt_log(attempt)
        stop = first(log, "run_stop")
        if attempt.outcome == "running":
            return bool(stop or first(log, ENDED_KEY))
        return bool(stop and stop.metadata.get("status") == "success")

    def logs(self) -> dict[int, Log]:
        """The logs of the finished runs, in launch order."""
        return {run: found.log for run, found in self.records.logs().items()}

    def log_paths(self) -> dict[str, Path]:
        return self.records.log_paths()

    def remaining(self) -> list[int]:
        """The runs still to do. There are none once the series is certain to be invalid."""
        logs = self.logs()
        runs = [run for run in range(len(self.plan.seeds)) if run not in logs]
        if runs and len(logs) not in self._is_lost:
            self._is_lost[len(logs)] = is_lost(self.plan, judge_series(self.plan, self._evidence()))
        return [] if runs and self._is_lost[len(logs)] else runs

    def _log_name(self, run: int) -> str:
        return self.log_file(run).name

    def _evidence(self) -> Evidence:
        logs = {self._log_name(run): log for run, log in self.logs().items()}
        attempts, abandoned = self.attempts(), dict[str, list[Log]]()
        for attempt in attempts:
            if attempt.outcome in ("failed", "interrupted"):
                abandoned.setdefault(self._log_name(attempt.run), []).append(
                    self.attempt_log(attempt)
                )
        return Evidence(logs, attempts, abandoned, list(self.records.findings()))

    def save_result(self) -> Result:
        # The tasks of an array may end together, and the older result must not land last.
        with owning(self.path / ".lock.result"):
            result = self.result()
            result.save(self.result_file)
        return result

    def result(self) -> Result:
        evidence = self._evidence()
        result = judge_series(self.plan, evidence)
        peak = peak_flops(self.config, systems_of(evidence.attempts))
        result = with_energy(with_performance(result, evidence.logs, peak), self.path)
        disturbed = monitored.findings() if (monitored := self.monitored()) else []
        choices = chosen.findings() if (chosen := self.chosen()) else []
        return result.with_findings([*throttling(result.performance), *disturbed, *choices])

    def monitored(self) -> "Monitored | None":
        """What was observed during the scored runs, if anything was."""
        logs, records = self.logs(), self.records
        latest = {one.run: one for one in finished(self.attempts()) if one.run in logs}
        attempts = sorted(latest.values(), key=lambda attempt: attempt.started)
        files = {f"run {one.run}": records.monitoring_file(one) for one in attempts}
        if not any(map(Path.exists, files.values())):
            return None
        from trainbench.disturbance.monitoring import load_all

        return load_all(files, {f"run {run}": log for run, log in logs.items()})


def peak_flops(config: Config, systems: Iterable[System]) -> float | None:
    """The peak FLOP/s of all ranks. The built-in figures apply only to 16-bit precisions."""
    if config.launcher.peak_tflops:
        return 1e12 * config.launcher.peak_tflops * config.ranks
    gpus = {system.hardware.get("gpu", "") for system in systems}
    if len(gpus) != 1 or config.benchmark.precision in (None, "fp32"):
        return None
    peak = None if MIXED in (gpu := gpus.pop()) else peak_flops_of(gpu)
    return peak * config.ranks if peak else None
