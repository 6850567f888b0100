"""A quick sweep as a job. Each unit takes one system through all the loads.

quick_plan.json    frozen before the first test
curves/N/          curve.json, and the logs of the system and its server
quick.json         the result, derived from the above
plots/             latency against throughput
"""

from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainbench.config.inference import Inference, Loads, Quick
from trainbench.config.launcher import Resources
from trainbench.core.command_line import split, without
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.files import out_folder, sha256_of
from trainbench.core.findings import Finding, error, note, warning
from trainbench.inference.job import DriverLog, nodes_for, varied_name
from trainbench.inference.loadgen.protocol import LoadTest
from trainbench.inference.quick.result import (
    RESULT,
    Curve,
    Point,
    QuickResult,
    StoredCurve,
    findings_of,
    load_name,
    point_of,
)
from trainbench.inference.samples import Sample
from trainbench.inference.system_files import system_files
from trainbench.jobs.job import Job
from trainbench.jobs.plan import Origin, Request
from trainbench.report.document import Document
from trainbench.report.live import Display
from trainbench.report.terminal import console
from trainbench.report.text import plural
from trainbench.tracking.record import Record, Timeline, findings_tag

if TYPE_CHECKING:
    from trainbench.inference.pool import InferencePool

ONLY_FOR_SCENARIOS = (
    "accuracy",
    "compliance",
    "division",
    "category",
    "samples_per_query",
    "traffic.trace",
)
MAX_FAILURES = 1000  # a test is aborted after so many, since its server is most likely down


class QuickPlan(Origin):
    configs: list[Quick]
    loads: Loads
    resources: Resources
    sources: dict[str, str]  # the user's Python files


