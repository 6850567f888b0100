"""An inference benchmark as a job, and a sweep of several as a group of them."""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from trainbench.config.inference import Inference
from trainbench.config.launcher import Resources
from trainbench.core.errors import BadInput, TrainbenchError
from trainbench.core.files import out_folder
from trainbench.core.findings import Finding, error, warning
from trainbench.core.models import Stored
from trainbench.inference.loadgen.logs import DETAIL, SUMMARY
from trainbench.inference.result import (
    ANSWERS,
    PLAN,
    PLOT,
    RESULT,
    SERVER_LOG,
    SERVICES,
    SYSTEM_LOG,
    TESTS,
    InferenceResult,
    load_result,
)
from trainbench.jobs.group import Group
from trainbench.jobs.job import Job
from trainbench.jobs.plan import Origin, Request
from trainbench.launch.launcher import launcher_of
from trainbench.report.document import Document
from trainbench.report.live import Display
from trainbench.tracking.record import Record

if TYPE_CHECKING:
    from trainbench.inference.pool import InferencePool
    from trainbench.inference.procedure import Procedure

ATTEMPT_FILES = (TESTS, PLOT, RESULT, ANSWERS, SERVICES, SUMMARY, DETAIL, SERVER_LOG, SYSTEM_LOG)
UNFINISHED_RESULT = "unfinished.json"  # renamed, so that `rank` and `compare` skip it


class Plan(Origin):
    newest_format: ClassVar[int] = 2
    format: int = 2
    config: Inference
    sources: dict[str, str]  # the user's Python files
    resources: Resources | None = None  # absent in format 1
    # What keeps it out of the closed division. Format 1 had no official benchmarks.
    departures: Sequence[str] = ("it is none of the official presets",)


