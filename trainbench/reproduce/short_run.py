"""A short run: the start of one run of a benchmark that reproduces a published result.

short_plan.json           frozen before the run
attempts/0.TRY/           output.log and mllog.txt
attempt.json              the record of the attempt that got far enough
short.json                derived from the above
"""

import dataclasses
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import Field, FiniteFloat, PositiveInt

from trainbench.config.benchmark import Wrapped
from trainbench.config.published import Published
from trainbench.core.command_line import given, without
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.files import expanded, out_folder
from trainbench.core.models import Frozen
from trainbench.health.result import Acceptance, read_acceptance
from trainbench.jobs.job import Job
from trainbench.jobs.plan import Request
from trainbench.report.document import Document
from trainbench.report.text import plural
from trainbench.reproduce.pace import is_in_doubt, stretches_of
from trainbench.reproduce.projection import AcceptanceSummary, Projection, project
from trainbench.rules.mllog import Event, Log, parse_line, read_log
from trainbench.series.attempt import Attempt
from trainbench.series.plan import Plan, code_digest, draw_seeds
from trainbench.series.pool import TrainingPool
from trainbench.series.published_settings import changed_settings, other_work_message
from trainbench.series.recorder import Recorder
from trainbench.tracking.record import Record, findings_tag

DEFAULT_SHARE = 0.2  # of the published runs' samples
EXTRA_EVALUATIONS = 3


class ShortKeys(Frozen):
    evaluations: PositiveInt | None = None
    minutes: Annotated[FiniteFloat, Field(gt=0)] | None = None
    acceptance: Path | None = None


class ShortPlan(Plan):
    newest_format = 1
    format: int = 1
    evaluations: int | None  # the run stops at this many, or after `minutes`, whichever is first
    minutes: float | None
    extra_evaluations: int = 0  # it may go on for this many while its pace or quality is in doubt
    acceptance: AcceptanceSummary | None

    @property
    def benchmark(self) -> Wrapped:
        assert isinstance(self.config.benchmark, Wrapped)
        return self.config.benchmark

    @property
    def published(self) -> Published:
        assert self.benchmark.published
        return self.benchmark.published


class ShortRecorder(Recorder):
    def __init__(self, folder: Path, plan: ShortPlan) -> None:
        super().__init__(folder)
        self._plan = plan
        self._events: list[Event] = []  # run_start and the evaluations
        self._count, self._is_in_doubt = 0, False

    def log(self, line: bytes) -> None:
        super().log(line)
        is_wanted = b"eval_accuracy" in line or b"run_start" in line
        if is_wanted and (event := parse_line(line.partition(b"\n")[0])):
            self._events.append(event)
            if stretches := stretches_of(Log(self._events), self._plan.published):
                self._count, self._is_in_doubt = len(stretches), is_in_doubt(stretches)

    def has_enough(self) -> bool:
        """Without one evaluation there is nothing to compare, however long that takes."""
        plan = self._plan
        if not (self._count and self.started_at):
            return False
        is_late = plan.minutes and time.monotonic() - self.started_at > 60 * plan.minutes
        extra = plan.extra_evaluations if self._is_in_doubt else 0
        return bool(is_late or (plan.evaluations and self._count >= plan.evaluations + extra))


