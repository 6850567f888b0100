"""A study: a network sweep (`net`) or a scaling study (`scale`), with one point per unit.

study.json                the plan, frozen before the first point
points/N/point.json       the point's network measurements and profile
points/N/trace.json.gz    a trace of the point's slowest rank, if it was profiled
points/N/series/          the point's series, if the study trains to the target
net.json or scale.json    the result, derived from the above
"""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from trainbench.config.launcher import Local, Resources
from trainbench.core.errors import BadInput, TrainbenchError
from trainbench.data.cache import Prepared
from trainbench.jobs.job import Job
from trainbench.jobs.plan import Request
from trainbench.launch.pool import NodePool
from trainbench.network.result import NetResult, net_result
from trainbench.network.spec import COLLECTIVES_MODULE
from trainbench.report.document import Document
from trainbench.report.live import Display
from trainbench.scaling.plan import Failure, Outcome, StudyPlan, allocation_for
from trainbench.scaling.result import ScaleResult, from_study, scale_result, with_forecasts
from trainbench.series.job import Series
from trainbench.series.plan import Plan
from trainbench.series.pool import TrainingPool
from trainbench.tracking.record import Record

RESULTS = ["net.json", "net.csv", "scale.json", "scale.csv", "predictions.csv", "plots"]

PlanT = TypeVar("PlanT", StudyPlan, NetResult, ScaleResult)


class StudyFolder(Job[PlanT]):
    """Shows and stores the result of a study, whether it was measured or read with `--from`."""

    kind, unit = "study", "point"  # the nouns that messages use
    own_files = ("points", *RESULTS)

    @abstractmethod
    def result(self) -> NetResult | ScaleResult: ...

    def all_series(self) -> list[Series]:
        return []

    def save_result(self) -> NetResult | ScaleResult:
        result = self.result()
        result.save(self.path / result.file_name)
        return result

    def finish(self) -> None:
        from trainbench.scaling.document import write_files

        write_files(self.save_result(), self.path)

    def document(self) -> Document:
        from trainbench.scaling.document import study_document

        return study_document(self.result())

    def record(self) -> Record:
        from trainbench.scaling.mlflow_record import study_record

        by_point = enumerate(self.all_series())
        records = {point: series.record() for point, series in by_point if series.has_result()}
        return study_record(self.path, self.result(), records)

    def exit_code(self) -> int:
        return self.result().exit_code


