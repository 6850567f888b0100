"""Turns a request into the plan of `bench`, and refuses what cannot work before it is queued."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trainbench.config.bench import SHORT_KEYS, Procedure, ShortKeys
from trainbench.config.compose import validated
from trainbench.config.identity import identity_of
from trainbench.config.overrides import Axes, axes_of, split_items
from trainbench.config.schema import Config
from trainbench.core.command_line import given, split, without
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.files import out_folder
from trainbench.core.models import digest
from trainbench.jobs.plan import Request
from trainbench.launch.topology import Survey
from trainbench.report.text import plural, printable
from trainbench.rules.rcp_table import VersionedTable
from trainbench.scaling.bench.memory import bytes_per_rank, why_too_large
from trainbench.scaling.bench.plan import BenchPlan, PlannedPoint, as_text, with_settings
from trainbench.scaling.bench.projection import samples_to_target
from trainbench.scaling.bench.spec import COUNT_PARAMETERS
from trainbench.scaling.bench.tuning import MICRO_BATCH, fixed_keys, space_of
from trainbench.scaling.plan import Point, name_of
from trainbench.scaling.planning import BATCH_SIZE, composed_points, errors_at
from trainbench.series.adapter import adapter_of
from trainbench.series.planning import refuse_accidental_cpus
from trainbench.series.pool import TrainingPool
from trainbench.series.rcp_choice import choose_rcp
from trainbench.tracking.store import StoreUnavailable, open_store, store_uri

# A point's overrides repeat the given keys that shape a step. The model is left out, so that they
# also suit a benchmark that trains it on data.
PASTED_KEYS = ("benchmark", "deepspeed", "precision", "nodes", "procs_per_node")
MODEL_CHOICE = ("benchmark", SHORT_KEYS["model"], SHORT_KEYS["trust_remote_code"])
UNUSED_KEYS = ("runs", "seed", "benchmark.save")
# Unless it is given, `tune=true` makes the global batch of a `model=` about this large per replica.
TUNED_TOKENS, FEWEST_TUNED_SAMPLES, MOST_TUNED_SAMPLES = 2**15, 4, 32


def draft_bench(request: Request) -> tuple[Path, BenchPlan]:
    axes = _axes(request.overrides)
    procedure = validated(Procedure, axes.options)
    all_words = [_full_keys(axes.overrides(values)) for values in axes.points()]
    points = []
    for point, words in zip(composed_points(axes, all_words, request), all_words, strict=True):
        with errors_at(point.values):
            points.append(_planned(point, words, axes, procedure))
    first = points[0].config
    plan = BenchPlan(
        **request.origin(tracking=first.tracking),
        experiment=first.experiment,
        procedure=procedure,
        points=points,
        sources=request.sources,
    )
    return out_folder(first.out, request.command), plan


def _axes(overrides: Sequence[str]) -> Axes:
    # The last mention of a key wins, by either name, so that a winner's overrides can be appended.
    named = ((split(word)[0], word) for word in overrides)
    overrides = list({SHORT_KEYS.get(key, key): word for key, word in named}.values())
    keys = {split(word)[0] for word in overrides}
    _check_keys(keys)
    axes = axes_of(without(overrides, "model", *Procedure.model_fields), "bench")
    if axes.options:
        key = next(iter(axes.options))
        raise BadInput(f"Unknown key bench.{key}. The keys of bench have no prefix: write {key}=.")
    for key in Procedure.model_fields.keys() & keys:
        axes.options[key] = given(overrides, key) or ""
    # A model's path is taken as typed, so it is not given to Hydra's parser of lists.
    if (model := given(overrides, "model")) is not None:
        if "," not in model or Path(model).exists():
            axes.shared.append(f"model={model}")
        else:
            axes.values["model"] = list(dict.fromkeys(split_items(model)))
    return axes


def _check_keys(keys: set[str]) -> None:
    if {"model", "benchmark"} <= keys:
        raise BadInput("Give either model= or benchmark=, and not both.")
    if unused := next((key for key in UNUSED_KEYS if key in keys), None):
        raise BadInput(
            f"bench does not train to a target, so it has no use for {unused}. It takes steps= "
            "and repeats=."
        )
    for key in keys - {
        *SHORT_KEYS,
        *Procedure.model_fields,
        *Config.model_fields,
        "deepspeed",
        "precision",
    }:
        if hint := "." not in key and did_you_mean(key, [*SHORT_KEYS, *Procedure.model_fields]):
            raise BadInput(f"Unknown key {key}.{hint}")


def _full_keys(overrides: Sequence[str]) -> list[str]:
    """Check the short keys among the overrides, and replace them with the benchmark's keys."""
    short = {key: value for key, value in map(split, overrides) if key in SHORT_KEYS}
    validated(ShortKeys, short)
    return [*without(overrides, *short), *(f"{SHORT_KEYS[key]}={short[key]}" for key in short)]


