"""`rcp generate`: a series of reference runs for each batch size, which become an RCP table."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from pydantic import Field

from trainbench.config.benchmark import MAX_RUNS
from trainbench.config.identity import identity_of
from trainbench.config.schema import Config
from trainbench.core.command_line import given, without
from trainbench.core.errors import BadInput
from trainbench.core.files import out_folder
from trainbench.core.models import Stored
from trainbench.jobs.group import Group
from trainbench.jobs.plan import Request
from trainbench.report.document import Document, summary_of
from trainbench.rules.mllog import Log
from trainbench.rules.rcp_table import (
    INTERVAL_KEY,
    MIN_RUNS,
    VARIABLES_KEY,
    RcpPoint,
    RcpTable,
    VersionedTable,
    merge,
    require_same_recipe,
)
from trainbench.rules.run import quality_curve, value_of
from trainbench.series.adapter import adapter_of
from trainbench.series.attempt import systems_of
from trainbench.series.changes import edited_since_planning, recipe_variables
from trainbench.series.job import Series
from trainbench.series.plan import draw_seeds
from trainbench.series.rcp_document import rcp_table_document
from trainbench.tracking.store import StoreUnavailable, store_uri

BATCH_KEY = "benchmark.global_batch_size"
TABLE = "rcp.json"
# Runs with any of these findings are not trustworthy enough to be a reference.
DISQUALIFYING = {
    *("timestamps", "resumed", "maybe_resumed", "mixed_models", "plan_changed", "unrecorded"),
    *("files_changed", "files_missing", "variables_changed", "log_lost", "carried_state"),
    "idle_rank",
}


class GenerationPlan(Stored):
    members: list[str] = Field(min_length=1)
    subject: str  # identifies the model, data and target that the table is for
    base: RcpTable | None  # the table that the new runs join
    replaces: bool  # whether they replace that table's runs at their batch sizes


class GenerationResult(Stored):
    table: VersionedTable | None = None  # once all runs are finished and have been added


class RcpGeneration(Group[GenerationPlan, Series]):
    kind, unit, command = "RCP generation", "batch size", "rcp generate"
    plan_name, plan_type, member_type = "generation.json", GenerationPlan, Series
    own_files = ("result.json",)
    stops_at_first_failure = True

    @classmethod
    def draft(cls, request: Request, *, replaces: bool = False) -> "RcpGeneration":
        from trainbench.series.planning import checked_config, draft_plan

        requests = _one_per_batch_size(request)
        configs = list(map(checked_config, requests))
        out = out_folder(configs[0].out, configs[0].benchmark.name)
        base, subject = _base_table(configs[0], out, request), identity_of(configs[0]).subject
        if base and configs[0].tracking:  # a table that 0.2.0 stored keeps its subject there
            subject = base.subject
        elif base:
            base = base.replace(subject=subject)
        members = []
        for member_request, config in zip(requests, configs, strict=True):
            series = Series(out / f"batch_{config.benchmark.global_batch_size}")
            runs = _runs_to_make(config, series, None if replaces else base)
            if not series.plan_file.exists():
                plan = draft_plan(member_request, config.replace(runs=runs), is_reference=True)
                series = Series(series.path, plan)
            members.append(series)
        names = [series.path.name for series in members]
        return cls(
            out,
            GenerationPlan(members=names, subject=subject, base=base, replaces=replaces),
            members,
        )

    def create(self) -> Self:
        super().create()
        (self.path / "result.json").unlink(missing_ok=True)  # the new plan may have more members
        return self

    def member_names(self) -> list[str]:
        return self.plan.members

    def member_finished(self, member: Series) -> None:
        """Refuse runs that cannot join the table now, before the next batch size is paid for."""
        merge(self.plan.base, _table_from([member], self.plan.subject), replace=self.plan.replaces)

    def finish(self) -> None:
        """Add the runs to the table, but only once, so as not to undo others' later changes."""
        from trainbench.series.rcp_tables import print_changes, store_table

        if self.result().table:
            return
        plan, file = self.plan, self.path / TABLE
        new = _table_from(self.members, plan.subject)
        table = merge(plan.base, new, replace=plan.replaces)
        table.save(file)
        print(f"The table is in {file}")
        if not self.store:
            print_changes(plan.base, new, table)
            stored = VersionedTable(table=table, digest=table.digest, origin="file")
        else:
            try:
                combine = partial(merge, replace=plan.replaces)
                stored = store_table(new, "generated", combine, store_uri(self.store))
            except StoreUnavailable as error:
                advice = f"Later, run `trainbench resume {self.path}`. It makes no run twice."
                raise StoreUnavailable(f"{error} {advice}") from error
            stored.table.save(file)  # others may have added runs while ours were training
        GenerationResult(table=stored).save(self.path / "result.json")

    def result(self) -> GenerationResult:
        file = self.path / "result.json"
        return GenerationResult.load(file) if file.exists() else GenerationResult()

    def save_result(self) -> GenerationResult:
        """Only `finish` has a result to save."""
        return self.result()

    def document(self) -> Document:
        if table := self.result().table:
            return rcp_table_document(table)
        members = (member for member in self.existing_members() if member.has_result())
        parts = [replace(member.document(), title=member.path.name) for member in members]
        summary = f"The runs are not in the table yet. `trainbench resume {self.path}` adds them."
        return replace(
            summary_of("RCP generation", parts), verdict="unfinished", tone=None, summary=summary
        )

    def exit_code(self) -> int:
        return 0