class Study(StudyFolder[StudyPlan]):
    plan_name, plan_type = "study.json", StudyPlan

    def __init__(self, path: Path, draft: StudyPlan | None = None) -> None:
        super().__init__(path, draft)
        self._series_drafts: list[Plan] = []
        self._final_result: NetResult | ScaleResult | None = None

    @classmethod
    def draft(cls, request: Request) -> "Study":
        from trainbench.scaling.planning import draft_study

        return cls(*draft_study(request))

    def prepare(self) -> None:
        from trainbench.scaling.planning import with_data_and_rcps

        if self.plan.scale:
            self.draft_plan, series = with_data_and_rcps(self.plan)
            self._series_drafts = series if self.plan.has_series else []

    def trial_pool(self, *, is_submitted: bool) -> NodePool | None:
        from trainbench.series.planning import stand_in_pool

        if not (is_submitted and self.plan.scale):
            return None
        return stand_in_pool(self.plan.points[0].training, self.plan.sources)

    def create(self) -> Self:
        super().create()
        for point, draft in enumerate(self._series_drafts):
            Series(self.series(point).path, draft).create()
        return self

    @property
    def command(self) -> str:
        return "scale" if self.plan.scale else "net"

    @property
    def name(self) -> str:
        return self.plan.points[0].training.benchmark.name if self.plan.scale else "net"

    def heading(self) -> str:
        from trainbench.scaling.planning import heading_of

        return heading_of(self.plan)

    def warnings(self) -> list[str]:
        return [text for draft in self._series_drafts for text in draft.warnings()]

    def resolved_configs(self) -> list[dict[str, object]]:
        return []  # there may be a thousand, so the heading lists the points instead

    def resources_of(self, point: int) -> Resources:
        return self.amendment().applied_to(self.plan.points[point].config)

    @property
    def resources(self) -> Resources:
        return self.amendment().applied_to(allocation_for(self.plan.points))

    @property
    def datasets(self) -> list[Prepared]:
        return list(
            {point.data.folder: point.data for point in self.plan.points if point.data}.values()
        )

    @cached_property
    def pool(self) -> NodePool:
        if self.plan.scale:
            return TrainingPool(self.plan.points[0].training, self.plan.sources)
        return NodePool(self.resources, self.plan.sources, [COLLECTIVES_MODULE])

    def series(self, point: int) -> Series:
        return Series(self.point_folder(point) / "series")

    def all_series(self) -> list[Series]:
        return [self.series(point) for point in range(self.total)] if self.plan.has_series else []

    def outcome(self, point: int) -> Outcome:
        path = self._point_file(point)
        return Outcome.load(path) if path.exists() else Outcome()

    def outcomes(self) -> list[Outcome]:
        return [self.outcome(point) for point in range(self.total)]

    def update(self, point: int, **changes: object) -> None:
        self._point_file(point).parent.mkdir(parents=True, exist_ok=True)
        self.outcome(point).replace(**changes).save(self._point_file(point))
        self._final_result = None

    def point_folder(self, point: int) -> Path:
        return self.path / "points" / str(point)

    def _point_file(self, point: int) -> Path:
        return self.point_folder(point) / "point.json"

    @property
    def total(self) -> int:
        return len(self.plan.points)

    def remaining(self) -> list[int]:
        """The largest point comes first, so that its agents can serve the smaller ones."""
        todo = [
            i for i, outcome in enumerate(self.outcomes()) if not (outcome.done or outcome.failure)
        ]
        return sorted(todo, key=lambda point: -self.plan.points[point].config.nodes)

    def run_unit(self, unit: int) -> None:
        from trainbench.scaling.measure import measure_point

        self.pool.switch_to(self.resources_of(unit))
        self.update(unit, starts=self.outcome(unit).starts + 1)
        measure_point(self, unit)
        self.update(unit, done=True)

    def unit_name(self, unit: int) -> str:
        return "The point"  # messages about a point already start with its name

    def unit_failed(self, unit: int, error: TrainbenchError) -> None:
        self.update(unit, failure=Failure(message=str(error), exit_code=error.exit_code))

    def reopen(self) -> None:
        for point, outcome in enumerate(self.outcomes()):
            if outcome.failure:
                self.update(point, failure=None, starts=0)

    def recover(self) -> None:
        for series in self.all_series():
            series.recover()
            if series.has_result():
                series.save_result()

    def may_restart(self, restarts: int) -> bool:
        if not (remaining := self.remaining()):
            return False
        starts, retries = self.outcome(remaining[0]).starts, self.resources.launcher.retries
        series = self.series(remaining[0])
        if self.plan.has_series and series.is_begun():
            return starts <= (retries + 1) * series.total and series.may_restart(0)
        return starts <= retries

    def amend(self, overrides: Sequence[str]) -> None:
        super().amend(overrides)
        for series in self.all_series():
            series.amend(overrides)

    @property
    def done(self) -> int:
        return sum(outcome.done for outcome in self.outcomes())

    def activity(self) -> tuple[str, str]:
        from trainbench.scaling.display import current_activity

        return f"{self.progress()} done", current_activity(self)

    def display(self) -> Display:
        from trainbench.scaling.display import StudyDisplay

        return StudyDisplay(self)

    def has_result(self) -> bool:
        return any(self.path.glob("points/*/point.json"))

    def result(self) -> NetResult | ScaleResult:
        if self._final_result:
            return self._final_result
        result = self.measured()
        if isinstance(result, ScaleResult):
            stored = None
            with suppress(OSError, BadInput):
                stored = ScaleResult.load(self.path / ScaleResult.file_name)
            result = with_forecasts(result, stored)
        if result.complete:
            self._final_result = result
        return result

    def measured(self) -> NetResult | ScaleResult:
        """The result without its forecasts."""
        outcomes, amendment = self.outcomes(), self.amendment()
        points = [
            point.replace(config=amendment.applied_to(point.config)) for point in self.plan.points
        ]
        plan = self.plan.replace(points=points)
        if plan.scale:
            return scale_result(plan, plan.scale, *from_study(plan, outcomes, self.all_series()))
        return net_result(plan, outcomes)


class DerivedStudy(StudyFolder[PlanT]):
    """The result of `--from`, which measures nothing. Its result file also serves as its plan."""

    total = 0

    @property
    def resources(self) -> Resources:
        return Resources(launcher=Local(kind="local"))

    def heading(self) -> str:
        return ""

    def remaining(self) -> list[int]:
        return []

    def run_unit(self, unit: int) -> None:
        raise AssertionError("A derived study has no units.")

    def has_result(self) -> bool:
        return True

    def result(self) -> NetResult | ScaleResult:
        assert not isinstance(self.plan, StudyPlan)
        return self.plan


class ImportedNet(DerivedStudy[NetResult]):
    plan_name, plan_type = NetResult.file_name, NetResult


class ImportedScale(DerivedStudy[ScaleResult]):
    plan_name, plan_type = ScaleResult.file_name, ScaleResult
