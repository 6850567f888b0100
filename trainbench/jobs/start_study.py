"""A new study: plan all its points, then carry it on like a series."""

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import repeat
from multiprocessing import get_context
from pathlib import Path

from trainbench.config.benchmark import Wrapped
from trainbench.config.built_in import check_built_in
from trainbench.config.closed_division import check_closed_division
from trainbench.config.compose import compose, validated
from trainbench.config.folders import python_sources
from trainbench.config.identity import identity_of
from trainbench.config.launcher import Slurm
from trainbench.config.overrides import Axes, axes_of
from trainbench.config.schema import Config
from trainbench.config.study import Net, Scale
from trainbench.config.wrapped import check_wrapped
from trainbench.core.command_line import given, split, without
from trainbench.core.errors import BadInput
from trainbench.core.files import expanded, out_folder
from trainbench.core.findings import Finding
from trainbench.core.models import Frozen
from trainbench.core.redaction import redact
from trainbench.data.cache import Prepared, fetch
from trainbench.jobs.carry_on import carry_on
from trainbench.jobs.dry_run import script_for
from trainbench.jobs.request import Request, refuse_cpus_by_oversight
from trainbench.launch import sbatch
from trainbench.launch.devices import usable_cores
from trainbench.launch.launchers import launcher_of
from trainbench.report.terminal import console
from trainbench.report.text import printable
from trainbench.rules.rcp import prune, references
from trainbench.rules.rcp_table import VersionedTable
from trainbench.scaling.plan import Point, StudyPlan, name_of
from trainbench.scaling.study import Study, enclosing
from trainbench.series.handover import is_handed_over, needs_sbatch
from trainbench.series.plan import Plan, make_plan
from trainbench.series.preflight import stand_in
from trainbench.series.rcp_choice import choose_rcp

POINTS_PER_WORKER, MOST_WORKERS = 4, 8
TRAINING_KEYS = ("benchmark", "deepspeed", "runs", "seed", "rcp")


class Options(Frozen):
    net: Net | None = None
    scale: Scale | None = None


def options_of(axes: Axes, command: str) -> Options:
    return validated(Options, {command: axes.options}, "scaling")


def start_study(
    command: str,
    overrides: Sequence[str],
    config_dirs: Sequence[Path],
    *,
    detach: bool = False,
    dry: bool = False,
) -> Study | None:
    """`command` is net or scale. A dry run only says what would be done."""
    axes, folders = axes_of(overrides, command), [expanded(f).absolute() for f in config_dirs]
    options = options_of(axes, command)
    points = _points(axes, options, folders, dry)
    config = enclosing([point.config for point in points])
    out = out_folder(config.out, command)
    request = Request(config, list(overrides), folders, python_sources(folders), out)
    study, notes = Study(out), console(stderr=True)
    study.check_unused()
    script = script_for(request, command, study) if needs_sbatch(config) else ""
    if dry:
        notes.print(_headline(options, points))
        print(script, end="")
        return None
    refuse_cpus_by_oversight(config, overrides)
    if script:
        sbatch.check_output_path(out)
        sbatch.submit(script)
    series = _series(points, request) if options.scale else []
    if series:
        points = [_with_data(*both) for both in zip(points, series, strict=True)]
        if is_handed_over(config, detach) and (pool := stand_in(points[0].config, request.sources)):
            with pool:
                pool.surveys()
    plan = StudyPlan(
        overrides=request.overrides,
        config_dirs=folders,
        experiment=config.experiment,
        store=request.store and redact(request.store, []),
        net=options.net,
        scale=options.scale,
        points=points,
        sources=request.sources,
    )
    study.create(plan, series if plan.has_series else [])
    notes.print(f"{_headline(options, points)}\nFolder: {out}")
    for message in dict.fromkeys(
        text for one in series if plan.has_series for text in one.warnings()
    ):
        notes.print(f"warning: {message}", style="yellow")
    carry_on(study, detach=detach)
    return study


