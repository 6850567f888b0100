"""Turns a request into the plan of a study or, with `--from`, directly into its result."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import repeat
from multiprocessing import get_context
from pathlib import Path

from trainbench.config.compose import compose, compose_job, validated
from trainbench.config.identity import identity_of
from trainbench.config.launcher import JobConfig
from trainbench.config.overrides import Axes, axes_of
from trainbench.config.schema import Config
from trainbench.config.study import Net, Scale
from trainbench.core.command_line import given, split, without
from trainbench.core.errors import BadInput
from trainbench.core.files import out_folder
from trainbench.core.findings import Finding
from trainbench.core.models import Frozen
from trainbench.data.cache import Prepared
from trainbench.jobs.plan import Request
from trainbench.launch.hardware import usable_cores
from trainbench.launch.launcher import launcher_of
from trainbench.report.text import plural, printable
from trainbench.rules.rcp import prune, references
from trainbench.rules.rcp_table import VersionedTable
from trainbench.scaling.plan import Point, StudyOrigin, StudyPlan, name_of
from trainbench.scaling.study import ImportedNet, ImportedScale
from trainbench.series.adapter import adapter_of
from trainbench.series.plan import Plan, make_plan
from trainbench.series.planning import checked_data, refuse_accidental_cpus
from trainbench.series.rcp_choice import choose_rcp
from trainbench.tracking.store import store_uri

POINTS_PER_WORKER, MAX_WORKERS = 4, 8
BATCH_SIZE = "benchmark.global_batch_size"
TRAINING_KEYS = ("benchmark", "deepspeed", "runs", "seed", "rcp")
KEYS_ALLOWED_WITH_FROM = (
    *("out", "tracking", "experiment"),
    *("net.collectives", "net.slow", "scale.predict", "scale.bandwidths", "scale.worth"),
)


class Options(Frozen):
    net: Net | None = None
    scale: Scale | None = None


def _options(axes: Axes, command: str) -> Options:
    return validated(Options, {command: axes.options})


def draft_study(request: Request) -> tuple[Path, StudyPlan]:
    """The study's folder, and its plan without data or RCP curves."""
    axes = axes_of(request.overrides, request.command)
    options = _options(axes, request.command)
    points = _points(axes, options.scale, request)
    first = points[0].config
    plan = StudyPlan(
        **request.origin(tracking=first.tracking),
        experiment=first.experiment,
        net=options.net,
        scale=options.scale,
        points=points,
        sources=request.sources,
    )
    return out_folder(first.out, request.command), plan


def _points(axes: Axes, scale: Scale | None, request: Request) -> list[Point]:
    if not scale:
        keys = (split(word)[0] for word in (*axes.shared, *axes.values))
        if key := next((key for key in keys if key.partition(".")[0] in TRAINING_KEYS), None):
            raise BadInput(f"net trains nothing, so it has no use for {key}.")
    all_words = list(map(axes.overrides, axes.points()))
    points = composed_points(axes, all_words, request, trains=bool(scale))
    if not scale:
        return points
    fewest_ranks = min(point.config.ranks for point in points)
    for index, (point, words) in enumerate(zip(points, all_words, strict=True)):
        with errors_at(point.values):
            if scale.kind == "weak":
                size = _weak_batch_size(point.training, fewest_ranks)
                config = compose([*words, f"{BATCH_SIZE}={size}"], request.config_dirs)
                points[index] = point.replace(config=config.replace(**dict(point.config.resources)))
            _check(points[index].training, scale)
    return points


def composed_points(
    axes: Axes, all_words: list[list[str]], request: Request, *, trains: bool = True
) -> list[Point]:
    """The points of the axes, each composed from its own overrides and with its ranks placed."""
    configs = _compose_all(all_words, request.config_dirs, trains)
    widest = max(configs, key=lambda config: (config.nodes, config.procs_per_node or 0))
    gpus = launcher_of(widest).count_gpus(ask=not request.dry_run)
    points = []
    for values, config in zip(axes.points(), configs, strict=True):
        with errors_at(values):
            points.append(Point(values=values, config=config.placed(gpus)))
    return points


