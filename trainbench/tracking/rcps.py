"""RCP tables in the tracking store, as one MLflow run per version.

A table is kept in its run's parameters, because MLflow never lets those change, and it is checked
against its hash whenever it is read. A table's "subject" is what it is valid for: a hash of the
model, data and target, or the ruleset of an official table.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from pydantic import ValidationError

from trainbench.core.errors import BadInput
from trainbench.core.files import bundled
from trainbench.core.models import digest
from trainbench.rules import official
from trainbench.rules.rcp_table import RcpTable, VersionedTable
from trainbench.rules.scoring import olympic_mean
from trainbench.tracking.store import (
    DESCRIPTION_TAG,
    MAX_VALUE_LENGTH,
    StoreUnavailable,
    experiment_id,
    runs_in,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

EXPERIMENT = "trainbench-rcps"
DESCRIPTION = "Reference convergence points: one run for each version of a benchmark's table."
MAX_DESCRIBED_POINTS = 100
WRITE_ATTEMPTS = 5
LAST_VERSION_TAG = "trainbench.last_version"
ADOPTED_TAG = "trainbench.adopted_by"
SHIPPED_ORIGINS = ("bundled", "official")


class TableKey(NamedTuple):
    """What all versions of one table have in common."""

    subject: str
    # Only official tables need the name, because their subject is just the ruleset.
    benchmark: str | None


def shipped_tables(
    subject: str | None = None, benchmark: str | None = None
) -> Iterator[VersionedTable]:
    """The tables bundled in rcp/ and the official ones from mlperf-logging. None matches any."""
    for path in sorted(bundled("rcp").glob("*.json")):
        if subject in (None, (table := RcpTable.load(path)).subject):
            yield VersionedTable(table=table, digest=table.digest, origin="bundled")
    for ruleset, name in official.table_files():
        wanted = subject in (None, official.subject_of(ruleset)) and benchmark in (None, name)
        if wanted and (found := official.table_of(ruleset, name)):
            yield VersionedTable(table=found, digest=found.digest, origin="official")


def current(tables: Iterable[VersionedTable]) -> VersionedTable | None:
    """The user's newest version, or else the table that this release ships."""
    tables = list(tables)
    if from_user := [found for found in tables if found.origin not in SHIPPED_ORIGINS]:
        return max(from_user, key=lambda found: found.version or 0)
    keys = {key_of(found.table) for found in tables}
    digests = {shipped.digest for key in keys for shipped in shipped_tables(*key)}
    return max(
        tables, key=lambda found: (found.digest in digests, found.version or 0), default=None
    )