def _points(axes: Axes, options: Options, folders: list[Path], dry: bool) -> list[Point]:
    if options.net:
        keys = (split(word)[0] for word in (*axes.shared, *axes.values))
        if key := next((key for key in keys if key.partition(".")[0] in TRAINING_KEYS), None):
            raise BadInput(f"net trains nothing, so it has no use for {key}.")
    all_values = list(axes.points())
    configs = _composed(list(map(axes.overrides, all_values)), folders)
    widest = max(configs, key=lambda config: (config.nodes, config.procs_per_node or 0))
    if isinstance(widest.launcher, Slurm) and widest.launcher.array:
        raise BadInput("One allocation serves all points of a study. Drop launcher.array.")
    gpus = launcher_of(widest).count_gpus(widest, ask=not dry)
    fewest = min(config.placed(gpus).ranks for config in configs)
    points = []
    for values, config in zip(all_values, configs, strict=True):
        try:
            config = config.placed(gpus)
            if options.scale is None:
                config = config.replace(benchmark=config.benchmark.replace(name="net"))
            elif options.scale.kind == "weak":
                size = _weak_batch_size(config, fewest)
                config = compose(
                    [*axes.overrides(values), f"benchmark.global_batch_size={size}"], folders
                ).placed(gpus)
            if options.scale:
                _check(config, options.scale)
        except BadInput as error:
            raise BadInput(f"At {name_of(values)}: {error}" if values else str(error)) from error
        points.append(Point(values=values, config=config))
    return points


def _composed(variants: list[list[str]], folders: list[Path]) -> list[Config]:
    """Hydra takes 40 ms for each, so a large study uses several cores."""
    first, *others = variants
    configs = [compose(first, folders)]  # its errors come at once, and the workers start warm
    if (workers := min(usable_cores(), len(others) // POINTS_PER_WORKER, MOST_WORKERS)) < 2:
        return configs + [compose(variant, folders) for variant in others]
    with ProcessPoolExecutor(workers, get_context("fork")) as pool:
        return configs + list(pool.map(compose, others, repeat(folders)))


def _weak_batch_size(config: Config, fewest: int) -> int:
    size = config.benchmark.global_batch_size
    if not size or size % fewest:
        raise BadInput(
            "Weak scaling starts from benchmark.global_batch_size. Set it to a multiple of the "
            f"smallest point's {fewest} ranks."
        )
    return size // fewest * config.ranks


def _check(config: Config, scale: Scale) -> None:
    if isinstance(config.benchmark, Wrapped):
        if scale.quick:
            raise BadInput("A wrapped command has no steps to time. Drop scale.quick.")
        check_wrapped(config, config.benchmark)
    elif config.built_in.save:
        raise BadInput("The points would all save to one folder. Drop benchmark.save.")
    else:
        check_built_in(config)
        check_closed_division(config)


def _series(points: list[Point], request: Request) -> list[Plan]:
    """Each point's plan. What points share is fetched, and looked up in the store, once."""
    prepared: dict[str, Prepared] = {}
    tables: dict[tuple[str, str], tuple[VersionedTable | None, list[Finding]]] = {}
    plans = []
    for point in points:
        config, data = point.config, point.config.benchmark.data
        if data and data.digest not in prepared:
            prepared[data.digest] = fetch(data, request.sources)
        if (subject := (identity_of(config).subject, config.benchmark.division)) not in tables:
            tables[subject] = choose_rcp(config, request.store)
        own = replace(request, overrides=[*request.overrides, *map("=".join, point.values.items())])
        plans.append(
            make_plan(
                config,
                overrides=_of_one_series(own, config),
                config_dirs=request.config_dirs,
                rcp=tables[subject][0],
                findings=tables[subject][1],
                data=data and prepared[data.digest],
                sources=request.sources,
                store=request.store and redact(request.store, []),
            )
        )
    return plans


def _of_one_series(request: Request, config: Config) -> list[str]:
    """The overrides with which `run` would repeat a point."""
    size = f"benchmark.global_batch_size={config.benchmark.global_batch_size}"
    weak = given(request.overrides, "scale.kind") == "weak"
    shared = axes_of([*request.overrides, *[size] * weak], "scale").shared
    return without(shared, "out")


def _with_data(point: Point, plan: Plan) -> Point:
    curve = prune(references(plan.rcp.table, plan.rules.drop)) if plan.rcp else []
    return point.replace(data=plan.data, convergence=[(one.batch_size, one.mean) for one in curve])


def _headline(options: Options, points: list[Point]) -> str:
    config, scale = points[0].config, options.scale
    what = f"net: {', '.join(options.net.collectives)}" if options.net else ""
    if scale:
        runs = config.runs or config.benchmark.runs
        how = "throughput only" if scale.quick else f"{runs} run{'s' * (runs > 1)} to the target"
        what = f"{config.benchmark.name}: {scale.kind} scaling, {how}"
    lines = [f"{what}, at {len(points)} point{'s' * (len(points) > 1)} on {config.device}"]
    for point in points:
        size = f"{point.config.nodes} x {point.config.local_ranks} ranks"
        batch = point.config.benchmark.global_batch_size if scale else None
        name = f"{name_of(point.values)}: " if point.values else ""
        lines.append(printable(f"  {name}{size}" + (f", global batch {batch}" if batch else "")))
    return "\n".join(lines)
