"""The `bench` job. Each unit is one launch of a point or, with `tune=true`, a point's search.

bench_plan.json        the plan, frozen before the first launch
points/N.json          what has been measured at a point
monitoring/N.K.json    the ranks' step times and the nodes' load in launch K of that point
bench.json             the result, derived from the above, and bench.csv
"""

from functools import cached_property
from pathlib import Path

from trainbench.config.launcher import Resources
from trainbench.config.schema import Config
from trainbench.core.errors import TrainbenchError
from trainbench.core.files import write_atomically
from trainbench.disturbance.monitoring import Monitored, load_all
from trainbench.jobs.job import Job
from trainbench.jobs.plan import Request
from trainbench.report.document import Document
from trainbench.report.live import Display
from trainbench.scaling.bench.launching import launch_once, without_rules
from trainbench.scaling.bench.plan import BenchPlan, Measurement, Measurements, with_settings
from trainbench.scaling.bench.result import BenchResult, bench_result
from trainbench.scaling.bench.search import Settings
from trainbench.scaling.bench.spec import LaunchSpec
from trainbench.scaling.bench.tuning import space_of, tune
from trainbench.scaling.plan import Failure, allocation_for
from trainbench.series.pool import TrainingPool
from trainbench.tracking.record import Record

CSV_FILE = "bench.csv"