class QuickSweep(Job[QuickPlan]):
    kind, unit, command = "quick sweep", "system", "infer quick"
    plan_name, plan_type = "quick_plan.json", QuickPlan
    own_files = ("curves", "plots", RESULT)

    @classmethod
    def draft(cls, request: Request) -> "QuickSweep":
        from trainbench.config.compose import compose_inference
        from trainbench.config.overrides import axes_of

        for key, _ in map(split, request.overrides):
            if key.startswith(ONLY_FOR_SCENARIOS):
                raise BadInput(f"A quick sweep takes no {key}. `trainbench infer` does.")
        axes, configs = axes_of(without(request.overrides, *Loads.model_fields), "infer"), []
        if fixed := next(
            (key for key in axes.values if key.startswith(("launcher", "device", "remote"))), ""
        ):
            raise BadInput(f"A quick sweep has one allocation, so {fixed} takes one value.")
        for values in axes.points():
            config = compose_inference(axes.overrides(values), request.config_dirs, Quick)
            _samples_of(config, [])  # a bad file is refused at once
            configs.append(config.replace(name=varied_name(config.name, values)))
        plan = QuickPlan(
            configs=configs,
            loads=_loads_of(request.overrides),
            resources=nodes_for(configs[0], ask=not request.dry_run),
            sources=request.sources,
            **request.origin(tracking=configs[0].tracking),
        )
        return cls(out_folder(configs[0].out, "quick"), plan)

    @property
    def name(self) -> str:
        return "quick"

    def heading(self) -> str:
        loads = self.plan.loads
        names = ", ".join(load_name(*load) for load in loads.each())
        return f"{plural(self.total, 'system')} at {names}, for {loads.duration_s:g} s each"

    def resolved_configs(self) -> list[dict[str, object]]:
        loads = self.plan.loads.model_dump()
        return [config.model_dump(mode="json") | loads for config in self.plan.configs]

    @property
    def resources(self) -> Resources:
        return self.amendment().applied_to(self.plan.resources)

    @cached_property
    def pool(self) -> "InferencePool":
        from trainbench.inference.pool import InferencePool

        return InferencePool(self.resources, self.plan.sources, self.plan.configs, self.path)

    @property
    def total(self) -> int:
        return len(self.plan.configs)

    def _curve_file(self, unit: int) -> Path:
        return self.path / "curves" / str(unit) / "curve.json"

    def remaining(self) -> list[int]:
        return [unit for unit in range(self.total) if not self._curve_file(unit).exists()]

    def run_unit(self, unit: int) -> None:
        config, pool, findings = self.plan.configs[unit], self.pool, list[Finding]()
        samples = _samples_of(config, findings)
        data_sha256 = sha256_of(config.traffic.data) if config.traffic.data else None
        find_files = partial(system_files, config.system, self.plan.sources, self.plan.config_dirs)
        files = find_files()
        pool.folder = self._curve_file(unit).parent
        pool.folder.mkdir(parents=True, exist_ok=True)
        with pool.between_hooks():
            node = pool.describe()
            with pool.serving(config.system) as system:
                test = LoadTest(
                    kind="steady",
                    system=system,
                    traffic=config.traffic,
                    samples=samples,
                    dataset=config.dataset,
                    sampling=config.sampling,
                    limit=config.limit,
                    duration_s=self.plan.loads.duration_s,
                    max_failures=MAX_FAILURES,
                    device=config.device,
                    seed=config.seed,
                    measure_energy=False,
                )
                points, files_digest = self._measure(test, unit, findings)
            findings += findings_of(points, config)
            curve = Curve(
                config=config,
                points=points,
                node=node,
                # A file that changed during the tests is an output.
                files=dict(sorted(files.items() & find_files().items())),
                data_sha256=data_sha256,
                files_digest=files_digest,
                findings=findings,
            )
            StoredCurve(curve=curve).save(self._curve_file(unit))

    def _measure(
        self, base: LoadTest, unit: int, findings: list[Finding]
    ) -> tuple[list[Point], str]:
        """Return the points, and the digest of the files that the samples name."""
        from trainbench.inference.progress import showing_progress
        from trainbench.inference.quick.document import progress_line

        points, loads, files_digest = list[Point](), self.plan.loads.each(), ""
        for index, (concurrency, qps) in enumerate(loads):
            test = base.replace(concurrency=concurrency, qps=qps or 1)
            later_s = base.duration_s * ((self.total - unit) * len(loads) - index - 1)
            try:
                with showing_progress(load_name(concurrency, qps), test, later_s) as progress:
                    outcome = self.pool.run(test, progress)
            except (BadInput, InfrastructureError) as failure:
                if not points:
                    raise
                if not points[-1].measurement.failures:
                    self.pool.describe()  # raises if the node was lost, which a retry can mend
                # The last load broke the system. A retry would only lose the loads before it.
                message = f"The loads above {points[-1].name} were left out. {failure}"
                level = note if points[-1].measurement.failures else error
                findings.append(level("left_out", message))
                break
            assert outcome.point
            files_digest = outcome.files_digest
            points.append(point := point_of(outcome.point, self.plan.configs[unit]))
            if outcome.unaltered and all(one.code != "unaltered_samples" for one in findings):
                message = (
                    f"The prompts were sent unaltered, because {outcome.unaltered}. They repeat, "
                    "so a cache would make the system look faster."
                )
                findings.append(warning("unaltered_samples", message))
            console(stderr=True).print(progress_line(point))
            if (point.is_overloaded or point.unanswered) and loads[index + 1 :]:
                message = (
                    f"The loads above {point.name} were left out, as it overloaded the system."
                )
                findings.append(note("left_out", message))
                break
        return points, files_digest

    def display(self) -> Display:
        return DriverLog(self)

    def result(self) -> QuickResult:
        files = filter(Path.exists, map(self._curve_file, range(self.total)))
        return QuickResult(curves=[StoredCurve.load(file).curve for file in files])

    def save_result(self) -> QuickResult:
        (result := self.result()).save(self.path / RESULT)
        return result

    def finish(self) -> None:
        from trainbench.inference.quick.document import drawings
        from trainbench.report.plots import save_all

        save_all(drawings(self.result().curves), self.path / "plots")

    def document(self) -> Document:
        from trainbench.inference.quick.document import quick_document

        return quick_document(self.result().curves, is_finished=not self.remaining())

    def record(self) -> Record:
        from trainbench.inference.quick.document import NOT_MLPERF, with_points

        result, config = self.result(), self.plan.configs[0]
        settings = config.model_dump(mode="json", include={"system", "traffic", "launcher"})
        record = Record(
            self.plan.id,
            f"{config.name}, quick sweep" if self.total == 1 else self.path.name,
            config.experiment,
            folder=self.path,
            status="unfinished" if self.remaining() else "finished",
            description=NOT_MLPERF,
            parameters=self.plan.loads.model_dump() | (settings if self.total == 1 else {}),
            tags={
                "kind": result.kind,
                "benchmark": config.name,
                "node": result.curves[0].node if result.curves else {},
                "findings": findings_tag(self.document().findings),
            },
            timeline=Timeline(int(self.plan.created.timestamp() * 1000)),
            files=sorted(self.path.glob("plots/*.svg")),
            texts={RESULT: result.model_dump_json(indent=2)},
        )
        return with_points(record, result.curves, self.plan.loads)


def _loads_of(overrides: list[str]) -> Loads:
    """Read the keys of `Loads`, whose lists may be written with or without brackets."""
    from trainbench.config.compose import compose_settings
    from trainbench.config.overrides import axes_of

    given = [word for word in overrides if split(word)[0] in Loads.model_fields]
    axes = axes_of(given, "infer")
    lists = [f"{key}=[{','.join(values)}]" for key, values in axes.values.items()]
    return compose_settings(Loads, {}, [*axes.shared, *lists])


def _samples_of(config: Inference, findings: list[Finding]) -> list[Sample] | None:
    from trainbench.inference.traffic import read_samples

    return read_samples(config.traffic.data, findings.append) if config.traffic.data else None
