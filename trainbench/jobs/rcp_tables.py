"""Finding, generating and importing RCP tables."""

import dataclasses
import json
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainbench.config.benchmark import MAX_RUNS
from trainbench.config.compose import compose
from trainbench.config.folders import read_text
from trainbench.config.identity import identity_of
from trainbench.core.command_line import given, without
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.models import first_problem
from trainbench.jobs.carry_on import carry_on
from trainbench.jobs.request import Request, request_from
from trainbench.jobs.start import start
from trainbench.rules import official
from trainbench.rules.rcp_table import (
    MIN_RUNS,
    RcpTable,
    VersionedTable,
    describe_merge,
    merge,
    require_same_recipe,
)
from trainbench.series.job import Series
from trainbench.series.plan import draw_seeds
from trainbench.series.rcp_choice import SHORTEST_HASH, current_table, remember
from trainbench.series.reference import recipe_of, table_from
from trainbench.tracking.rcps import RcpStore, current, key_of
from trainbench.tracking.store import StoreUnavailable, open_store, require_writable, store_uri

BATCH_KEY = "benchmark.global_batch_size"


def stored_tables(benchmark: str | None = None) -> list[VersionedTable]:
    with open_store(store_uri()) as client:
        return RcpStore(client).tables(benchmark=benchmark)


def find_table(name: str, version: int | None, ruleset: str | None) -> VersionedTable:
    named = stored_tables(name)
    if not named:
        every = stored_tables()
        named = [t for t in every if len(name) >= SHORTEST_HASH and t.digest.startswith(name)]
        if not named:
            hint = did_you_mean(name, {found.table.benchmark for found in every})
            raise BadInput(f"No RCP table is named {name}.{hint} See `trainbench rcp list`.")
    subjects = sorted({found.table.subject for found in named})
    if ruleset:
        subjects = [s for s in subjects if s.startswith(official.subject_of(ruleset))]
    elif len(subjects) > 1 and not subjects[-1].startswith(official.subject_of("")):
        raise BadInput(
            f"{name} has tables for {len(subjects)} models, data sets or targets. "
            "Give one's hash from `trainbench rcp list`."
        )
    found = current(
        t for t in named if [t.table.subject] == subjects[-1:] and version in (None, t.version)
    )
    if found is None:
        raise BadInput(
            f"{name} has no table of that version or ruleset. See `trainbench rcp list`."
        )
    return found


def generate_table(
    overrides: Sequence[str], config_dirs: Sequence[Path], *, replace: bool = False
) -> VersionedTable:
    requests = _reference_requests(overrides, config_dirs)
    file = requests[0].out.with_name("rcp.json")
    base = _base_table(requests[0], file)
    subject = identity_of(requests[0].config).subject
    if base and requests[0].store:  # a table that 0.2.0 stored keeps its subject there
        subject = base.subject
    elif base:
        base = base.replace(subject=subject)
    requests = [_checked(request, None if replace else base) for request in requests]
    folders = [Series(request.out) for request in requests]
    for request, folder in zip(requests, folders, strict=True):
        if folder.plan_file.exists():
            carry_on(folder)
        else:
            start(request, is_reference=True)
        # This refuses now, before the next batch size is paid for.
        merge(base, table_from([folder], subject), replace=replace)
    new = table_from(folders, subject)
    table = merge(base, new, replace=replace)
    table.save(file)
    print(f"The table is in {file}")
    if requests[0].store is None:
        _print_changes(base, new, table)
        return VersionedTable(table=table, digest=table.digest, origin="file")
    try:
        stored = _store(new, "generated", partial(merge, replace=replace))
    except StoreUnavailable as error:
        advice = f"Later, repeat the command with out={file.parent}. It makes no run twice."
        raise StoreUnavailable(f"{error} {advice}") from error
    stored.table.save(file)  # others may have added runs while ours were training
    return stored


def _reference_requests(overrides: Sequence[str], config_dirs: Sequence[Path]) -> list[Request]:
    """One per batch size, each in a folder of its own under out=."""
    listed, others = given(overrides, BATCH_KEY), without(overrides, BATCH_KEY)
    sizes = dict.fromkeys([] if listed is None else listed.strip("[]").split(","))
    variants = [[*others, f"{BATCH_KEY}={size.strip()}"] for size in sizes] or [others]
    requests = [request_from(variant, config_dirs) for variant in variants]
    return [
        dataclasses.replace(
            request, out=requests[0].out / f"batch_{request.config.benchmark.global_batch_size}"
        )
        for request in requests
    ]