@contextmanager
def errors_at(values: dict[str, str]) -> Iterator[None]:
    """Name the point in the message of any mistake that is found there."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"At {name_of(values)}: {error}" if values else str(error)) from error


def _compose_all(variants: list[list[str]], folders: list[Path], trains: bool) -> list[JobConfig]:
    """Compose each point's config, on several cores in a large study, as each takes 40 ms."""
    composer = compose if trains else compose_job
    first, *others = variants
    # Compose the first here, so that errors show at once and the workers inherit Hydra's caches.
    configs: list[JobConfig] = [composer(first, folders)]
    if (workers := min(usable_cores(), len(others) // POINTS_PER_WORKER, MAX_WORKERS)) < 2:
        return [*configs, *(composer(variant, folders) for variant in others)]
    with ProcessPoolExecutor(workers, get_context("fork")) as executor:
        return [*configs, *executor.map(composer, others, repeat(folders))]


def _weak_batch_size(config: Config, fewest_ranks: int) -> int:
    size = config.benchmark.global_batch_size
    if not size or size % fewest_ranks:
        raise BadInput(
            "Weak scaling starts from benchmark.global_batch_size. Set it to a multiple of the "
            f"smallest point's {fewest_ranks} ranks."
        )
    return size // fewest_ranks * config.ranks


def _check(config: Config, scale: Scale) -> None:
    adapter = adapter_of(config)
    if scale.quick and not adapter.runs_our_loop:
        raise BadInput("A wrapped command has no steps to time. Drop scale.quick.")
    if config.benchmark.save:
        raise BadInput("The points would all save to one folder. Drop benchmark.save.")
    adapter.check_config()


def with_data_and_rcps(draft: StudyPlan) -> tuple[StudyPlan, list[Plan]]:
    """The plan with its data and RCP curves, and the plan of each point's series.

    Data and tables that several points share are fetched once.
    """
    datasets: dict[str, Prepared] = {}
    tables: dict[tuple[str, str], tuple[VersionedTable | None, list[Finding]]] = {}
    points, series = [], []
    for point in draft.points:
        config, data = point.training, point.training.benchmark.data
        refuse_accidental_cpus(config, draft.overrides)
        if data and data.digest not in datasets:
            datasets[data.digest] = checked_data(config, draft.sources)
        if (table_key := (identity_of(config).subject, config.benchmark.division)) not in tables:
            tables[table_key] = choose_rcp(config, store_uri() if config.tracking else None)
        rcp, findings = tables[table_key]
        plan = make_plan(
            config,
            overrides=_overrides_for_run(draft, point),
            config_dirs=draft.config_dirs,
            labels=draft.labels.replace(name=None),
            rcp=rcp,
            findings=findings,
            data=datasets[data.digest] if data else None,
            sources=draft.sources,
            store=draft.store,
        )
        curve = prune(references(rcp.table, plan.rules.drop)) if rcp else []
        convergence = [(reference.batch_size, reference.mean) for reference in curve]
        points.append(point.replace(data=plan.data, convergence=convergence))
        series.append(plan)
    return draft.replace(points=points), series


def _overrides_for_run(study: StudyPlan, point: Point) -> list[str]:
    """The overrides with which `trainbench run` would repeat the point's series."""
    words = [*study.overrides, *map("=".join, point.values.items())]
    if given(words, "scale.kind") == "weak":
        words.append(f"{BATCH_SIZE}={point.training.benchmark.global_batch_size}")
    return without(axes_of(words, "scale").shared, "out")


def heading_of(plan: StudyPlan) -> str:
    first = plan.points[0]
    what = f"net: {', '.join(plan.net.collectives)}" if plan.net else ""
    if plan.scale:
        runs = first.training.runs or first.training.benchmark.runs
        how = "throughput only" if plan.scale.quick else f"{plural(runs, 'run')} to the target"
        what = f"{first.training.benchmark.name}: {plan.scale.kind} scaling, {how}"
    lines = [f"{what}, at {plural(len(plan.points), 'point')} on {first.config.device}"]
    for point in plan.points:
        line = f"{name_of(point.values)}: " if point.values else ""
        line += f"{point.config.nodes} x {point.config.local_ranks} ranks"
        if plan.scale and (batch_size := point.training.benchmark.global_batch_size):
            line += f", global batch {batch_size}"
        lines.append(printable(f"  {line}"))
    return "\n".join(lines)


def derive(
    request: Request, paths: Sequence[Path], ruleset: str | None
) -> ImportedNet | ImportedScale:
    """Draft the job of `net --from` or `scale --from`, whose result is read from `paths`."""
    from trainbench.network.nccl_tests import imported
    from trainbench.scaling.from_results import combine_results

    # `--from *.log` gives only its first file to --from. The others arrive as overrides.
    files = [word for word in request.overrides if "=" not in word or Path(word).exists()]
    overrides = [word for word in request.overrides if word not in files]
    paths = [*paths, *map(Path, files)]
    for key, _ in map(split, overrides):
        if key not in KEYS_ALLOWED_WITH_FROM:
            raise BadInput(f"With --from nothing is run, so there is no use for {key}.")
    axes = axes_of(overrides, request.command)
    options = _options(axes, request.command)
    config: JobConfig = compose_job(axes.shared)
    out = out_folder(config.out, request.command)
    ImportedNet(out).check_unused()  # before the files are read, which may take a while
    origin = StudyOrigin(experiment=config.experiment, **request.origin(tracking=config.tracking))
    origin = origin.replace(overrides=[*overrides, *(f"--from={path}" for path in paths)])
    if options.scale:
        return ImportedScale(out, combine_results(origin, options.scale, paths, ruleset))
    collectives = options.net.collectives if options.net and "collectives" in axes.options else []
    if len(collectives) > 1:
        raise BadInput("With --from, net.collectives names the one that the files timed.")
    collective, slow = next(iter(collectives), None), options.net.slow if options.net else None
    return ImportedNet(out, imported(origin, paths, collective, slow))