class RcpStore:
    """Reads and adds versions of RCP tables."""

    def __init__(self, client: "MlflowClient") -> None:
        self._client = client
        self._experiment = experiment_id(client, EXPERIMENT, DESCRIPTION)
        self._read()

    def _read(self) -> None:
        runs = runs_in(self._client, self._experiment, with_deleted=True)
        self._runs = sorted(runs, key=lambda run: run.info.start_time)
        self._experiment_tags = self._client.get_experiment(self._experiment).tags

    def tables(
        self, subject: str | None = None, benchmark: str | None = None
    ) -> list[VersionedTable]:
        """Every matching version. Shipped tables that the store lacks are added to it first."""
        for shipped in shipped_tables(subject, benchmark):
            stored = {run.data.tags["digest"] for run in self._versions(*key_of(shipped.table))}
            if shipped.digest not in stored:
                self._write(shipped.table, shipped.origin)
        # Two hosts may have added the same table at once. Only the earlier run is used.
        unique = {
            (run.data.tags["digest"], run.data.tags["version"]): run
            for run in self._versions(subject, benchmark)[::-1]
        }
        return [_table_of(run) for run in reversed(unique.values())]

    def adopt(self, format_1_subject: str, subject: str) -> bool:
        """Tie the tables that 0.2.0 stored to the first subject that asks, and say if it happened.

        In 0.2.0 the subject left out the user's files. Without this, those tables would go on
        applying after the files are edited.
        """
        runs = self._versions(format_1_subject, None)
        if not runs or subject == format_1_subject:
            return False
        is_taken = self.adopter(format_1_subject) != format_1_subject
        if is_taken or self._versions(self.stored_subject(subject), None):
            return False
        for run in runs:
            self._client.set_tag(run.info.run_id, ADOPTED_TAG, subject, synchronous=True)
        self._read()
        return True

    def stored_subject(self, subject: str) -> str:
        """The key under which a subject's tables are stored. It is the old key after `adopt`."""
        return next((old for old, new in self._adoptions().items() if new == subject), subject)

    def adopter(self, stored_subject: str) -> str:
        """The inverse of `stored_subject`."""
        return self._adoptions().get(stored_subject, stored_subject)

    def _adoptions(self) -> dict[str, str]:
        all_tags = (run.data.tags for run in self._runs)
        return {tags["subject"]: tags[ADOPTED_TAG] for tags in all_tags if ADOPTED_TAG in tags}

    def update(
        self, key: TableKey, change: Callable[[RcpTable | None], RcpTable], origin: str
    ) -> VersionedTable:
        """Store what `change` makes of the current table as a new version, if it differs."""
        for _ in range(WRITE_ATTEMPTS):
            before = self.tables(*key)
            base = current(before)
            table = change(base.table if base else None)
            if base and base.digest == table.digest:
                return base
            written = self._write(table, origin)
            # A server has no lock. If another host has stored a version meanwhile, ours lacks that
            # version's runs, so it is deleted and made again.
            self._read()
            expected = {table.digest, *(found.digest for found in before)}
            if all(found.digest in expected for found in self.tables(*key)):
                return _table_of(written)
            self._client.delete_run(written.info.run_id)
            self._read()
        raise StoreUnavailable("Others keep changing this RCP table at the same time.")

    def _all_runs(self, subject: str | None, benchmark: str | None) -> list["Run"]:
        """The runs of all versions, including deleted and half-written ones."""
        return [
            run
            for run in self._runs
            if "digest" in (tags := run.data.tags)
            and subject in (None, tags["subject"])
            and benchmark in (None, tags["benchmark"])
        ]

    def _versions(self, subject: str | None, benchmark: str | None) -> list["Run"]:
        return [
            run
            for run in self._all_runs(subject, benchmark)
            if run.info.status == "FINISHED" and run.info.lifecycle_stage == "active"
        ]

    def _next_version(self, key: TableKey, origin: str) -> int:
        """Reserve a version number. An experiment tag keeps it even if `mlflow gc` erases runs."""
        tag = f"{LAST_VERSION_TAG}.{digest(key)[:16]}"
        used = [int(run.data.tags["version"]) for run in self._all_runs(*key)]
        version = 1 + max([*used, int(self._experiment_tags.get(tag, 0))])
        # Official tables need no tag: after `mlflow gc`, they are added first, as version 1 again.
        if (origin, version) != ("official", 1):
            self._client.set_experiment_tag(self._experiment, tag, version)
        return version

    def _write(self, table: RcpTable, origin: str) -> "Run":
        from mlflow.entities import Metric, Param

        version = self._next_version(key_of(table), origin)
        tags = {"benchmark": table.benchmark, "subject": table.subject, "version": str(version)}
        tags |= {"origin": origin, "digest": table.digest, DESCRIPTION_TAG: _description(table)}
        name = f"{table.benchmark} v{version} ({table.subject})"
        info = self._client.create_run(self._experiment, tags=tags, run_name=name).info
        text = json.dumps(table.model_dump(mode="json"), separators=(",", ":"))
        parts = enumerate(range(0, len(text), MAX_VALUE_LENGTH))
        self._client.log_batch(
            info.run_id,
            [
                Metric("mean_to_converge", olympic_mean(p.counts), info.start_time, p.batch_size)
                for p in table.points
            ],
            [Param(f"table.{i:04}", text[at : at + MAX_VALUE_LENGTH]) for i, at in parts],
            synchronous=True,
        )
        self._client.set_terminated(info.run_id)  # last, so a half-written table is never read
        self._runs.append(self._client.get_run(info.run_id))
        return self._runs[-1]


def _description(table: RcpTable) -> str:
    rows = (
        f"| {point.batch_size:,} | {len(point.counts)} | {olympic_mean(point.counts):,.7g} |"
        for point in table.points[:MAX_DESCRIBED_POINTS]
    )
    return (
        "How many samples, or epochs, reference runs took to converge. A series that takes clearly "
        "fewer is invalid. The chart's step is the batch size.\n\n"
        "| Global batch size | Runs | Mean |\n|---|---|---|\n" + "\n".join(rows)
    )


def key_of(table: RcpTable) -> TableKey:
    is_official = official.is_official_subject(table.subject)
    return TableKey(table.subject, table.benchmark if is_official else None)


def _table_of(run: "Run") -> VersionedTable:
    tags, parameters = run.data.tags, sorted(run.data.params.items())
    text = "".join(part for key, part in parameters if key.startswith("table."))
    try:
        table = RcpTable.model_validate_json(text)
    except ValidationError:
        table = None
    if table is None or table.digest != tags["digest"] or table.subject != tags["subject"]:
        raise BadInput(
            f"The RCP table in MLflow run {run.info.run_id} does not match its hash, or comes from "
            "a newer trainbench. Delete that run and import the table again, or upgrade."
        )
    version, origin = int(tags["version"]), tags["origin"]
    return VersionedTable(table=table, digest=tags["digest"], version=version, origin=origin)