class InferenceJob(Job[Plan]):
    """The whole benchmark is one unit, because its tests must all meet one running system."""

    kind, unit, command, total = "inference", "benchmark", "infer", 1
    plan_name, plan_type = PLAN, Plan
    own_files = (*ATTEMPT_FILES, "attempts")

    @classmethod
    def draft(cls, request: Request) -> "InferenceJob | InferenceSweep":
        """One benchmark or, if the overrides have lists, a sweep over their combinations."""
        from trainbench.config.compose import compose_inference
        from trainbench.config.overrides import axes_of
        from trainbench.inference.division import checked_departures

        if not all(map(importlib.util.find_spec, ("mlperf_loadgen", "aiohttp"))):
            raise BadInput("LoadGen is not installed. In the checkout, run: pip install '.[infer]'")
        # Rankings and price lists use the name too, so here it is a key of the config.
        name = [f"name={request.labels.name}"] if request.labels.name else []
        request = replace(request, labels=request.labels.replace(name=None))
        axes = axes_of([*request.overrides, *name], "infer")
        if axes.options:
            raise BadInput(f"Write {next(iter(axes.options))} without `infer.` before it.")
        jobs, out = [], None
        for number, values in enumerate(axes.points(), start=1):
            config = compose_inference(axes.overrides(values), request.config_dirs)
            folder = out = out or out_folder(config.out, "infer")
            if values:
                config = config.replace(name=varied_name(config.name, values))
                folder /= f"{number}-" + re.sub(r"[^\w.=-]+", "-", config.name)[:100]
            origin = request.origin(tracking=config.tracking) | {
                "overrides": axes.overrides(values)
            }
            plan = Plan(
                config=config,
                sources=request.sources,
                departures=checked_departures(config),
                resources=nodes_for(config, ask=not request.dry_run),
                **origin,
            )
            jobs.append(cls(folder, plan))
            jobs[-1].check_unused()
            jobs[-1].new_procedure()  # reads the user's files, so bad ones are refused at once
        if not axes.values:
            return jobs[0]
        assert out
        return InferenceSweep(out, SweepPlan(members=[job.path.name for job in jobs]), jobs)

    @property
    def store(self) -> str | None:
        from trainbench.tracking.store import store_uri

        return self.plan.store or (store_uri() if self.plan.config.tracking else None)

    def heading(self) -> str:
        return f"{self.plan.config.name}, {self.plan.config.scenario}"

    @property
    def resources(self) -> Resources:
        planned = self.plan.resources or nodes_for(self.plan.config, ask=False)
        return self.amendment().applied_to(planned)

    @cached_property
    def pool(self) -> "InferencePool":
        from trainbench.inference.pool import InferencePool

        return InferencePool(self.resources, self.plan.sources, [self.plan.config], self.path)

    def new_procedure(self) -> "Procedure":
        from trainbench.inference.procedure import Procedure

        return Procedure(self)

    def remaining(self) -> list[int]:
        return [] if self.has_result() and not _why_unfinished(self.result()) else [0]

    def run_unit(self, unit: int) -> None:
        procedure = self.new_procedure()
        procedure.check_files(self._finished_in_sweep())
        self._set_attempt_aside()
        (self.path / TESTS).mkdir()
        retries = list(self._retry_findings())

        try:
            with self.pool.between_hooks():
                procedure.run(self.pool)
                self._save(procedure.result(), retries)
        except TrainbenchError as failure:
            if self.has_result():
                message = f"After the benchmark had finished: {failure}"
                self._save(self.result(), [warning("after_run", message)])
            elif procedure.has_begun or not isinstance(failure, BadInput):
                self._save(procedure.result(failure), retries)
            raise

    def _finished_in_sweep(self) -> list[InferenceResult]:
        sweep = InferenceSweep(self.path.parent)
        is_member = sweep.plan_file.exists() and self.path.name in sweep.member_names()
        return sweep.result().results if is_member else []

    def _save(self, result: InferenceResult, more: list[Finding]) -> None:
        result.replace(findings=[*result.findings, *more]).save(self.path / RESULT)

    def unit_name(self, unit: int) -> str:
        return "The benchmark"

    def reopen(self) -> None:
        if self.remaining():
            self._set_attempt_aside()

    def _set_attempt_aside(self) -> None:
        """Move the files of an attempt that did not finish to `attempts/N`."""
        if files := [self.path / name for name in ATTEMPT_FILES if (self.path / name).exists()]:
            aside = self.path / "attempts" / str(len(self._earlier_attempts()) + 1)
            aside.mkdir(parents=True, exist_ok=True)
            (aside / "attempt.txt").write_text(self._reason_for_retry() + "\n")
            for file in files:
                file.rename(aside / (UNFINISHED_RESULT if file.name == RESULT else file.name))

    def _reason_for_retry(self) -> str:
        return _why_unfinished(self.result()) if self.has_result() else "The driver was killed."

    def _earlier_attempts(self) -> list[Path]:
        return sorted(self.path.glob("attempts/*/attempt.txt"), key=lambda p: int(p.parent.name))

    def _retry_findings(self) -> Iterator[Finding]:
        """A system that broke down under load must not look as if it had never failed."""
        for file in self._earlier_attempts():
            reason = " ".join(file.read_text().split())
            yield warning("retry", f"Attempt {file.parent.name} did not finish. {reason}")

    def activity(self) -> tuple[str, str]:
        tests = sorted(test.name for test in self.path.glob(f"{TESTS}/*"))
        return f"{len(tests)} tests done", f"the last was {tests[-1]}" if tests else ""

    def display(self) -> Display:
        return DriverLog(self)

    def has_result(self) -> bool:
        return (self.path / RESULT).exists()

    def is_begun(self) -> bool:
        return self.has_result() or (self.path / "attempts").exists()

    def result(self) -> InferenceResult:
        return load_result(self.path)

    def save_result(self) -> InferenceResult:
        """`run_unit` has already saved it."""
        return self.result()

    def finish(self) -> None:
        _plot([self.result()], self.path)

    def document(self) -> Document:
        from trainbench.inference.document import inference_document

        return inference_document(self.result(), self.plan)

    def record(self) -> Record:
        from trainbench.inference.mlflow_record import inference_record

        return inference_record(self.path)

    def exit_code(self) -> int:
        return int(self.result().verdict == "invalid")