def _planned(point: Point, words: list[str], axes: Axes, procedure: Procedure) -> PlannedPoint:
    if not adapter_of(point.training).runs_our_loop:
        raise BadInput("A wrapped command has no steps to time. Use `trainbench run` for it.")
    is_exact = "micro_batch" in {*axes.values, *(split(word)[0] for word in axes.shared)}
    batch = _batch_settings(point.training, words, is_exact=is_exact, is_tuned=procedure.tune)
    config = with_settings(point.training, batch)
    if is_exact and config.batches().micro != (micro := config.built_in.deepspeed.max_micro_batch):
        raise BadInput(
            f"micro_batch={micro} does not divide the global batch size "
            f"{config.built_in.global_batch_size} among {config.replicas} replicas. Change one of "
            f"them, or drop {BATCH_SIZE}."
        )
    config.batches()
    shared = without(_full_keys(axes.shared), *MODEL_CHOICE)
    chosen = [word for word in shared if split(word)[0].partition(".")[0] in PASTED_KEYS]
    chosen += _full_keys(list(map("=".join, point.values.items())))
    overrides = [*without(chosen, *batch), *(f"{key}={as_text(batch[key])}" for key in batch)]
    fixed = fixed_keys(config, [split(word)[0] for word in words])
    return PlannedPoint(values=point.values, config=config, overrides=overrides, fixed=fixed)


def _batch_settings(
    config: Config, words: list[str], *, is_exact: bool, is_tuned: bool
) -> dict[str, int | None]:
    """The global batch size, unless it is given or the benchmark's own fits the micro-batch."""
    benchmark, settings = config.built_in, dict[str, int | None]()
    if is_exact and benchmark.deepspeed.accumulation:
        settings["benchmark.deepspeed.accumulation"] = None
    if given(words, BATCH_SIZE):
        return settings
    # Sequences are split to fit the batch only if it stays, so count just the split that was given.
    replicas = config.zero_ranks // (benchmark.deepspeed.sequence_parallel or 1)
    one_pass = (benchmark.deepspeed.max_micro_batch or 1) * replicas
    if given(words, SHORT_KEYS["model"]):
        size = one_pass * (1 if is_exact else benchmark.deepspeed.accumulation or 1)
        if is_tuned and not given(words, MICRO_BATCH):
            samples = 2 ** round(math.log2(TUNED_TOKENS / benchmark.workload["sequence"]))
            size *= int(min(max(samples, FEWEST_TUNED_SAMPLES), MOST_TUNED_SAMPLES))
        settings[BATCH_SIZE] = size
    elif is_exact and benchmark.global_batch_size % one_pass:
        settings[BATCH_SIZE] = math.ceil(benchmark.global_batch_size / one_pass) * one_pass
    return settings