class ShortRun(Job[ShortPlan]):
    kind, unit = "short-run", "run"
    plan_name, plan_type = "short_plan.json", ShortPlan
    own_files = ("short.json", "attempt.json", "attempts")

    @classmethod
    def draft(cls, request: Request) -> "ShortRun":
        from trainbench.config.compose import validated  # Hydra is slow to import
        from trainbench.series.planning import checked_config, with_job_defaults

        names = list(ShortKeys.model_fields)
        keys = validated(ShortKeys, {name: given(request.overrides, name) for name in names})
        others = without(request.overrides, *names)
        config = checked_config(dataclasses.replace(request, overrides=others))
        benchmark = config.benchmark
        if not (isinstance(benchmark, Wrapped) and benchmark.published):
            raise BadInput(
                f"{benchmark.name} has no published result to compare with. Use a benchmark that "
                "`trainbench reproduce` wrote, or `trainbench bench` for a built-in one."
            )
        if config.runs:
            raise BadInput("A short run is one run. Drop runs=, and set evaluations= or minutes=.")
        folder = out_folder(config.out, f"{benchmark.name}-short")
        default = None if keys.minutes else default_evaluations(benchmark.published)
        plan = ShortPlan(
            config=with_job_defaults(config, runs=1),
            seeds=draw_seeds(1, config.seed),
            code_digest=code_digest(),
            sources=request.sources,
            evaluations=keys.evaluations or default,
            minutes=keys.minutes,
            extra_evaluations=0 if keys.evaluations or keys.minutes else EXTRA_EVALUATIONS,
            acceptance=_acceptance(keys.acceptance, folder.parent),
            **request.origin(tracking=config.tracking),
        )
        return cls(folder, plan)

    def heading(self) -> str:
        plan, resources = self.plan, self.resources
        limits = [plural(plan.evaluations, "evaluation")] if plan.evaluations else []
        limits += [f"{plan.minutes:g} min"] if plan.minutes else []
        heading = (
            f"{plan.benchmark.name}: a short run of {' or '.join(limits)} on {resources.nodes} x "
            f"{resources.local_ranks} ranks, against {plan.published.name}"
        )
        other_work = other_work_message(changed_settings(plan.config))
        return (
            f"{heading}\n{other_work} The run will not count as healthy." if other_work else heading
        )

    @cached_property
    def pool(self) -> TrainingPool:
        return TrainingPool(self.amendment().applied_to(self.plan.config), self.plan.sources)

    @property
    def total(self) -> int:
        return 1

    def remaining(self) -> list[int]:
        return [] if (self.path / "attempt.json").exists() else [0]

    def run_unit(self, unit: int) -> None:
        from trainbench.series.run_attempt import timed_run

        pool = self.pool
        pool.survey_again()
        attempt = Attempt(
            run=0,
            number=1 + len(list(self.path.glob("attempts/0.*"))),
            outcome="finished",
            hosts=pool.nodes().hosts(),
            details=pool.surveys()[0].details,
        )
        (folder := self.path / "attempts" / attempt.name).mkdir(parents=True)
        with ShortRecorder(folder, self.plan) as recorder:
            try:
                timed_run(self.plan, 0, pool, recorder, folder / "monitoring.json")
            except InfrastructureError:
                if not recorder.has_enough():  # a later fault takes nothing from the measurement
                    raise
        attempt.replace(system=pool.system()).save(self.path / "attempt.json")

    def is_begun(self) -> bool:
        return (self.path / "attempts").exists()

    def result(self) -> Projection:
        attempt, plan = Attempt.load(self.path / "attempt.json"), self.plan
        log = read_log(self.path / "attempts" / attempt.name / "mllog.txt")
        return project(plan.config, log, attempt, plan.acceptance)

    def save_result(self) -> Projection:
        result = self.result()
        result.save(self.path / "short.json")
        return result

    def document(self) -> Document:
        return self.result().document()

    def record(self) -> Record:
        result, plan = self.result(), self.plan
        return Record(
            plan.id,
            self.path.name,
            plan.config.experiment,
            self.path,
            parameters={"benchmark": result.benchmark, "published": result.published},
            tags={
                "kind": self.kind,
                "verdict": result.verdict,
                "slowdown": result.slowdown,
                "findings": findings_tag(result.findings),
            },
            metrics={"projected_score_seconds": result.projected_score_seconds},
            texts={"short.json": result.model_dump_json(indent=2)},
        )


def default_evaluations(published: Published) -> int:
    """As many as the published runs make in their first fifth, and at least one."""
    limit = DEFAULT_SHARE * published.samples
    return max(sum(samples <= limit for samples, *_ in published.evaluations), 1)


def _acceptance(stated: Path | None, results: Path) -> AcceptanceSummary | None:
    """The acceptance in the stated folder, or else the newest one among the other results."""
    found = {}
    if stated:
        found[expanded(stated).absolute()] = read_acceptance(expanded(stated))
    else:
        for file in results.glob(f"*/{Acceptance.file_name}"):
            with suppress(BadInput, OSError):  # a file that nobody asked for must not stop the job
                found[file.parent] = read_acceptance(file.parent)
    if not found:
        return None
    folder = max(found, key=lambda folder: found[folder].created)
    fields = found[folder].model_dump(include=set(AcceptanceSummary.model_fields))
    return AcceptanceSummary(folder=folder, **fields)