def _base_table(request: Request, file: Path) -> RcpTable | None:
    """The table that the new runs join. Without a store, `file` stands in for it."""
    config = request.config
    if config.rcp and request.store:
        raise BadInput(
            "`rcp generate` adds its runs to the store's current table. Drop rcp=, or pass "
            "tracking=off to add them to that table in a file."
        )
    if not (config.rcp or request.store) and file.exists():
        if not identity_of(config).has_subject((table := RcpTable.load(file)).subject):
            raise BadInput(f"{file.parent} holds other runs. Choose another out=.")
        return table
    found = current_table(config, request.store)
    return found.table if found else None


def _checked(request: Request, base: RcpTable | None) -> Request:
    """With the number of runs settled. Refuses runs that could not join `base`."""
    config, benchmark, folder = request.config, request.config.benchmark, Series(request.out)
    point = base.point_at(benchmark.global_batch_size) if base else None
    if point:
        require_same_recipe(point, recipe_of(benchmark))
    if folder.plan_file.exists():
        planned = folder.plan.config
        is_same = folder.plan.is_of(benchmark) and config.runs in (None, planned.runs)
        if not (is_same and folder.plan.is_reference):
            raise BadInput(f"{folder.path} holds other runs. Choose another out=.")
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
    if known and config.seed is not None and not folder.plan_file.exists():
        print(
            f"warning: The table already has {len(known)} of the {runs} runs of seed={config.seed},"
            " and will not count them again. Drop seed= to add new runs.",
            file=sys.stderr,
        )
    return dataclasses.replace(request, config=config.replace(runs=runs))


def import_table(
    file: Path, overrides: Sequence[str], config_dirs: Sequence[Path], *, replace: bool = False
) -> VersionedTable:
    new = _read_table(file, overrides, config_dirs)
    return _store(new, "imported", lambda base, new: new if replace else merge(base, new))


def _read_table(file: Path, overrides: Sequence[str], config_dirs: Sequence[Path]) -> RcpTable:
    try:
        content = json.loads(read_text(file), object_pairs_hook=_without_repeats)
        if "points" in content:
            table, runs = RcpTable.model_validate(content), 3
        elif not overrides:
            raise BadInput(
                f"{file} does not say which model, data and target it is for. Add benchmark=."
            )
        if overrides:
            config = compose(overrides, config_dirs)
            benchmark, identity = config.benchmark, identity_of(config)
            runs = benchmark.runs
            if "points" not in content:
                points = official.points_from(content)
                for name in {str(point.provenance.get("Benchmark")) for point in points}:
                    if name != benchmark.name and official.rulesets_with(name):
                        raise BadInput(f"{file} holds the RCPs of {name}, not of {benchmark.name}.")
                table = RcpTable(benchmark=benchmark.name, subject=identity.subject, points=points)
            elif not identity.has_subject(table.subject):
                raise BadInput(f"{file} was made for another model, data set or target.")
    except ValidationError as error:
        raise BadInput(f"{file} is not a usable RCP table: {first_problem(error)}.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"{file} is not an RCP table in JSON: {error!r}.") from error
    for point in table.points:
        if len(point.counts) < 2 * runs:
            raise BadInput(
                f"{file} has {len(point.counts)} runs at batch size {point.batch_size}, "
                f"and an RCP needs at least {2 * runs}."
            )
    return table


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Of two records with one name, the parser alone would drop the first."""
    for name, times in Counter(name for name, _ in pairs).items():
        if times > 1:
            raise ValueError(f"the key {name} stands more than once")
    return dict(pairs)


def _store(
    new: RcpTable, origin: str, combine: Callable[[RcpTable | None, RcpTable], RcpTable]
) -> VersionedTable:
    """Store what `combine` makes of the current table, and say what became of the runs."""
    uri = store_uri()
    require_writable(uri)
    with open_store(uri) as client:
        store = RcpStore(client)
        new = new.replace(subject=store.stored_subject(new.subject))
        before = current(store.tables(*(line := key_of(new))))
        stored = store.update(line, lambda base: combine(base, new), origin)
        remember(uri, line._replace(subject=store.adopter(new.subject)), store.tables(*line))
    _print_changes(before.table if before else None, new, stored.table)
    return stored


def _print_changes(before: RcpTable | None, new: RcpTable, after: RcpTable) -> None:
    for sentence in describe_merge(before, new, after):
        print(sentence)