def prepared(draft: BenchPlan, pool: TrainingPool | None, *, has_real_nodes: bool) -> BenchPlan:
    """Add each point's samples to target and model size. Refuse the plan if no point can fit.

    `pool` is the job's nodes, or a local stand-in for them, or None if there is neither.
    """
    uri = store_uri() if draft.store else None
    if uri and has_real_nodes:
        # Import MLflow and create its store now, while the agent is still importing torch.
        with suppress(StoreUnavailable), open_store(uri):
            pass
    points = _with_rcps(draft, uri)
    if pool:
        pool.surveys()  # this also checks the workload
        points = _with_parameters(points, pool)
    surveys = pool.surveys() if pool and has_real_nodes else []
    _refuse_if_nothing_fits(points, draft.procedure, surveys)
    return draft.replace(points=points)


def checked_estimates(draft: BenchPlan) -> list[str]:
    """The memory estimate of a dry run, which refuses the same models as a start would."""
    from trainbench.series.built_model import UNKNOWN_MEMORY, as_built

    models = list(filter(None, as_built([point.training for point in draft.points], draft.sources)))
    if len(models) < len(draft.points):
        return [UNKNOWN_MEMORY]
    points = [
        point.replace(config=model.config, parameters=model.parameters)
        for point, model in zip(draft.points, models, strict=True)
    ]
    _refuse_if_nothing_fits(points, draft.procedure, [])
    estimate = models[0].memory_estimate() if len(models) == 1 else None
    return [estimate] if estimate else []


def _refuse_if_nothing_fits(
    points: Sequence[PlannedPoint], procedure: Procedure, surveys: Sequence[Survey]
) -> None:
    reasons = []
    for point in points:
        least = space_of(point).smallest() if procedure.tune else {}
        config = with_settings(point.training, least) if least else point.training
        reasons.append(why_too_large(config, point.parameters, bytes_per_rank(config, surveys)))
    if all(reasons):
        with errors_at(points[0].values):
            others = " No other point fits either." if len(points) > 1 else ""
            raise BadInput(f"{points[0].training.benchmark.name} cannot fit. {reasons[0]}{others}")


def _with_rcps(draft: BenchPlan, uri: str | None) -> list[PlannedPoint]:
    tables: dict[tuple[str, str, int], VersionedTable | None] = {}
    points = []
    for point in draft.points:
        config, benchmark = point.training, point.training.built_in
        refuse_accidental_cpus(config, draft.overrides)
        key = identity_of(config).subject, benchmark.division, benchmark.global_batch_size
        if key not in tables:
            tables[key] = choose_rcp(config, uri)[0]
        samples = samples_to_target(config, rcp.table) if (rcp := tables[key]) else None
        points.append(point.replace(samples_to_target=samples))
    return points


def _with_parameters(points: list[PlannedPoint], pool: TrainingPool) -> list[PlannedPoint]:
    counts: dict[str, int | None] = {}
    counted = []
    for point in points:
        if (model := digest(point.training.built_in.workload)) not in counts:
            with errors_at(point.values):
                counts[model] = pool.nodes().call(COUNT_PARAMETERS, point.training)[0]
        counted.append(point.replace(parameters=counts[model]))
    return counted


def heading_of(plan: BenchPlan) -> str:
    first, procedure = plan.points[0].training, plan.procedure
    names = ", ".join(dict.fromkeys(point.training.benchmark.name for point in plan.points))
    search = "a search and then " if procedure.tune else ""
    launches = "1 launch" if procedure.repeats == 1 else f"{procedure.repeats} launches"
    each = f" at each of {plural(len(plan.points), 'point')}" if len(plan.points) > 1 else ""
    lines = [f"{names}: throughput on synthetic batches, {search}{launches}{each}"]
    for point in plan.points:
        config = point.training
        line = f"{name_of(point.values)}: " if point.values else ""
        line += f"{config.nodes} x {config.local_ranks} ranks on {first.device}, "
        lines.append(f"  {line}{adapter_of(config).describe()}")
    return "\n".join(map(printable, lines))
