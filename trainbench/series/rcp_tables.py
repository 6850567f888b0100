"""Finds RCP tables in the tracking store, and adds tables to it."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainbench.config.compose import compose
from trainbench.config.folders import read_text
from trainbench.config.identity import identity_of
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.models import first_problem
from trainbench.rules import official
from trainbench.rules.rcp_table import (
    RcpTable,
    VersionedTable,
    describe_merge,
    merge,
)
from trainbench.series.rcp_choice import SHORTEST_HASH, remember
from trainbench.tracking.rcps import RcpStore, current, key_of
from trainbench.tracking.store import open_store, require_writable, store_uri


def stored_tables(benchmark: str | None = None) -> list[VersionedTable]:
    with open_store(store_uri()) as client:
        return RcpStore(client).tables(benchmark=benchmark)


def find_table(name: str, version: int | None, ruleset: str | None) -> VersionedTable:
    named = stored_tables(name)
    if not named:
        all_tables = stored_tables()
        named = [t for t in all_tables if len(name) >= SHORTEST_HASH and t.digest.startswith(name)]
        if not named:
            hint = did_you_mean(name, {found.table.benchmark for found in all_tables})
            raise BadInput(f"No RCP table is named {name}.{hint} See `trainbench rcp list`.")
    subjects = sorted({found.table.subject for found in named})
    if ruleset:
        subjects = [s for s in subjects if s.startswith(official.subject_of(ruleset))]
    elif len(subjects) > 1 and not official.is_official_subject(subjects[-1]):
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


def import_table(
    file: Path, overrides: Sequence[str], config_dirs: Sequence[Path], *, replace: bool = False
) -> VersionedTable:
    new = _read_table(file, overrides, config_dirs)
    return store_table(
        new, "imported", lambda base, new: new if replace else merge(base, new), store_uri()
    )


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
    """Build a JSON object, but refuse a repeated key, which the parser would silently drop."""
    for name, times in Counter(name for name, _ in pairs).items():
        if times > 1:
            raise ValueError(f"the key {name} stands more than once")
    return dict(pairs)


def store_table(
    new: RcpTable, origin: str, combine: Callable[[RcpTable | None, RcpTable], RcpTable], uri: str
) -> VersionedTable:
    """Store what `combine` makes of the current table, and say what became of the runs."""
    require_writable(uri)
    with open_store(uri) as client:
        store = RcpStore(client)
        new = new.replace(subject=store.stored_subject(new.subject))
        before = current(store.tables(*(key := key_of(new))))
        stored = store.update(key, lambda base: combine(base, new), origin)
        remember(uri, key._replace(subject=store.adopter(new.subject)), store.tables(*key))
    print_changes(before.table if before else None, new, stored.table)
    return stored


def print_changes(before: RcpTable | None, new: RcpTable, after: RcpTable) -> None:
    for sentence in describe_merge(before, new, after):
        print(sentence)