def _one_per_batch_size(request: Request) -> list[Request]:
    listed, others = given(request.overrides, BATCH_KEY), without(request.overrides, BATCH_KEY)
    if listed is None:
        return [request]
    sizes = dict.fromkeys(size.strip() for size in listed.strip("[]").split(","))
    return [replace(request, overrides=[*others, f"{BATCH_KEY}={size}"]) for size in sizes]


def _base_table(config: Config, out: Path, request: Request) -> RcpTable | None:
    """The table that the new runs join. Without tracking, the folder's own file serves as that."""
    from trainbench.series.rcp_choice import choose_rcp_offline, current_table

    if config.rcp and config.tracking:
        raise BadInput(
            "`rcp generate` adds its runs to the tracking store's current table. Drop rcp=, or "
            "pass tracking=off to add them to that table in a file."
        )
    if not (config.rcp or config.tracking) and (out / TABLE).exists():
        if not identity_of(config).has_subject((table := RcpTable.load(out / TABLE)).subject):
            raise BadInput(f"{out} holds other runs. Choose another out=.")
        return table
    look_up = choose_rcp_offline if request.dry_run else current_table
    found = look_up(config, store_uri() if config.tracking else None)
    return found.table if found else None


def _runs_to_make(config: Config, series: Series, base: RcpTable | None) -> int:
    """The number of runs at one batch size. Refuses runs that could not join `base`."""
    benchmark = config.benchmark
    point = base.point_at(benchmark.global_batch_size) if base else None
    if point:
        require_same_recipe(point, benchmark.recipe())
    if series.plan_file.exists():
        planned = series.plan.config
        is_same = series.plan.is_of(benchmark) and config.runs in (None, planned.runs)
        if not (is_same and series.plan.is_reference):
            raise BadInput(f"{series.path} holds other runs. Choose another out=.")
        config = config.replace(runs=planned.runs)
    needed = 2 * benchmark.runs
    runs = config.runs or needed
    if runs > MAX_RUNS:
        raise BadInput(
            f"An RCP needs {needed} runs per batch size, twice a series, and one command makes at "
            f"most {MAX_RUNS}. Lower benchmark.runs."
        )
    fewest = max(needed - (len(point.counts) if point else 0), MIN_RUNS)
    if runs < fewest:
        raise BadInput(
            f"An RCP needs {needed} runs per batch size, twice a series, and they are added "
            f"{MIN_RUNS} or more at a time. Raise runs= to {fewest}."
        )
    known = set(draw_seeds(runs, config.seed)) & set(point.seeds if point else [])
    if known and config.seed is not None and not series.plan_file.exists():
        print(
            f"warning: The table already has {len(known)} of the {runs} runs of seed={config.seed},"
            " and will not count them again. Drop seed= to add new runs.",
            file=sys.stderr,
        )
    return runs