class DriverLog(Display):
    """Relays the line that a submitted driver prints for each test."""

    def __init__(self, job: Job[Any]) -> None:
        super().__init__()
        self._job, self._offset = job, 0
        if job.driver_log.exists() and job.is_begun():  # leave out what earlier drivers printed
            self._offset = job.driver_log.stat().st_size

    def refresh(self) -> None:
        if not (self._job.submission_file.exists() and self._job.driver_log.exists()):
            return
        new = self._job.driver_log.read_bytes()[self._offset :].rpartition(b"\n")[0]
        if new and self._job.remaining():  # then the driver prints the result, as we do
            self._offset += len(new) + 1
            for line in new.decode(errors="replace").split("\n"):
                self._say(line)


class SweepPlan(Stored):
    members: list[str] = Field(min_length=1)


class SweepResult(Stored):
    results: list[InferenceResult]


class InferenceSweep(Group[SweepPlan, InferenceJob]):
    kind, unit, command = "sweep", "benchmark", "infer"
    plan_name, plan_type, member_type = "sweep.json", SweepPlan, InferenceJob
    own_files = ()

    def member_names(self) -> list[str]:
        return self.plan.members

    def result(self) -> SweepResult:
        finished = [member for member in self.existing_members() if not member.remaining()]
        return SweepResult(results=[member.result() for member in finished])

    def save_result(self) -> SweepResult:
        """Each benchmark has its own `result.json`, and the sweep needs no other."""
        return self.result()

    def finish(self) -> None:
        results, problem = self._ranking()
        if not problem:
            _plot(results, self.path)

    def _ranking(self) -> tuple[list[InferenceResult], str | None]:
        """The finished results, cheapest first, or else the reason why they cannot be ranked."""
        from trainbench.inference.analysis.cost import ranked

        results = self.result().results
        try:
            return (ranked(results), None) if results else ([], "No benchmark has finished.")
        except BadInput as problem:
            return results, str(problem)

    def document(self) -> Document:
        from trainbench.inference.document import ranking_document

        results, problem = self._ranking()
        findings = [warning("not_ranked", problem)] if problem else []
        for index in self.remaining():
            stop, name = self.members[index].last_stop(), self.members[index].path.name
            findings.append(
                error("unfinished", stop.message if stop else "It has not finished.", name)
            )
        ranking = ranking_document(results, comparable=not problem)
        if self.remaining():
            score = f"{self.progress()} finished"
            ranking = replace(ranking, verdict="unfinished", tone=None, score=score)
        return replace(ranking, findings=[*ranking.findings, *findings])


def varied_name(name: str, values: dict[str, str]) -> str:
    """The name of one combination of the axes' values, as in "llama max_batch=8"."""
    varied = [f"{key.rpartition('.')[2]}={values[key]}" for key in values if key != "system"]
    return " ".join([name, *varied])[:200]


def nodes_for(config: Inference, *, ask: bool) -> Resources:
    """One node, and a second one for LoadGen if trainbench serves the system remotely."""
    resources = Resources(launcher=config.launcher, device=config.device)
    launcher = launcher_of(resources)
    system = config.system
    if config.remote and not launcher.is_local and (system.serve or not system.is_server):
        if (
            system.serve
            and not system.options.get("url")
            and "{host}" not in " ".join(system.serve)
        ):
            raise BadInput("To be reached from LoadGen's node, system.serve must listen on {host}.")
        resources = resources.replace(nodes=2)
    gpus = launcher.count_gpus(ask=ask)
    if config.device == "cuda" and not gpus and launcher.is_local:
        raise BadInput("device is cuda, and this machine has no GPU that torch can use.")
    if config.device == "cpu" or (config.device == "auto" and not gpus):
        return resources.replace(procs_per_node=1).placed(gpus=0)
    return resources.replace(device="cuda", procs_per_node=max(gpus, 1))


def _why_unfinished(result: InferenceResult) -> str:
    return next(
        (finding.message for finding in result.findings if finding.code == "unfinished"), ""
    )


def _plot(results: list[InferenceResult], folder: Path) -> None:
    from trainbench.inference.document import has_curve, plot_latency

    if curves := list(filter(has_curve, results)):
        plot_latency(curves, folder / PLOT)