class Bench(Job[BenchPlan]):
    kind, unit = "bench", "measurement"
    plan_name, plan_type = "bench_plan.json", BenchPlan
    own_files = ("points", "monitoring", BenchResult.file_name, CSV_FILE)
    _trial_pool: TrainingPool | None = None

    @classmethod
    def draft(cls, request: Request) -> "Bench":
        from trainbench.scaling.bench.planning import draft_bench

        return cls(*draft_bench(request))

    def trial_pool(self, *, is_submitted: bool) -> TrainingPool | None:
        from trainbench.series.planning import stand_in_pool

        first = without_rules(self.plan.points[0].training)
        self._trial_pool = stand_in_pool(first, self.plan.sources) if is_submitted else self.pool
        return self._trial_pool

    def prepare(self) -> None:
        from trainbench.scaling.bench.planning import prepared

        has_real_nodes = self._trial_pool is self.pool
        self.draft_plan = prepared(self.plan, self._trial_pool, has_real_nodes=has_real_nodes)

    @property
    def name(self) -> str:
        return f"bench-{self.plan.points[0].training.benchmark.name}"

    def heading(self) -> str:
        from trainbench.scaling.bench.planning import heading_of

        return heading_of(self.plan)

    def estimates(self) -> list[str]:
        from trainbench.scaling.bench.planning import checked_estimates

        return checked_estimates(self.plan)

    def resolved_configs(self) -> list[dict[str, object]]:
        first, *others = self.plan.points  # the heading lists them if there are several
        return [] if others else [first.config.model_dump(mode="json")]

    @property
    def resources(self) -> Resources:
        return self.amendment().applied_to(allocation_for(self.plan.points))

    @cached_property
    def pool(self) -> TrainingPool:
        largest = min(range(len(self.plan.points)), key=self._sort_keys.__getitem__)
        return TrainingPool(without_rules(self._config(largest)), self.plan.sources)

    def _config(self, point: int, settings: Settings | None = None) -> Config:
        config = self.amendment().applied_to(self.plan.points[point].training)
        return with_settings(config, settings) if settings else config

    # The work

    def point_file(self, point: int) -> Path:
        return self.path / "points" / f"{point}.json"

    def monitoring_file(self, point: int, repeat: int) -> Path:
        return self.path / "monitoring" / f"{point}.{repeat}.json"

    def measurements(self, point: int) -> Measurements:
        path = self.point_file(point)
        return Measurements.load(path) if path.exists() else Measurements()

    def _update(self, point: int, **changes: object) -> None:
        self.point_file(point).parent.mkdir(exist_ok=True)
        self.measurements(point).replace(**changes).save(self.point_file(point))

    @property
    def _units_per_point(self) -> int:
        return self.plan.procedure.tune + self.plan.procedure.repeats

    @property
    def total(self) -> int:
        return len(self.plan.points) * self._units_per_point

    @cached_property
    def _sort_keys(self) -> list[tuple[int, int]]:
        """A sort key for each point, with the most nodes first. Equal keys can share agents."""
        resources = [point.config.resources for point in self.plan.points]
        return [(-one.nodes, resources.index(one)) for one in resources]

    def _units_done(self, point: int) -> int:
        found = self.measurements(point)
        if found.has_ended_early:
            return self._units_per_point
        return (found.winner is not None) + len(found.repeats)

    def remaining(self) -> list[int]:
        """Points take turns, so that a drift in the machine's speed favours none of them."""
        each = self._units_per_point
        turns = [
            (place, turn, point)
            for point, place in enumerate(self._sort_keys)
            for turn in range(self._units_done(point), each)
        ]
        return [point * each + turn for _, turn, point in sorted(turns)]

    def run_unit(self, unit: int) -> None:
        point, turn = divmod(unit, self._units_per_point)
        # Nothing is left to do if the point has ended early, and more if it loses its winner.
        while self._units_done(point) <= turn:
            self._advance(point)

    def _advance(self, point: int) -> None:
        found, is_tuned = self.measurements(point), self.plan.procedure.tune
        if is_tuned and found.winner is None:
            self._search(point)
            return
        repeat = self._launch(point, found.winner or {}, is_trial=False)
        if is_tuned and repeat.is_oom:  # the winner fitted only by luck, so the search goes on
            self._update(point, trials=[*found.trials, repeat], winner=None, repeats=[])
            return
        if repeat.monitoring:
            repeat.monitoring.save(self.monitoring_file(point, len(found.repeats)))
        self._update(point, repeats=[*found.repeats, repeat])

    def _launch(self, point: int, settings: Settings, *, is_trial: bool) -> Measurement:
        found = self.measurements(point)
        spec = LaunchSpec(
            config=self._config(point, settings),
            steps=self.plan.procedure.steps,
            is_trial=is_trial,
            counts_flops=not any(one.launch for one in (*found.trials, *found.repeats)),
        )
        measured = launch_once(self.pool, spec, self.plan.points[point].parameters)
        return measured.replace(settings=settings)

    def _search(self, point: int) -> None:
        winner = tune(
            space_of(self.plan.points[point]),
            self.measurements(point).trials,
            lambda settings: self._launch(point, settings, is_trial=True),
            lambda trial: self._update(point, trials=[*self.measurements(point).trials, trial]),
        )
        if winner is not None:
            self._update(point, winner=winner)
            return
        # Nothing fits. The last OOM is that of the settings that need the least memory.
        last_oom = [trial for trial in self.measurements(point).trials if trial.is_oom][-1]
        self._update(point, winner=last_oom.settings, repeats=[last_oom])

    def unit_name(self, unit: int) -> str:
        return "The point"  # messages about a point already start with its name

    def unit_failed(self, unit: int, error: TrainbenchError) -> None:
        failure = Failure(message=str(error), exit_code=error.exit_code)
        self._update(unit // self._units_per_point, failure=failure)

    def reopen(self) -> None:
        for point in range(len(self.plan.points)):
            if self.measurements(point).failure:
                self._update(point, failure=None)

    def display(self) -> Display:
        from trainbench.scaling.bench.display import BenchDisplay

        return BenchDisplay(self)

    # The result

    def has_result(self) -> bool:
        return any(self.path.glob("points/*.json"))

    def result(self) -> BenchResult:
        measurements = [self.measurements(point) for point in range(len(self.plan.points))]
        disturbed = [self.monitored(point).findings() for point in range(len(measurements))]
        return bench_result(self.plan, measurements, disturbed, is_complete=not self.remaining())

    def monitored(self, point: int) -> Monitored:
        repeats = range(len(self.measurements(point).repeats))
        return load_all({f"launch {k + 1}": self.monitoring_file(point, k) for k in repeats})

    def save_result(self) -> BenchResult:
        result = self.result()
        result.save(self.path / result.file_name)
        return result

    def finish(self) -> None:
        from trainbench.report.formats import csv_text
        from trainbench.scaling.bench.document import csv_rows

        write_atomically(self.path / CSV_FILE, csv_text(csv_rows(self.save_result())))

    def document(self) -> Document:
        from trainbench.scaling.bench.document import bench_document

        result = self.result()
        return bench_document(result, None if result.best is None else self.monitored(result.best))

    def record(self) -> Record:
        from trainbench.scaling.bench.mlflow_record import bench_record

        return bench_record(self.path, self.result())

    def exit_code(self) -> int:
        return self.result().exit_code
