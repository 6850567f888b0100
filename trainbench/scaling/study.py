"""A study on disk. Its state is whatever these files say.

study.json                frozen before the first point
points/N/point.json       the network's figures and the profile
points/N/series/          the point's series, if the study trains to the target
net.json or scale.json    derived from the above
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from trainbench.config.schema import Config
from trainbench.core.models import Stored
from trainbench.data.cache import Prepared
from trainbench.jobs.job import Job
from trainbench.network.result import NetResult, net_result
from trainbench.scaling.plan import Outcome, StudyPlan
from trainbench.scaling.result import ScaleResult, from_study, scale_result
from trainbench.series.job import Series
from trainbench.series.plan import Plan

RESULTS = ["net.json", "net.csv", "scale.json", "scale.csv", "predictions.csv", "plots"]


class Study(Job):
    plan_name = "study.json"
    own_files: ClassVar = ["points", *RESULTS]

    @cached_property
    def plan(self) -> StudyPlan:
        """With the launcher settings that `resume` has changed."""
        plan, changed = StudyPlan.load(self.plan_file), self.amendment().applied_to
        return plan.replace(points=[one.replace(config=changed(one.config)) for one in plan.points])

    @property
    def config(self) -> Config:
        return enclosing([point.config for point in self.plan.points])

    @property
    def datasets(self) -> list[Prepared]:
        return list({one.data.folder: one.data for one in self.plan.points if one.data}.values())

    def create(self, plan: Stored, series: Sequence[Plan] = ()) -> None:
        super().create(plan)
        for point, planned in enumerate(series):
            self.series(point).create(planned)

    def series(self, point: int) -> Series:
        return Series(self.path / "points" / str(point) / "series")

    def all_series(self) -> list[Series]:
        return [self.series(point) for point in range(len(self.plan.points) * self.plan.has_series)]

    def outcome(self, point: int) -> Outcome:
        path = self.series(point).path.with_name("point.json")
        return Outcome.load(path) if path.exists() else Outcome()

    def outcomes(self) -> list[Outcome]:
        return [self.outcome(point) for point in range(len(self.plan.points))]

    def note(self, point: int, **changes: object) -> None:
        path = self.series(point).path.with_name("point.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.outcome(point).replace(**changes).save(path)

    def remaining(self) -> list[int]:
        """The largest first, so that its agents can serve the smaller ones."""
        todo = [i for i, one in enumerate(self.outcomes()) if not (one.done or one.failure)]
        return sorted(todo, key=lambda point: -self.plan.points[point].config.nodes)

    def reopen(self) -> None:
        for point, outcome in enumerate(self.outcomes()):
            if outcome.failure:
                self.note(point, failure=None, starts=0)

    def progress(self) -> str:
        return f"{sum(one.done for one in self.outcomes())} of {len(self.plan.points)} points"

    def is_begun(self) -> bool:
        return any(self.path.glob("points/*/point.json"))

    def has_result(self) -> bool:
        return self.is_begun()

    def may_restart(self, restarts: int) -> bool:
        if not (remaining := self.remaining()):
            return False
        outcome, retries = self.outcome(remaining[0]), self.config.launcher.retries
        if self.plan.has_series and self.series(remaining[0]).is_begun():
            series = self.series(remaining[0])
            return outcome.starts <= (retries + 1) * len(series.plan.seeds) and series.may_restart(
                0
            )
        return outcome.starts <= retries

    def recover(self) -> None:
        for series in self.all_series():
            series.recover()
            if series.has_result():
                series.save_result()

    def amend(self, overrides: Sequence[str]) -> None:
        super().amend(overrides)
        for series in self.all_series():
            series.amend(overrides)

    def result(self) -> NetResult | ScaleResult:
        plan, outcomes = self.plan, self.outcomes()
        if plan.scale:
            points, standing = from_study(plan, outcomes, self.all_series())
            return scale_result(plan, plan.scale, points, standing)
        return net_result(plan, outcomes)

    def save_result(self) -> NetResult | ScaleResult:
        result = self.result()
        result.save(self.path / result.file_name)
        return result


def stored_result(path: Path) -> NetResult | ScaleResult | None:
    """Also of a folder that `--from` wrote, which has no plan."""
    kinds = (kind for kind in (NetResult, ScaleResult) if (path / kind.file_name).is_file())
    return next((kind.load(path / kind.file_name) for kind in kinds), None)


def enclosing(configs: Sequence[Config]) -> Config:
    """Of an allocation that every one of them fits into."""
    widest = max(configs, key=lambda config: config.local_ranks)
    return widest.replace(nodes=max(config.nodes for config in configs))