def _table_from(members: Sequence[Series], subject: str) -> RcpTable:
    """Make a table with one point for each series of reference runs."""
    benchmark = members[0].plan.config.benchmark
    return RcpTable(
        benchmark=benchmark.name,
        subject=subject,
        model_parameters=value_of(next(iter(members[0].logs().values())), "model_parameters"),
        points=[_point_from(series) for series in members],
    )


def _point_from(series: Series) -> RcpPoint:
    plan, result = series.plan, series.result()
    runs, edited = result.runs, edited_since_planning(plan, series.attempts())
    problems = [f"{name} was edited after they were planned." for name in edited]
    problems += [found.message for found in result.findings if found.code in DISQUALIFYING]
    if problems:
        raise BadInput(
            f"The runs in {series.path} cannot make a table: {problems[0]} Use a new out=."
        )
    config, benchmark = plan.config, plan.config.benchmark
    counts = [run.samples for run in runs if run.converged and run.compliant and run.samples]
    if len(counts) < len(plan.seeds):
        raise BadInput(
            f"A run in {series.path} did not converge, and a table of the others alone would be "
            "too fast. Raise benchmark.max_steps or tune the optimiser, and use a new out=."
        )
    logged_seeds = [run.seed for run in runs if run.seed is not None]
    if len(set(logged_seeds)) < len(logged_seeds):
        raise BadInput(
            f"Runs in {series.path} log the same seed, so they are one run repeated. Make the "
            "command use the seed that it is given, and use a new out=."
        )
    sizes = {run.global_batch_size for run in runs}
    if len(sizes) > 1 or not (batch_size := sizes.pop()):
        raise BadInput(f"The runs in {series.path} must all log one global_batch_size.")
    if benchmark.global_batch_size not in (None, batch_size):
        raise BadInput(
            f"The runs in {series.path} log the global batch size {batch_size}, and were told "
            f"{benchmark.global_batch_size}. Make the command use $TRAINBENCH_GLOBAL_BATCH_SIZE."
        )
    system = systems_of(series.attempts())[0]
    provenance = {
        "date": plan.created.date().isoformat(),
        "target": str(benchmark.target or benchmark.ruleset),
        **benchmark.recipe(),
        "ranks": f"{config.nodes} x {config.local_ranks} on {config.device}",
        "system": system.software | system.hardware,
        "revision": benchmark.revision,
        "seeds": plan.seeds,
        "fixed_seed": config.seed,
        **adapter_of(config).provenance(),
    }
    if benchmark.user_files:
        provenance[VARIABLES_KEY] = recipe_variables(series.attempts())
    if (inputs := result.inputs) and inputs.of_every_run:
        provenance["files"] = {name: inputs.files[name] for name in inputs.of_every_run}
    # An official benchmark gets no allowance that the official checker would not give it.
    if not benchmark.ruleset and (interval := _eval_interval(series.logs().values())):
        provenance[INTERVAL_KEY] = interval
    return RcpPoint(batch_size=batch_size, counts=counts, provenance=provenance)


def _eval_interval(logs: Iterable[Log]) -> float:
    """The most samples between a run's last two evaluations, or 0 if every run had only one."""
    evaluated = (sorted({e.samples for e in quality_curve(log) if e.samples > 0}) for log in logs)
    return max((counts[-1] - counts[-2] for counts in evaluated if len(counts) > 1), default=0)
