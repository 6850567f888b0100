"""Choosing the RCP table that a new series pins."""

from contextlib import suppress
from pathlib import Path

from trainbench.config.identity import Identity, files_hint, identity_of
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning
from trainbench.core.models import Stored, digest
from trainbench.data.cache import cache_root
from trainbench.rules.rcp_table import RcpTable
from trainbench.series.plan import VersionedTable
from trainbench.tracking.rcps import Line, RcpStore, current, shipped_tables
from trainbench.tracking.store import StoreUnavailable, open_store

SHORTEST_HASH = 8


class LastSeen(Stored):
    tables: list[VersionedTable]


def choose_rcp(config: Config, uri: str | None) -> tuple[VersionedTable | None, list[Finding]]:
    """From the store at `uri` or, if that fails, from what is known without it."""
    if not uri or config.benchmark.division == "open" or _names_a_file(config):
        return choose_rcp_offline(config, uri), []
    identity = identity_of(config)
    line, format_1_line = _lines(config)
    try:
        with open_store(uri) as client:
            store = RcpStore(client)
            is_adopted = store.adopt(identity.format_1_subject, identity.subject)
            tables = store.tables(store.stored_subject(identity.subject), line[1])
    except StoreUnavailable as error:
        known = "the copy last read from it" if _remembered(config, uri) else "the bundled tables"
        message = f"{error} The RCP was looked up in {known} instead."
        return choose_rcp_offline(config, uri), [warning("rcp_store", message)]
    remember(uri, line, tables)
    if format_1_line != line:
        with suppress(OSError):
            _memory(uri, format_1_line).unlink()
    message = (
        "The RCP table comes from trainbench 0.2.0, which did not record the files behind a "
        "benchmark. From now on it is tied to them as they are today."
    )
    findings = [warning("rcp_adopted", message)] if is_adopted and identity.files else []
    return _chosen(tables, config), findings


def choose_rcp_offline(config: Config, uri: str | None) -> VersionedTable | None:
    if config.benchmark.division == "open":
        return None
    if _names_a_file(config):
        return _from_file(Path(str(config.rcp)), identity_of(config))
    tables = [*shipped_tables(*_lines(config)[0]), *(_remembered(config, uri) if uri else [])]
    return _chosen(tables, config)


def _chosen(tables: list[VersionedTable], config: Config) -> VersionedTable | None:
    """An official benchmark takes the user's own table only above the official batch sizes."""
    if config.rcp:
        return pick(tables, config.rcp)
    official = current(found for found in tables if found.origin == "official")
    if official and (config.benchmark.global_batch_size or 0) <= max(official.table.batch_sizes):
        return official
    return current(tables)


def _lines(config: Config) -> tuple[Line, Line]:
    """Today's, and the one under which 0.2.0 stored the benchmark's tables."""
    identity, name = (
        identity_of(config),
        config.benchmark.name if config.benchmark.ruleset else None,
    )
    return (identity.subject, name), (identity.format_1_subject, name)


def _remembered(config: Config, uri: str) -> list[VersionedTable]:
    paths = filter(Path.exists, (_memory(uri, line) for line in _lines(config)))
    return next((LastSeen.load(path).tables for path in paths), [])


def _names_a_file(config: Config) -> bool:
    return str(config.rcp).endswith(".json")


def pick(tables: list[VersionedTable], wanted: str) -> VersionedTable:
    for found in tables:
        by_hash = len(wanted) >= SHORTEST_HASH and found.digest.startswith(wanted)
        if by_hash or str(found.version) == wanted.removeprefix("v"):
            return found
    raise BadInput(
        f"No RCP table for this model, data and target has the version or hash {wanted}. "
        "See `trainbench rcp list`."
    )


def remember(uri: str, line: Line, tables: list[VersionedTable]) -> None:
    """So that a server which is down later does not cost a series its RCP check."""
    with suppress(OSError):
        _memory(uri, line).parent.mkdir(parents=True, exist_ok=True)
        LastSeen(tables=tables).save(_memory(uri, line))


def _memory(uri: str, line: Line) -> Path:
    return cache_root() / "rcp" / f"{digest([uri, line])[:16]}.json"


def _from_file(path: Path, identity: Identity) -> VersionedTable:
    if not path.is_file():
        raise BadInput(f"The RCP table {path} does not exist.")
    table = RcpTable.load(path)
    if not identity.has_subject(table.subject):
        raise BadInput(
            f"{path} was made for another model, data set or target.{files_hint(identity)}"
        )
    return VersionedTable(table=table, digest=table.digest, origin="file")
